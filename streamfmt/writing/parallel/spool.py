"""A nameless file through which workers on one machine hand rows to each other."""

from __future__ import annotations

import mmap
import os
import tempfile
import threading
from collections import deque
from typing import NamedTuple

import numpy as np

from streamfmt.writing.parallel.parts import Payload

PAGE_BYTES = 1 << 20


class Place(NamedTuple):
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
        self._free: deque[int] = deque()  # those that hold memory already come last

    def reserve(self, size: int) -> list[int]:
        """Return pages for up to `size` bytes. A page takes no memory until it is written."""
        count = -(-size // PAGE_BYTES)
        with self._lock:
            pages = [self._free.pop() for _ in range(min(count, len(self._free)))]
            first, self._end = self._end, self._end + count - len(pages)
            return [*pages, *range(first, self._end)]

    def release(self, pages: list[int]) -> None:
        """Take pages back. This needs no lock, so a finaliser may call it."""
        self._free.extend(reversed(pages))

    def position_of(self, worker: int) -> int:
        """Return the input that a worker was last at."""
        return memoryview(os.pread(self.descriptor, 8, 8 * worker)).cast("q")[0]

    def close(self) -> None:
        """Let go of the file."""
        os.close(self.descriptor)


def position_cell(descriptor: int, worker: int) -> memoryview:
    """Return the cell that `Spool.position_of` reads."""
    return memoryview(mmap.mmap(descriptor, PAGE_BYTES)).cast("q")[worker : worker + 1]


def write(descriptor: int, pages: list[int], data: Payload) -> Place | None:
    """Write data to as many of the pages as it needs, if there is room."""
    view, starts = memoryview(data), range(0, len(data), PAGE_BYTES)
    if not 0 < len(starts) <= len(pages):
        return None
    try:
        written = sum(
            os.pwrite(descriptor, view[start : start + PAGE_BYTES], page * PAGE_BYTES)
            for page, start in zip(pages, starts)
        )
    except OSError:
        return None
    return Place(pages[: len(starts)], len(data)) if written == len(data) else None


def read(descriptor: int, place: Place) -> memoryview:
    """Return what `write` wrote."""
    view = np.empty(place.size, np.uint8).data
    for page, start in zip(place.pages, range(0, place.size, PAGE_BYTES)):
        os.preadv(descriptor, [view[start : start + PAGE_BYTES]], page * PAGE_BYTES)
    return view
