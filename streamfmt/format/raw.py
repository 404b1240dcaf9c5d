"""Encoded rows by column, before compression: made from single values, sliced and joined."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamfmt.format import frames
from streamfmt.format.frames import Data
from streamfmt.format.rows import Key
from streamfmt.format.types import MISSING, ValueType
from streamfmt.lazy import cached_property

#: From this size on, a view of each value costs less than a copy of them all.
WIDE_BYTES = 4096


@dataclass(frozen=True, eq=False)
class RawSegment:
    """One column of some rows."""

    types: list[ValueType]
    tags: NDArray[np.int64]  # [rows], into `types`
    lengths: NDArray[np.int64]  # [rows]
    #: The values' bytes, in order. Each part holds one or more whole values.
    parts: Sequence[Data]

    @classmethod
    def of_values(cls, kinds: list[ValueType], values: Sequence[Data]) -> RawSegment:
        """Return the segment of one or more values, each with its own type."""
        if kinds.count(kinds[0]) == len(kinds):
            types, tags = kinds[:1], repeated(0, len(kinds))
        else:
            tag_of = {kind: tag for tag, kind in enumerate(dict.fromkeys(kinds))}
            types, tags = list(tag_of), np.fromiter(map(tag_of.__getitem__, kinds), np.int64, len(kinds))
        return cls(types, tags, np.fromiter(map(len, values), np.int64, len(values)), values)

    @classmethod
    def of_equal_values(cls, kind: ValueType, rows: int, data: Data) -> RawSegment:
        """Return the segment of one or more values of one type and length, from their joined bytes."""
        return cls([kind], repeated(0, rows), repeated(len(data) // rows, rows), [data])

    @cached_property
    def size(self) -> int:
        """The bytes of all the values."""
        return sum(map(len, self.parts))

    @cached_property
    def data(self) -> Data:
        """The values, joined."""
        return self.parts[0] if len(self.parts) == 1 else b"".join(self.parts)

    @property
    def few_parts(self) -> Sequence[Data]:
        """The parts, joined unless they are so large that the copy would cost more than a call for each."""
        return self.parts if self.size > WIDE_BYTES * len(self.parts) else [self.data]

    @cached_property
    def values(self) -> Sequence[Data]:
        """Each value's bytes."""
        if len(self.parts) == len(self.lengths):
            return self.parts
        return frames.slices(itertools.repeat(memoryview(self.data)), self._starts[:-1], self.lengths)

    @cached_property
    def counts(self) -> list[int]:
        """How many values have each of the types."""
        return [len(self.tags)] if len(self.types) == 1 else np.bincount(self.tags).tolist()

    @cached_property
    def length_range(self) -> tuple[int, int]:
        """The bytes of the shortest value and of the longest."""
        lengths = self.lengths[:1] if is_repeated(self.lengths) else self.lengths
        return int(lengths.min()), int(lengths.max())

    @cached_property
    def _starts(self) -> NDArray[np.int64]:
        return np.concatenate([[0], self.lengths.cumsum()])

    def part(self, start: int, stop: int) -> RawSegment:
        """Return one or more of the rows, which share this segment's bytes."""
        rows = len(self.lengths)
        if len(self.parts) == rows or self.size >= WIDE_BYTES * rows:
            parts = self.values[start:stop]
        elif is_repeated(self.lengths):
            parts = [memoryview(self.data)[start * self.size // rows : stop * self.size // rows]]
        else:
            parts = [memoryview(self.data)[self._starts[start] : self._starts[stop]]]
        return RawSegment(self.types, self.tags[start:stop], self.lengths[start:stop], parts)

    def take(self, rows: NDArray[Any]) -> RawSegment:
        """Return some rows in any order. One that is repeated takes no memory for its bytes."""
        values = list(map(self.values.__getitem__, rows.tolist()))
        return RawSegment(self.types, self.tags[rows], self.lengths[rows], values)


@dataclass(frozen=True, eq=False)
class RawBlock:
    """A run of rows. It may be of any size until a `BlockCutter` has cut it."""

    rows: int
    #: The columns, in the order of their first appearance.
    segments: dict[Key, RawSegment]
    #: Whether a stored block must end after these rows.
    ends_block: bool = False

    @classmethod
    def of_cells(cls, rows: int, cells: list[Any], runs: Sequence[tuple[int, tuple[Key, ...]]]) -> RawBlock:
        """Return rows from their joined cells. `runs` has the first row and the keys of each run."""
        every_key = dict.fromkeys(key for _, keys in runs for key in keys)
        kinds = {key: [MISSING] * rows for key in every_key}
        values = {key: [b""] * rows for key in every_key}
        cell = 0
        for (start, keys), stop in zip(runs, [*(start for start, _ in runs[1:]), rows]):
            stride, end = 2 * len(keys), cell + 2 * len(keys) * (stop - start)
            for first, key in zip(range(cell, end, 2), keys):
                kinds[key][start:stop] = cells[first:end:stride]
                values[key][start:stop] = cells[first + 1 : end : stride]
            cell = end
        return cls(rows, {key: RawSegment.of_values(kinds[key], values[key]) for key in every_key})

    @cached_property
    def size(self) -> int:
        """The bytes of all the values."""
        return sum(segment.size for segment in self.segments.values())

    @cached_property
    def row_sizes(self) -> NDArray[np.int64]:
        """[rows]: the bytes of each row's values."""
        lengths = [segment.lengths for segment in self.segments.values()]
        shared = sum(sizes.item(0) for sizes in lengths if is_repeated(sizes))
        return sum(itertools.filterfalse(is_repeated, lengths), repeated(shared, self.rows))

    @property
    def forms(self) -> dict[str, int]:
        """How many rows are a "dict", a "tuple" or another "value", in the order of their first rows."""
        if 0 not in self.segments and None not in self.segments:
            return {"dict": self.rows}
        tuples, values = self._has(0), self._has(None)
        rows = {"dict": ~(tuples | values), "tuple": tuples, "value": values}
        in_order = sorted(rows, key=lambda form: int(rows[form].argmax()))
        return {form: int(rows[form].sum()) for form in in_order if rows[form].any()}

    def part(self, start: int, stop: int) -> RawBlock:
        """Return one or more of the rows."""
        if stop - start == self.rows:
            return self
        segments = {key: segment.part(start, stop) for key, segment in self.segments.items()}
        return RawBlock(stop - start, segments, self.ends_block and stop == self.rows)

    def _has(self, key: Key) -> NDArray[np.bool_]:
        """Return [rows]: whether each has a value in the column."""
        if (segment := self.segments.get(key)) is None:
            return np.zeros(self.rows, bool)
        return np.array([kind != MISSING for kind in segment.types])[segment.tags]


def join_blocks(blocks: Sequence[RawBlock]) -> RawBlock:
    """Return the rows of one or more blocks as one block, which does not depend on how they were divided.

    Each segment lists only the types that it uses, in the order of first use. A column that no row has is
    left out.
    """
    segments = {}
    for key in dict.fromkeys(key for block in blocks for key in block.segments):
        joined = _join_segments(
            [
                block.segments.get(key) or RawSegment.of_equal_values(MISSING, block.rows, b"")
                for block in blocks
            ]
        )
        if joined.types != [MISSING]:
            segments[key] = joined
    return RawBlock(sum(block.rows for block in blocks), segments)


@functools.lru_cache(maxsize=1024)
def repeated(number: int, count: int, dtype: str = "<i8") -> NDArray[Any]:
    """Return a read-only array of one number, which takes no memory since its stride is 0."""
    return np.ndarray((count,), dtype, number.to_bytes(8, "little"), strides=(0,))


def is_repeated(numbers: NDArray[Any]) -> bool:
    """Tell whether an array came from `repeated`, so that its first number stands for all."""
    return numbers.strides == (0,)


def _join_segments(segments: Sequence[RawSegment]) -> RawSegment:
    tag_of: dict[ValueType, int] = {}
    tags = []
    for segment in segments:
        if len(segment.types) == 1:
            tags.append(repeated(tag_of.setdefault(segment.types[0], len(tag_of)), len(segment.tags)))
            continue
        used, first_rows = np.unique(segment.tags, return_index=True)
        renumbered = np.zeros(len(segment.types), np.int64)
        for tag in used[first_rows.argsort()].tolist():
            renumbered[tag] = tag_of.setdefault(segment.types[tag], len(tag_of))
        tags.append(renumbered[segment.tags])
    lengths = _concatenate([segment.lengths for segment in segments])
    parts = list(itertools.chain.from_iterable(segment.parts for segment in segments))
    return RawSegment(list(tag_of), _concatenate(tags), lengths, parts)


def _concatenate(arrays: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    first = arrays[0].item(0)
    if all(is_repeated(array) and array.item(0) == first for array in arrays):
        return repeated(first, sum(map(len, arrays)))
    return np.concatenate(arrays)
