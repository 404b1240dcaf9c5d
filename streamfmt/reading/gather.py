"""The third step of a read: copies frames out of many blocks, and decompresses them into columns."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import CorruptDataError
from streamfmt.format import frames
from streamfmt.format.compress import NARROW_BYTES
from streamfmt.format.frames import CHECKSUM, RAW, START, STORED, Data, Decompressor
from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType
from streamfmt.order.permutation import Ints, ranges
from streamfmt.reading.blocks import LARGE_FRAME_BYTES, FrameTable
from streamfmt.reading.buffers import Buffer, Buffers, Bytes
from streamfmt.reading.column import Column
from streamfmt.reading.plan import Values, documents_of
from streamfmt.reading.source import BlockSource


class ColumnPiece(NamedTuple):
    """The wanted values of one column of one block."""

    types: list[ValueType]
    tags: NDArray[Any] | None  # None if there is one type
    buffer: Buffer
    #: Where the buffer starts, as the table counts.
    origin: int
    #: One frame for each value, unless there are `byte_runs`.
    table: FrameTable
    decoder: Decompressor | None = None
    #: For values that share frames or span several: their starts in the frames' content, and their lengths.
    byte_runs: tuple[Ints, Ints] | None = None
    #: Whether the frames have yet to be checked, which is then done as they are gathered.
    unchecked: bool = False


class FetchedRows:
    """The items of a fetch, from all their blocks. An item is one value, or a few runs of elements."""

    def __init__(
        self,
        source: BlockSource,
        count: int,
        blocks: Sequence[int],
        values: Sequence[Values],
        fixed: Sequence[list[Bytes]],
        pieces: Sequence[list[ColumnPiece]],
    ) -> None:
        """`blocks`, `values`, `fixed` and `pieces` each have one entry for each block."""
        self._source, self._blocks, self._values = source, blocks, values
        items = np.concatenate([part.items for part in values])
        self._firsts: Ints | None = None  # [items + 1], into the values, unless each item is one
        if len(items) == count:
            order = np.empty_like(items)
            order[items] = np.arange(count)
        else:
            order = items.argsort(kind="stable")
            self._firsts = items[order].searchsorted(np.arange(count + 1))
        self._order = order  # where each value stands in the blocks' values, taken one after another
        self._fixed = [np.concatenate(arrays, axis=1) for arrays in zip(*fixed)]
        self._columns = {
            key: _ColumnFrames(part, order) for key, part in zip(source.projection.variable, zip(*pieces))
        }
        sizes = sum((column.sizes for column in self._columns.values()), np.zeros(len(order), np.int64))
        self.sizes: Ints = sizes if self._firsts is None else np.add.reduceat(sizes, self._firsts[:-1])
        self.sizes += sum(array[:, 0].size for array in self._fixed)

    def documents(self) -> tuple[Ints, NDArray[Any]]:
        """For runs of elements, return how many documents each item touches, and their lengths within it."""
        found = [documents_of(*values.runs) for values in self._values if values.runs]
        items, counts, lengths = map(np.concatenate, zip(*found))
        order = items.argsort()
        return counts[order], lengths[ranges((counts.cumsum() - counts)[order], counts[order])]

    def gather(self, start: int, stop: int) -> dict[Key, Column]:
        """Return the columns of some items. Any thread may call it."""
        projection = self._source.projection
        columns: dict[Key, Any] = dict.fromkeys(projection.keys)
        for group, array in zip(projection.fixed, self._fixed):
            lengths = np.full(stop - start, group.width)
            for (key, kind), data in zip(group.types.items(), array.take(self._order[start:stop], 1)):
                columns[key] = Column(data, lengths, [kind])
        if self._firsts is not None:
            start, stop = self._firsts[[start, stop]].tolist()
        for key, column in self._columns.items():
            columns[key] = self._gather(column, start, stop)
        return columns

    def _gather(self, column: _ColumnFrames, start: int, stop: int) -> Column:
        """Return some values of one column. If one is damaged, the error names its block."""
        try:
            return column.gather(slice(start, stop))
        except CorruptDataError as error:
            if stop - start > 1:  # one at a time, to name the block
                for value in range(start, stop):
                    self._gather(column, value, value + 1)
            ends = np.cumsum([len(values.items) for values in self._values])
            raise self._source.damaged(
                self._blocks[ends.searchsorted(self._order[start], "right")], error
            ) from error


class _ColumnFrames:
    """One column's pieces, joined: a table of all their frames, and which of those hold each value."""

    def __init__(self, pieces: Sequence[ColumnPiece], order: Ints) -> None:
        self._buffers = Buffers([piece.buffer for piece in pieces])
        self._origins = np.array([piece.origin for piece in pieces])
        self._unchecked = np.array([piece.unchecked for piece in pieces])
        self._decoders = list(dict.fromkeys(piece.decoder for piece in pieces))
        self._decoder_of = np.array([self._decoders.index(piece.decoder) for piece in pieces])
        # One entry a frame:
        self._table = np.concatenate([piece.table for piece in pieces])
        self._piece_of = np.arange(len(pieces)).repeat([len(piece.table) for piece in pieces])
        # One entry a value, in the order of delivery:
        self._types, self._tags = _join_types(pieces, order)
        self._first, self._starts = order, None
        if any(piece.byte_runs for piece in pieces):
            self._locate_values(pieces, order)
        else:
            self.sizes = self._lengths = self._table[:, RAW].astype(np.int64)[order]

    def gather(self, rows: slice) -> Column:
        """Return some values."""
        first, lengths = self._first[rows], self._lengths[rows]
        tags = None if self._tags is None else self._tags[rows]
        if self._starts is None:
            return Column(self._contents(first), lengths, self._types, tags)
        # Values that share a frame have it decompressed once.
        touched = np.sort(ranges(first, self._ends[rows] - first))
        numbers = touched[np.diff(touched, prepend=-1) > 0]
        contents = self._contents(numbers) if len(numbers) else []
        edges = np.concatenate([[0], self._table[numbers, RAW].cumsum(dtype=np.int64)])
        starts = edges[numbers.searchsorted(first)] + self._starts[rows]
        return Column(_values_in(contents, edges, starts, lengths), lengths, self._types, tags)

    def _locate_values(self, pieces: Sequence[ColumnPiece], order: Ints) -> None:
        """Note each value's length, its first frame and the end of its frames, and its start in the first."""
        edges = np.concatenate([[0], self._table[:, RAW].cumsum(dtype=np.int64)])
        firsts = np.cumsum([0, *(len(piece.table) for piece in pieces)]).tolist()
        byte_runs = [
            (edges[first] + piece.byte_runs[0], piece.byte_runs[1])
            if piece.byte_runs
            else (edges[first:last], piece.table[:, RAW])
            for piece, first, last in zip(pieces, firsts, firsts[1:])
        ]
        starts, lengths = (np.concatenate(arrays, dtype=np.int64) for arrays in zip(*byte_runs))
        first = (edges.searchsorted(starts, "right") - 1).clip(0, len(self._table))
        ends = np.where(lengths, edges.searchsorted(starts + lengths), first)
        self._first, self._ends, self._starts = first[order], ends[order], (starts - edges[first])[order]
        self._lengths, self.sizes = lengths[order], (edges[ends] - edges[first])[order]

    def _contents(self, numbers: Ints) -> Sequence[Any] | Bytes:
        """Return what some frames hold, with one call of zstd for each dictionary."""
        table, pieces = self._table.take(numbers, 0), self._piece_of[numbers]
        filled = table[:, RAW] > 0
        if len(self._decoders) == 1 and filled.all():
            return self._decode(self._decoders[0], table, pieces)
        contents = np.full(len(numbers), b"", object)
        for number, decoder in enumerate(self._decoders):
            if len(chosen := np.flatnonzero(filled & (self._decoder_of[pieces] == number))):
                contents[chosen] = np.fromiter(
                    self._decode(decoder, table[chosen], pieces[chosen]), object, len(chosen)
                )
        return list(contents)

    def _decode(self, decoder: Decompressor | None, table: FrameTable, pieces: Ints) -> Sequence[Any] | Bytes:
        """Return the contents of some frames that share a decoder, and check those that are unchecked."""
        starts, sizes = table[:, START] - self._origins[pieces], table[:, STORED].astype(np.int64)
        unchecked = self._unchecked[pieces]
        # A few frames are not worth the arrays below, and a large one is best copied straight into its bytes.
        in_bulk = len(sizes) >= 128 and sizes.sum() < LARGE_FRAME_BYTES * len(sizes)
        if in_bulk and decoder:
            copied, places = self._buffers.padded(pieces, starts, sizes, frames.MAGIC_BYTES)
            if unchecked.any():
                _check_checksums(
                    frames.checksums(frames.slices(itertools.repeat(copied.data), places, sizes)),
                    table,
                    unchecked,
                )
            return decoder.decompress_within(copied, table[:, RAW], places, sizes)
        if in_bulk and sizes.min() == sizes.max():
            rows = self._buffers.rows(pieces, starts, int(sizes[0]))
            if unchecked.any():
                _check_checksums(frames.checksums(rows), table, unchecked)
            return rows
        if in_bulk and sizes.sum() < NARROW_BYTES * len(sizes):
            # Each of many tiny slices would miss the processor's cache. NumPy's misses overlap.
            copied, places = self._buffers.padded(pieces, starts, sizes, 0)
            runs: Iterable[Data] = frames.slices(itertools.repeat(copied.tobytes()), places, sizes)
        else:
            runs = self._buffers.slices(pieces, starts, sizes)
        if unchecked.any():
            runs, hashed = itertools.tee(runs)  # each is hashed as it is read, from the processor's cache
            _check_checksums(frames.checksums(hashed), table, unchecked)
        found = list(runs)
        return decoder.decompress(found, table[:, RAW]) if decoder else found


def _values_in(contents: Sequence[Any] | Bytes, edges: Ints, starts: Ints, lengths: Ints) -> list[Any]:
    """Return runs of the bytes of some frames, which lie between `edges` if they are put end to end."""
    if edges[-1] >= LARGE_FRAME_BYTES * len(contents):
        bounds = np.stack([starts, starts + lengths], axis=1) * (lengths > 0)[:, None]
        spans = edges.searchsorted(bounds)
        if (edges[spans] == bounds).all():  # each value is whole frames, which go straight into its bytes
            return [b"".join([contents[frame] for frame in range(*span)]) for span in spans.tolist()]
    return frames.slices(itertools.repeat(frames.join(contents).data), starts, lengths)


def _check_checksums(checksums: NDArray[np.uint32], table: FrameTable, unchecked: NDArray[np.bool_]) -> None:
    if (unchecked & (checksums != table[:, CHECKSUM])).any():
        raise CorruptDataError("checksum mismatch")


def _join_types(pieces: Sequence[ColumnPiece], order: Ints) -> tuple[list[ValueType], Ints | None]:
    """Return the types of all the pieces, and each value's place among them, or None if there is one type."""
    tag_of = {
        kind: tag for tag, kind in enumerate(dict.fromkeys(kind for each in pieces for kind in each.types))
    }
    if len(tag_of) == 1:
        return list(tag_of), None
    tags = []
    for piece in pieces:
        joined_tags = np.array([tag_of[kind] for kind in piece.types])
        count = len(piece.byte_runs[1] if piece.byte_runs else piece.table)
        tags.append(joined_tags.repeat(count) if piece.tags is None else joined_tags[piece.tags])
    return list(tag_of), np.concatenate(tags)[order]
