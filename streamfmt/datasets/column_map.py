"""Functions that change some columns of a sample, and leave the others as they are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from streamfmt.errors import ColumnError, blame
from streamfmt.options import check_callable
from streamfmt.reading import Schema, check_columns

Transform = Callable[[Any], Any]


class ColumnMap(dict[Any, Transform]):
    """A function for each of some columns: a dict's keys, or a tuple's places. It is called with a sample."""

    #: Whether the keys were checked against the dataset's index. If so, a sample may lack some of them.
    checked = False

    def __call__(self, sample: Any) -> Any:
        if not isinstance(sample, Mapping | tuple):
            raise ColumnError(
                f"it is a {type(sample).__name__}, which has no columns. Give one function, not a dict."
            )
        columns = dict(sample) if isinstance(sample, Mapping) else dict(enumerate(sample))
        if not self.checked:
            check_columns(self, list(columns), "it")
        for key, function in self.items():
            if key in columns:
                try:
                    columns[key] = function(columns[key])
                except Exception as error:
                    raise blame(error, f"column {key!r}") from error
        return columns if isinstance(sample, Mapping) else tuple(columns.values())


def by_column(functions: Iterable[Transform]) -> bool:
    """Tell whether all these functions are `ColumnMap`s, which keep a sample's form and keys."""
    return all(isinstance(function, ColumnMap) for function in functions)


def check_transform(name: str, transform: Any, schema: Schema | None, *, optional: bool = True) -> Any:
    """Return a function of a sample, given one or a dict of them by column.

    `schema` is the form of the samples that it will get, or None if that is unknown.
    """
    if callable(transform) or not isinstance(transform, Mapping):
        return check_callable(name, transform, optional)
    column_map = ColumnMap(
        {key: check_callable(f"{name}[{key!r}]", fn, False) for key, fn in transform.items()}
    )
    column_map.checked = not column_map
    if column_map and schema is not None and schema.columns and schema.form in ("dict", "tuple", "value"):
        keys = [key for key in schema.keys if key is not None]
        check_columns(column_map, range(len(keys)) if schema.form == "tuple" else keys, "The dataset")
        column_map.checked = True
    return column_map
