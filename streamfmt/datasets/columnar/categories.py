"""The groups of samples that have equal values in one stored column. A machine reads them once."""

from __future__ import annotations

import datetime as dt
import decimal
import uuid
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt.datasets.columnar.columns import number_dtype, one_column, read_windows
from streamfmt.datasets.columnar.parts import ColumnPart, in_view_order, narrowest, parts, view_of_blocks
from streamfmt.datasets.view import View
from streamfmt.errors import ColumnError
from streamfmt.format import values
from streamfmt.format.rows import Key
from streamfmt.format.types import parse_type
from streamfmt.order.permutation import Ints
from streamfmt.reading import Table

_GROUP_TYPES = (int, float, str, bytes, dt.date, dt.time, dt.timedelta, decimal.Decimal, uuid.UUID)

# These two bound what a column that is no column of groups costs before it is refused.
_LONGEST_GROUP, _MOST_KEPT_VALUES = 4096, 1 << 16


class _TooManyError(Exception):
    """Some rows have more distinct values than were allowed."""


class Categories(NamedTuple):
    """The distinct values of a column, and which of them each sample has."""

    #: [samples], into `values`, in the narrowest unsigned dtype.
    codes: NDArray[Any]
    #: Sorted. A list or an array is a tuple here.
    values: list[Any]


def groups(view: View, key: Key, most: int) -> Categories:
    """Return the groups of samples that have equal values in a column. More than `most` are refused."""
    view, key = one_column(view, key)
    try:
        codes, numbers = _stored_codes(view, key, most)
    except _TooManyError:  # a view may have far fewer than the blocks that it lies in
        try:
            codes, numbers = _read_codes(view, key, most)
        except _TooManyError:
            raise ColumnError(
                f"The column {key!r} has more than {most:,} distinct values, which is the limit for groups. "
                "Round it or cut it into ranges with compute, and zip the result."
            ) from None
    if None in numbers:
        raise ColumnError(
            f"{view.name_of(int((codes == numbers[None]).argmax()))} has no group: its {key!r} is None, NaN "
            "or missing. Leave such samples out with filter, or give them a value with compute and zip."
        )
    ordered = in_order(numbers)
    return Categories(narrowest(np.argsort([numbers[value] for value in ordered]))[codes], ordered)


def in_order(groups: Collection[Any]) -> list[Any]:
    """Return the values of some groups, sorted. If they cannot be compared, their texts are."""
    try:
        return sorted(groups)
    except TypeError:
        return sorted(groups, key=repr)


def _stored_codes(view: View, key: Key, most: int) -> tuple[NDArray[Any], dict[Any, int]]:
    """Return what `_read_codes` does, from the parts that the machine keeps."""
    numbers: dict[Any, int] = {}
    arrays = []
    for codes, encoded in parts(view, key, _codes):
        renumbered = np.zeros(len(encoded), np.int64)
        for code in np.flatnonzero(np.bincount(codes)).tolist():
            kind, data = encoded[code]
            renumbered[code] = numbers.setdefault(values.decode(parse_type(kind), data), len(numbers))
        if len(numbers) > most:
            raise _TooManyError
        arrays.append(narrowest(renumbered)[codes])
    return in_view_order(view, arrays), numbers


def _codes(table: Table, key: Key, blocks: Ints) -> ColumnPart:
    """Return a code for each row, and the type and the bytes of each code's value."""
    codes, numbers = _read_codes(view_of_blocks(table, blocks), key, _MOST_KEPT_VALUES)
    return ColumnPart(codes, list(map(values.encode, numbers)))


def _read_codes(view: View, key: Key, most: int) -> tuple[NDArray[Any], dict[Any, int]]:
    """Return a code for each sample, and the code of each distinct value. It stops at more than `most`."""
    numbers: dict[Any, int] = {}
    arrays = [np.zeros(0, np.uint8)]
    kind = view.table.schema.columns.get(key) if number_dtype(view.table, key) is not None else None
    distinct: Iterable[Any]
    for read in read_windows(view, key, kind):
        if kind:
            distinct, codes = np.unique(read, return_inverse=True)
        else:
            if not set(map(type, read)) <= {str, int, type(None)}:  # which are their own groups
                read = [_group_of(value, key) for value in read]
            distinct = code_of = {value: code for code, value in enumerate(dict.fromkeys(read))}
            codes = np.fromiter(map(code_of.__getitem__, read), np.int64, len(read))
        renumbered = [numbers.setdefault(_group_of(value, key), len(numbers)) for value in distinct]
        if len(numbers) > most:
            raise _TooManyError
        arrays.append(narrowest(np.array(renumbered))[codes])
    return np.concatenate(arrays), numbers


def _group_of(value: Any, key: Key) -> Any:
    """Return a value in a form that can be compared and hashed, and None for NaN."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | str | bytes) and len(value) > _LONGEST_GROUP:
        raise ColumnError(
            f"The column {key!r} holds a value of length {len(value):,}, which cannot name a group. "
            "Name a column of numbers, or of short texts or lists."
        )
    if isinstance(value, list | tuple):
        return tuple(_group_of(item, key) for item in value)
    if value is not None and not isinstance(value, _GROUP_TYPES):
        raise ColumnError(
            f"The column {key!r} holds a {type(value).__name__}, which cannot name a group. "
            "Name a column of numbers, texts or short lists of those."
        )
    return value if value == value else None
