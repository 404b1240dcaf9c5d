"""Finds, within one block, the frames that hold some rows of a column."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt.format.blocks import Numbers, Segment
from streamfmt.format.columns import width_of
from streamfmt.format.frames import RAW, START, STORED, Decoder
from streamfmt.format.rows import Key
from streamfmt.format.types import MISSING, ValueType
from streamfmt.reading.blocks import OpenBlock, Table

Ints = NDArray[np.int64]


class Choice(NamedTuple):
    """The rows that are wanted of a block. Packing wants only `length` elements of each, from `first`."""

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
    data: memoryview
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
    return block.content(segment).reshape(block.rows, width).take(rows, 0)


def cut(block: OpenBlock, key: Key, choice: Choice) -> Cut:
    """Return where the chosen values lie. What must be downloaded for them is downloaded now."""
    segment, rows = block.segments.get(key), choice.rows
    if segment is None:
        return Cut(
            block, memoryview(b""), True, None, np.zeros((len(rows), 4), np.uint32), None, [MISSING], None
        )
    tags = segment.tags[rows] if len(segment.types) > 1 else None
    spread = None
    if segment.frame_per_value and choice.first is None:
        table = segment.frames.take(rows, 0)
    else:
        starts, lengths = _byte_ranges(segment, choice)
        if _is_decoded_whole(block, segment, choice):
            table = np.zeros((len(rows), 4), np.uint32)
            table[:, START], table[:, STORED], table[:, RAW] = starts, lengths, lengths
            return Cut(block, block.content(segment).data, True, None, table, None, segment.types, tags)
        table, spread = _cover(segment, starts, lengths)
    decoder = block.source.decoder(block.number, segment.coding)
    data = None if block.spilled else block.stored.get(key)
    if data is not None:
        return Cut(block, data, False, decoder, table, spread, segment.types, tags)
    copy = memoryview(b"".join(block.checked_frames(segment, table)))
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
    if 2 * len(segment.frames) > block.rows:
        return False
    return choice.first is None or len(segment.frames) == 1


def _cover(segment: Segment, starts: Ints, lengths: Ints) -> tuple[Table, Spread]:
    """Return the frames that each range of bytes touches, one range after another."""
    edges = segment.frame_starts
    first = edges.searchsorted(starts.astype(np.uint32), "right") - 1
    counts = np.where(lengths, edges.searchsorted((starts + lengths).astype(np.uint32)) - first, 0)
    return segment.frames.take(ranges(first, counts), 0), Spread(counts, starts - edges[first], lengths)
