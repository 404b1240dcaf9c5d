"""Images: encoded files that keep their bytes, and PIL images that keep their pixels."""

from __future__ import annotations

import functools
import io
import numbers
import os
from typing import TYPE_CHECKING, Any

from streamfmt.errors import (
    CorruptDataError,
    InputError,
    NotFoundError,
    OptionError,
    UnsupportedValueError,
    import_extra,
)
from streamfmt.format.limits import MAX_EMPTY_IMAGE_SIDE, MAX_SAMPLE_BYTES

if TYPE_CHECKING:
    import PIL.Image

# Pillow hands these to another program, or to whichever decoder they name.
_UNSAFE_FORMATS = ("EPS", "IPTC", "WMF")

_PIXEL_BITS = {
    mode: bits
    for bits, modes in {
        1: "1",
        8: "L P",
        16: "LA La PA I;16 I;16L I;16B",
        24: "RGB YCbCr LAB HSV",
        32: "RGBA RGBa RGBX CMYK I F",
    }.items()
    for mode in modes.split()
}


class Image:
    """An image file, stored byte for byte. It reads back as a PIL image.

    >>> writer.write({"image": sf.Image("cat.jpg"), "label": 3})
    """

    __slots__ = ("data",)

    def __init__(self, source: str | os.PathLike[str] | bytes | bytearray | memoryview) -> None:
        if isinstance(source, bytes | bytearray | memoryview):
            self.data = bytes(source)
        elif isinstance(source, str | os.PathLike):
            try:
                with open(source, "rb") as file:
                    self.data = file.read()
            except OSError as error:
                failure = NotFoundError if isinstance(error, FileNotFoundError) else InputError
                raise failure(
                    f"Cannot read the image {os.fspath(source)}: {error.strerror}. "
                    "Give a local file's path, or its bytes."
                ) from error
        else:
            raise OptionError(
                f"Image takes a path or a file's bytes, not {type(source).__name__}. "
                "A PIL image or an array can be written as it is."
            )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and self.data == other.data

    def __hash__(self) -> int:
        return hash(self.data)

    def __repr__(self) -> str:
        return f"Image(<{len(self.data)} bytes>)"


def open_image(data: memoryview | bytes) -> PIL.Image.Image:
    """Decode an image file. EXIF orientation is kept as a tag, and not applied."""
    image: PIL.Image.Image = _pillow().open(io.BytesIO(data), formats=_formats())
    image.load()
    return image


def to_pixels(image: PIL.Image.Image) -> list[Any]:
    """Return an image as plain values: mode, width, height, palette mode, palette, info and pixels."""
    if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
        raise UnsupportedValueError("the image has several frames. Store its file with streamfmt.Image.")
    if _pixel_bytes(image.mode, image.width, image.height) is None:
        raise UnsupportedValueError(
            f"a PIL image of mode {image.mode} and {image.width} x {image.height} pixels cannot be stored. "
            "Convert it to a common mode, and keep it under 1 GiB."
        )
    pixels = image.tobytes()
    palette_mode = None
    if image.palette is not None and image.mode[0] == "P":
        palette_mode = "RGBA" if image.palette.mode == "RGBA" else "RGB"
    palette = bytes(image.getpalette(palette_mode) or ()) if palette_mode else None
    info = {key: _plain(value) for key, value in image.info.items()}
    info = {key: value for key, value in info.items() if value is not None or image.info[key] is None}
    return [image.mode, image.width, image.height, palette_mode, palette, info, pixels]


def from_pixels(fields: list[Any]) -> PIL.Image.Image:
    """Return the image that `to_pixels` described."""
    mode, width, height, palette_mode, palette, info, pixels = fields
    if list(map(type, (mode, width, height, info, pixels))) != [str, int, int, dict, bytes]:
        raise CorruptDataError("a stored image has a malformed field")
    if len(pixels) != _pixel_bytes(mode, width, height):
        raise CorruptDataError(f"a stored image's {len(pixels)} bytes do not fit its mode and size")
    image: PIL.Image.Image = _pillow().frombytes(mode, (width, height), pixels)
    if palette_mode is not None:
        if mode[0] != "P" or palette_mode not in ("RGB", "RGBA") or type(palette) is not bytes:
            raise CorruptDataError("a stored image has a malformed palette")
        image.putpalette(palette, palette_mode)
    image.info = info
    return image


def _pixel_bytes(mode: str, width: int, height: int) -> int | None:
    """Return the bytes of such an image's pixels, or None if the format has no such image."""
    if mode not in _PIXEL_BITS or min(width, height) < 0:
        return None
    size = (width * _PIXEL_BITS[mode] + 7) // 8 * height
    # Pillow spends memory on each row, even on an empty one.
    fits = size <= MAX_SAMPLE_BYTES if size else max(width, height) <= MAX_EMPTY_IMAGE_SIDE
    return size if fits else None


def _plain(value: Any) -> Any:
    """Return an entry of `info` without Pillow's own subclasses, or None if it is no plain data."""
    if type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return {key: _plain(item) for key, item in value.items()} if type(value) is dict else None


@functools.cache
def _pillow() -> Any:
    return import_extra("PIL.Image", "images", "Reading images")


def _formats() -> list[str]:
    pillow = _pillow()
    pillow.preinit()  # first, so that the common formats are tried first
    pillow.init()
    return [name for name in pillow.ID if name not in _UNSAFE_FORMATS]
