"""Arrow columns as Python values, with the meaning that Hugging Face's features give them."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from streamfmt.errors import InputError
from streamfmt.sources.media import checked_image

#: Finishes a value that is not None.
Finish = Callable[[Any], Any]

_IMAGE = {"_type": "Image"}


def features(schema: pa.Schema) -> dict[str, Any]:
    """Return the features that `datasets` recorded for the columns, or those that their names suggest."""
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, LookupError, ValueError):
        return {"image": _IMAGE, "img": _IMAGE, "images": [_IMAGE]}


def class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the names behind each column of labels."""
    return {
        name: feature["names"]
        for name, feature in features(schema).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    }


def to_values(column: pa.Array, feature: Any) -> tuple[list[Any], Finish | None]:
    """Return a column's values, and what is left to do to each."""
    if isinstance(column.type, pa.FixedShapeTensorType):
        tensors = iter(column.drop_null().to_numpy_ndarray() if column.null_count < len(column) else ())
        return [next(tensors) if valid else None for valid in column.is_valid().to_pylist()], None
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    plain, finish = _plan(column.type, feature)
    return (column if plain == column.type else column.view(plain)).to_pylist(), finish


def _plan(kind: pa.DataType, feature: Any) -> tuple[pa.DataType, Finish | None]:
    """Return the type as which values are taken out of Arrow, and how to finish them."""
    if getattr(kind, "unit", None) == "ns":
        # Arrow would refuse these, round them, or make pandas objects, by what is installed.
        return pa.int64(), _nanoseconds(kind)
    if pa.types.is_interval(kind):
        return kind, tuple
    if pa.types.is_struct(kind):
        return _plan_struct(kind, feature if isinstance(feature, dict) else {})
    if pa.types.is_map(kind):
        (keys, key), (items, item) = _plan(kind.key_type, None), _plan(kind.item_type, None)
        if not key and not item:
            return kind, None
        return pa.map_(keys, items), lambda pairs: [(_apply(key, k), _apply(item, v)) for k, v in pairs]
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        items, item = _plan(kind.value_type, _item_feature(feature))
        if item is None:
            return kind, None
        field = kind.value_field.with_type(items)
        large = pa.types.is_large_list(kind)
        plain = pa.large_list(field) if large else pa.list_(field, getattr(kind, "list_size", -1))
        return plain, lambda values: [_apply(item, value) for value in values]
    return kind, None


def _plan_struct(kind: pa.StructType, feature: dict[str, Any]) -> tuple[pa.DataType, Finish | None]:
    if feature.get("_type") == "Image" and {field.name for field in kind} == {"bytes", "path"}:
        return kind, _image
    plans = {field.name: _plan(field.type, feature.get(field.name)) for field in kind}
    if not any(finish for _, finish in plans.values()):
        return kind, None
    plain = pa.struct([field.with_type(plans[field.name][0]) for field in kind])
    return plain, lambda fields: {name: _apply(plans[name][1], value) for name, value in fields.items()}


def _item_feature(feature: Any) -> Any:
    if isinstance(feature, list):
        return feature[0] if feature else None
    return feature.get("feature") if isinstance(feature, dict) else None


def _apply(finish: Finish | None, value: Any) -> Any:
    return value if finish is None or value is None else finish(value)


def _nanoseconds(kind: pa.DataType) -> Finish:
    exact: Any
    if pa.types.is_timestamp(kind):
        coarse, exact = pa.timestamp("us", kind.tz), np.datetime64
    else:
        coarse, exact = (pa.time64 if pa.types.is_time(kind) else pa.duration)("us"), np.timedelta64
    return lambda count: exact(count, "ns") if count % 1000 else pa.scalar(count // 1000, coarse).as_py()


def _image(fields: dict[str, Any]) -> Any:
    if fields["bytes"] is not None:
        return checked_image(fields["bytes"])
    if fields["path"] is None:
        return None
    raise InputError(
        f"the image is not in the file, which only names it: {fields['path']!r}. Leave the column out with "
        "--columns, or follow the Hugging Face recipe in docs/convert.md."
    )
