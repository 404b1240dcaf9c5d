"""What the index says of a column, which decides its form in every batch."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from streamfmt.format.raw import RawSegment
from streamfmt.format.rows import Key
from streamfmt.format.types import MISSING, ValueType
from streamfmt.lazy import cached_property


@dataclass(frozen=True)
class ColumnStats:
    """A summary of one column's values."""

    #: How many values have each type. Here a shape keeps only its rank: (None,) or (None, 0, ...).
    types: Mapping[ValueType, int]
    #: The shape of all its numbers and arrays, if they have one.
    shape: tuple[int, ...] | None
    raw_bytes: int
    stored_bytes: int

    @cached_property
    def count(self) -> int:
        """How many samples have the column."""
        return sum(self.types.values())

    @cached_property
    def kinds(self) -> frozenset[str]:
        """The kinds that its segments may hold."""
        return frozenset({MISSING.kind, *(kind.kind for kind in self.types)})

    @property
    def has_vectors(self) -> bool:
        """Whether the index counts this column's elements in each block."""
        return any(kind.is_vector for kind in self.types)

    def stacked(self, samples: int) -> ValueType | None:
        """Return the one type and full shape of the column, if a batch of it is a tensor."""
        if len(self.types) != 1 or self.count != samples or self.shape is None:
            return None
        (kind,) = self.types
        return kind._replace(shape=self.shape) if kind.is_numeric and kind.kind != "ints" else None

    def __add__(self, other: ColumnStats) -> ColumnStats:
        return ColumnStats(
            dict(Counter(self.types) + Counter(other.types)),
            self.shape if self.shape == other.shape else None,
            self.raw_bytes + other.raw_bytes,
            self.stored_bytes + other.stored_bytes,
        )


def summarise(segment: RawSegment, stored_bytes: int) -> ColumnStats:
    """Return the summary of one block's segment."""
    types: Counter[ValueType] = Counter()
    for kind, count in zip(segment.types, segment.counts):
        if kind != MISSING:
            types[kind._replace(shape=(None, *[0] * len(kind.shape[1:])) if kind.shape else ())] += count
    shape = None
    present = [tag for tag, kind in enumerate(segment.types) if kind != MISSING]
    if len(present) == 1 and (kind := segment.types[present[0]]).dtype is not None:
        longest = segment.length_range[1]  # a missing value has no bytes
        shape = kind.shape_for(longest) if longest * segment.counts[present[0]] == segment.size else None
    return ColumnStats(dict(types), shape, segment.size, stored_bytes)


def join_columns(parts: Iterable[Mapping[Key, ColumnStats]]) -> dict[Key, ColumnStats]:
    """Return the summaries of several runs of samples taken together."""
    joined: dict[Key, ColumnStats] = {}
    for part in parts:
        for key, column in part.items():
            joined[key] = joined[key] + column if key in joined else column
    return joined


@functools.lru_cache(maxsize=1024)
def width_of(kind: ValueType) -> int:
    """Return the bytes of a value whose type has a full shape."""
    return math.prod(size or 0 for size in kind.shape) * (0 if kind.dtype is None else kind.dtype.itemsize)
