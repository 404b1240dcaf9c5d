"""A page: some decoded rows of a shard, laid out by column so that any of them is quickly copied out."""

from __future__ import annotations

import itertools
import mmap
from typing import Any, NamedTuple

import msgpack
import numpy as np
from numpy.typing import NDArray

from streamfmt.format import frames
from streamfmt.format.compress import NARROW_BYTES
from streamfmt.format.frames import Data
from streamfmt.format.raw import RawBlock, RawSegment
from streamfmt.format.rows import Key
from streamfmt.format.types import MISSING, ValueType
from streamfmt.order.permutation import Ints
from streamfmt.reading import Column

#: A part of each page's name in the cache. Raise it when the layout changes, or what a decoder gives.
LAYOUT_VERSION = 1

#: Stands for a value that cannot be decoded, so that only a read of its row fails. Its bytes say why.
UNREADABLE = ValueType("unreadable")

#: Stands for bytes that stay in the shard's own file: it holds where they start and end, in 8 bytes each.
#: Either all of a shard's values in a column have this type, or none.
IN_FILE = ValueType("in file")


class _Segment(NamedTuple):
    types: list[ValueType]
    tags: NDArray[Any] | None
    #: Where its values start in the page.
    start: int
    #: [rows + 1], counted from `start`, or None if each value has `width` bytes.
    edges: Ints | None
    width: int


_MISSING = _Segment([MISSING], None, 0, None, 0)


def pack_page(first: int, block: RawBlock) -> bytes:
    """Return the page of a shard's rows from `first` on: a header, and each column's edges, tags and data."""
    entries, parts, size = [], list[Data](), 0
    for key, segment in block.segments.items():
        shortest, longest = segment.length_range
        edges = b"" if shortest == longest else np.append(0, segment.lengths.cumsum()).astype("<i8").tobytes()
        tags = b"" if len(segment.types) == 1 else segment.tags.astype("<u4").tobytes()
        entries.append([key, segment.types, size, len(edges), len(tags), longest])
        used = len(edges) + len(tags) + segment.size
        parts += [edges, tags, *segment.parts, bytes(-used % 8)]
        size += used + -used % 8
    header = msgpack.packb([first, block.rows, entries], unicode_errors="surrogatepass")
    return b"".join([len(header).to_bytes(8, "little"), header, bytes(-len(header) % 8), *parts])


class Page:
    """The rows `first` to `stop` of a shard, in memory or mapped from the cache."""

    def __init__(self, content: mmap.mmap | bytes) -> None:
        """`content` is what `pack_page` returned, and the cache has checked it."""
        self._content, self.size = content, len(content)
        self.in_memory = isinstance(content, bytes)
        #: Whether the parts of a map that were touched may stay in the process's resident memory.
        self.resident = False
        size = int.from_bytes(content[:8], "little")
        self.first, rows, entries = msgpack.unpackb(
            content[8 : 8 + size], use_list=False, unicode_errors="surrogatepass"
        )
        self.stop = self.first + rows
        self._segments = {}
        for key, types, start, edge_bytes, tag_bytes, width in entries:
            start += 8 + size + -size % 8
            edges = np.frombuffer(content, "<i8", rows + 1, start) if edge_bytes else None
            tags = np.frombuffer(content, "<u4", rows, start + edge_bytes) if tag_bytes else None
            kinds = list(itertools.starmap(ValueType, types))
            self._segments[key] = _Segment(kinds, tags, start + edge_bytes + tag_bytes, edges, width)

    def take(self, rows: Ints, keys: list[Key]) -> dict[Key, Column]:
        """Return a copy of some of the shard's rows."""
        rows = rows - self.first
        columns = {key: self._take(self._segments.get(key, _MISSING), rows) for key in keys}
        self.release()
        return columns

    def describe(self, key: Key) -> RawSegment:
        """Return the types and the lengths of all of a column's values, without their bytes."""
        types, tags, start, edges, width = self._segments.get(key, _MISSING)
        lengths = np.full(self.stop - self.first, width) if edges is None else np.diff(edges)
        if types == [IN_FILE]:
            starts, ends = file_ranges(self._content[start : start + width * len(lengths)])
            types, lengths = [ValueType("bytes")], ends - starts
        return RawSegment(
            types, np.zeros_like(lengths) if tags is None else tags.astype(np.int64), lengths, ()
        )

    def release(self) -> None:
        """Let the system take back a map's memory, unless it is `resident`. It is read in again when used."""
        if isinstance(self._content, mmap.mmap) and not self.resident:
            self._content.madvise(mmap.MADV_DONTNEED)

    def _take(self, segment: _Segment, rows: Ints) -> Column:
        types, tags, start, edges, width = segment
        if edges is None:
            lengths = np.full(len(rows), width)
            if tags is None and 0 < width < NARROW_BYTES and types[0].dtype is not None:
                matrix = np.ndarray((self.stop - self.first, width), np.uint8, self._content, start)
                return Column(matrix.take(rows, 0), lengths, types)
            starts = rows * width
        else:
            starts = edges[rows]
            lengths = edges[rows + 1] - starts
        data = frames.slices(itertools.repeat(self._content), starts + start, lengths)
        return Column(data, lengths, types, None if tags is None else tags[rows])


def file_ranges(data: bytes) -> Ints:
    """Return [2, values]: the starts and the ends that some joined values of the type IN_FILE hold."""
    return np.frombuffer(data, "<i8").reshape(-1, 2).T


def unreadable(reason: object) -> tuple[ValueType, bytes]:
    """Return the type and the bytes that stand for a value that cannot be decoded."""
    return UNREADABLE, str(reason).removesuffix(".").encode(errors="replace")
