"""Narrows a view to some of its columns, so that the others need not be read."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from streamfmt.datasets.column_map import ColumnMap, by_column
from streamfmt.datasets.view import Transform, View
from streamfmt.errors import ColumnError
from streamfmt.format.rows import Key
from streamfmt.reading import check_columns


def only_columns(view: View, columns: Iterable[Key] | None) -> View:
    """Return the view with just these columns, after their own decoders and functions.

    A `transform` of whole samples is left out. After `map` or a subclass's `__getitem__`, any stored column
    may be needed, so all are read and the finished sample is narrowed.
    """
    if columns is None:
        return view
    if view.getitem is not None or not by_column(view.maps) or (view.maps and not by_column(view.functions)):
        keys = check_columns(columns, None, "The view")
        return replace(view, maps=(*view.maps, functools.partial(_keep_keys, keys=keys)))
    try:
        table = view.table.with_columns(columns)
    except ColumnError as error:
        if view.transform is None or by_column([view.transform]):
            raise
        raise ColumnError(
            f"{error} A transform= is not run when columns are named. For a column that it makes, give that "
            "function to map."
        ) from None
    names: dict[Any, Any] = {key: key for key in table.schema.keys}
    if table.schema.form == "tuple":  # a tuple's functions are keyed by position, which changes
        names = {
            place: table.schema.keys.index(key) for place, key in enumerate(view.schema.keys) if key in names
        }
    return replace(view, table=table, transform=None, maps=renamed_functions(view.functions, names))


def renamed_functions(functions: Iterable[Transform], names: Mapping[Key, Key]) -> tuple[Transform, ...]:
    """Return the functions by column, for just the columns in `names`, which gives their new names."""
    renamed = []
    for function in functions:
        if isinstance(function, ColumnMap) and function.keys() & names.keys():
            renamed.append(ColumnMap({names[key]: fn for key, fn in function.items() if key in names}))
            renamed[-1].checked = function.checked
    return tuple(renamed)


def _keep_keys(sample: Any, keys: list[Key]) -> dict[Any, Any]:
    if not isinstance(sample, Mapping):
        raise ColumnError(
            f"after map it is a {type(sample).__name__}, which has no columns. Leave columns out."
        )
    check_columns(keys, list(sample), "after map it")
    return {key: sample[key] for key in keys}
