"""Samples as encoded rows, and rows gathered into uncompressed blocks."""

from __future__ import annotations

import bisect
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import UnsupportedValueError
from streamfmt.format import limits
from streamfmt.format.types import MISSING, ValueType
from streamfmt.format.values import ENCODERS, encode
from streamfmt.lazy import cached_property

#: A column's key: a dict's key, a place in a tuple, or None for a sample that is one value.
Key = str | int | None

#: A sample's keys; each value's type and then its bytes, in turn; and those bytes in all.
#: The list is flat because millions of small pairs would keep the garbage collector busy.
Row = tuple[tuple[Key, ...], Sequence[Any], int]

_ONLY_STR = frozenset({str})


class AlikeRows(NamedTuple):
    """Rows that have the same keys: their cells joined, and their sizes."""

    keys: tuple[Key, ...]
    cells: list[Any]
    sizes: Sequence[int]


def encode_sample(sample: Any) -> Row:
    """Return a sample as a row. A refusal names the key, and leaves it to the caller to name the sample."""
    keys: tuple[Key, ...] = (None,)
    values: Any = (sample,)
    if type(sample) is dict:
        if _ONLY_STR.issuperset(map(type, sample)):
            keys, values = tuple(sample), sample.values()
    elif type(sample) is tuple and sample:
        keys, values = tuple(range(len(sample))), sample
    cells: list[Any] = []
    size = 0
    try:
        for value in values:
            cell = (ENCODERS.get(type(value)) or encode)(value)  # which spares most values a call
            cells += cell
            size += len(cell[1])
    except UnsupportedValueError as error:
        if (key := keys[len(cells) // 2]) is None:
            raise
        raise UnsupportedValueError(f"key {key!r}: {error}") from error.__cause__
    if size > limits.MAX_SAMPLE_BYTES:
        raise UnsupportedValueError(f"its {size:,} bytes are past the limit of 1 GiB a sample. Split it.")
    return keys, cells, size


def form_of(keys: Sequence[Key]) -> str:
    """Return the outer form of a sample with these keys: "dict", "tuple" or "value"."""
    return "dict" if not keys or isinstance(keys[0], str) else "value" if keys[0] is None else "tuple"


@dataclass(frozen=True)
class RawSegment:
    """One column of a block, before compression."""

    types: list[ValueType]
    tags: NDArray[np.int64]  # [rows], into `types`
    lengths: NDArray[np.int64]  # [rows]
    values: Sequence[bytes]

    @cached_property
    def data(self) -> bytes:
        """The values, joined."""
        return b"".join(self.values)


@dataclass(frozen=True)
class RawBlock:
    """A run of rows, which becomes columns when first asked."""

    rows: int
    size: int
    #: The rows' cells, joined.
    cells: list[Any]
    #: The first row of each run of rows with the same keys, and those keys.
    runs: list[tuple[int, tuple[Key, ...]]]

    @cached_property
    def layouts(self) -> list[tuple[tuple[Key, ...], int]]:
        """Each run's keys, and its number of rows."""
        ends = [*(first for first, _ in self.runs[1:]), self.rows]
        return [(keys, end - first) for (first, keys), end in zip(self.runs, ends)]

    @cached_property
    def segments(self) -> dict[Key, RawSegment]:
        """The columns, in the order of their first appearance."""
        every_key = dict.fromkeys(key for _, keys in self.runs for key in keys)
        kinds = {key: [MISSING] * self.rows for key in every_key}
        values = {key: [b""] * self.rows for key in every_key}
        row = cell = 0
        for keys, count in self.layouts:
            stride, end = 2 * len(keys), cell + 2 * len(keys) * count
            for first, key in zip(range(cell, end, 2), keys):
                kinds[key][row : row + count] = self.cells[first:end:stride]
                values[key][row : row + count] = self.cells[first + 1 : end : stride]
            row, cell = row + count, end
        return {key: _segment(kinds[key], values[key]) for key in every_key}


def _segment(kinds: list[ValueType], values: list[bytes]) -> RawSegment:
    if kinds.count(kinds[0]) == len(kinds):
        types, tags = kinds[:1], np.zeros(len(kinds), np.int64)
    else:
        tag_of = {kind: tag for tag, kind in enumerate(dict.fromkeys(kinds))}
        types, tags = list(tag_of), np.fromiter(map(tag_of.__getitem__, kinds), np.int64, len(kinds))
    return RawSegment(types, tags, np.fromiter(map(len, values), np.int64, len(values)), values)


class BlockCutter:
    """Gathers rows into blocks, by their uncompressed size alone.

    A block also ends after every `period` rows, so that chunks can hold exactly that many.
    """

    def __init__(self, block_bytes: int, period: int | None = None, keys: Sequence[Key] = ()) -> None:
        self._block_bytes = block_bytes
        self._period = period
        self._known = set(keys)
        self._total = 0
        self._rows = self._size = 0
        self._cells: list[Any] = []
        self._runs: list[tuple[int, tuple[Key, ...]]] = []
        self._keys: set[Key] = set()
        self._last_keys: tuple[Key, ...] | None = None
        self._room = 0  # the most rows that the open block may hold

    def admit(self, keys: Sequence[Key]) -> None:
        """Refuse keys that would take the dataset past the format's limits, or else count them."""
        new = set(keys) - self._known
        if len(self._known) + len(new) > limits.MAX_COLUMNS:
            raise UnsupportedValueError(
                f"the dataset would have more than {limits.MAX_COLUMNS} columns. "
                "Put keys that vary in a dict under one key, and store a long tuple as a list."
            )
        for key in new:
            if isinstance(key, str) and len(key.encode("utf-8", "surrogatepass")) > limits.MAX_NAME_BYTES:
                raise UnsupportedValueError(
                    f"the key {key[:40]!r}... is longer than {limits.MAX_NAME_BYTES} bytes. Shorten it."
                )
            if json.loads(json.dumps(key)) != key:  # the index is JSON, which would join the two
                raise UnsupportedValueError(
                    f"the key {key!r} holds a surrogate pair as two characters. Join them, or rename the key."
                )
        self._known |= new

    def add(self, row: Row) -> RawBlock | None:
        """Take a row, and return the block that it did not fit into, if any."""
        keys, cells, size = row
        if keys != self._last_keys:
            self.admit(keys)
            self._widen(keys)
        full = None
        if self._rows >= self._room or self._size + size > self._block_bytes:
            full = self.flush()
            self._widen(keys)
        if keys != self._last_keys:
            self._last_keys = keys
            self._runs.append((self._rows, keys))
        self._cells += cells
        self._rows += 1
        self._size += size
        return full

    def add_alike(self, rows: AlikeRows) -> Iterator[RawBlock]:
        """Take rows as `add` would, and yield the blocks that they fill."""
        keys, cells, sizes = rows
        ends, stride, first = list(itertools.accumulate(sizes)), 2 * len(keys), 0
        while first < len(sizes):
            if full := self.add((keys, cells[first * stride : (first + 1) * stride], sizes[first])):
                yield full
            fitting = bisect.bisect_right(ends, ends[first] + self._block_bytes - self._size)
            stop = max(first + 1, min(fitting, first + 1 + self._room - self._rows))
            self._cells += cells[(first + 1) * stride : stop * stride]
            self._rows += stop - first - 1
            self._size += ends[stop - 1] - ends[first]
            first = stop

    def flush(self) -> RawBlock | None:
        """Return the open block, if it has any rows."""
        block = RawBlock(self._rows, self._size, self._cells, self._runs) if self._rows else None
        self._total += self._rows
        self._rows = self._size = 0
        self._cells, self._runs, self._keys, self._last_keys = [], [], set(), None
        return block

    def _widen(self, keys: tuple[Key, ...]) -> None:
        self._keys.update(keys)
        self._room = min(limits.MAX_BLOCK_ROWS, limits.MAX_BLOCK_CELLS // max(1, len(self._keys)))
        if self._period:
            self._room = min(self._room, self._period - self._total % self._period)
