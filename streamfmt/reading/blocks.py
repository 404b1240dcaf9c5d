"""An open block: its parsed header, and whichever of its bytes are at hand."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import CorruptDataError
from streamfmt.format import frames
from streamfmt.format.blocks import Segment, parse_header
from streamfmt.format.frames import CHECKSUM, START, STORED, Data
from streamfmt.format.rows import Key

if TYPE_CHECKING:
    from streamfmt.reading.source import Source

Table = NDArray[np.uint32]  # [frames, 4]


class OpenBlock:
    """One block, kept open by whoever still has rows of it to decode."""

    def __init__(self, source: Source, number: int, data: memoryview) -> None:
        """`data` is the block's header, or all of the block."""
        record = source.contents.blocks[number]
        self.source = source
        self.number = number
        self.rows, self.size = int(record["rows"]), int(record["size"])
        source.check_header(number, data)
        try:
            self.segments = parse_header(data[: record["header_size"]], self.rows, self.size)
        except CorruptDataError as error:
            raise self.damaged(error) from error
        #: Whole segments as they are stored. Their frames are checked when they are used.
        self.stored: dict[Key, memoryview] = {}
        if len(data) == self.size:
            self.stored = {key: data[s.start : s.start + s.size] for key, s in self.segments.items()}
        #: The block fits neither the cache nor memory, so what is wanted of it must be copied out.
        self.spilled = False
        self._contents: dict[Key, NDArray[np.uint8]] = {}

    def damaged(self, fault: object) -> CorruptDataError:
        """Return the error that names this block."""
        return self.source.damaged(self.number, fault)

    def checked_frames(self, segment: Segment, table: Table) -> Sequence[Data]:
        """Return some frames of a segment, downloading them if need be."""
        data = self.stored.get(segment.key)
        if data is None:
            return self.source.fetch_frames(self, segment, table)
        return self.check(data, table)

    def check(self, data: Any, table: Table, offset: int = 0) -> list[memoryview]:
        """Return the frames within `data`, which starts `offset` bytes into their segment."""
        starts = table[:, START] - np.uint32(offset)
        found = frames.slices(itertools.repeat(memoryview(data)), starts, table[:, STORED])
        if not np.array_equal(frames.checksums(found), table[:, CHECKSUM]):
            raise self.damaged("checksum mismatch")
        return found

    def content(self, segment: Segment) -> NDArray[np.uint8]:
        """Return all of a narrow segment, uncompressed. It is decoded once."""
        content = self._contents.get(segment.key)
        if content is None:
            found = [frame for frame in self.checked_frames(segment, segment.frames) if len(frame)]
            decoder = self.source.decoder(self.number, segment.coding)
            if decoder is None and not self.spilled and segment.key in self.stored:
                content = np.frombuffer(self.stored[segment.key], np.uint8)
            else:
                try:
                    content = frames.join_into(found, decoder, segment.raw_size)
                except CorruptDataError as error:
                    raise self.damaged(error) from error
            self._contents[segment.key] = content
        return content
