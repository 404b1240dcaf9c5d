"""Opens the blocks of a dataset on a local disk, in place."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from streamfmt import catalog
from streamfmt.errors import AccessError, CorruptDataError, StorageError
from streamfmt.format.contents import chunk_path
from streamfmt.format.rows import Key
from streamfmt.format.types import MISSING
from streamfmt.reading.blocks import OpenBlock
from streamfmt.reading.source import Pending, Request, Source, T
from streamfmt.storage.files import OpenFile
from streamfmt.storage.maps import map_file

# A smaller block is copied: a map would cost more, and a process may have only so many.
_SMALLEST_MAP = 128 << 10

# Values of these kinds are copied out of their block anyway. From this size on, that is faster by a read
# than from a map, since threads can do it side by side and no page needs mapping.
_FILE_KINDS = {"bytes", "image", MISSING.kind}
_SMALLEST_READ = 16 << 10
_MOSTLY = 0.9


class LocalSource(Source):
    """Maps each block from its chunk, or, where the samples are large files, reads them by position."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        columns = self.contents.columns.values()
        files = [c for c in columns if c.kinds <= _FILE_KINDS and c.stored_bytes >= _SMALLEST_READ * c.count]
        self.by_position = sum(c.stored_bytes for c in files) > _MOSTLY * sum(c.stored_bytes for c in columns)

    def visit(self, request: Request, work: Callable[[int, OpenBlock], T]) -> Pending[list[T]]:
        blocks = self._already_open(request)
        self._check_lengths([block.number for block in blocks if block and block.size >= _SMALLEST_MAP])
        results = []
        for place, (number, block) in enumerate(zip(request.blocks, blocks)):
            if block is None:
                block = self._load(number)
                if request.outlook is not None and request.outlook.home[place]:
                    _ask_for(block, request.keys)
            self._remember(block, request)
            results.append(work(place, block))
        return lambda: results

    def _load(self, number: int) -> OpenBlock:
        chunk, start = self.contents.place_of(number)
        _, size, header_size, _, _ = self.contents.blocks.item(number)
        if size < _SMALLEST_MAP:
            with self._reading(number, chunk) as name:
                data = memoryview(self.store.read(name, start, start + size))
        elif self.by_position and (file := self._file(number, chunk)):
            if file.size < start + size:
                raise self.damaged(number, "the file is cut short")
            block = OpenBlock(self, number, memoryview(file[start : start + header_size]))
            block.place(block.segments.values(), file, start)
            return block
        else:
            with self._reading(number, chunk) as name:
                descriptor = os.open(self.store.path(name), os.O_RDONLY | os.O_NONBLOCK)
                try:
                    data = map_file(descriptor, start, size).data
                finally:
                    os.close(descriptor)
        return OpenBlock(self, number, data)

    def _file(self, block: int, chunk: int) -> OpenFile | None:
        file = self._open.files.get(chunk)
        if file is None and OpenFile.may_open():
            with self._reading(block, chunk) as name:
                file = self._open.files[chunk] = OpenFile(self.store.path(name))
        return file

    @contextlib.contextmanager
    def _reading(self, block: int, chunk: int) -> Iterator[str]:
        """Give a chunk's name, and explain a failure to read it."""
        name = chunk_path(self.contents.chunk_name(chunk))
        try:
            yield name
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
        if isinstance(owner, OpenFile) and segment.size >= _SMALLEST_MAP:
            owner.will_need(offset, segment.size)
        elif isinstance(owner, mmap.mmap) and segment.size >= _SMALLEST_MAP:
            start = offset - offset % mmap.PAGESIZE
            owner.madvise(mmap.MADV_WILLNEED, start, offset + segment.size - start)
