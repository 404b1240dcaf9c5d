"""One column of many rows from many blocks: located once, then decoded a window at a time."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import CorruptDataError
from streamfmt.format import frames, values
from streamfmt.format.frames import CHECKSUM, RAW, START, STORED, Buffer, Data
from streamfmt.format.types import ValueType
from streamfmt.lazy import cached_property
from streamfmt.reading.cuts import Cut, Ints, Spread, ranges
from streamfmt.storage.files import read_parts

Bytes = NDArray[np.uint8]

_BYTES = ValueType("bytes")
# Up to these sizes, copying a slice, or first the array that it is cut from, costs less than a memoryview.
_SMALL_BYTES = 16 << 10
_TINY_BYTES = 2 << 10


class Values:
    """Some rows of a column, checked and uncompressed: as one array of their own, or value by value."""

    def __init__(
        self, types: list[ValueType], tags: Ints | None, lengths: NDArray[Any], data: Bytes | Sequence[Buffer]
    ) -> None:
        self.types = types
        self.tags = tags  # None if there is one type
        self.lengths = lengths
        self._data = data

    @cached_property
    def kinds(self) -> list[ValueType]:
        """Each value's type."""
        if self.tags is None:
            return self.types * len(self.lengths)
        return [self.types[tag] for tag in self.tags.tolist()]

    @cached_property
    def slices(self) -> list[Data]:
        """Each value's bytes."""
        if isinstance(self._data, np.ndarray):
            return _cut_up(self._data, np.cumsum(self.lengths) - self.lengths, self.lengths)
        return self._data if isinstance(self._data, list) else _as_data(self._data, self.lengths)

    def joined(self) -> Bytes:
        """Return all the bytes, in memory that no other read shares."""
        return self._data if isinstance(self._data, np.ndarray) else frames.join(self._data)

    def objects(self) -> list[Any]:
        """Return the values, with None for a missing one."""
        kind = self.types[0].kind if self.tags is None else None
        parts = self.slices if isinstance(self._data, np.ndarray) else self._data
        if kind == "bytes":
            return list(map(bytes, parts))
        if kind == "str":
            with contextlib.suppress(UnicodeDecodeError):  # a lone surrogate, or damage
                return list(map(str, parts, itertools.repeat("utf-8")))
        return list(map(values.decode, self.kinds, self.slices))


class FixedCells:
    """A narrow column of one type and shape, which is gathered at once."""

    def __init__(self, kind: ValueType, parts: Sequence[NDArray[Any]], order: Ints) -> None:
        self._kind = kind
        self._rows = np.concatenate(parts).take(order, 0)  # [rows, width]

    def read(self, start: int, stop: int) -> Values:
        """Return those rows."""
        lengths = np.full(stop - start, self._rows.shape[1])
        return Values([self._kind], None, lengths, self._rows[start:stop].flatten())


class FramedCells:
    """Any other column: the frames of each row, in the order of the rows."""

    def __init__(self, cuts: Sequence[Cut], order: Ints) -> None:
        """`order` says where each row stands in the cuts, taken one after another."""
        self._blocks = [cut.block for cut in cuts]
        self._offsets = np.array([cut.data.offset for cut in cuts])
        self._unchecked = np.array([not cut.checked for cut in cuts])
        self._decoders = list(dict.fromkeys(cut.decoder for cut in cuts))
        self._decoder_of = np.array([self._decoders.index(cut.decoder) for cut in cuts])
        self._types, self._tags = _join_types(cuts, order)
        self._spread: Spread | None = None
        if any(cut.spread for cut in cuts):
            counts, skips, lengths = (np.concatenate(parts) for parts in zip(*map(_spread_of, cuts)))
            self._spread = Spread(counts[order], skips[order], lengths[order])
            self._firsts = np.concatenate(
                [[0], np.cumsum(self._spread.counts)]
            )  # [rows + 1], into the frames
            order = ranges((np.cumsum(counts) - counts)[order], self._spread.counts)
        self._frames = np.concatenate([cut.frames for cut in cuts]).take(order, 0)
        self._cut_of = np.repeat(np.arange(len(cuts)), [len(cut.frames) for cut in cuts])[order]
        # A slice of bytes or of an mmap is a copy: cheap if it is small, and all that a bytes value needs.
        copies = self._types == [_BYTES] or self._frames[:, STORED].sum() <= _SMALL_BYTES * len(self._frames)
        owners = (cut.data.owner if copies else cut.data.uncopied() for cut in cuts)
        self._owners = np.fromiter(owners, object, len(cuts))
        self._by_position = all(cut.data.in_file for cut in cuts)

    def read(self, start: int, stop: int) -> Values:
        """Check and decompress those rows. Any thread may call it."""
        tags = None if self._tags is None else self._tags[start:stop]
        if self._spread is None:
            return Values(self._types, tags, self._frames[start:stop, RAW], self._decode(start, stop))
        first, last = self._firsts[start], self._firsts[stop]
        skips, lengths = self._spread.skips[start:stop], self._spread.lengths[start:stop]
        edges = np.concatenate([[0], np.cumsum(self._frames[first:last, RAW], dtype=np.int64)])
        data = frames.join(self._decode(first, last))
        if edges[-1] == lengths.sum():
            return Values(self._types, tags, lengths, data)
        starts = edges[self._firsts[start:stop] - first] + skips
        return Values(self._types, tags, lengths, _cut_up(data, starts, lengths))

    def _decode(self, first: int, last: int) -> Sequence[Buffer]:
        table, cut_of = self._frames[first:last], self._cut_of[first:last]
        starts = self._offsets[cut_of] + table[:, START]
        owners, unchecked = self._owners[cut_of].tolist(), self._unchecked[cut_of]
        if unchecked.any():
            if self._by_position:
                found, sums = frames.checked(read_parts(owners, starts.tolist(), table[:, STORED].tolist()))
            else:
                found, sums = frames.checked_slices(owners, starts, table[:, STORED])
            if (bad := unchecked & (sums != table[:, CHECKSUM])).any():
                raise self._blocks[cut_of[bad.argmax()]].damaged("checksum mismatch")
        else:
            found = frames.slices(owners, starts, table[:, STORED])
        if self._decoders == [None]:
            return found
        decoder_of = self._decoder_of[cut_of]
        for number, decoder in enumerate(self._decoders):
            where = np.flatnonzero((decoder_of == number) & (table[:, RAW] > 0))
            if decoder is None or not len(where):
                continue
            sizes = table[where, RAW]
            if len(where) == len(found):
                return self._decompress(found, decoder, sizes, cut_of)
            own = [found[place] for place in where.tolist()]
            parts = self._decompress(own, decoder, sizes, cut_of[where])
            for place, part in zip(where.tolist(), _as_data(parts, sizes)):
                found[place] = part
        return found

    def _decompress(
        self, found: list[Data], decoder: frames.Decoder, sizes: NDArray[Any], cuts: Ints
    ) -> Sequence[Buffer]:
        try:
            return decoder.decompress(found, sizes)
        except CorruptDataError as error:
            if len(found) > 1:  # one at a time, to name the block
                for one in (slice(place, place + 1) for place in range(len(found))):
                    self._decompress(found[one], decoder, sizes[one], cuts[one])
            raise self._blocks[cuts[0]].damaged(error) from error


Cells = FixedCells | FramedCells


def _cut_up(data: Bytes, starts: NDArray[Any], sizes: NDArray[Any]) -> list[Data]:
    whole = data.tobytes() if len(data) < _TINY_BYTES * len(sizes) else data.data
    return frames.slices(itertools.repeat(whole), starts, sizes)


def _as_data(parts: Sequence[Buffer], sizes: NDArray[Any]) -> list[Data]:
    return list(map(bytes if sizes.sum() < _SMALL_BYTES * len(sizes) else memoryview, parts))


def _spread_of(cut: Cut) -> Spread:
    count = len(cut.frames)
    return cut.spread or Spread(np.ones(count, int), np.zeros(count, int), cut.frames[:, RAW].astype(int))


def _join_types(cuts: Sequence[Cut], order: Ints) -> tuple[list[ValueType], Ints | None]:
    tag_of = {kind: tag for tag, kind in enumerate(dict.fromkeys(kind for cut in cuts for kind in cut.types))}
    if len(tag_of) == 1:
        return list(tag_of), None
    tags = []
    for cut in cuts:
        own = np.array([tag_of[kind] for kind in cut.types])
        count = len(cut.spread.counts if cut.spread else cut.frames)
        tags.append(own.repeat(count) if cut.tags is None else own[cut.tags])
    return list(tag_of), np.concatenate(tags)[order]
