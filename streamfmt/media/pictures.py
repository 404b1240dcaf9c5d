"""Opens a stored image, and decodes as little of it as a crop needs: JPEG by simplejpeg, others by Pillow."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from streamfmt.errors import InputError, StreamfmtError, import_extra
from streamfmt.format.images import identify_image, is_pil_image
from streamfmt.media.crops import MAX_PIXELS, MAX_SIDE, Size

if TYPE_CHECKING:
    import PIL.Image

    from streamfmt.media.resizing import Pixels

_ORIENTATION_TAG = 0x0112

# Four channels resize a fifth faster than three.
_COLOUR_SPACES = {"RGB": ("RGBX", 4), "RGBA": ("RGBA", 4), "L": ("GRAY", 1)}

# libjpeg-turbo's warnings. The first comes after the last row, and the others mean that rows were made up.
_BYTES_LEFT_OVER = "extraneous bytes before marker 0xd9"
_DAMAGE = re.compile("premature end|bad Huffman code|instead of RST", re.IGNORECASE)

_BASELINE_FRAME, _RESTART_INTERVAL, _SCAN = 0xC0, 0xDD, 0xDA

# Each thread decodes into the same memory, up to this size: fresh pages cost as much as decoding into them.
_KEPT_BYTES = 64 << 20
_per_thread = threading.local()


class Picture:
    """An image whose size is known and within the limits."""

    def __init__(self, value: Any) -> None:
        """Take a file's bytes or a PIL image."""
        self._value = value
        self._jpeg_size = _jpeg_size(value) if isinstance(value, bytes) else None
        self._image = None if self._jpeg_size else _load(value)
        self.size: Size = self._jpeg_size or self._pil_image.size[::-1]
        _check_pixels(self.size)

    @property
    def orientation(self) -> int:
        """The EXIF orientation, from 1 to 8. It is 1 if the tag is absent or unreadable."""
        with contextlib.suppress(Exception):
            found = (self._image or identify_image(self._value)).getexif().get(_ORIENTATION_TAG, 1)
            if found in range(1, 9):
                return int(found)
        return 1

    def pixels(self, mode: str, shrink: int, rows: int, *, rough: bool) -> tuple[Pixels, int]:
        """Return the pixels, which last until this thread's next call, and by what factor they are shrunk.

        There may be a channel more than `mode` has. These allow a JPEG file to be decoded faster:

        Args:
            shrink: 1, 2, 4 or 8: the sides may be divided by it, and rounded up.
            rows: Those from here on, counted before shrinking, may be left out.
            rough: The faster inverse transform and colour upsampling will do, as pixels will be averaged.
        """
        if self._jpeg_size:
            pixels = _decode_jpeg(self._value, self.size, mode, shrink, rows, rough)
            if pixels is not None:
                return pixels, shrink
        with _as_input_errors():
            return _converted(self._pil_image, mode), 1

    @property
    def _pil_image(self) -> PIL.Image.Image:
        return self._image or _load(self._value)


@functools.cache
def simplejpeg() -> Any:
    """Return that library, or say how to install it."""
    return import_extra("simplejpeg", "images", "DecodeImage")


def _check_pixels(size: Size) -> None:
    if not 0 < size[0] * size[1] <= MAX_PIXELS or max(size) > MAX_SIDE:
        raise InputError(
            f"the image has {size[1]:,} × {size[0]:,} pixels, and DecodeImage takes 1 to {MAX_PIXELS:,}, "
            f'with up to {MAX_SIDE:,} on a side. Store it smaller, or give the loader on_error="skip".'
        )


def _damaged(reason: object) -> InputError:
    return InputError(
        f'the image cannot be decoded ({reason}). Store it again, or give the loader on_error="skip".'
    )


@contextlib.contextmanager
def _as_input_errors() -> Iterator[None]:
    """Turn Pillow's many errors into one that names the way out."""
    try:
        yield
    except (StreamfmtError, MemoryError):
        raise
    except Exception as error:
        unknown = type(error).__name__ == "UnidentifiedImageError"  # its text is a memory address
        raise _damaged("it is in no image format that Pillow reads" if unknown else error) from error


def _load(value: Any) -> PIL.Image.Image:
    if is_pil_image(value):
        return value  # type: ignore[no-any-return]
    if not isinstance(value, bytes):
        raise InputError(
            f"it holds a {type(value).__name__}, and DecodeImage takes an image file or a PIL image. "
            "Store the file's bytes, or leave the column out of decode=."
        )
    with _as_input_errors():
        image = identify_image(value)
        _check_pixels(image.size[::-1])
        image.load()
    return image


def _converted(image: PIL.Image.Image, mode: str) -> Pixels:
    if image.mode.startswith("I"):  # 16 bits, which Pillow's convert would clip to 8
        grey = (np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8)
        image = import_extra("PIL.Image", "images", "DecodeImage").fromarray(grey)
    elif image.mode in ("La", "RGBa"):
        image = image.convert(image.mode.upper())
    elif image.mode == "LAB" or (image.mode == "P" and image.has_transparency_data):
        image = image.convert("RGBA")
    pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    return pixels.reshape(image.height, image.width, -1)


def _jpeg_size(data: bytes) -> Size | None:
    """Return the size of a JPEG file that simplejpeg can turn into RGB, and None for any other file."""
    if data.startswith(b"\xff\xd8"):
        with contextlib.suppress(ValueError, LookupError):
            height, width, colour_space, _ = simplejpeg().decode_jpeg_header(data)
            if colour_space not in ("CMYK", "YCCK"):
                return height, width
    return None


def _decode_jpeg(data: bytes, size: Size, mode: str, shrink: int, rows: int, rough: bool) -> Pixels | None:
    """Return the pixels, or None if the file has an oddity that Pillow should judge."""
    (height, width), (colour_space, channels) = size, _COLOUR_SPACES[mode]
    rows += 2 * shrink  # a row's colour depends on the next
    if rows < height and (place := _height_offset(data)):
        # libjpeg-turbo then stops there, and passes over the rest without decoding it.
        view, height = memoryview(data), rows
        data = b"".join([view[:place], rows.to_bytes(2), view[place + 2 :]])
    height, width = -(-height // shrink), -(-width // shrink)
    buffer = _buffer(height * width * channels)
    try:
        simplejpeg().decode_jpeg(
            data,
            colour_space,
            fastdct=rough,
            fastupsample=rough,
            min_height=height,
            min_width=width,
            buffer=buffer,
        )
    except ValueError as error:
        if _DAMAGE.search(str(error)):
            raise _damaged(error) from error
        if _BYTES_LEFT_OVER not in str(error) or not _height_offset(data):
            return None
    return buffer.reshape(height, width, channels)


def _height_offset(data: bytes) -> int | None:
    """Return where a JPEG file gives its height, if its rows lie in one unbroken scan from top to bottom."""
    place, frame = 2, None
    while len(head := data[place : place + 5]) == 5 and head[0] == 0xFF and head[1] != _RESTART_INTERVAL:
        if head[1] == _BASELINE_FRAME:
            frame = place
        elif head[1] == _SCAN:
            has_all_components = frame is not None and head[4] == data[frame + 9]
            return frame + 5 if frame and has_all_components else None
        place += 2 + int.from_bytes(head[2:4])
    return None


def _buffer(size: int) -> Pixels:
    if size > _KEPT_BYTES:
        return np.empty(size, np.uint8)
    if len(getattr(_per_thread, "buffer", ())) < size:
        _per_thread.buffer = np.empty(size, np.uint8)
    buffer: Pixels = _per_thread.buffer[:size]
    return buffer
