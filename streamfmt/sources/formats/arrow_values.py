"""Arrow columns as Python values, with the meaning that Hugging Face's features give them."""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamfmt.errors import InputError
from streamfmt.sources.formats import hub_features
from streamfmt.sources.media import checked_image

#: Finishes a value that is not None.
Finish = Callable[[Any], Any]

_NUMBERS = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")


def is_vector(kind: pa.DataType) -> bool:
    """Say if a type is that of embeddings: lists of floats, or of a fixed number of integers."""
    return is_numbers(kind) and (pa.types.is_fixed_size_list(kind) or pa.types.is_floating(kind.value_type))


def to_values(column: pa.Array, feature: Any, arrays: bool) -> tuple[list[Any], Finish | None]:
    """Return a column's values, and what is left to do to each. `arrays` makes lists of numbers arrays."""
    if isinstance(column.type, pa.FixedShapeTensorType):
        tensors = iter(column.drop_null().to_numpy_ndarray() if column.null_count < len(column) else ())
        return [next(tensors) if valid else None for valid in column.is_valid().to_pylist()], None
    if pa.types.is_dictionary(column.type):  # rows share their value, which may be large
        used = column.indices.dictionary_encode()
        values, finish = to_values(column.dictionary.take(used.dictionary), feature, arrays)
        return [None if index is None else values[index] for index in used.indices.to_pylist()], finish
    if arrays and is_numbers(column.type) and not column.null_count and not column.flatten().null_count:
        ends = np.cumsum(pc.list_value_length(column).to_numpy()).tolist()
        numbers = column.flatten().to_numpy()
        return [numbers[start:end] for start, end in itertools.pairwise([0, *ends])], None
    plain, finish = _plan(column.type, feature, arrays)
    return (column if plain == column.type else column.view(plain)).to_pylist(), finish


def finished(column: pa.Array, feature: Any, arrays: bool) -> list[Any]:
    """Return a column's values, with nothing left to do. One that is bad raises an error."""
    values, finish = to_values(column, feature, arrays)
    return [_apply(finish, value) for value in values] if finish else values


def is_image(kind: pa.DataType, feature: Any) -> bool:
    """Say if values are images as `datasets` stores them: each file's bytes, or its path."""
    names = {field.name for field in kind} if pa.types.is_struct(kind) else None
    return hub_features.type_of(feature) == "Image" and names == {"bytes", "path"}


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_numbers(kind: pa.DataType) -> bool:
    """Say if a type is that of lists of numbers."""
    return _is_list(kind) and (pa.types.is_integer(kind.value_type) or pa.types.is_floating(kind.value_type))


def _plan(kind: pa.DataType, feature: Any, arrays: bool) -> tuple[pa.DataType, Finish | None]:
    """Return the type as which values are taken out of Arrow, and how to finish them."""
    meaning = hub_features.type_of(feature)
    if meaning == "Json":
        return kind, _json
    if meaning in ("Array2D", "Array3D", "Array4D", "Array5D") and _NUMBERS.fullmatch(
        str(feature.get("dtype"))
    ):
        return kind, functools.partial(_array, feature["dtype"])
    if is_image(kind, feature):
        return kind, _image
    if arrays and is_numbers(kind):
        dtype = pa.array([], kind.value_type).to_numpy().dtype
        return kind, lambda values: values if None in values else np.array(values, dtype)
    if getattr(kind, "unit", None) == "ns":
        # Arrow would refuse these, round them, or make pandas objects, by what is installed.
        return pa.int64(), _nanoseconds(kind)
    if pa.types.is_interval(kind):
        return kind, tuple
    if pa.types.is_struct(kind):
        return _plan_struct(kind, feature, arrays)
    if pa.types.is_map(kind):
        (keys, key), (items, item) = _plan(kind.key_type, None, False), _plan(kind.item_type, None, arrays)
        if not key and not item:
            return kind, None
        return pa.map_(keys, items), lambda pairs: [(_apply(key, k), _apply(item, v)) for k, v in pairs]
    if _is_list(kind):
        items, item = _plan(kind.value_type, hub_features.of_items(feature), arrays)
        if item is None:
            return kind, None
        field = kind.value_field.with_type(items)
        large = pa.types.is_large_list(kind)
        plain = pa.large_list(field) if large else pa.list_(field, getattr(kind, "list_size", -1))
        return plain, lambda values: [_apply(item, value) for value in values]
    return kind, None


def _plan_struct(kind: pa.StructType, feature: Any, arrays: bool) -> tuple[pa.DataType, Finish | None]:
    features = feature if isinstance(feature, dict) else {}
    plans = {field.name: _plan(field.type, features.get(field.name), arrays) for field in kind}
    if not any(finish for _, finish in plans.values()):
        return kind, None
    plain = pa.struct([field.with_type(plans[field.name][0]) for field in kind])
    return plain, lambda fields: {name: _apply(plans[name][1], value) for name, value in fields.items()}


def _apply(finish: Finish | None, value: Any) -> Any:
    return value if finish is None or value is None else finish(value)


def _nanoseconds(kind: pa.DataType) -> Finish:
    exact: Any
    if pa.types.is_timestamp(kind):
        coarse, exact = pa.timestamp("us", kind.tz), np.datetime64
    else:
        coarse, exact = (pa.time64 if pa.types.is_time(kind) else pa.duration)("us"), np.timedelta64
    return lambda count: exact(count, "ns") if count % 1000 else pa.scalar(count // 1000, coarse).as_py()


def _json(text: Any) -> Any:
    try:
        return json.loads(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"it is not valid JSON ({error}).") from error


def _array(dtype: str, rows: Any) -> np.ndarray:
    try:
        return np.array(rows, dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"it is no array of {dtype} ({error}).") from error


def _image(fields: dict[str, Any]) -> Any:
    if fields["bytes"] is not None:
        return checked_image(fields["bytes"])
    if fields["path"] is None:
        return None
    raise InputError(
        f"the image is not in the file, which only names it: {fields['path']!r}. Leave the column out with "
        "--columns, or follow the Hugging Face recipe in docs/convert.md."
    )
