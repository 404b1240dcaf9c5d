"""Encodes a batch a column at a time, to the same bytes as if its values were encoded one by one."""

from __future__ import annotations

import contextlib
import operator
import struct
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from streamfmt.errors import OptionError, UnsupportedValueError
from streamfmt.format import arrays, limits
from streamfmt.format.raw import RawBlock, RawSegment
from streamfmt.format.rows import Key, check_keys, too_large
from streamfmt.format.types import ValueType
from streamfmt.format.values import ENCODERS, encode

_NUMBERS = {bool: ("bool", "?"), int: ("int", "q"), float: ("float", "d")}  # the kind, and struct's code


class RefusedRowError(UnsupportedValueError):
    """A row of a batch cannot be stored. The caller knows which sample that is, and names it."""

    row = 0


def batch_length(batch: Mapping[str, Any]) -> int:
    """Return the length of a batch's columns, if they are lists, arrays or tensors of one length."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", np.ndarray)
    for key, column in batch.items():
        listed = isinstance(column, Sequence) and not isinstance(column, str | bytes | bytearray)
        if not listed and not (isinstance(column, (np.ndarray, tensor)) and column.ndim):
            raise OptionError(
                f"The column {key!r} is a single {type(column).__name__}. "
                "Give a list, array or tensor with one entry for each sample."
            )
    lengths = {key: len(column) for key, column in batch.items()}
    if len(set(lengths.values())) > 1:
        raise OptionError(f"The batch's columns have the lengths {lengths}. Make them equally long.")
    return max(lengths.values(), default=0)


def encode_batch(batch: Mapping[str, Any], rows: int) -> RawBlock:
    """Return a batch of one or more rows, encoded. If several rows are refused, the error is the first's."""
    if any(type(key) is not str for key in batch):  # such a dict is stored as one value
        return checked_block(
            rows, {None: encode_column([dict(zip(batch, row)) for row in zip(*batch.values())])}
        )
    segments: dict[Key, RawSegment] = {}
    errors = []
    for key, column in batch.items():
        try:
            segments[key] = encode_column(column)
        except RefusedRowError as error:
            errors.append((key, error))
    if errors:
        key, first = min(errors, key=lambda entry: entry[1].row)
        raise _row_error(first.row, f"key {key!r}: {first}") from first.__cause__
    return checked_block(rows, segments)


def checked_block(rows: int, segments: dict[Key, RawSegment]) -> RawBlock:
    """Return encoded columns as rows, if their keys and sizes are within the format's limits."""
    try:
        check_keys(segments)
    except UnsupportedValueError as error:
        raise _row_error(0, error) from None
    block = RawBlock(rows, segments)
    if block.size > limits.MAX_SAMPLE_BYTES:
        for row in np.flatnonzero(block.row_sizes > limits.MAX_SAMPLE_BYTES).tolist():
            raise _row_error(row, too_large(block.row_sizes.item(row)))
    return block


def encode_column(column: Any) -> RawSegment:
    """Return a list, array or tensor of one or more values, encoded into memory that cannot change."""
    with contextlib.suppress(UnsupportedValueError, struct.error, UnicodeEncodeError):
        if segment := _encode_uniform(column):
            return segment
    cells: list[Any] = []
    try:
        for value in column:
            cells += (ENCODERS.get(type(value)) or encode)(value)
    except UnsupportedValueError as error:
        raise _row_error(len(cells) // 2, error) from error.__cause__
    return RawSegment.of_values(cells[::2], cells[1::2])


def _encode_uniform(column: Any) -> RawSegment | None:
    """Return a column encoded in bulk if all its values have one common type, and else None."""
    rows = len(column)
    if type(column) in (np.ndarray, np.memmap) and (column.ndim > 1 or column.dtype.kind in "biufcmM"):
        kind, _ = encode(column[0])
        # NumPy's scalars have the machine's byte order, whatever their array has.
        return RawSegment.of_equal_values(kind, rows, column.astype(kind.dtype, copy=False).tobytes())
    if type(column) is getattr(sys.modules.get("torch"), "Tensor", None):
        kind, _ = encode(column[0])
        return RawSegment.of_equal_values(kind, rows, arrays.tensor_bytes(column, kind.name))
    if type(column) not in (list, tuple, range):
        return None
    cls = type(column[0])
    if operator.countOf(map(type, column), cls) < rows:
        return None
    if cls in _NUMBERS:
        name, code = _NUMBERS[cls]
        data = struct.Struct(f"<{rows}{code}").pack(*column)
        return RawSegment.of_equal_values(ValueType(name), rows, data)
    if cls is str:
        return RawSegment.of_values([ValueType("str")] * rows, list(map(str.encode, column)))
    return None


def _row_error(row: int, reason: object) -> RefusedRowError:
    error = RefusedRowError(str(reason))
    error.row = row
    return error
