"""Opens the blocks of a dataset on a local disk, in place."""

from __future__ import annotations

import contextlib
import itertools
import math
import mmap
import os
import weakref
from collections.abc import Generator
from typing import cast

import numpy as np

from streamfmt import catalog
from streamfmt.errors import AccessError, CorruptDataError, StorageError
from streamfmt.format.contents import chunk_path
from streamfmt.format.frames import Data
from streamfmt.reading.blocks import LARGE_FRAME_BYTES, Block, BlockBytes, FrameTable, header_is_intact
from streamfmt.reading.forecast import Forecast
from streamfmt.reading.plan import BlockRequest
from streamfmt.reading.source import BlockSource, OpenedBlock
from streamfmt.storage.files import OpenFile
from streamfmt.storage.maps import map_pages

# A smaller block is copied: a map would cost more, and a process may have only so many.
_SMALLEST_MAP = 128 << 10


class LocalSource(BlockSource):
    """Maps each block from its chunk. Large frames, and files that cannot be mapped, are read by position."""

    is_local = True

    def open(
        self, requests: list[BlockRequest], forecast: Forecast | None
    ) -> Generator[OpenedBlock, None, None]:
        blocks = self._state(forecast).blocks
        for chunk, in_chunk in itertools.groupby(requests, lambda each: self.contents.chunk_of(each.number)):
            wanted = list(in_chunk)
            self._check_length(max(request.number for request in wanted))
            file = None
            for request in wanted:
                if (block := blocks.get(request.number)) is None:
                    if file is None:
                        may_stay_open = chunk in self._files or OpenFile.may_open()
                        file = self._files.get(chunk) or self._open_file(chunk)
                    block = self._load(request, file, may_stay_open)
                self._keep(block, request, forecast, math.inf)
                yield OpenedBlock(request, block, cast(BlockBytes, block.data))

    def headers(self, numbers: list[int]) -> list[Block]:
        nothing = np.zeros(0, np.int64)
        requests = [BlockRequest(number, nothing, nothing, False, 0, 0) for number in numbers]
        return [opened.block for opened in self.open(requests, None)]

    def read_frames(self, block: Block, table: FrameTable) -> list[Data]:
        [block] = self.headers([block.number])  # which notices a file that has since been cut short
        try:
            return cast(BlockBytes, block.data).checked_frames(table)
        except CorruptDataError as error:
            raise self.damaged(block.number, error) from error

    def _reset(self) -> None:
        super()._reset()
        self._files: weakref.WeakValueDictionary[int, OpenFile] = weakref.WeakValueDictionary()  # by chunk

    def _load(self, request: BlockRequest, file: OpenFile, may_stay_open: bool) -> Block:
        """Return a block with its bytes: copied if it is small, and else mapped or left in its open file."""
        chunk, start = self.contents.place_of(request.number)
        _, size, header_size, _, _ = self.contents.blocks.item(request.number)
        head = file[start : start + (size if size < _SMALLEST_MAP else header_size)]
        if file.size < start + size:
            raise self.damaged(request.number, "the file is cut short")
        if not header_is_intact(self.contents, request.number, head):
            raise self.damaged(request.number, "checksum mismatch")
        block = self._parse(request.number, head[:header_size])
        if len(head) == size:
            block.data = BlockBytes([head], [0], whole=True)
            return block
        if request.whole:
            for segment in block.segments.values():
                if segment.size >= _SMALLEST_MAP:  # or else a cold disk would be read a page at a time
                    file.will_need(start + segment.start, segment.size)
        large = (
            each for each in block.segments.values() if each.size >= LARGE_FRAME_BYTES * len(each.raw_sizes)
        )
        if 2 * sum(segment.size for segment in large) < size or not may_stay_open:
            with contextlib.suppress(OSError):
                region = map_pages(file.descriptor, start, size)
                block.data = BlockBytes([region], [-(start % mmap.ALLOCATIONGRANULARITY)], whole=True)
        if block.data is None:
            block.data, self._files[chunk] = BlockBytes([file], [-start]), file
        return block

    def _open_file(self, chunk: int) -> OpenFile:
        name = chunk_path(self.contents.chunk_name(chunk))
        try:
            return OpenFile(self.store.path(name))
        except FileNotFoundError:
            raise catalog.missing(self.store, name) from None
        except OSError as error:
            failure = AccessError if isinstance(error, PermissionError) else StorageError
            raise failure(f"Could not read {self.store.show(name)}: {error.strerror}.") from error

    def _check_length(self, number: int) -> None:
        """Refuse a block whose file ends too soon: touching its map would kill the process."""
        chunk, start = self.contents.place_of(number)
        try:
            size = os.stat(self.store.path(chunk_path(self.contents.chunk_name(chunk)))).st_size
        except OSError:  # the map of a deleted file stays whole
            return
        if size < start + self.contents.blocks["size"].item(number):
            raise self.damaged(number, "the file is cut short")
