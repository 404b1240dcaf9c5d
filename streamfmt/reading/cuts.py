"""Finds, within one block, the frames that hold some rows of a column."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt.format.blocks import Numbers, Segment
from streamfmt.format.columns import width_of
from streamfmt.format.compress import NARROW_BYTES
from streamfmt.format.frames import RAW, START, STORED, Decoder
from streamfmt.format.rows import Key
from streamfmt.format.types import MISSING, ValueType
from streamfmt.reading.blocks import OpenBlock, Stretch, Table

Ints = NDArray[np.int64]

# The format lets a writer cut frames anywhere. Large ones are decoded once, not once for each row.
_MOST_SURPLUS_BYTES = 16 << 10


class Choice(NamedTuple):
    """The rows that are wanted of a block. Packing wants `length` elements from `first`, which may run on
    into later rows of the same dtype.
    """

    items: Ints  # which of the read's items each row belongs to
    rows: Ints
    first: Ints | None = None
    length: Ints | None = None


class Spread(NamedTuple):
    """For values that are not one frame each: how many frames, and where in them the value lies."""

    counts: Ints
    skips: Ints
    lengths: Ints


class Cut(NamedTuple):
    """Where some values of one segment lie."""

    block: OpenBlock
    data: Stretch
    checked: bool
    decoder: Decoder | None
    frames: Table
    spread: Spread | None
    types: list[ValueType]
    tags: Numbers | None  # None if there is one type


def take_fixed(block: OpenBlock, key: Key, kind: ValueType, rows: Ints) -> NDArray[Any]:
    """Return [rows, width]: the bytes of a narrow column whose values all have one type and shape."""
    segment, width = block.segments.get(key), width_of(kind)
    if segment is None or segment.raw_size != width * block.rows or segment.types[0][:2] != kind[:2]:
        raise block.damaged(f"the column {key!r} is not what the index says")
    owner, offset = block.content(segment)
    return np.ndarray((block.rows, width), np.uint8, owner, offset).take(rows, 0)


def cut(block: OpenBlock, key: Key, choice: Choice) -> Cut:
    """Return where the chosen values lie. What must be downloaded for them is downloaded now."""
    segment, rows = block.segments.get(key), choice.rows
    if segment is None:
        return Cut(
            block, Stretch(b"", 0), True, None, np.zeros((len(rows), 4), np.uint32), None, [MISSING], None
        )
    tags = segment.tags[rows] if len(segment.types) > 1 else None
    spread = None
    if segment.frame_per_value and choice.first is None:
        table = segment.frames.take(rows, 0)
    else:
        starts, lengths = _byte_ranges(segment, choice)
        covered = None if _is_decoded_whole(block, segment, choice) else _cover(segment, starts, lengths)
        if covered is None:
            table = np.zeros((len(rows), 4), np.uint32)
            table[:, START], table[:, STORED], table[:, RAW] = starts, lengths, lengths
            return Cut(block, block.content(segment), True, None, table, None, segment.types, tags)
        table, spread = covered
    decoder = block.source.decoder(block.number, segment.coding)
    if stored := block.lasting(key):
        return Cut(block, stored, False, decoder, table, spread, segment.types, tags)
    copy = Stretch(b"".join(block.checked_frames(segment, table)), 0)
    table[:, START] = np.cumsum(table[:, STORED]) - table[:, STORED]
    return Cut(block, copy, True, decoder, table, spread, segment.types, tags)


def ranges(starts: Ints, counts: Ints) -> Ints:
    """Return the runs of integers [start, start + count), joined."""
    ends = np.cumsum(counts)
    joined: Ints = np.repeat(starts - ends + counts, counts) + np.arange(ends[-1] if len(ends) else 0)
    return joined


def _byte_ranges(segment: Segment, choice: Choice) -> tuple[Ints, Ints]:
    starts = segment.value_starts[choice.rows].astype(np.int64)
    lengths = segment.lengths[choice.rows].astype(np.int64)
    if choice.first is None or choice.length is None:
        return starts, lengths
    itemsizes = segment.itemsizes[choice.rows]
    return starts + choice.first * itemsizes, choice.length * itemsizes


def _is_decoded_whole(block: OpenBlock, segment: Segment, choice: Choice) -> bool:
    """Tell whether so many values share each frame that one decoding should serve them all."""
    narrow = segment.raw_size < NARROW_BYTES * block.rows and 2 * len(segment.frames) <= block.rows
    return len(segment.frames) == 1 or (narrow and choice.first is None)


def _cover(segment: Segment, starts: Ints, lengths: Ints) -> tuple[Table, Spread] | None:
    """Return the frames that each range of bytes touches, in turn, unless they hold far more than that."""
    edges = segment.frame_starts
    first = edges.searchsorted(starts.astype(np.uint32), "right") - 1
    counts = np.where(lengths, edges.searchsorted((starts + lengths).astype(np.uint32)) - first, 0)
    table = segment.frames.take(ranges(first, counts), 0)
    if table[:, RAW].sum(dtype=np.int64) > lengths.sum() + _MOST_SURPLUS_BYTES * len(lengths):
        return None
    return table, Spread(counts, starts - edges[first], lengths)
