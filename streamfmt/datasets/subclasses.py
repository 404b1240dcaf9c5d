"""The table of a subclass whose own `__getitem__` makes each sample. Its rows are still read ahead."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

from streamfmt.reading import Samples, Table

# The row that is being delivered, for the subclass's call of `super().__getitem__`.
_current = contextvars.ContextVar[tuple[Table, int, Samples, int] | None]("current_row", default=None)


def call_with_row(get: Callable[[int], Any], table: Table, index: int, samples: Samples, row: int) -> Any:
    """Return `get(index)`. Meanwhile, that sample of the table is at hand, as a row of `samples`."""
    token = _current.set((table, index, samples, row))
    try:
        return get(index)
    finally:
        _current.reset(token)


def row_at_hand(table: Table, index: int) -> tuple[Samples, int] | None:
    """Return where a sample of a table is at hand, if it is the one that is being delivered."""
    current = _current.get()
    return current[2:] if current and current[:2] == (table, index) else None
