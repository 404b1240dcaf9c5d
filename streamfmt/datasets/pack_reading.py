"""Reads spans of documents from any table. Where the table can, only the spans' own frames are decoded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt.datasets.pack_plans import Spans, sums
from streamfmt.datasets.view import View
from streamfmt.datasets.zipped import Side, ZippedTable
from streamfmt.errors import ColumnError, OptionError
from streamfmt.format import values
from streamfmt.format.rows import Key
from streamfmt.format.types import MISSING, NONE, ValueType
from streamfmt.order.permutation import Ints
from streamfmt.reading import Column, Fetched, Forecast, StoredTable, Table

Dtype = np.dtype[Any]

#: The kinds of values that are stored item by item, such as a list of bools.
LISTS = ("list", "tuple")


class SpanReader(NamedTuple):
    """Some packed columns that are fetched together."""

    table: Table
    #: The key in `table` of each, by its name in a sequence.
    keys: dict[str, Key]
    #: The way from the rows of the packed view's table to those of `table`, through zips and renames.
    sides: tuple[Side, ...]
    #: Whether `table` is a StoredTable that gives runs of elements. Else whole documents are read.
    by_element: bool

    def fetch(self, rows: Ints, spans: Spans, forecast: Forecast | None) -> FetchedSpans:
        """Return the spans of some sequences. `rows` and the forecast have an entry for each span."""
        for side in self.sides:
            rows, forecast = side.rows(rows), side.forecast(forecast)
        if not (self.by_element and isinstance(self.table, StoredTable)):
            return FetchedSpans(self.keys, self.table.fetch(rows, forecast), spans.counts, spans)
        counts, _, starts, stops = spans
        # Documents that are stored end to end are read as one run.
        apart = np.ones(len(rows), bool)
        apart[1:] = (rows[1:] != rows[:-1] + 1) | (starts[1:] > 0)
        apart[counts.cumsum() - counts] = True
        edges, neighbours = self.table.block_starts, np.flatnonzero(~apart)
        apart[neighbours] = edges[edges.searchsorted(rows[neighbours])] == rows[neighbours]
        if not apart.all():
            heads = np.flatnonzero(apart)
            counts, lengths = sums(apart, counts), np.add.reduceat(stops - starts, heads)
            rows, starts, forecast = rows[heads], starts[heads], forecast and forecast[heads]
            stops = starts + lengths
        return FetchedSpans(self.keys, self.table.fetch_elements(rows, starts, stops, forecast), counts, None)


class FetchedSpans:
    """Some columns of the spans of some sequences."""

    def __init__(self, keys: dict[str, Key], items: Fetched, counts: Ints, uncut: Spans | None) -> None:
        """A sequence has `counts` items. If they are whole documents, `uncut` says what is wanted of each."""
        self.items, self._keys, self._uncut = items, keys, uncut
        self._firsts = np.concatenate([[0], counts.cumsum()])
        #: [sequences]: the bytes that gathering each takes.
        self.sizes: Ints = np.add.reduceat(items.sizes, self._firsts[:-1])

    def gather(self, start: int, stop: int, dtypes: Mapping[str, Dtype]) -> dict[str, NDArray[Any]]:
        """Return each column of some sequences: flat, without padding, and fit to be cast to its dtype."""
        first, last = self._firsts[start], self._firsts[stop]
        columns, arrays = self.items.gather(first, last), {}
        for name, key in self._keys.items():
            if self._uncut is None:
                arrays[name] = _joined_runs(columns[key], dtypes[name], name)
            else:
                cuts = map(slice, self._uncut.starts[first:last], self._uncut.stops[first:last])
                parts = [_document(columns[key], row, name)[cut] for row, cut in enumerate(cuts)]
                arrays[name] = _joined(parts, dtypes[name], name)
        return arrays


def span_readers(view: View, keys: Mapping[str, Key]) -> list[SpanReader]:
    """Return the fewest readers for some columns. The first reads the first column."""
    readers: list[SpanReader] = []
    for name, key in keys.items():
        table, sides = view.table, []
        while isinstance(table, ZippedTable):
            side, key = table.origin_of(key)
            sides.append(side)
            table = side.view.table
        new = SpanReader(table, {name: key}, tuple(sides), has_only_runs(table, key))
        blocks = slice(None) if sides else view.selection.layout.sizes > 0
        if partner := next((reader for reader in readers if _go_together(reader, new, blocks)), None):
            partner.keys.update(new.keys)
        else:
            readers.append(new)
    return [own._replace(table=with_documents(own.table, list(own.keys.values()))) for own in readers]


def with_documents(table: Table, keys: Sequence[Key]) -> Table:
    """Return a table's rows with just the columns that are packed."""
    if isinstance(table, StoredTable):
        return table.with_documents(keys)
    return table if None in keys else table.with_columns(keys)


def has_only_runs(table: Table, key: Key) -> bool:
    """Tell whether a column is one of our own, whose index counts the elements of every value."""
    if not isinstance(table, StoredTable) or key not in table.contents.elements:
        return False
    return all(kind.is_vector or kind in (NONE, MISSING) for kind in table.value_types(key))


def is_packable(kind: ValueType) -> bool:
    """Tell whether a value is a run of real numbers. NumPy holds torch's narrow floats as integers."""
    return kind.is_vector and not kind.tensor_dtype.startswith(("bfloat", "float8", "complex"))


def numbers_in(column: Column, row: int) -> NDArray[Any] | None:
    """Return a value as a flat array, or None if it is not a list or an array of real numbers."""
    kind = column.type_of(row)
    if kind in (NONE, MISSING):
        return np.zeros(0, bool)
    if kind.kind not in LISTS:
        flat = is_packable(kind._replace(shape=(None,)) if len(kind.shape) == 1 else kind)
        return np.frombuffer(column.data[row], kind.dtype) if flat else None
    try:
        items = values.decode(kind, memoryview(column.data[row]), plain=True)
    except values.NotPlainError:
        return None
    if not all(issubclass(own, int | float | np.bool_ | np.number) for own in set(map(type, items))):
        return None
    array = np.array(items, None if items else bool)
    return array if array.dtype.kind in "biuf" else None


def _go_together(first: SpanReader, second: SpanReader, blocks: Any) -> bool:
    """Tell whether one fetch can serve both. Runs of elements need as many elements in each block."""
    if first.sides != second.sides or first.by_element != second.by_element:
        return False
    if not (first.by_element and isinstance(first.table, StoredTable)):
        return True
    counts = [first.table.contents.elements[next(iter(own.keys.values()))] for own in (first, second)]
    return np.array_equal(counts[0][blocks], counts[1][blocks])


def _joined_runs(column: Column, dtype: Dtype, name: str) -> NDArray[Any]:
    kinds = column.types if column.tags is None else [column.types[tag] for tag in np.unique(column.tags)]
    if len({kind.dtype for kind in kinds}) == 1:
        return _checked(np.frombuffer(column.joined(), kinds[0].dtype), dtype, name)
    parts = [np.frombuffer(data, column.type_of(row).dtype) for row, data in enumerate(column.data)]
    return _joined(parts, dtype, name)


def _document(column: Column, row: int, name: str) -> NDArray[Any]:
    if (numbers := numbers_in(column, row)) is None:
        raise ColumnError(
            f"The column {name!r} holds a {column.type_of(row).label} with other items than numbers. Leave "
            "such documents out with filter, or give pack a list of the other columns."
        )
    return numbers


def _joined(parts: list[NDArray[Any]], dtype: Dtype, name: str) -> NDArray[Any]:
    """Return the parts, one after another, in memory of their own."""
    if len({part.dtype for part in parts}) > 1:
        return np.concatenate([_checked(part, dtype, name).astype(dtype) for part in parts])
    return _checked(np.concatenate(parts), dtype, name)


def _checked(elements: NDArray[Any], dtype: Dtype, name: str) -> NDArray[Any]:
    """Return the elements, if `dtype` holds them. Only a float dtype may change one."""
    if dtype.kind == "f" or np.can_cast(elements.dtype, dtype):
        return elements
    with np.errstate(invalid="ignore"):
        cast = elements.astype(dtype)
    if (changed := cast != elements).any():
        raise OptionError(
            f"The column {name!r} holds {elements[changed.argmax()]}, which does not fit {dtype}. For "
            "tokens, give pack a dtype= that holds it. Store any other column as arrays of one dtype."
        )
    return cast
