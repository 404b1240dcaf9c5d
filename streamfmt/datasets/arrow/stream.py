"""A view's samples as a stream of Arrow batches."""

from __future__ import annotations

import contextlib
import datetime as dt
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamfmt.datasets.arrow.types import IMAGE, Conversion, Survey, is_unicode
from streamfmt.datasets.columnar.columns import holds_real_numbers
from streamfmt.datasets.mixture import Mixture, Window
from streamfmt.datasets.pipeline.scanning import scan_windows
from streamfmt.datasets.view import View
from streamfmt.errors import UnsupportedValueError
from streamfmt.format.images import Image
from streamfmt.format.rows import Key
from streamfmt.format.types import MISSING, NONE, ValueType

#: The one column of samples that are neither dicts nor tuples.
WHOLE = "value"

#: Every value of these kinds has the type that this one has, so no first pass need read them.
STAND_INS = {"bool": False, "int": 0, "float": 0.0, "bytes": b"", "ints": [0], "image": Image(b"")}

# A function may make a sample far larger than it is stored, so few are held at a time.
_SAMPLES_AT_A_TIME = 256

Rows = Mapping[str, Sequence[Any] | NDArray[Any]]


def to_arrow(view: View) -> pa.RecordBatchReader:
    """Return a reader of the samples. Columns whose type only the values tell are read once before."""
    if not _may_need_pixels(view):
        view = replace(view, open_images=False)
    plans = _plans(view)
    schema = described_schema(plans, view.table.metadata)
    batches = (
        pa.record_batch(
            [_array(name, plan, rows.get(name, [None] * count)) for name, plan in plans.items()],
            schema=schema,
        )
        for count, rows in _read(view)
    )
    return pa.RecordBatchReader.from_batches(schema, batches)


def described_schema(plans: Mapping[str, Conversion], metadata: Mapping[str, Any]) -> pa.Schema:
    """Return a schema with a dataset's metadata, and the features by which tools know images and labels."""
    features: dict[str, Any] = {}
    for name, plan in plans.items():
        if plan.type in (IMAGE, pa.list_(IMAGE)):
            features[name] = {"_type": "Image"} if plan.type == IMAGE else [{"_type": "Image"}]
        elif name == "label" and pa.types.is_int64(plan.type) and isinstance(metadata.get("classes"), list):
            features[name] = {"_type": "ClassLabel", "names": metadata["classes"]}
    described = {"streamfmt": metadata, "huggingface": features and {"info": {"features": features}}}
    fields = [(name, plan.type) for name, plan in plans.items()]
    return pa.schema(fields, {key: json.dumps(value) for key, value in described.items() if value})


def _may_need_pixels(view: View) -> bool:
    """Tell whether the user's code may be given an image. If not, image files keep their bytes."""
    if view.final_schema is None or view.schema.form != "dict":
        return bool(view.functions or view.getitem)
    kinds = [view.table.value_types(key) for key in Mixture([view]).mapped - view.decoding.keys()]
    return any(
        kind.kind in ("image", "list", "tuple", "dict") for column_kinds in kinds for kind in column_kinds
    )


def _plans(view: View) -> dict[str, Conversion]:
    known: dict[str, Conversion | None] = {}
    unknown = view
    if _goes_by_column(view):
        known = {_name(key): _known_plan(view, key) for key in view.schema.keys}
        keys = [key for key in view.schema.keys if known[_name(key)] is None]
        if not keys:
            unknown = view.sliced(range(0))
        elif view.schema.form != "value":
            unknown = replace(view, table=view.table.with_columns(keys))
    surveys = {name: Survey() for name, plan in known.items() if plan is None}
    for _, rows in _read(unknown):
        for name, values in rows.items():
            survey = surveys.get(name) or surveys.setdefault(name, Survey())
            for value in values:
                survey.add(value)
    plans = known | {name: survey.plan(lambda change: None) for name, survey in surveys.items()}
    if unfit := [name for name in plans if not is_unicode(name)]:
        raise _unfit(unfit[0], "its name is not valid Unicode")
    return {name: plan for name, plan in plans.items() if plan is not None}


def _known_plan(view: View, key: Key) -> Conversion | None:
    """Return a column's plan, if the index tells it."""
    stacked = view.schema.columns[key]
    # Few readers take float16, and Arrow has none of torch's other narrow floats.
    narrow = (
        stacked and stacked.is_numeric and stacked.tensor_dtype.startswith(("float16", "bfloat", "float8"))
    )
    if stacked and all(stacked.shape) and (narrow or holds_real_numbers(stacked)):
        arrow_type = pa.float32() if narrow else pa.from_numpy_dtype(stacked.dtype)
        for size in reversed(stacked.shape):
            arrow_type = pa.list_(arrow_type, size)
        return Conversion(arrow_type, lambda value: value.tolist() if hasattr(value, "tolist") else value)
    kinds = set() if key in view.decoding else set(view.table.value_types(key)) - {MISSING, NONE}
    if len(kinds) != 1:
        return None
    kind, survey = kinds.pop(), Survey()
    stand_ins = {**STAND_INS, "str": "", "date": dt.date.min}
    if kind.kind in stand_ins:
        survey.add(stand_ins[kind.kind])
    elif kind.kind == "array" and holds_real_numbers(kind):
        survey.add(np.zeros([1] * len(kind.shape), kind.dtype))
    else:
        return None
    return survey.plan(lambda change: None)


def _stacked(view: View, key: Key) -> ValueType | None:
    """Return a column's one type and shape, if Arrow can take many rows of it as one array."""
    kind = view.schema.columns[key]
    return kind if kind and holds_real_numbers(kind) and all(kind.shape) else None


def _goes_by_column(view: View) -> bool:
    return not view.functions and view.schema.form in ("dict", "tuple", "value")


def _name(key: Any) -> str:
    return WHOLE if key is None else str(key)


def _read(view: View) -> Iterator[tuple[int, Rows]]:
    """Yield runs of rows: their number, and their values by column."""
    with contextlib.closing(scan_windows(Mixture([view]))) as windows:
        for window in windows:
            if _goes_by_column(view) and window.complete:
                yield (
                    len(window),
                    {_name(key): window.column(key, _stacked(view, key)) for key in view.schema.keys},
                )
                continue
            for start in range(0, len(window), _SAMPLES_AT_A_TIME):
                rows = [_fields(view, window, row) for row in range(len(window))[start:][:_SAMPLES_AT_A_TIME]]
                names = dict.fromkeys(name for row in rows for name in row)
                yield len(rows), {name: [row.get(name) for row in rows] for name in names}


def _fields(view: View, window: Window, row: int) -> dict[str, Any]:
    sample = window.sample(row)
    if isinstance(sample, Mapping):
        return {_name(key): value for key, value in sample.items()}
    if isinstance(sample, tuple):
        keys = view.schema.keys if view.final_schema and view.schema.form == "tuple" else range(len(sample))
        return {_name(key): value for key, value in zip(getattr(sample, "_fields", keys), sample)}
    return {WHOLE: sample}


def _array(name: str, plan: Conversion, values: Sequence[Any] | NDArray[Any]) -> pa.Array:
    try:
        if not isinstance(values, np.ndarray):
            return pa.array(values if plan.convert is None else list(map(plan.fit, values)), plan.type)
        array = pa.array(values.reshape(-1))
        for size in reversed(values.shape[1:]):
            array = pa.FixedSizeListArray.from_arrays(array, size)
        return array.cast(plan.type)
    except (pa.ArrowException, OverflowError, UnicodeEncodeError) as error:
        raise _unfit(name, f"as {plan.type}: {error}") from error


def _unfit(name: str, cause: str) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"Arrow cannot hold the column {name!r} ({cause}). Change it with map, or leave it out with columns=."
    )
