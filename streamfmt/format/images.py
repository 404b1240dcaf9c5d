"""Images: encoded files that keep their bytes, and PIL images that keep their pixels."""

from __future__ import annotations

import functools
import io
import numbers
import os
from typing import TYPE_CHECKING, Any

from streamfmt.errors import CorruptDataError, InputError, NotFoundError, OptionError, import_extra
from streamfmt.format.limits import MAX_SAMPLE_BYTES

if TYPE_CHECKING:
    import PIL.Image

# Pillow hands these to another program, or to whichever decoder they name.
_UNSAFE_FORMATS = ("EPS", "IPTC", "WMF")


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
    pixels = image.tobytes()
    palette_mode = image.palette.mode if image.palette is not None and image.mode[0] == "P" else None
    palette = bytes(image.getpalette(palette_mode) or ()) if palette_mode else None
    info = {key: plain for key, value in image.info.items() if (plain := _plain(value)) is not None}
    return [image.mode, image.width, image.height, palette_mode, palette, info, pixels]


def from_pixels(fields: list[Any]) -> PIL.Image.Image:
    """Return the image that `to_pixels` described."""
    mode, width, height, palette_mode, palette, info, pixels = fields
    if max(1, width) * max(1, height) > (8 * len(pixels) if width and height else MAX_SAMPLE_BYTES >> 10):
        raise CorruptDataError(f"{len(pixels)} bytes are no image of {width} x {height} pixels")
    image: PIL.Image.Image = _pillow().frombytes(mode, (width, height), pixels)
    if palette_mode:
        image.putpalette(palette, palette_mode)
    image.info = dict(info)
    return image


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
