"""Lets a subclass that overrides `__getitem__` use the rows that were read ahead, and not read them again."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

from streamfmt.reading import Samples, Table

# The row that is being delivered, for the subclass's call of `super().__getitem__`.
_current = contextvars.ContextVar[tuple[Table, int, Samples, int] | None]("current_row", default=None)


def call_with_row(get: Callable[[int], Any], table: Table, index: int, samples: Samples, row: int) -> Any:
    """Return `get(index)`. During the call, `current_row` finds that sample at `row` of `samples`."""
    token = _current.set((table, index, samples, row))
    try:
        return get(index)
    finally:
        _current.reset(token)


def current_row(table: Table, index: int) -> tuple[Samples, int] | None:
    """Return the samples and the row that hold this sample, or None if it is not being delivered now."""
    current = _current.get()
    if current is None:
        return None
    current_table, current_index, samples, row = current
    return (samples, row) if (current_table, current_index) == (table, index) else None
