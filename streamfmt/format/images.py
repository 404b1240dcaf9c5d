"""Images: encoded files that keep their bytes, and PIL images that keep their pixels."""

from __future__ import annotations

import functools
import io
import numbers
import os
import struct
import sys
import warnings
from typing import TYPE_CHECKING, Any

from streamfmt.errors import (
    CorruptDataError,
    InputError,
    NotFoundError,
    OptionError,
    StreamfmtWarning,
    UnsupportedValueError,
    import_extra,
)
from streamfmt.format.limits import MAX_EMPTY_IMAGE_SIDE, MAX_NESTING, MAX_SAMPLE_BYTES
from streamfmt.options import check_int

if TYPE_CHECKING:
    import PIL.Image

#: The formats that are looked for among a user's files and bytes, by Pillow's names, with their suffixes.
COMMON_FORMATS = {
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "PNG": ".png",
    "GIF": ".gif",
    "BMP": ".bmp",
    "WEBP": ".webp",
    "TIFF": ".tif .tiff",
    "AVIF": ".avif",
    "JPEG2000": ".jp2",
    "PPM": ".ppm .pgm .pbm",
}

# Pillow hands these to another program, or to whichever decoder they name.
_UNSAFE_FORMATS = ("EPS", "IPTC", "WMF")
_LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "AVIF")
_DEFAULT_QUALITY = 90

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
    >>> writer.write({"image": sf.Image(pil_image, format="jpeg", quality=90), "label": 3})

    Args:
        source: A file's path or bytes, or a PIL image to encode.
        format: For a PIL image: "jpeg", "png", "webp" or another format that Pillow writes.
        quality: From 1 to 100, for JPEG, WebP and AVIF; 90 by default. Given alone, it means JPEG.
    """

    __slots__ = ("data",)

    def __init__(
        self,
        source: str | os.PathLike[str] | bytes | bytearray | memoryview | PIL.Image.Image,
        *,
        format: str | None = None,
        quality: int | None = None,
    ) -> None:
        if format is not None or quality is not None:
            self.data = _encode_file(source, "jpeg" if format is None else format, quality)
        elif isinstance(source, bytes | bytearray | memoryview):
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
                'To encode a PIL image, give format="jpeg" or format="png". '
                "To keep its pixels, it can be written as it is, like an array."
            )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and self.data == other.data

    def __hash__(self) -> int:
        return hash(self.data)

    def __repr__(self) -> str:
        return f"Image(<{len(self.data)} bytes>)"


def _encode_file(image: Any, format: Any, quality: Any) -> bytes:
    """Return a PIL image as a file, with its EXIF tags and colour profile."""
    if not is_pil_image(image):
        raise OptionError(
            f"format= and quality= encode a PIL image, and this is a {type(image).__name__}. A file is "
            "stored unchanged, so leave them out, or give PIL.Image.open(file) or PIL.Image.fromarray(array)."
        )
    name = str(format).upper().replace("JPG", "JPEG")
    if name not in _formats() or name not in _pillow().SAVE:
        raise OptionError(f'format={format!r} is not allowed. Give one such as "jpeg", "png" or "webp".')
    _check_one_frame(image)
    options = {key: image.info[key] for key in ("exif", "icc_profile") if image.info.get(key)}
    if name in _LOSSY_FORMATS:
        options["quality"] = _DEFAULT_QUALITY if quality is None else check_int("quality", quality, 1, 100)
    elif quality is not None:
        raise OptionError(f'format={format!r} has no quality. Leave it out, or give format="jpeg".')
    if name in _LOSSY_FORMATS and image.mode[0] in "IF":  # Pillow would clip the values to 8 bits
        raise UnsupportedValueError(
            f'{name} has 8 bits a channel, and the image has the mode {image.mode}. Give format="tiff".'
        )
    if name == "JPEG" and image.mode in ("P", "PA", "LA", "RGBA") and _is_opaque(image):
        image = image.convert("L" if image.mode == "LA" else "RGB")
    file = io.BytesIO()
    try:
        image.save(file, name, **options)
    except (OSError, ValueError, struct.error) as error:
        raise UnsupportedValueError(
            f"A PIL image of mode {image.mode} and {image.width} x {image.height} pixels cannot be encoded "
            f'as {name} ({error}). Give image.convert("RGB"), or another format, such as "png".'
        ) from error
    return file.getvalue()


def _is_opaque(image: PIL.Image.Image) -> bool:
    return image.convert("RGBA").getchannel("A").getextrema() == (255, 255)


def _check_one_frame(image: PIL.Image.Image) -> None:
    if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
        raise UnsupportedValueError("the image has several frames. Store its file with streamfmt.Image.")


def is_pil_image(value: Any) -> bool:
    """Tell whether a value is a PIL image, without importing Pillow for one that cannot be."""
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def identify_image(data: memoryview | bytes) -> PIL.Image.Image:
    """Return an image file with its header read, and its pixels not yet decoded."""
    image: PIL.Image.Image = _pillow().open(io.BytesIO(data), formats=_formats())
    return image


def holds_decoded_file(sample: Any, depth: int = 0) -> bool:
    """Tell whether a sample holds a PIL image that was opened from a compressed file.

    Only the first item of a list is looked at.
    """
    if isinstance(sample, dict):
        sample = tuple(sample.values())
    elif isinstance(sample, list):
        sample = tuple(sample[:1])
    if isinstance(sample, tuple) and depth < MAX_NESTING:
        return any(holds_decoded_file(item, depth + 1) for item in sample)
    return is_pil_image(sample) and sample.format in (*_LOSSY_FORMATS, "PNG")


def warn_of_decoded_files() -> None:
    """Warn that images which `holds_decoded_file` has found will take more room than their files."""
    warnings.warn(
        "Images that were decoded from files are being stored as pixels, which can take over ten times a "
        "JPEG's size. To keep the files' bytes, read the dataset that they come from with decode=False, "
        'or write sf.Image(path). To encode them again, write sf.Image(image, format="jpeg").',
        StreamfmtWarning,
        stacklevel=4,
    )


def open_image(data: memoryview | bytes) -> PIL.Image.Image:
    """Decode an image file. EXIF orientation is kept as a tag, and not applied."""
    image = identify_image(data)
    image.load()
    return image


def to_pixels(image: PIL.Image.Image) -> list[Any]:
    """Return an image as plain values: mode, width, height, palette mode, palette, info and pixels."""
    _check_one_frame(image)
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
