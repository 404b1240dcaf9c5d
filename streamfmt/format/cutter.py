"""Decides where blocks end. Rows give the same blocks whether they come one by one or by column."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from streamfmt.format import limits
from streamfmt.format.raw import RawBlock, is_repeated, join_blocks
from streamfmt.format.rows import Key, Row, check_keys


class BlockCutter:
    """Gathers rows into blocks, by their uncompressed size alone.

    A block also ends after every `period` rows, so that chunks can hold exactly that many.
    """

    def __init__(self, block_bytes: int, period: int | None = None) -> None:
        self._block_bytes = block_bytes
        self._period = period
        self._known_keys: set[Key] = set()
        self._total = 0
        # The open block: its parts by column, and after them the cells of the rows that came one by one.
        self._rows = self._size = self._rows_in_parts = 0
        self._parts: list[RawBlock] = []
        self._cells: list[Any] = []
        self._runs: list[tuple[int, tuple[Key, ...]]] = []
        self._keys: set[Key] = set()
        self._last_keys: tuple[Key, ...] | None = None
        self._max_rows = 0  # of the open block

    def admit(self, keys: Sequence[Key]) -> None:
        """Refuse keys that would take the dataset past the format's limits, or else count them."""
        new = set(keys) - self._known_keys
        check_keys(new, len(self._known_keys))
        self._known_keys |= new

    def add(self, row: Row) -> RawBlock | None:
        """Take a row. If it does not fit into the open block, return that block and start the next."""
        keys, cells, size = row
        if keys != self._last_keys:
            self.admit(keys)
            self._add_keys(keys)
        full = None
        if self._rows >= self._max_rows or self._size + size > self._block_bytes:
            full = self.flush()
            self._add_keys(keys)
        if keys != self._last_keys:
            self._last_keys = keys
            self._runs.append((self._rows - self._rows_in_parts, keys))
        self._cells += cells
        self._rows += 1
        self._size += size
        return full

    def add_columns(self, batch: RawBlock) -> Iterator[RawBlock]:
        """Take rows as `add` would, and yield the blocks that they fill."""
        keys, start = tuple(batch.segments), 0
        self.admit(keys)
        self._cells_to_part()
        while start < batch.rows:
            self._add_keys(keys)
            sizes = batch.row_sizes[start : start + max(0, self._max_rows - self._rows)]
            fitting = _rows_that_fit(sizes, self._block_bytes - self._size)
            count = fitting if self._rows else max(1, fitting)  # an empty block takes a row of any size
            if count:
                part = batch.part(start, start + count)
                self._parts.append(part)
                self._rows = self._rows_in_parts = self._rows + count
                self._size += part.size
                start += count
            if (start < batch.rows or batch.ends_block) and (full := self.flush()):
                yield full

    def flush(self) -> RawBlock | None:
        """Return the open block, if it has any rows."""
        self._cells_to_part()
        block = join_blocks(self._parts) if self._rows else None
        self._total += self._rows
        self._rows = self._size = self._rows_in_parts = 0
        self._parts, self._keys = [], set()
        return block

    def _cells_to_part(self) -> None:
        """Turn the rows that came one by one into a part of the open block."""
        if self._runs:
            self._parts.append(RawBlock.of_cells(self._rows - self._rows_in_parts, self._cells, self._runs))
        self._cells, self._runs, self._last_keys, self._rows_in_parts = [], [], None, self._rows

    def _add_keys(self, keys: tuple[Key, ...]) -> None:
        """Note columns of the open block. The more it has, the fewer rows it may hold."""
        self._keys.update(keys)
        self._max_rows = min(limits.MAX_BLOCK_ROWS, limits.MAX_BLOCK_CELLS // max(1, len(self._keys)))
        if self._period:
            self._max_rows = min(self._max_rows, self._period - self._total % self._period)


def _rows_that_fit(sizes: Any, room: int) -> int:
    """Return how many rows of these sizes, from the first on, fit into so many bytes."""
    if len(sizes) and is_repeated(sizes) and sizes[0]:
        return min(len(sizes), max(0, room) // int(sizes[0]))
    return int(sizes.cumsum().searchsorted(room, "right"))
