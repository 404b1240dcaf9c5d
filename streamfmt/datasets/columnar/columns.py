"""One stored column of a view as an array: its values, or their lengths.

Nothing here decodes media or calls the view's functions. A machine reads numbers and lengths once.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sized
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamfmt.datasets.arrow.json_text import as_array
from streamfmt.datasets.columnar.parts import ColumnPart, in_view_order, parts, view_of_blocks
from streamfmt.datasets.columnar.zipped import ZippedTable
from streamfmt.datasets.mixture import Mixture
from streamfmt.datasets.pipeline.scanning import scan_windows
from streamfmt.datasets.selections import Selection
from streamfmt.datasets.view import View
from streamfmt.errors import ColumnError
from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType
from streamfmt.order.permutation import Ints
from streamfmt.reading import Table


def one_column(view: View, key: Key) -> tuple[View, Key]:
    """Return the view's samples with just one column as it is stored, and that column's key.

    A zipped or renamed column is read from its own dataset, so that what the cache has of it serves again.
    """
    bare = View(view.table, view.selection, view.fingerprint, open_images=view.open_images)
    if view.table.schema.form == "value":  # as for pack, any name stands for the one value
        return bare, None
    table = view.table.with_columns([key])
    if not isinstance(table, ZippedTable):
        return replace(bare, table=table), key
    side, key = table.origin_of(key)
    if side.is_first and type(side.view.selection) is Selection:  # the two tables have the same rows
        origin_view = replace(bare, table=side.view.table)
    elif view.selection is table.selection:
        origin_view = side.view
    else:
        origin_view = side.view.picked(table.layout.indices_at(view.selection.take(np.arange(len(view)))))
    return one_column(replace(origin_view, open_images=view.open_images), key)


def column(view: View, key: Key) -> NDArray[Any]:
    """Return a column: [samples, *shape] of numbers if its values are all alike, and else objects."""
    view, key = one_column(view, key)
    if (dtype := number_dtype(view.table, key)) is not None:
        arrays = [part.numbers.astype(dtype, copy=False) for part in parts(view, key, _numbers)]
        return in_view_order(view, arrays).astype(dtype, copy=False)
    kind = view.table.schema.columns.get(key)
    if kind is None or not holds_real_numbers(kind):
        return array_of([value for read in read_windows(view, key, None) for value in read])
    shape: Any = kind.shape
    array, done = np.empty((len(view), *shape), kind.dtype), 0
    for read in read_windows(view, key, kind):
        array[done : done + len(read)] = read
        done += len(read)
    return array


def array_of(values: list[Any]) -> NDArray[Any]:
    """Return [values, *shape] if all are numbers, or arrays or tensors of one shape, and else objects."""
    if values and all(
        isinstance(value, int | float | complex) or hasattr(value, "dtype") for value in values
    ):
        arrays = [value if (array := as_array(value)) is None else array for value in values]
        if len(set(map(np.shape, arrays))) == 1:
            return np.array(arrays)
    return np.fromiter(values, object, len(values))


def lengths(view: View, key: Key) -> NDArray[Any]:
    """Return the length of each sample's value, as `Table.lengths` has it, in the narrowest dtype.

    Values whose headers do not tell, such as lists of floats, are read.
    """
    view, key = one_column(view, key)
    if len(view) and number_dtype(view.table, key) is not None:
        raise ColumnError(f"The column {key!r} holds single numbers, which have no length. Use column.")
    return checked_lengths(
        view, key, in_view_order(view, [part.numbers for part in parts(view, key, _lengths)])
    )


def checked_lengths(view: View, key: Key, found: NDArray[Any]) -> NDArray[Any]:
    """Return the lengths that were found for a view's samples, if each has one."""
    if found.min(initial=0) < 0:
        raise ColumnError(
            f"{view.name_of(int(found.argmin()))} has a value with no length in the column {key!r}. "
            "Name a column of arrays, lists, texts or bytes."
        )
    return found


def order_marks(view: View, key: Key) -> list[str]:
    """Return what a fingerprint or a state must cover, beside the view's own, if this column decides order.

    That is nothing for a column of the view's own dataset under its stored name.
    """
    table, stored, beside = view.table, key, []
    while isinstance(table, ZippedTable):
        side, stored = table.with_columns([stored]).origin_of(stored)
        beside += [] if side is table.sides[0] else [side.view.fingerprint]
        table = side.view.table
    return [table.fingerprint, str(stored), *beside] if beside or stored != key else []


def number_dtype(table: Table, key: Key) -> np.dtype[Any] | None:
    """Return the dtype that holds a column, if every row has one number in it."""
    kinds = table.value_types(key)
    if kinds and all(holds_real_numbers(kind) and not kind.shape for kind in kinds):
        return np.result_type(*(np.dtype(kind.dtype) for kind in kinds))
    return None


def holds_real_numbers(kind: ValueType) -> bool:
    """Tell whether a value is a real number or an array of them, in a dtype that NumPy has."""
    # NumPy holds torch's narrow floats as integers.
    foreign = ("bfloat", "float8", "complex")
    return kind.is_numeric and kind.kind != "ints" and not kind.tensor_dtype.startswith(foreign)


def length_of(value: Any) -> int:
    """Return a decoded value's length: 0 for None, and -1 if it has none."""
    if value is None:
        return 0
    return len(value) if isinstance(value, Sized) and getattr(value, "ndim", 1) > 0 else -1


def read_windows(view: View, key: Key, kind: ValueType | None) -> Iterator[Any]:
    """Yield a column a window at a time: as arrays if it has a `kind`, and else as lists."""
    with contextlib.closing(scan_windows(Mixture([view]))) as windows:
        for window in windows:
            yield window.column(key, kind)


def _numbers(table: Table, key: Key, blocks: Ints) -> ColumnPart:
    dtype, read = (
        number_dtype(table, key),
        read_windows(view_of_blocks(table, blocks), key, table.schema.columns[key]),
    )
    return ColumnPart(np.concatenate([np.asarray(values, dtype) for values in read]))


def _lengths(table: Table, key: Key, blocks: Ints) -> ColumnPart:
    found = np.array(table.lengths(key, blocks))
    if len(unknown := np.flatnonzero(found < 0)):
        read = read_windows(view_of_blocks(table, blocks).picked(unknown), key, None)
        found[unknown] = [length_of(value) for values in read for value in values]
    return ColumnPart(found)
