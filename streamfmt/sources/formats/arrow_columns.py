"""Arrow columns, encoded straight from their buffers to the bytes that their Python values would have."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamfmt.errors import InputError
from streamfmt.format.batches import checked_block, encode_column
from streamfmt.format.raw import RawBlock, RawSegment, repeated
from streamfmt.format.rows import Key
from streamfmt.format.types import NONE, ValueType
from streamfmt.sources.formats import arrow_values, hub_features
from streamfmt.sources.number_lists import with_arrays

_TEXTS = (pa.string(), pa.large_string())
_BINARIES = (pa.binary(), pa.large_binary())
_FLOATS = (pa.float32(), pa.float64())


def encode_record_batch(batch: pa.RecordBatch, features: dict[str, Any], arrays: bool) -> RawBlock:
    """Return one or more rows as `convert` stores them. `arrays` makes lists of numbers arrays.

    A bad value anywhere raises an InputError or an UnsupportedValueError that names its column.
    """
    segments: dict[Key, RawSegment] = {}
    for name, column in zip(batch.schema.names, batch.columns):
        try:
            segments[name] = _encode(column, features.get(name), arrays)
        except (InputError, ValueError, OverflowError, TypeError, pa.ArrowException) as error:
            raise InputError(f"column {name!r}: {error}") from error
    return checked_block(batch.num_rows, segments)


def _encode(column: pa.Array, feature: Any, arrays: bool) -> RawSegment:
    if pa.types.is_dictionary(column.type):  # rows share their value, which may be large
        used = column.indices.dictionary_encode(null_encoding="encode")
        return _encode(column.dictionary.take(used.dictionary), feature, arrays).take(used.indices.to_numpy())
    needs_python_values = str(hub_features.type_of(feature)).startswith(("Json", "Array"))
    segment = None if needs_python_values else _from_buffers(column, arrays)
    if segment:
        return segment
    values, finish = arrow_values.to_values(column, feature, arrays)
    if finish:
        values = [None if value is None else finish(value) for value in values]
    return encode_column(list(map(with_arrays, values)) if arrays else values)


def _from_buffers(column: pa.Array, arrays: bool) -> RawSegment | None:
    """Encode a column of numbers, strings or lists of numbers. Return None for any other column."""
    kind = column.type
    if not (pa.types.is_primitive(kind) or kind in _TEXTS + _BINARIES or _is_numbers(kind)):
        return None
    if not column.null_count:
        return _without_nulls(column, arrays)
    present = _without_nulls(column.drop_null(), arrays) if column.null_count < len(column) else None
    if present is None:
        return None
    valid = column.is_valid().to_numpy(zero_copy_only=False)
    lengths = np.zeros(len(column), np.int64)
    lengths[valid] = present.lengths
    return RawSegment([NONE, *present.types], valid.astype(np.int64), lengths, [present.data])


def _is_numbers(kind: pa.DataType) -> bool:
    listed = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return (
        listed
        and not pa.types.is_map(kind)
        and (pa.types.is_integer(kind.value_type) or kind.value_type in _FLOATS)
    )


def _without_nulls(column: pa.Array, arrays: bool) -> RawSegment | None:
    kind = column.type
    if kind in _TEXTS + _BINARIES:
        return _strings(column)
    if not pa.types.is_primitive(kind):
        return _lists(column, arrays)
    if pa.types.is_integer(kind):
        name = "int"
    elif kind in _FLOATS:
        name = "float"
    elif kind == pa.bool_():
        name = "bool"
    else:
        return None
    data = _stored_bytes(_numbers(column), ValueType(name))
    return None if data is None else RawSegment.of_equal_values(ValueType(name), len(column), data)


def _strings(column: pa.Array) -> RawSegment:
    column.validate(full=True)  # which also refuses text that is not UTF-8
    _, offsets, data = column.buffers()
    wide = column.type in (pa.large_string(), pa.large_binary())
    edges = np.frombuffer(offsets, np.int64 if wide else np.int32, column.offset + len(column) + 1)
    edges = edges[column.offset :].astype(np.int64)
    stream = memoryview(data or b"").cast("B")[edges[0] : edges[-1]]
    kind = ValueType("str" if column.type in _TEXTS else "bytes")
    return RawSegment([kind], repeated(0, len(column)), np.diff(edges), [stream])


def _lists(column: pa.Array, arrays: bool) -> RawSegment | None:
    items = column.flatten()
    if items.null_count or not (arrays or pa.types.is_integer(items.type)):
        return None
    numbers = _numbers(items)
    kind = ValueType("array", numbers.dtype.str, (None,)) if arrays else ValueType("ints")
    if (data := _stored_bytes(numbers, kind)) is None:
        return None
    lengths = _numbers(pc.list_value_length(column)).astype(np.int64) * np.dtype(kind.dtype).itemsize
    return RawSegment([kind], repeated(0, len(column)), lengths, [data])


def _numbers(column: pa.Array) -> NDArray[Any]:
    """Return numbers that have no nulls. Arrow's own `to_numpy` imports pandas, which is slow."""
    kind = column.type
    if kind == pa.bool_() or not len(column):
        return np.asarray(column.to_numpy(zero_copy_only=False))
    if kind in _FLOATS:
        letter = "f"
    elif pa.types.is_signed_integer(kind):
        letter = "i"
    else:
        letter = "u"
    size = kind.bit_width // 8
    return np.frombuffer(column.buffers()[1], f"{letter}{size}", len(column), column.offset * size)


def _stored_bytes(numbers: NDArray[Any], kind: ValueType) -> bytes | None:
    """Return numbers as a type stores them, or None if some are past its range."""
    with np.errstate(invalid="ignore"):  # a signalling NaN
        converted = numbers.astype(kind.dtype, copy=False)
    if not np.can_cast(numbers.dtype, converted.dtype) and len(numbers):
        bounds = np.iinfo(converted.dtype)
        if int(numbers.min()) < bounds.min or int(numbers.max()) > bounds.max:
            return None
    return converted.tobytes()
