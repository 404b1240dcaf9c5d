"""Reads spans of documents from any table. Where the table can, only the spans' own frames are decoded."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from streamfmt.datasets.columnar.zipped import Side, ZippedTable
from streamfmt.datasets.packing.plans import DocumentSpans, sums
from streamfmt.datasets.view import View
from streamfmt.errors import ColumnError, OptionError
from streamfmt.format import values
from streamfmt.format.rows import Key
from streamfmt.format.types import MISSING, NONE, ValueType
from streamfmt.order.permutation import Ints
from streamfmt.reading import Column, Forecast, StoredTable, Table

Dtype = np.dtype[Any]

#: The kinds of values that are stored item by item, such as a list of bools.
LISTS = ("list", "tuple")


class FetchedSpans(Protocol):
    """Some columns of the spans of some sequences."""

    #: [sequences]: the bytes that gathering each takes, beside the result.
    sizes: Ints

    def gather(self, start: int, stop: int, dtypes: Mapping[str, Dtype]) -> dict[str, NDArray[Any]]:
        """Return each column of some sequences: flat, without padding, and fit to be cast to its dtype."""


class SpanReader(NamedTuple):
    """Some packed columns that are fetched together."""

    table: Table
    #: The key in `table` of each, by its name in a sequence.
    keys: dict[str, Key]
    #: The way from the rows of the packed view's table to those of `table`, through zips and renames.
    sides: tuple[Side, ...]
    #: Whether `table` is a StoredTable that gives runs of elements. Else whole documents are read.
    by_element: bool

    def fetch(self, rows: Ints, spans: DocumentSpans, forecast: Forecast | None) -> FetchedSpans:
        """Return the spans of some sequences. `rows` and the forecast have an entry for each span."""
        for side in self.sides:
            rows, forecast = side.rows(rows), side.forecast(forecast)
        if not (self.by_element and isinstance(self.table, StoredTable)):
            return CutSpans(self, rows, spans, forecast)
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
        return FetchedRuns(self.keys, self.table.fetch_elements(rows, starts, stops, forecast), counts)


class FetchedRuns:
    """The runs of elements that some sequences are made of, still compressed."""

    def __init__(self, keys: dict[str, Key], items: Any, counts: Ints) -> None:
        """`items` is what `fetch_elements` gave, and a sequence has `counts` of them."""
        self.items, self._keys = items, keys
        self._firsts = np.concatenate([[0], counts.cumsum()])
        self.sizes: Ints = np.add.reduceat(items.sizes, self._firsts[:-1])

    def gather(self, start: int, stop: int, dtypes: Mapping[str, Dtype]) -> dict[str, NDArray[Any]]:
        columns = self.items.gather(self._firsts[start], self._firsts[stop])
        return {name: _joined(_arrays(columns[key]), dtypes[name], name) for name, key in self._keys.items()}


class CutSpans:
    """The spans of some sequences, cut out of whole documents at once so that the rest of those is freed."""

    def __init__(
        self, reader: SpanReader, rows: Ints, spans: DocumentSpans, forecast: Forecast | None
    ) -> None:
        # A long document is read once, however many of the sequences it lies in.
        _, heads, places = np.unique(rows, return_index=True, return_inverse=True)
        if forecast is not None:
            forecast = replace(forecast[heads], whole=np.bincount(places, forecast.whole) > 0)
        columns = reader.table.fetch(rows[heads], forecast).gather(0, len(heads))
        cuts = list(zip(places.tolist(), spans.starts.tolist(), spans.stops.tolist()))
        found = {name: _documents(columns[key], name) for name, key in reader.keys.items()}
        _check_parallel(found, rows[heads], reader.table.url)
        self._parts = {}
        for name, documents in found.items():
            self._parts[name] = [documents[place][start:stop].copy() for place, start, stop in cuts]
        self._firsts = np.concatenate([[0], spans.counts.cumsum()])
        self.sizes = np.zeros_like(spans.counts)

    def gather(self, start: int, stop: int, dtypes: Mapping[str, Dtype]) -> dict[str, NDArray[Any]]:
        first, last = self._firsts[start], self._firsts[stop]
        return {name: _joined(parts[first:last], dtypes[name], name) for name, parts in self._parts.items()}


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
    return [
        reader._replace(table=with_documents(reader.table, list(reader.keys.values()))) for reader in readers
    ]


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
    if not all(
        issubclass(item_type, int | float | np.bool_ | np.number) for item_type in set(map(type, items))
    ):
        return None
    array = np.array(items, None if items else bool)
    return array if array.dtype.kind in "biuf" else None


def _go_together(first: SpanReader, second: SpanReader, blocks: Any) -> bool:
    """Tell whether one fetch can serve both. Runs of elements need as many elements in each block."""
    if first.sides != second.sides or first.by_element != second.by_element:
        return False
    if not (first.by_element and isinstance(first.table, StoredTable)):
        return True
    counts = [first.table.contents.elements[next(iter(reader.keys.values()))] for reader in (first, second)]
    return np.array_equal(counts[0][blocks], counts[1][blocks])


def _arrays(column: Column) -> list[NDArray[Any]]:
    """Return the elements of a column of runs: in one array if they have one dtype."""
    kinds = column.types if column.tags is None else [column.types[tag] for tag in np.unique(column.tags)]
    if len({kind.dtype for kind in kinds}) == 1:
        return [np.frombuffer(column.joined(), kinds[0].dtype)]
    return [np.frombuffer(data, column.type_of(row).dtype) for row, data in enumerate(column.data)]


def _documents(column: Column, name: str) -> list[Any]:
    """Return each value of a column as a flat array."""
    if column.tags is None and is_packable(kind := column.types[0]):
        return list(map(np.frombuffer, column.data, itertools.repeat(kind.dtype)))
    documents = [numbers_in(column, row) for row in range(len(column.lengths))]
    if any(numbers is None for numbers in documents):
        raise ColumnError(
            f"The column {name!r} holds a value that is no flat list of numbers. Leave such documents out "
            "with filter, or give pack a list of the other columns."
        )
    return documents


def _check_parallel(documents: Mapping[str, list[Any]], rows: Ints, url: str) -> None:
    """Raise an error unless each of some stored rows has one length in all columns."""
    first, *others = documents
    for name in others:
        for row, tokens, other in zip(rows.tolist(), documents[first], documents[name]):
            if len(other) != len(tokens):
                raise ColumnError(
                    f"In sample {row} of {url}, {name!r} and {first!r} differ in length. Leave such "
                    "documents out with filter, or give pack a list of the other columns, such as "
                    f"column=[{first!r}]."
                )


def _joined(parts: list[NDArray[Any]], dtype: Dtype, name: str) -> NDArray[Any]:
    """Return the parts, one after another."""
    if len({part.dtype for part in parts}) > 1:
        return np.concatenate([_checked(part, dtype, name).astype(dtype) for part in parts])
    return _checked(parts[0] if len(parts) == 1 else np.concatenate(parts), dtype, name)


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
