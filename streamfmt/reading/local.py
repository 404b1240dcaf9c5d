"""Opens the blocks of a dataset on a local disk, in place."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Callable, Sequence

import numpy as np

from streamfmt.errors import AccessError, CorruptDataError, StorageError
from streamfmt.format.contents import chunk_path
from streamfmt.format.rows import Key
from streamfmt.reading import catalog
from streamfmt.reading.blocks import OpenBlock
from streamfmt.reading.source import Pending, Request, Source, T
from streamfmt.storage.maps import map_file

# A smaller block is copied: a map would cost more, and a process may have only so many.
_SMALLEST_MAP = 128 << 10


class LocalSource(Source):
    """Maps each block from its chunk."""

    def visit(self, request: Request, work: Callable[[int, OpenBlock], T]) -> Pending[list[T]]:
        blocks = self._already_open(request)
        self._check_lengths([block.number for block in blocks if block and block.size >= _SMALLEST_MAP])
        results = []
        for place, (number, block) in enumerate(zip(request.blocks, blocks)):
            if block is None:
                block = OpenBlock(self, number, self._load(number))
                if request.outlook is not None and request.outlook.home[place]:
                    _ask_for(block, request.keys)
            self._remember(block, request)
            results.append(work(place, block))
        return lambda: results

    def _load(self, block: int) -> memoryview:
        chunk, start = self.contents.place_of(block)
        name, size = chunk_path(self.contents.chunk_name(chunk)), int(self.contents.blocks["size"][block])
        try:
            if size < _SMALLEST_MAP:
                return memoryview(self.store.read(name, start, start + size))
            descriptor = os.open(self.store.path(name), os.O_RDONLY | os.O_NONBLOCK)
            try:
                return map_file(descriptor, start, size).data
            finally:
                os.close(descriptor)
        except CorruptDataError:
            raise self.damaged(block, "the file is cut short") from None
        except FileNotFoundError:
            raise catalog.missing(self.store, name) from None
        except StorageError:
            raise
        except OSError as error:
            failure = AccessError if isinstance(error, PermissionError) else StorageError
            raise failure(f"Could not read {self.store.show(name)}: {error.strerror}.") from error

    def _check_lengths(self, mapped: list[int]) -> None:
        """Refuse maps of a file that has since been cut short: touching them would kill the process."""
        chunks = self.contents.chunk_starts.searchsorted(np.array(mapped, np.int64), "right") - 1
        for chunk, last in dict(zip(chunks.tolist(), mapped)).items():
            size = end = self.contents.place_of(last)[1] + int(self.contents.blocks["size"][last])
            with contextlib.suppress(OSError):  # the map of a deleted file stays whole
                size = os.stat(self.store.path(chunk_path(self.contents.chunk_name(chunk)))).st_size
            if size < end:
                raise self.damaged(last, "the file is cut short")


def _ask_for(block: OpenBlock, keys: Sequence[Key]) -> None:
    """Have the kernel read these columns ahead, so that a cold disk is not read a page at a time."""
    wanted = [block.segments[key] for key in keys if key in block.segments]
    for segment in wanted:
        owner, offset = block.stored[segment.key]
        if isinstance(owner, mmap.mmap) and segment.size >= _SMALLEST_MAP:
            start = offset - offset % mmap.PAGESIZE
            owner.madvise(mmap.MADV_WILLNEED, start, offset + segment.size - start)
