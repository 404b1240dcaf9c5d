"""What `column`, `lengths` and `indices` give. They make samples only where a function changes a column."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from streamfmt.datasets.columnar import columns
from streamfmt.datasets.columnar.zipped import ZippedTable
from streamfmt.datasets.mixture import Mixture
from streamfmt.datasets.pipeline.scanning import scan
from streamfmt.datasets.projection import only_columns
from streamfmt.datasets.view import View
from streamfmt.errors import OptionError
from streamfmt.format.rows import Key
from streamfmt.order.permutation import Ints

T = TypeVar("T")


class assignable_property(Generic[T]):
    """A property that an instance may replace with an attribute of its own, as a user's subclass might."""

    def __init__(self, get: Callable[[Any], T]) -> None:
        self._get, self.__doc__ = get, get.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        return self if instance is None else self._get(instance)  # type: ignore[return-value]


class _NoIndices(OptionError, AttributeError):
    """The samples of a view are no stored ones."""


def sample_column(view: View, key: Key) -> NDArray[Any]:
    """Return a column as the samples have it, but for a `transform` of whole samples."""
    column_view = _with_column(view, key)
    if column_view.functions or column_view.decoding:
        return columns.array_of(list(_values(column_view)))
    return columns.column(view, key)


def sample_lengths(view: View, key: Key) -> Ints:
    """Return the lengths of a column's stored values, or after `map` of what it makes."""
    column_view = _with_column(view, key)
    if column_view.functions:
        found = np.fromiter(map(columns.length_of, _values(column_view)), np.int64, len(column_view))
        return columns.checked_lengths(view, key, found)
    return columns.lengths(view, key).astype(np.int64)


def stored_indices(view: View) -> Ints:
    """Return each sample's index in the stored dataset, which for a zip is the first."""
    table, rows = view.table, view.selection.take(np.arange(len(view)))
    while isinstance(table, ZippedTable):
        first = table.sides[0]
        table, rows = first.view.table, first.rows(rows)
    if table.noun != "Sample":
        raise _NoIndices(
            "A packed view has no indices, since its sequences are no stored samples. Use documents(i), or "
            "take the indices of the view that was packed."
        )
    return rows


def _with_column(view: View, key: Key) -> View:
    if view.schema.form == "value" and not view.maps:
        return View(view.table, view.selection, view.fingerprint, decoders=view.decoders)
    return only_columns(view, [key])


def _values(view: View) -> Iterator[Any]:
    """Yield the values of a view's one column."""
    for sample in scan(Mixture([view])):
        if view.final_schema and view.schema.form == "value":
            yield sample
        else:
            yield next(iter(sample.values() if isinstance(sample, dict) else sample), None)
