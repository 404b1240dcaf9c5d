"""The form of a dataset's samples, and decoded columns seen as samples or as a batch's columns."""

from __future__ import annotations

import contextlib
import copy
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import ColumnError, CorruptDataError
from streamfmt.format import values
from streamfmt.format.columns import width_of
from streamfmt.format.index import Root
from streamfmt.format.rows import Key, form_of
from streamfmt.format.types import MISSING, ValueType
from streamfmt.options import suggest
from streamfmt.reading.column import Column

# Samples are built this many at a time, or fewer if their stored bytes would be more than this.
_AHEAD_ROWS, _AHEAD_BYTES = 512, 512 << 10


@dataclass(frozen=True)
class Schema:
    """The outer form of every sample, and each column's type and shape where a batch of it is a tensor."""

    form: str  # "dict", "tuple" or "value"; "mixed" if there are several; "any" if the user's code decides
    columns: Mapping[Key, ValueType | None]

    @classmethod
    def of(cls, root: Root, columns: Iterable[Key] | None, url: str) -> Schema:
        """Return the schema of a stored dataset, or of the chosen columns of it."""
        form = next(iter(root.forms), "dict") if len(root.forms) <= 1 else "mixed"
        keys = sorted(root.columns) if form == "tuple" else list(root.columns)  # type: ignore[type-var]
        if columns is not None:
            named = [key for key in keys if isinstance(key, int if form == "tuple" else str)]
            keys = check_columns(columns, named if root.samples else None, url)
            form = "tuple" if form == "tuple" else "dict"
        stored = {key: root.columns[key] for key in keys if key in root.columns}
        return cls(form, {key: column.stacked(root.samples) for key, column in stored.items()})

    @property
    def keys(self) -> list[Key]:
        """The columns' keys."""
        return list(self.columns)


def check_columns(columns: Any, known: Sequence[Key] | None, where: str) -> list[Key]:
    """Return the chosen columns without repeats. One that is not `known` raises ColumnError."""
    if isinstance(columns, str | bytes) or not isinstance(columns, Iterable):
        raise ColumnError(f"columns={columns!r} is not a list. Give a list of names, such as [{columns!r}].")
    keys = [key.item() if isinstance(key, np.generic) else key for key in columns]
    if not keys:
        raise ColumnError("columns=[] names no column. Name one or more, or give None for all.")
    for key in keys:
        if known is not None and (type(key) not in (str, int) or key not in known):
            listed = ", ".join(map(repr, known[:30])) + (", ..." if len(known) > 30 else "")
            advice = (
                f"Its columns are {listed}." if known else "Its samples are not dicts, so leave columns out."
            )
            raise ColumnError(f"{where} has no column {key!r}.{suggest(key, known)} {advice}")
    return list(dict.fromkeys(keys))


class Samples:
    """The gathered columns of some rows, from which samples or a batch's columns are built.

    The methods' `plain` is passed on to `values.decode`.
    """

    def __init__(self, schema: Schema, columns: Mapping[Key, Column], *, open_images: bool = True) -> None:
        self._form, self.columns, self._open_images = schema.form, columns, open_images
        self._ahead: dict[int, Any] = {}  # samples that are built and not yet asked for, by row
        self._next_row = 1  # the first that is not built; a lone row is not worth building ahead

    @property
    def complete(self) -> bool:
        """Whether `array` fills every row."""
        return True

    def sizes(self) -> Any:
        """Return the bytes of each row's values, or 0 if there is no column."""
        return sum(column.lengths for column in self.columns.values())

    def part(self, start: int, stop: int) -> Self:
        """Return some of the rows."""
        part = copy.copy(self)
        part._ahead, part._next_row = {}, 1
        part.columns = {key: column.part(start, stop) for key, column in self.columns.items()}
        return part

    def fields(self, row: int, *, plain: bool = False) -> dict[Key, Any]:
        """Return the values that one row has, by column."""
        return {
            key: column.value(row, open_images=self._open_images, plain=plain)
            for key, column in self.columns.items()
            if column.type_of(row) != MISSING
        }

    def sample(self, row: int, *, plain: bool = False) -> Any:
        """Return one row as the sample that was written. Rows are quickest to get in order."""
        if row == self._next_row:
            self._build_ahead()
        if row in self._ahead:
            return self._ahead.pop(row)
        sample = self.fields(row, plain=plain)
        form = form_of(list(sample)) if self._form == "mixed" else self._form
        if form == "dict":
            return sample
        if form == "value":
            return sample.get(None)
        keys = list(sample)
        if self._form == "mixed":
            keys.sort(key=lambda key: key if isinstance(key, int) else -1)
        return tuple(sample[key] for key in keys)

    def objects(self, key: Key, *, plain: bool = False) -> list[Any]:
        """Return a column as a list, with None for a missing value."""
        column = self.columns[key]
        if self._open_images:
            return column.objects(plain=plain)
        with contextlib.suppress(values.NotPlainError):  # only the values that may hold an image
            return column.objects(plain=True)
        return [column.value(row, open_images=False, plain=plain) for row in range(len(column.lengths))]

    def array(self, key: Key, kind: ValueType) -> NDArray[Any]:
        """Return [rows, *shape]: a column that the schema says is a tensor."""
        column = self.columns[key]
        if column.tags is not None or (column.lengths != width_of(kind)).any():
            raise CorruptDataError(f"the column {key!r} is not what the index says")
        shape: Any = kind.shape
        return np.frombuffer(column.joined(), kind.dtype).reshape(len(column.lengths), *shape)

    def _build_ahead(self) -> None:
        """Build the next few samples column by column, if they are small and plain, and have every column.

        Otherwise, or if a value fails, the remaining samples are built one at a time.
        """
        start, self._next_row = self._next_row, -1
        columns = list(self.columns.values())
        if self._form == "mixed" or not columns or any(MISSING in column.types for column in columns):
            return
        sizes = sum(column.lengths[start : start + _AHEAD_ROWS] for column in columns)
        stop = start + int(np.searchsorted(np.cumsum(sizes), _AHEAD_BYTES))
        if stop - start < 2:
            return
        with contextlib.suppress(Exception):
            rows = zip(*[column.part(start, stop).objects(plain=True) for column in columns])
            samples: Iterable[Any]
            if self._form == "dict":
                samples = map(dict, map(zip, itertools.repeat(list(self.columns)), rows))
            else:
                samples = rows if self._form == "tuple" else map(operator.itemgetter(0), rows)
            self._ahead, self._next_row = dict(zip(range(start, stop), samples)), stop
