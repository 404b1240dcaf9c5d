"""Makes a packed view, or says why some documents cannot be packed."""

from __future__ import annotations

import itertools
import json
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from streamfmt.datasets.columnar.zipped import ZippedTable
from streamfmt.datasets.packing.plans import OVERFLOW_RULES
from streamfmt.datasets.packing.sequences import LABELS, MASK, POSITIONS, SEGMENTS, Packing
from streamfmt.datasets.packing.spans import Dtype
from streamfmt.datasets.packing.table import PackedTable
from streamfmt.datasets.packing.token_columns import choose_columns
from streamfmt.datasets.selections import Selection
from streamfmt.datasets.view import View
from streamfmt.errors import ColumnError, OptionError
from streamfmt.format.types import ValueType
from streamfmt.options import check_choice, check_flag, check_int
from streamfmt.order.lanes import Layout
from streamfmt.order.permutation import Ints
from streamfmt.reading import check_columns

_LONGEST_SEQUENCE = 1 << 26
_INT64 = np.dtype(np.int64)

# The label that torch's cross entropy passes over.
_IGNORED_LABEL = -100


def pack(
    view: View,
    seq_len: int,
    column: Any,
    drop_last: bool = True,
    dtype: Any = None,
    pad_value: Any = 0,
    *,
    whole: bool = False,
    overflow: str = "split",
    boundary_token: int | None = None,
) -> View:
    """Return the view's documents as sequences of `seq_len`."""
    if view.functions or view.getitem or isinstance(view.table, PackedTable):
        raise OptionError(
            "pack reads tokens as they are stored, so it cannot follow transform=, map, another pack or a "
            "subclass's __getitem__. Pack the stored dataset first: ds.pack(seq_len).map(fn)."
        )
    seq_len = check_int("seq_len", seq_len, 1, _LONGEST_SEQUENCE)
    drop_last, whole = check_flag("drop_last", drop_last), check_flag("whole", whole)
    overflow, dtype = check_choice("overflow", overflow, OVERFLOW_RULES), _check_dtype(dtype)
    if boundary_token is not None:
        boundary_token = _check_token("boundary_token", boundary_token, dtype)
    stored = choose_columns(view, column, [SEGMENTS] if whole else [])
    tokens, *others = stored
    # One kind is enough: numpy.array([]), which an empty text gives, holds floats.
    if dtype.kind != "f" and not any(stored_dtype.kind in "iu" for stored_dtype in stored[tokens].dtypes):
        raise ColumnError(
            f"The column {tokens!r} holds {stored[tokens].dtypes[0]}, not token ids. "
            'Name a column of integers first, or give dtype="float32".'
        )
    dtypes, pad_values = {tokens: dtype}, _pad_values(pad_value, list(stored), dtype)
    for name in others:
        dtypes[name] = np.result_type(*stored[name].dtypes)
        if (whole or not drop_last) and not _holds(dtypes[name], pad_values[name]):
            dtypes[name] = _INT64 if _holds(_INT64, pad_values[name]) else np.dtype(np.float64)
    dtypes[POSITIONS] = _counter_dtype(dtype, seq_len - 1)
    if whole:
        dtypes[SEGMENTS] = _counter_dtype(dtype, seq_len)
    elif not drop_last:
        dtypes[MASK] = dtypes[POSITIONS]
    keys = {name: stored_column.key for name, stored_column in stored.items()}
    rule = overflow if whole else None
    table = PackedTable(view, Packing(keys, dtypes, pad_values, seq_len, drop_last, rule, boundary_token))
    selection = Selection(Layout(table.block_rows))
    if table.layout.arrangement is not None:
        selection = selection.pick(table.layout.arrangement.argsort())
    return replace(view, table=table, selection=selection, fingerprint=table.fingerprint, decoders={})


def packed_rows(view: View, indices: Ints) -> tuple[PackedTable | None, Ints]:
    """Return the packed table under a view and any zips and renames, if there is one, and its rows."""
    table, rows = view.table, view.selection.take(indices)
    while isinstance(table, ZippedTable):
        first = table.sides[0]
        table, rows = first.view.table, first.rows(rows)
    return table if isinstance(table, PackedTable) else None, rows


def documents_in(view: View, index: Ints) -> list[tuple[int, int, int]]:
    """Return the documents of one sequence: each one's index, and the start and stop of its tokens there."""
    table, rows = packed_rows(view, index)
    if table is None:
        raise OptionError("Only a packed view has documents in its samples. Call pack(seq_len) first.")
    _, documents, starts, stops = table.spans(rows)
    return list(zip(documents.tolist(), starts.tolist(), stops.tolist()))


def explain_seq_len(view: View, fingerprint: str) -> str | None:
    """Return what to tell of a state with another `fingerprint` than a packed view's, if seq_len may be why.

    A state holds no seq_len, so the usual ones are tried until one gives that fingerprint.
    """
    table, _ = packed_rows(view, np.zeros(0, np.int64))
    if table is None or fingerprint == view.fingerprint:
        return None
    if view.fingerprint != table.fingerprint:  # the views after pack hide its options
        return (
            f"It is packed with seq_len={table.seq_len}. If that has changed: {_way_on('old', table.seq_len)}"
        )
    items = table.packing._replace(seq_len=-1).fingerprint_items(table.documents)
    before, after = json.dumps([table.documents.fingerprint, *items], separators=(",", ":")).split(",-1,", 1)
    for saved in itertools.chain(range(1, 1 << 17), range(1 << 17, _LONGEST_SEQUENCE + 1, 1 << 10)):
        if xxhash.xxh3_128_hexdigest(f"{before},{saved},{after}".encode()) == fingerprint:
            differs = f"The state was saved with seq_len={saved}, but this view has seq_len={table.seq_len}."
            return f"{differs} {_way_on(saved, table.seq_len)}"
    return None


def _way_on(old: int | str, new: int) -> str:
    return (
        f"Resume with seq_len={old}, or give a new loader the documents that are left: "
        f"ds.pack({old}).unseen(state).pack({new})"
    )


def _pad_values(given: Any, names: Sequence[str], dtype: Dtype) -> dict[str, float]:
    """Return what fills each column. The first holds the tokens, which have `dtype`."""
    tokens, *others = names
    by_column = dict(given) if isinstance(given, Mapping) else {tokens: given}
    if by_column:
        check_columns(by_column, names, "pad_value names what is not packed. The packed view")
    pad_values: dict[str, float] = {tokens: _check_token("pad_value", by_column.get(tokens, 0), dtype)}
    for name in others:
        pad_values[name] = value = by_column.get(name, _IGNORED_LABEL if name == LABELS else 0)
        if not isinstance(value, numbers.Real | np.bool_):
            raise OptionError(f"pad_value has {value!r} for {name!r}, which is not allowed. Give a number.")
    return pad_values


def _check_token(name: str, value: Any, dtype: Dtype) -> int:
    token = check_int(name, value, None)
    if not _holds(dtype, token):
        raise OptionError(f"{name}={token} does not fit {dtype}. Give another, or a wider dtype=.")
    return token


def _holds(dtype: Dtype, value: float) -> bool:
    if dtype.kind == "f":
        return True
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return bool(low <= value <= high and value == int(value))


def _counter_dtype(tokens: Dtype, largest: int) -> Dtype:
    """Return the dtype of the tokens, if that is one of integers which holds the count."""
    if tokens.kind == "f":
        return _INT64
    return tokens if _holds(tokens, largest) else np.dtype(np.int32)


def _check_dtype(dtype: Any) -> Dtype:
    """Return a NumPy or torch dtype as NumPy's, if tokens can have it."""
    named = str(dtype).removeprefix("torch.") if str(dtype).startswith("torch.") else dtype
    try:
        parsed: Dtype | None = _INT64 if dtype is None else np.dtype(named)
    except (TypeError, ValueError, SyntaxError):
        parsed = None
    if parsed is None or parsed.kind not in "iuf" or not ValueType("array", parsed.str).is_numeric:
        raise OptionError(f'dtype={dtype!r} is not allowed. Give a number type, such as "int32".')
    return parsed
