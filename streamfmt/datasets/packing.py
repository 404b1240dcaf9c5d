"""Makes a packed view, or says why some documents cannot be packed."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from streamfmt.datasets.packed import MASK, POSITIONS, Dtype, PackedTable, Packing
from streamfmt.datasets.selections import Selection
from streamfmt.datasets.view import View
from streamfmt.errors import ColumnError, OptionError
from streamfmt.format.rows import Key
from streamfmt.format.types import MISSING, NONE, ValueType
from streamfmt.options import check_flag, check_int
from streamfmt.order.lanes import Layout
from streamfmt.reading import StoredTable, check_columns

_LONGEST_SEQUENCE = 1 << 26
_INT64 = np.dtype(np.int64)


def pack(
    view: View, seq_len: int, column: Any, drop_last: bool = True, dtype: Any = None, pad_value: int = 0
) -> View:
    """Return the view's documents as sequences of `seq_len`."""
    if view.functions or view.getitem or not isinstance(view.table, StoredTable):
        raise OptionError(
            "pack reads tokens as they are stored, so it cannot follow transform=, map, another pack or a "
            "subclass's __getitem__. Pack the stored dataset first: ds.pack(seq_len).map(fn)."
        )
    firsts = view.selection.firsts()
    if firsts is None:
        raise OptionError(
            "pack needs whole runs of documents, which select, filter, a stepped slice and a split by "
            'sample do not leave. Use ds[a:b] or split(by="block"), or pack first and then take the view.'
        )
    seq_len = check_int("seq_len", seq_len, 1, _LONGEST_SEQUENCE)
    drop_last, pad_value = check_flag("drop_last", drop_last), check_int("pad_value", pad_value, None)
    table, dtype = view.table, _check_dtype(dtype, pad_value)
    keys = _stored_keys(table, column)
    stored = {name: _element_dtypes(table, key) for name, key in keys.items()}
    tokens = next(iter(keys))
    # One kind is enough: numpy.array([]), which an empty text gives, holds floats.
    if dtype.kind != "f" and not any(own.kind in "iu" for own in stored[tokens]):
        raise ColumnError(
            f"The column {tokens!r} holds {stored[tokens][0]}, not token ids. "
            'Name a column of integers first, or give dtype="float32".'
        )
    dtypes = {name: dtype if name == tokens else np.result_type(*own) for name, own in stored.items()}
    whole = _INT64 if dtype.kind == "f" else dtype
    dtypes[POSITIONS] = whole if seq_len - 1 <= np.iinfo(whole).max else np.dtype(np.int32)
    if not drop_last:
        dtypes[MASK] = dtypes[POSITIONS]
    packing = Packing(keys, dtypes, seq_len, drop_last, pad_value)
    packed = PackedTable(table, firsts, view.selection.layout.sizes, packing)
    return replace(
        view.narrowed(Selection(Layout(packed.block_rows)), "pack", tokens, seq_len, drop_last), table=packed
    )


def _stored_keys(table: StoredTable, column: Any) -> dict[str, Key]:
    """Return the stored key of each column that is to be packed, by its name in a sequence."""
    url, form = table.url, table.schema.form
    names = list(column) if isinstance(column, Iterable) and not isinstance(column, str | bytes) else [column]
    if not names or not all(isinstance(name, str) for name in names):
        raise ColumnError(f'column={column!r} is not allowed. Give a name such as "tokens", or a list.')
    if taken := [name for name in names if name in (POSITIONS, MASK)]:
        raise ColumnError(f"pack makes the column {taken[0]!r} itself. Leave it out.")
    if form == "value" and len(names) == 1:
        return {names[0]: None}
    if form in ("value", "tuple"):
        raise ColumnError(
            f"Cannot pack {names} of {url}: its samples are not dicts. Store each document as a dict of "
            "columns, or as its tokens alone."
        )
    known = [key for key in table.schema.columns if isinstance(key, str)] if table.root.samples else None
    keys = check_columns(names, known, url)
    if isinstance(column, str):
        keys += [key for key in known or () if _runs_beside(table, key, column)]
    return {str(key): key for key in keys}


def _runs_beside(table: StoredTable, key: str, tokens: str) -> bool:
    """Tell whether the index shows another column to have one value for each token."""
    columns, elements = table.root.columns, table.contents.elements
    return (
        key not in (tokens, POSITIONS, MASK)
        and all(kind in (NONE, MISSING) or _is_packable(kind) for kind in columns[key].types)
        and columns[key].shape in (None, columns[tokens].shape)
        and key in elements
        and tokens in elements
        and np.array_equal(elements[key], elements[tokens])
    )


def _element_dtypes(table: StoredTable, key: Key) -> list[Dtype]:
    """Return the dtypes of a column's elements, if it can be packed."""
    if not table.root.samples:
        return [_INT64]
    kinds = [kind for kind in table.root.columns[key].types if kind not in (NONE, MISSING)]
    unfit = [kind for kind in kinds if not _is_packable(kind)]
    if unfit or not kinds:
        what = unfit[0].label if unfit else "only None"
        what += "s with other items than ints, or with larger ones" if what == "list" else ""
        what += f" of {len(unfit[0].shape)} dimensions" if unfit and len(unfit[0].shape) > 1 else ""
        raise ColumnError(
            f"Cannot pack {'the samples' if key is None else f'the column {key!r}'} of {table.url}: "
            f"it holds {what}. Store 1-D NumPy arrays of real numbers, or lists of 32-bit ints; for text, "
            'use "streamfmt convert --tokenize".'
        )
    # Lists of ints become int64, as they do in a collated batch.
    return [_INT64 if kind.kind == "ints" else np.dtype(kind.dtype) for kind in kinds]


def _is_packable(kind: ValueType) -> bool:
    # NumPy holds torch's narrow floats as integers.
    return kind.is_vector and not kind.tensor_dtype.startswith(("bfloat", "float8", "complex"))


def _check_dtype(dtype: Any, pad_value: int) -> Dtype:
    """Return a NumPy or torch dtype as NumPy's, if tokens can have it."""
    named = str(dtype).removeprefix("torch.") if str(dtype).startswith("torch.") else dtype
    try:
        parsed: Dtype | None = _INT64 if dtype is None else np.dtype(named)
    except (TypeError, ValueError, SyntaxError):
        parsed = None
    if parsed is None or parsed.kind not in "iuf" or not ValueType("array", parsed.str).is_numeric:
        raise OptionError(f'dtype={dtype!r} is not allowed. Give a number type, such as "int32".')
    if parsed.kind != "f" and not np.iinfo(parsed).min <= pad_value <= np.iinfo(parsed).max:
        raise OptionError(f"pad_value={pad_value} does not fit {parsed}. Give another, or a wider dtype=.")
    return parsed
