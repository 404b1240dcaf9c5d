"""The first step of a read: from rows to blocks, values, frames and byte ranges. It does no I/O."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import ColumnError
from streamfmt.format.blocks import Segment
from streamfmt.format.compress import NARROW_BYTES
from streamfmt.format.contents import Contents
from streamfmt.format.frames import START, STORED
from streamfmt.format.rows import Key
from streamfmt.order.permutation import Ints, ranges
from streamfmt.reading.blocks import LARGE_FRAME_BYTES, Block, FrameTable, Projection, index_mismatch
from streamfmt.reading.forecast import Forecast

#: From this many ranges in one block, it is cheaper to download the bytes between them too, if the ranges are
#: small or a caller is waiting.
MANY_RANGES = 16


class BlockRequest(NamedTuple):
    """What a fetch wants of one block: some rows, or some runs of the elements of its documents."""

    number: int
    #: Which of the fetch's items these are.
    items: Ints
    #: [items]: a row. Or [items, 3]: a row, and the start and the end of a run, counted from that row.
    wanted: Ints
    #: As in `Forecast`.
    whole: bool
    until: float
    again: float


class Values(NamedTuple):
    """The values that a request wants of each column: whole rows, or `length` elements from `first`."""

    items: Ints
    rows: Ints
    first: Ints | None = None
    length: Ints | None = None
    #: For runs of elements: the items, where the block's documents start, and each item's start and end.
    runs: tuple[Ints, NDArray[np.uint32], Ints, Ints] | None = None


class ByteRange(NamedTuple):
    """Bytes of a block that one request downloads, and the frames in them that are wanted."""

    start: int
    size: int
    frames: FrameTable


class DownloadBytes(NamedTuple):
    """Estimates of the bytes that reading some blocks downloads, with one entry for each block."""

    #: For any row at all: the header, and the narrow columns, whose values share their frames.
    first: NDArray[np.float64]
    #: For all the rows besides, if they are read by range.
    by_range: NDArray[np.float64]
    #: In all, if the block is read whole.
    whole: NDArray[np.float64]
    #: What the whole block then takes in the cache. Another format's data is kept there decoded.
    kept: NDArray[np.float64]


def by_block(blocks: Ints, wanted: Ints, forecast: Forecast | None) -> list[BlockRequest]:
    """Return one request for each block that some items lie in, in stored order."""
    if len(blocks) == 1 and forecast is None:  # as for ds[i], where the arrays below would take longest
        return [BlockRequest(blocks.item(), np.zeros(1, np.int64), wanted, False, 0, 0)]
    relative = blocks - blocks.min()
    order = relative.astype(np.min_scalar_type(relative.max())).argsort(
        kind="stable"
    )  # narrow ints sort fastest
    blocks, wanted = blocks[order], wanted[order]
    firsts = np.flatnonzero(np.diff(blocks, prepend=-1))
    parts = list(itertools.starmap(slice, itertools.pairwise([*firsts.tolist(), len(order)])))
    hints: Any = [itertools.repeat(False), itertools.repeat(0), itertools.repeat(0)]
    if forecast is not None:
        row_is_whole = forecast.whole[order]
        whole = np.logical_or.reduceat(row_is_whole, firsts)
        # A block takes the times of its last row that wants it whole, or of its last row if none does. Adding
        # len(order) makes the rows that want it whole win the maximum.
        last = np.maximum.reduceat(np.arange(len(order)) + len(order) * row_is_whole, firsts) % len(order)
        hints = [whole.tolist(), forecast.until[order[last]].tolist(), forecast.again[order[last]].tolist()]
    items, wants = map(order.__getitem__, parts), map(wanted.__getitem__, parts)
    return list(map(BlockRequest, blocks[firsts].tolist(), items, wants, *hints))


def values_of(contents: Contents, block: Block, request: BlockRequest, keys: Sequence[Key]) -> Values:
    """Return the values that hold what a request wants."""
    if request.wanted.ndim == 1:
        return Values(request.items, request.wanted)
    segments = parallel_segments(contents, block, keys)
    edges = segments[0].element_starts
    low, high = request.wanted[:, 1:].T + edges[request.wanted[:, 0]]
    wanted = (request.items, edges, low, high)
    # Documents of one type lie end to end, so a run of them is read as if its first one went on.
    varied = [segment.tags for segment in segments if len(segment.types) > 1]
    if not varied:
        return Values(request.items, np.zeros_like(low), low, high - low, wanted)
    filled = np.flatnonzero(np.diff(edges))
    changes = np.any([tags[filled[1:]] != tags[filled[:-1]] for tags in varied], axis=0)
    run_starts = filled[np.concatenate([[True], changes])]
    edges = np.append(edges[run_starts], edges[-1])
    first, counts = _touched(edges, low, high)
    runs = ranges(first, counts)
    begins: Ints = np.maximum(low.repeat(counts), edges[runs])
    ends = np.minimum(high.repeat(counts), edges[runs + 1])
    return Values(request.items.repeat(counts), run_starts[runs], begins - edges[runs], ends - begins, wanted)


def documents_of(items: Ints, edges: NDArray[np.uint32], low: Ints, high: Ints) -> tuple[NDArray[Any], ...]:
    """Return the items of `Values.runs`, how many documents each touches, and their lengths within it."""
    first, counts = _touched(edges, low, high)
    lengths, ends = np.diff(edges)[ranges(first, counts)], counts.cumsum()
    lengths[ends - counts] -= (low - edges[first]).astype(np.uint32)
    lengths[ends - 1] -= (edges[first + counts] - high).astype(np.uint32)
    return items, counts, lengths


def parallel_segments(contents: Contents, block: Block, keys: Sequence[Key]) -> list[Segment]:
    """Return a block's segments of some columns, if all have the same number of elements in each row."""
    segments: list[Segment] = []
    for key in keys:
        segment = block.segments.get(key)
        if segment is None or segment.element_starts[-1] != contents.elements[key][block.number]:
            raise index_mismatch(key)
        if segments and (unequal := segment.element_starts != segments[0].element_starts).any():
            index = contents.blocks["rows"][: block.number].sum(dtype=np.int64) + unequal.argmax() - 1
            raise UnequalLengthsError(key, f"sample {index}")
        segments.append(segment)
    return segments


class UnequalLengthsError(ColumnError):
    """A column's lengths differ from the first column's. The arguments are its key, and the sample."""


def is_narrow(segment: Segment, values: Values) -> bool:
    """Tell whether so many values share each frame that one decoding should serve them all."""
    rows = len(segment.lengths)
    small = segment.raw_size < NARROW_BYTES * rows and 2 * len(segment.raw_sizes) <= rows
    return small and values.first is None


def value_bytes(segment: Segment, values: Values) -> tuple[Ints, Ints]:
    """Return where each value starts in the segment's uncompressed stream, and its length."""
    starts = segment.value_starts[values.rows].astype(np.int64)
    if values.first is None or values.length is None:
        return starts, segment.lengths[values.rows].astype(np.int64)
    itemsizes = segment.itemsizes[values.rows]
    return starts + values.first * itemsizes, values.length * itemsizes


def covering_frames(segment: Segment, starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """Return the frames that some runs of bytes touch, each once, and where the runs start in just those."""
    edges = segment.frame_starts
    first, counts = _touched(edges, starts, starts + lengths)
    touched = np.zeros(len(edges), bool)
    touched[ranges(first, counts)] = True
    numbers = np.flatnonzero(touched)
    kept = np.concatenate([[0], segment.raw_sizes[numbers].cumsum(dtype=np.int64)])
    return numbers, kept[numbers.searchsorted(first)] + starts - edges[first]


def wanted_frames(block: Block, values: Values) -> FrameTable:
    """Return the frames that must be at hand to copy these values out of a block."""
    tables = [] if block.decoded else [run.table for run in block.fixed_frames.values()]
    for segment in block.segments.values():
        if not is_narrow(segment, values):
            tables.append(segment.frames[covering_frames(segment, *value_bytes(segment, values))[0]])
        elif not block.decoded:
            tables.append(segment.frames)
    return np.concatenate([np.zeros((0, 4), np.uint32), *tables])


def byte_ranges(table: FrameTable, gap: float = 0, *, blocking: bool = False) -> list[ByteRange]:
    """Return the ranges that hold some frames. Frames up to `gap` bytes apart share a range.

    Many ranges become one if they are small, or if the read is `blocking`, so that a caller waits for it.
    """
    table = table[table[:, STORED] > 0]
    if not len(table):
        return []
    table = table[table[:, START].argsort()]
    starts = table[:, START].astype(np.int64)
    ends = starts + table[:, STORED]
    cuts = (np.flatnonzero(starts[1:] - ends[:-1] > gap) + 1).tolist()
    small = 4 * np.median(table[:, STORED]) < LARGE_FRAME_BYTES and len(table) < 4 * len(cuts)
    if len(cuts) >= MANY_RANGES and (blocking or small):
        cuts = []
    return _ranges_between(table, cuts)


def frame_ranges(table: FrameTable) -> list[ByteRange]:
    """Return the ranges for neighbouring frames of a file.

    Each large frame has its own, so that the cache knows it again whichever others it is next read with.
    """
    return _ranges_between(table, (np.flatnonzero(table[:-1, STORED] >= LARGE_FRAME_BYTES) + 1).tolist())


def stored_share(contents: Contents, keys: Sequence[Key]) -> float:
    """Return the part of the stored bytes that some columns hold."""
    stored = sum(column.stored_bytes for column in contents.columns.values())
    return sum(contents.columns[key].stored_bytes for key in keys) / stored if stored else 1.0


def is_selective(contents: Contents, keys: Sequence[Key]) -> bool:
    """Tell whether to download only these columns and not whole blocks: that must save half the bytes."""
    return stored_share(contents, keys) < 0.5


def download_bytes(contents: Contents, projection: Projection, blocks: Ints, *, rows: bool) -> DownloadBytes:
    """Return about what the plans for whole `rows` of these blocks, or for runs of elements, download."""
    records, columns = contents.blocks[blocks], contents.columns
    headers = records["header_size"].astype(float)
    bodies = records["size"] - headers
    share = stored_share(contents, projection.keys)
    narrow = [key for key in projection.keys if columns[key].raw_bytes < NARROW_BYTES * columns[key].count]
    shared = stored_share(contents, narrow) if rows else 0.0
    whole = headers + bodies * (share if is_selective(contents, projection.keys) else 1)
    return DownloadBytes(headers + bodies * shared, bodies * (share - shared), whole, whole)


def _ranges_between(table: FrameTable, cuts: list[int]) -> list[ByteRange]:
    starts = table[:, START].astype(np.int64)
    ends = starts + table[:, STORED]
    return [
        ByteRange(int(starts[first]), int(ends[last - 1] - starts[first]), table[first:last])
        for first, last in itertools.pairwise([0, *cuts, len(table)])
    ]


def _touched(edges: NDArray[np.uint32], low: Ints, high: Ints) -> tuple[Ints, Ints]:
    """Return the first of the intervals between `edges` that each run reaches into, and how many."""
    first = edges.searchsorted(low.astype(np.uint32), "right") - 1
    return first, np.where(high > low, edges.searchsorted(high.astype(np.uint32)) - first, 0)
