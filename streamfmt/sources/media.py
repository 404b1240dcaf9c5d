"""Encoded files as values: images and videos that are checked and keep their bytes, and .npy arrays."""

from __future__ import annotations

import collections
import io
import math
import tokenize
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from streamfmt.errors import InputError, import_extra
from streamfmt.format.images import Image, open_image
from streamfmt.media.tracks import open_track

_ENDINGS = (b"\xff\xd9", b"IEND\xaeB`\x82")  # of a whole JPEG and a whole PNG


def pillow() -> Any:
    return import_extra("PIL.Image", "images", "Converting images")


def pyav() -> Any:
    return import_extra("av", "media", "Checking videos")


def checked_image(data: bytes) -> Image:
    """Return an image file as a value, so that a broken one is found now and not in mid-training."""
    library = pillow()
    try:
        if data.startswith((b"\xff\xd8", b"\x89PNG")) and data.endswith(_ENDINGS):
            library.open(io.BytesIO(data), formats=["JPEG", "PNG"]).verify()  # far faster than decoding
        else:
            open_image(data)
    except library.UnidentifiedImageError as error:
        raise InputError(f"it is no image that Pillow can read ({len(data):,} bytes).") from error
    except Exception as error:  # Pillow's decoders raise errors of many classes
        if isinstance(error, library.DecompressionBombError) or "MAX_TEXT_" in str(error):
            raise InputError(
                f"the image is past a limit of Pillow's, which would refuse it in training too ({error}). "
                "Make it smaller, or store the bytes of such files with --format files."
            ) from error
        raise InputError(f"the image is damaged ({error}).") from error
    return Image(data)


def checked_video(data: bytes) -> bytes:
    """Return a video file, having decoded its first and its last frames, which shows if it is cut short."""
    try:
        with open_track(data, "video") as track:
            collections.deque(track.frames(max(track.length() - 1, 0)), maxlen=0)
    except InputError as error:
        # The decoder's advice is for a loader.
        raise InputError(str(error).partition(" Replace it, or give the loader")[0]) from error
    return data


@dataclass(frozen=True, slots=True)
class ArrayHeader:
    """What the start of a .npy file says."""

    shape: tuple[int, ...]
    by_column: bool  # Fortran's order
    dtype: np.dtype[Any]

    @classmethod
    def read(cls, stream: IO[bytes]) -> ArrayHeader:
        npy: Any = np.lib.format
        try:
            first = npy.read_magic(stream) == (1, 0)
            header = cls(*(npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(stream))
        except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
            raise InputError(f"it is not a .npy file ({error}).") from error
        if header.dtype.hasobject:
            raise InputError(
                "it holds pickled Python objects, which are never loaded. If you trust it, load it "
                "yourself and write its samples with streamfmt.Writer."
            )
        if min(header.shape, default=0) < 0 or not header.dtype.itemsize:
            raise InputError(f"its header is damaged: shape {header.shape}, dtype {header.dtype}.")
        return header

    @property
    def size(self) -> int:
        """The bytes of the whole array."""
        return math.prod(self.shape) * self.dtype.itemsize

    def array(self, data: bytes) -> np.ndarray:
        if len(data) != self.size:
            raise InputError(f"it holds {len(data):,} bytes of an array of {self.size:,}.")
        return np.frombuffer(data, self.dtype).reshape(self.shape, order="F" if self.by_column else "C")


def load_array(data: bytes) -> np.ndarray:
    """Return the array in a .npy file's bytes."""
    stream = io.BytesIO(data)
    return ArrayHeader.read(stream).array(stream.read())
