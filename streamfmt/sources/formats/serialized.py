"""The encodings of values that MDS shards and litdata's chunks share."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from streamfmt.sources import media

#: What decoding raises on bytes that are not what they should be.
MALFORMED = (ValueError, LookupError, TypeError, ArithmeticError, struct.error, RecursionError)


def split(data: bytes, start: int, sizes: Sequence[int]) -> list[bytes]:
    """Return the values of these sizes, which fill `data` from `start`."""
    ends = list(itertools.accumulate(sizes, initial=start))
    if ends[-1] != len(data):
        raise ValueError(f"they add up to {ends[-1]:,} bytes, not {len(data):,}")
    return [data[begin:end] for begin, end in itertools.pairwise(ends)]


def pixels(data: bytes) -> Any:
    """Return a PIL image from its size, its mode and its raw pixels."""
    width, height, mode_size = struct.unpack_from("<3I", data)
    mode, raw = data[12 : 12 + mode_size].decode(), data[12 + mode_size :]
    if width * height > 8 * len(raw):
        raise ValueError(f"{len(raw):,} bytes are no image of {width} x {height} pixels")
    return media.pillow().frombytes(mode, (width, height), raw)


def list_of(decode: Callable[[bytes], Any], count_at: int) -> Callable[[bytes], list[Any]]:
    """Return the decoder of a count, that many sizes, and then the items."""

    def decode_list(data: bytes) -> list[Any]:
        (count,) = struct.unpack_from("<I", data, count_at)
        sizes = np.frombuffer(data, "<u4", count, offset=count_at + 4).tolist()
        return [decode(item) for item in split(data, count_at + 4 + 4 * count, sizes)]

    return decode_list
