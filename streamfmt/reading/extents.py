"""Runs of a chunk's bytes: where they lie, how they are checked, and how they are downloaded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from streamfmt import catalog
from streamfmt.cache.cache import Wanted
from streamfmt.errors import NotFoundError
from streamfmt.format.blocks import Segment
from streamfmt.format.contents import chunk_path
from streamfmt.format.frames import START, STORED
from streamfmt.reading.blocks import OpenBlock, Table
from streamfmt.reading.source import Source
from streamfmt.storage.store import Store

_MOST_IN_A_REQUEST = 64


class Extent(NamedTuple):
    """Bytes of a chunk, and their check."""

    chunk: str
    start: int
    size: int
    check: Callable[[Any], object]

    @classmethod
    def of_block(cls, source: Source, number: int) -> Extent:
        """Return all of a block."""
        contents = source.contents
        chunk, start = contents.place_of(number)
        check = functools.partial(source.check_block, number)
        return cls(contents.chunk_name(chunk), start, int(contents.blocks["size"][number]), check)

    @classmethod
    def of_header(cls, source: Source, number: int) -> Extent:
        """Return a block's header."""
        size = int(source.contents.blocks["header_size"][number])
        check = functools.partial(source.check_header, number)
        return cls.of_block(source, number)._replace(size=size, check=check)

    @classmethod
    def of_frames(cls, block: OpenBlock, segment: Segment, table: Table) -> Extent:
        """Return the bytes from the first of these frames to the last. Only these frames are checked."""
        chunk, start, _, _ = cls.of_block(block.source, block.number)
        first, end = (int(table[0, START]), int(table[-1, [START, STORED]].sum())) if len(table) else (0, 0)
        check = functools.partial(block.check, table=table, start=first)
        return cls(chunk, start + segment.start + first, end - first, check)

    def wanted(self, times: Sequence[float] = ()) -> Wanted:
        """Return its entry in the cache."""
        # A chunk's name is its content's hash, so an overwritten dataset cannot meet stale entries.
        return Wanted(f"{self.chunk}-{self.start:x}-{self.size:x}", self.size, *times)


def join(extents: Sequence[Extent], most_bytes: float) -> list[slice]:
    """Return the runs of extents that touch, and that one request of that size can fetch."""
    starts, end, size = [0], None, 0
    for place, extent in enumerate(extents):
        size += extent.size
        full = size > most_bytes or place - starts[-1] == _MOST_IN_A_REQUEST
        if place and (full or end != (extent.chunk, extent.start)):
            starts.append(place)
            size = extent.size
        end = (extent.chunk, extent.start + extent.size)
    return list(map(slice, starts, [*starts[1:], len(extents)])) if extents else []


def download(store: Store, extents: Sequence[Extent]) -> list[memoryview]:
    """Return the extents, checked. Those that touch share a request."""
    return [data for run in join(extents, float("inf")) for data in _request(store, extents[run])]


def _request(store: Store, run: Sequence[Extent]) -> list[memoryview]:
    name, start = chunk_path(run[0].chunk), run[0].start

    def split(data: bytes) -> list[memoryview]:
        return [memoryview(data)[extent.start - start :][: extent.size] for extent in run]

    def check(data: bytes) -> None:
        for extent, own in zip(run, split(data)):
            extent.check(own)

    try:
        return split(store.read(name, start, run[-1].start + run[-1].size, check=check))
    except NotFoundError:
        raise catalog.missing(store, name) from None
