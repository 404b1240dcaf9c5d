"""Chooses the columns of a packed view: the tokens, and those that have a value for each token."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from streamfmt.datasets.columnar import columns
from streamfmt.datasets.packing.sequences import LABELS, MASK, POSITIONS
from streamfmt.datasets.packing.spans import (
    LISTS,
    Dtype,
    has_only_runs,
    is_packable,
    numbers_in,
    with_documents,
)
from streamfmt.datasets.view import View
from streamfmt.errors import ColumnError, StreamfmtWarning
from streamfmt.format.rows import Key
from streamfmt.format.types import MISSING, NONE, ValueType
from streamfmt.reading import StoredTable, Table, check_columns

_INT64 = np.dtype(np.int64)

# So many documents at each end of a view show whether a column is meant to run beside the tokens.
_PROBED = 16


class StoredColumn(NamedTuple):
    """A column that is packed."""

    key: Key
    #: Of its elements.
    dtypes: list[Dtype]


def choose_columns(view: View, column: Any, made: Iterable[str]) -> dict[str, StoredColumn]:
    """Return the columns to pack, with the tokens first, by their names in a sequence.

    A stored column with the name of one that is `made` is left out.
    """
    table, made = view.table, {POSITIONS, MASK, *made}
    keys = _named_keys(table, column, made)
    if not table.block_rows.any():
        return {name: StoredColumn(key, [_INT64]) for name, key in keys.items()}
    name, tokens = next(iter(keys.items()))
    chosen = {name: StoredColumn(tokens, _dtypes(view, tokens, lists=False))}
    for name, key in list(keys.items())[1:]:
        chosen[name] = _parallel(view, key, tokens)
    for key in table.schema.columns if isinstance(column, str) and tokens is not None else ():
        if not isinstance(key, str) or key in (tokens, *made):
            continue
        try:
            if _is_meant_for_tokens(view, key, tokens):
                chosen[key] = _parallel(view, key, tokens)
        except ColumnError as error:
            warnings.warn(f"pack leaves out the column {key!r}. {error}", StreamfmtWarning, stacklevel=4)
    return chosen


def _named_keys(table: Table, column: Any, made: set[str]) -> dict[str, Key]:
    url, form = table.url, table.schema.form
    names = list(column) if isinstance(column, Iterable) and not isinstance(column, str | bytes) else [column]
    if not names or not all(isinstance(name, str) for name in names):
        raise ColumnError(f'column={column!r} is not allowed. Give a name such as "tokens", or a list.')
    if taken := [name for name in names if name in made]:
        raise ColumnError(f"pack makes the column {taken[0]!r} itself. Leave it out.")
    if form == "value" and len(names) == 1:
        return {names[0]: None}
    if form in ("value", "tuple"):
        raise ColumnError(
            f"Cannot pack {names} of {url}: its samples are not dicts. Store each document as a dict of "
            "columns, or as its tokens alone."
        )
    known = [key for key in table.schema.columns if isinstance(key, str)] if table.block_rows.any() else None
    return {str(key): key for key in check_columns(names, known, url)}


def _dtypes(view: View, key: Key, *, lists: bool) -> list[Dtype]:
    """Return the dtypes of a column's elements, if it can be packed. `lists` allows lists of any numbers."""
    kinds = _kinds(view.table, key)
    unfit = [kind for kind in kinds if not (is_packable(kind) or (lists and kind.kind in LISTS))]
    # Lists of ints become int64, as they do in a collated batch.
    dtypes = [_INT64 if kind.kind == "ints" else np.dtype(kind.dtype) for kind in kinds if is_packable(kind)]
    if not unfit and _hides_its_items(view.table, key):
        probed, saw_lists = _probed_values(view, key)
        if all(array is not None for array in probed):
            if isinstance(view.table, StoredTable) and not np.any(view.table.contents.elements.get(key)):
                dtypes = []  # an empty list is stored as one of ints
            if kinds and not saw_lists:
                dtypes.append(np.dtype(np.float64))  # which holds whatever numbers its lists have
            return dtypes + [array.dtype for array in probed if len(array)] or [_INT64]
        unfit = [ValueType("list")]
    if unfit or not kinds:
        what = unfit[0].label if unfit else "only None"
        if what == "list":
            what += "s with other items than " + ("numbers" if lists else "ints, or with larger ones")
        what += f" of {len(unfit[0].shape)} dimensions" if unfit and len(unfit[0].shape) > 1 else ""
        raise ColumnError(
            f"Cannot pack {'the samples' if key is None else f'the column {key!r}'} of {view.table.url}: "
            f"it holds {what}. Store 1-D NumPy arrays of real numbers, or lists of 32-bit ints; for text, "
            'use "streamfmt convert --tokenize".'
        )
    return dtypes


def _is_meant_for_tokens(view: View, key: str, tokens: Key) -> bool:
    """Tell whether a column holds runs of numbers that are, at least mostly, as long as the documents."""
    table = view.table
    fit = [is_packable(kind) or kind.kind in LISTS for kind in _kinds(table, key)]
    essential = key == LABELS or key.endswith("mask")  # no run should do without these unawares
    if table.value_types(key) and not (fit and all(fit)):
        return essential and any(fit)
    if isinstance(table, StoredTable) and has_only_runs(table, key):
        shapes, elements = [table.root.columns[name].shape for name in (key, tokens)], table.contents.elements
        if shapes[0] in (None, shapes[1]) and np.array_equal(elements[key], elements[tokens]):
            return True
    if _hides_its_items(table, key):
        probed, _ = _probed_values(view, key)
        if any(array is None for array in probed):
            return False
        lengths = np.array(list(map(len, probed)))
    else:
        lengths = columns.lengths(_ends(view), key)
    if essential:
        return True
    token_lengths = columns.lengths(_ends(view), tokens)
    equal = (lengths == token_lengths)[(lengths > 0) & (token_lengths > 0)]
    return bool(2 * equal.sum() > len(equal))


def _parallel(view: View, key: Key, tokens: Key) -> StoredColumn:
    """Return a column that has a value for each token, or raise an error that names where it has not."""
    table, layout = view.table, view.selection.layout
    column, where = StoredColumn(key, _dtypes(view, key, lists=True)), ""
    if isinstance(table, StoredTable) and has_only_runs(table, key):
        counts = table.contents.elements
        if np.array_equal(counts[key][layout.sizes > 0], counts[tokens][layout.sizes > 0]):
            return column  # each document's lengths are compared as it is read
        for block in np.flatnonzero((layout.sizes > 0) & (counts[key] == 0) & (counts[tokens] > 0))[:1]:
            first, stop = table.block_starts[block : block + 2]
            where = f"The stored samples {first} to {stop - 1} have nothing in {key!r}. "
    for part in (view.sliced(range(min(len(view), _PROBED))), view):
        lengths, token_lengths = columns.lengths(part, key), columns.lengths(part, tokens)
        if (unequal := lengths != token_lengths).any():
            first = int(unequal.argmax())
            raise ColumnError(
                f"{where}{view.name_of(first)} is the first in which {key!r} and {tokens!r} differ in "
                f"length: {lengths[first]:,} and {token_lengths[first]:,}. Columns that are packed together "
                "need one value for each token. Leave such documents out with filter, or give pack a list of "
                f"the other columns, such as column=[{tokens!r}]."
            )
    return column


def _kinds(table: Table, key: Key) -> list[ValueType]:
    return [kind for kind in table.value_types(key) if kind not in (NONE, MISSING)]


def _hides_its_items(table: Table, key: Key) -> bool:
    """Tell whether only the values can show what a column's elements are."""
    kinds = table.value_types(key)
    return not kinds or any(kind.kind in LISTS for kind in kinds)


def _ends(view: View) -> View:
    """Return the first and the last few documents."""
    first = np.arange(min(len(view), _PROBED))
    return view.picked(np.union1d(first, len(view) - 1 - first))


def _probed_values(view: View, key: Key) -> tuple[list[Any], bool]:
    """Return what `numbers_in` makes of the values at a view's ends, and whether any is one of `LISTS`."""
    ends = _ends(view)
    if not len(ends):
        return [], False
    rows = ends.selection.take(np.arange(len(ends)))
    column = with_documents(view.table, [key]).fetch(rows).gather(0, len(rows))[key]
    saw_lists = any(column.type_of(row).kind in LISTS for row in range(len(rows)))
    return [numbers_in(column, row) for row in range(len(rows))], saw_lists
