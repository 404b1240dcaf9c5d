"""Read-only memory maps that hold no file descriptor."""

from __future__ import annotations

import ctypes
import mmap
import os

import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import CorruptDataError

Bytes = NDArray[np.uint8]

_MAP_FIXED = 0x10  # on Linux and macOS alike; the mmap module does not export it

_libc_mmap = ctypes.CDLL(None, use_errno=True).mmap
_libc_mmap.restype = ctypes.c_void_p
_libc_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)


def map_pages(fd: int, start: int, length: int, *, populate: bool = False) -> mmap.mmap:
    """Return a read-only map of an open file, from the page that holds `start` to `start + length`.

    `fd` may be closed at once. The pages are unmapped when the map and its last view are collected.
    `populate` maps them all at once, which is faster if they are in memory and will all be read.
    """
    skip = start % mmap.ALLOCATIONGRANULARITY
    # Python's own file maps keep a descriptor each. So let it own, and later unmap, an anonymous
    # region, and lay the file over that.
    region = mmap.mmap(-1, skip + length, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    address = np.frombuffer(region, np.uint8).ctypes.data
    flags = mmap.MAP_SHARED | _MAP_FIXED | (getattr(mmap, "MAP_POPULATE", 0) if populate else 0)
    if _libc_mmap(address, skip + length, mmap.PROT_READ, flags, fd, start - skip) != address:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return region


def map_file(fd: int, start: int, length: int, *, populate: bool = False) -> Bytes:
    """Return `length` bytes of an open file from `start`, as a read-only array over `map_pages`."""
    size = os.fstat(fd).st_size
    if start < 0 or length < 0 or start + length > size:
        raise CorruptDataError(f"the file has {size} bytes, but bytes {start} to {start + length} are needed")
    if length == 0:
        return np.frombuffer(b"", np.uint8)
    region = map_pages(fd, start, length, populate=populate)
    return np.frombuffer(region, np.uint8, length, len(region) - length)
