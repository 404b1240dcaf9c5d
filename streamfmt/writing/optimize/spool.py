"""A nameless file through which workers on one machine hand rows to each other."""

from __future__ import annotations

import mmap
import os
import tempfile
import threading
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from streamfmt.storage.files import split_parts, write_parts
from streamfmt.storage.maps import map_file

PAGE_BYTES = 1 << 20

_MAPPED_BYTES = 256 << 10  # fewer are copied sooner than mapped


class SpoolLocation(NamedTuple):
    """Where a payload lies."""

    pages: list[int]
    size: int


class Spool:
    """Shares out the file's pages. The first holds, for each worker, the input that it is at."""

    def __init__(self) -> None:
        # Having no name, it is gone with the last process that has it open, however that ends.
        if hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("streamfmt")
        else:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())
        os.ftruncate(self.descriptor, PAGE_BYTES)
        self._lock = threading.Lock()
        self._end = 1
        self._free: list[int] = []
        self._released: deque[list[int]] = deque()

    def reserve(self, likely: int, most: int) -> list[int]:
        """Return pages for up to `most` bytes. A page takes no memory until it is written.

        Low pages have been written before and are much faster, so they go to the `likely` bytes alone.
        """
        low, count = -(-likely // PAGE_BYTES), -(-most // PAGE_BYTES)
        with self._lock:
            while self._released:
                self._free += self._released.pop()
            first, self._end = self._end, self._end + max(0, count - len(self._free))
            free = sorted([*self._free, *range(first, self._end)])
            high = len(free) - (count - low)
            self._free = free[low:high]
            return free[:low] + free[high:]

    def release(self, pages: list[int]) -> None:
        """Take pages back. This needs no lock, so a finaliser may call it."""
        self._released.append(pages)

    def position_of(self, worker: int) -> int:
        """Return the input that a worker was last at."""
        return memoryview(os.pread(self.descriptor, 8, 8 * worker)).cast("q")[0]

    def clear(self) -> None:
        """Free the memory of all payloads, none of which is being read."""
        os.ftruncate(self.descriptor, PAGE_BYTES)

    def close(self) -> None:
        """Let go of the file."""
        os.close(self.descriptor)


def position_cell(descriptor: int, worker: int) -> memoryview:
    """Return the cell that `Spool.position_of` reads."""
    return memoryview(mmap.mmap(descriptor, PAGE_BYTES)).cast("q")[worker : worker + 1]


class SpoolBuffer:
    """Bytes that lie in some pages of a spool, or in memory if those have no room."""

    def __init__(self, descriptor: int = -1, pages: Sequence[int] = (), size: int = 0) -> None:
        self._descriptor, self._pages, self._size = descriptor, pages, size
        self._memory = None if pages else bytearray()

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> memoryview:
        """Return some of the bytes. The view may change when their place is written again."""
        if self._memory is not None:
            return memoryview(self._memory[part])
        start, stop, _ = part.indices(self._size)
        extents = self._extents(start, stop)
        if len(extents) == 1 and stop - start >= _MAPPED_BYTES:
            return map_file(self._descriptor, *extents[0], populate=True).data
        return memoryview(b"".join([os.pread(self._descriptor, size, offset) for offset, size in extents]))

    def extend(self, parts: Sequence[bytes | memoryview]) -> None:
        """Add bytes to the end."""
        stop = self._size + sum(map(len, parts))
        if self._memory is None and not self._try_to_write(parts, stop):
            self._memory = bytearray(self[:])
        if self._memory is not None:
            for part in parts:
                self._memory += part
        self._size = stop

    def truncate(self, size: int) -> None:
        """Keep only the first bytes."""
        self._size = size
        if self._memory is not None:
            del self._memory[size:]

    def hand_over(self) -> SpoolLocation | bytearray:
        """Return what another process needs to read the bytes."""
        if self._memory is not None:
            return self._memory
        return SpoolLocation(list(self._pages[: -(-self._size // PAGE_BYTES)]), self._size)

    def _try_to_write(self, parts: Sequence[bytes | memoryview], stop: int) -> bool:
        if stop > len(self._pages) * PAGE_BYTES:
            return False
        try:
            for offset, size in self._extents(self._size, stop):
                head, parts = split_parts(parts, size)
                write_parts(self._descriptor, head, offset)
        except OSError:
            return False
        return True

    def _extents(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Return the offset in the file, and the size, of each unbroken stretch of these bytes."""
        extents: list[tuple[int, int]] = []
        while start < stop:
            page, skip = divmod(start, PAGE_BYTES)
            offset, size = self._pages[page] * PAGE_BYTES + skip, min(stop - start, PAGE_BYTES - skip)
            start += size
            if extents and sum(extents[-1]) == offset:
                offset, before = extents.pop()
                size += before
            extents.append((offset, size))
        return extents
