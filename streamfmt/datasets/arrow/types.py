"""Finds the one Arrow type that holds all of a column's values, and fits each value to it."""

from __future__ import annotations

import datetime as dt
import decimal
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamfmt.datasets.arrow.json_text import Note, as_array, image_file, to_json
from streamfmt.format.images import Image

#: How Hugging Face keeps an image in Parquet.
IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])

# A dict with more keys than this is a map of data, and readers fail on very deep schemas.
_MOST_FIELDS = 1000
_DEEPEST = 24

_LONGEST_SPAN = dt.timedelta(microseconds=(1 << 63) - 1)
_EXACT_IN_FLOAT = 1 << 53


class Conversion(NamedTuple):
    """An Arrow type, and what makes a value that is not None fit it."""

    type: pa.DataType
    convert: Callable[[Any], Any] | None = None
    dtype: np.dtype[Any] | None = None  # if the type is one of numbers

    def fit(self, value: Any) -> Any:
        return value if value is None or self.convert is None else self.convert(value)


class Survey:
    """What has been seen at one place of the samples: a column, or the items or a field of one."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._families: set[str] = set()  # values of one family can share a type
        self._changes: set[str] = set()
        self._count = 0
        self._items: Survey | None = None
        self._fields: dict[str, Survey] = {}
        self._dicts = 0
        self._mapped: Survey | None = None  # the second items, while every list is of pairs
        self._only_pairs = True
        self._dtypes: set[np.dtype[Any]] = set()
        self._low = self._high = 0
        self._digits = 1  # of decimals, before the point
        self._scales: set[int] = set()
        self._zones: set[str | None] = set()
        self._nanoseconds = False
        self._unpack = False  # whether any value is not yet what Arrow takes

    def add(self, value: Any) -> None:
        """Take one more value into account."""
        self._count += 1
        if value is not None and (family := self._family(value)):
            self._families.add(family)

    def _family(self, value: Any) -> str | None:
        cls = type(value)
        if cls is str:
            return "str" if is_unicode(value) else "json"
        if cls is int or cls is float:
            self._add_numbers(np.dtype(cls), *((value, value) if cls is int else (0, 0)))
            return "number"
        if cls in _SIMPLE:
            return _SIMPLE[cls]
        if cls is list or cls is tuple:
            return self._add_list(value)
        if cls is dict:
            return self._add_dict(value)
        if cls is decimal.Decimal:
            return self._add_decimal(value)
        if cls is dt.datetime:
            self._zones.add(_zone(value))
            return "timestamp"
        if cls is dt.time:
            return "json" if value.tzinfo else "time"
        if cls is dt.timedelta:
            return "duration" if -_LONGEST_SPAN <= value <= _LONGEST_SPAN else "json"
        if (array := as_array(value)) is None:
            self._changes.add("PIL images as PNG or TIFF files")
            return "image"
        self._unpack = True
        return self._add_list(array) if array.ndim else self._add_scalar(array)

    def _add_numbers(self, dtype: np.dtype[Any], low: int, high: int) -> None:
        self._dtypes.add(dtype)
        self._low, self._high = min(self._low, low), max(self._high, high)

    def _add_elements(self, array: np.ndarray) -> None:
        whole = array.dtype.kind != "f" and array.size
        low, high = (int(array.min()), int(array.max())) if whole else (0, 0)
        self._add_numbers(array.dtype.newbyteorder("="), low, high)
        self._families.add("number")

    def _add_scalar(self, array: np.ndarray) -> str | None:
        if array.dtype.kind in "iuf":
            self._add_elements(array)
            return None
        value = array.item()
        if array.dtype.kind in "Mm" and type(value) is int:  # Python's own types cannot hold it
            self._nanoseconds = True
            family = "timestamp" if array.dtype.kind == "M" else "duration"
            return family if np.datetime_data(array.dtype) == ("ns", 1) else "json"
        if value is None:
            self._changes.add("NaT as null")
            return None
        return self._family(value)

    def _add_list(self, values: Any) -> str:
        if self._depth >= _DEEPEST:
            return "json"
        items = self._items = self._items or Survey(self._depth + 1)
        self._add_pairs(values)
        if type(values) is not list:
            self._changes.add("tuples as lists" if type(values) is tuple else "arrays and tensors as lists")
        if isinstance(values, np.ndarray) and values.dtype.kind in "iuf":
            if values.ndim > 1:  # all the rows, end to end, stand for each of them
                rows, length, *rest = values.shape
                items._families.add(items._add_list(values.reshape(rows * length, *rest)))
            else:
                items._add_elements(values)
        elif type(values) is list and set(map(type, values)) == {int}:
            items.add(min(values))
            items.add(max(values))
        else:
            for value in values:
                items.add(value)
        return "list"

    def _add_pairs(self, values: Any) -> None:
        """Follow whether all lists are as Arrow gives a map: (key, value) tuples with distinct text keys."""
        self._only_pairs = (
            self._only_pairs
            and type(values) is list
            and all(type(pair) is tuple and len(pair) == 2 and type(pair[0]) is str for pair in values)
            and len({key for key, _ in values if is_unicode(key)}) == len(values)
        )
        for _, value in values if self._only_pairs else ():
            self._mapped = self._mapped or Survey(self._depth + 2)
            self._mapped.add(value)

    def _add_dict(self, fields: dict[Any, Any]) -> str:
        named = all(type(key) is str and is_unicode(key) for key in fields)
        if not named or self._depth >= _DEEPEST or len(self._fields) > _MOST_FIELDS:
            return "json"
        self._dicts += 1
        for key, value in fields.items():
            if key not in self._fields:
                self._fields[key] = Survey(self._depth + 1)
            self._fields[key].add(value)
        return "dict"

    def _add_decimal(self, number: decimal.Decimal) -> str:
        _, digits, exponent = number.as_tuple()
        if not isinstance(exponent, int):  # NaN or infinite
            return "json"
        self._digits = max(self._digits, len(digits) + exponent)
        self._scales.add(max(0, -exponent))
        return "decimal"

    def plan(self, note: Note) -> Conversion:
        """Return the type that holds every value seen, and tell `note` what it changes."""
        plan = self._typed_plan(note) if len(self._families) <= 1 else None
        if plan is None:
            note("values that no Parquet type holds together as JSON text")
            return Conversion(pa.string(), lambda value: to_json(value, note).decode())
        for change in sorted(self._changes):
            note(change)
        return Conversion(plan.type, lambda value: plan.fit(_unpacked(value))) if self._unpack else plan

    def _typed_plan(self, note: Note) -> Conversion | None:
        unit = "ns" if self._nanoseconds else "us"
        match next(iter(self._families), "none"):
            case "number":
                return self._number_plan(note)
            case "list" if self._only_pairs and self._mapped is not None:
                item = self._mapped.plan(note)
                return Conversion(
                    pa.map_(pa.string(), item.type),
                    lambda pairs: [(key, item.fit(value)) for key, value in pairs],
                )
            case "list" if self._items is not None:
                return self._list_plan(self._items.plan(note))
            case "dict" if 0 < len(self._fields) <= _MOST_FIELDS:
                return self._dict_plan(note)
            case "decimal" if (precision := self._digits + max(self._scales)) <= 76:
                if len(self._scales) > 1:
                    note(f"decimals with {max(self._scales)} places")
                return Conversion(
                    (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, max(self._scales))
                )
            case "timestamp" if len(self._zones) <= 1:
                return Conversion(pa.timestamp(unit, next(iter(self._zones), None)))
            case "timestamp" if None not in self._zones:
                note("times of several zones in UTC")
                return Conversion(pa.timestamp(unit, "UTC"))
            case "duration":
                return Conversion(pa.duration(unit))
            case "uuid":
                note("UUIDs as text")
                return Conversion(pa.string(), str)
            case family:
                return _PLANS.get(family)

    def _number_plan(self, note: Note) -> Conversion | None:
        kinds = {dtype.kind for dtype in self._dtypes}
        dtype = np.result_type(*self._dtypes)
        if "f" in kinds:
            if max(-self._low, self._high) > _EXACT_IN_FLOAT:
                return None
            dtype = np.promote_types(dtype, np.float32)  # few readers take float16
        elif self._high >= 1 << 63:
            if self._low < 0 or self._high >= 1 << 64:
                return None
            dtype = np.dtype(np.uint64)
        elif self._low < -(1 << 63):
            return None
        elif dtype.kind == "f":  # NumPy's answer for signed and unsigned 64-bit integers
            dtype = np.dtype(np.int64)
        if self._dtypes != {dtype}:
            note(f"numbers of type {', '.join(sorted(map(str, self._dtypes)))} as {dtype}")
        return Conversion(
            pa.from_numpy_dtype(dtype), float if "f" in kinds and len(kinds) > 1 else None, dtype
        )

    def _list_plan(self, item: Conversion) -> Conversion:
        def convert(values: Any) -> Any:
            if isinstance(values, np.ndarray) and values.dtype.kind not in "Mm":  # tolist would retype times
                if item.dtype is not None and values.dtype == item.dtype:
                    return values  # Arrow takes it whole, with no object for each number
                values = values.tolist()
            return list(values) if item.convert is None else [item.fit(value) for value in values]

        return Conversion(pa.list_(item.type), convert if item.convert or self._unpack else None)

    def _dict_plan(self, note: Note) -> Conversion:
        plans = {key: field.plan(note) for key, field in self._fields.items()}
        if any(field._count < self._dicts for field in self._fields.values()):
            note("keys that a dict lacks as null")
        return Conversion(
            pa.struct([(key, plan.type) for key, plan in plans.items()]),
            lambda fields: {key: plans[key].fit(value) for key, value in fields.items()},
        )


def _unpacked(value: Any) -> Any:
    """Return a tensor as an array, and a NumPy or torch scalar as Python's."""
    array = as_array(value)
    return value if array is None else array if array.ndim else array.item()


def is_unicode(text: str) -> bool:
    """Tell whether UTF-8 can hold a text."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:  # a lone surrogate
        return False


def _zone(moment: dt.datetime) -> str | None:
    """Return the name by which Arrow knows a moment's time zone."""
    if (offset := moment.utcoffset()) is None:
        return None
    text = moment.strftime("%z")
    fixed = f"{text[:3]}:{text[3:]}" if offset and len(text) == len("+0100") else "UTC"
    return getattr(moment.tzinfo, "key", fixed)


_SIMPLE = {
    bool: "bool",
    bytes: "bytes",
    bytearray: "bytes",
    dt.date: "date",
    uuid.UUID: "uuid",
    Image: "image",
    complex: "json",
}
_PLANS = {
    "none": Conversion(pa.null()),
    "bool": Conversion(pa.bool_()),
    "str": Conversion(pa.string()),
    "bytes": Conversion(pa.binary()),
    "date": Conversion(pa.date32()),
    "time": Conversion(pa.time64("us")),
    "image": Conversion(
        IMAGE, lambda image: {"bytes": image.data if type(image) is Image else image_file(image)}
    ),
}
