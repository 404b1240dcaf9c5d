"""`save`: a view's samples as a dataset of their own. What no function or decoder changes keeps its bytes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from streamfmt.datasets.column_map import ColumnMap
from streamfmt.datasets.columnar.zipping import COMPUTED_FROM
from streamfmt.datasets.derived.deriving import check_options, derive_dataset
from streamfmt.datasets.mixture import Mixture, Window
from streamfmt.datasets.view import View
from streamfmt.errors import UnsupportedValueError, blame
from streamfmt.format import values
from streamfmt.format.arrays import stored_type
from streamfmt.format.raw import RawBlock, RawSegment, repeated
from streamfmt.media.seekable import Seekable
from streamfmt.processes.pickling import sending_code_of
from streamfmt.reading import Column
from streamfmt.writing.settings import check_metadata

# The work is shared out in ranges of about this many bytes, in which a row counts for at least the second.
_RANGE_BYTES, _ROW_BYTES = 4 << 20, 64


def save(view: View, url: str | os.PathLike[str], options: Mapping[str, Any]) -> View:
    """Write a view's samples and metadata, and return the new dataset."""
    check_options("save", options)
    # The rows of a copy may be others than those that were computed.
    inherited = {key: value for key, value in view.table.metadata.items() if key != COMPUTED_FROM}
    metadata = {**inherited, **check_metadata(options.get("metadata"))}
    view = _keeping_files(view)
    make = _stored_rows if _is_as_stored(view) else _samples
    with contextlib.ExitStack() as stack:
        for function in view.functions:
            stack.enter_context(sending_code_of(function))
        return derive_dataset(view, make, _range_starts(view), url, 1, {**options, "metadata": metadata})


def _keeping_files(view: View) -> View:
    """Return a view that opens only the files which a function or a decoder may want to change."""
    if view.final_schema is None:
        return view
    mapped, keys = Mixture([view]).mapped, view.schema.keys
    names = dict(zip(keys, range(len(keys)) if view.schema.form == "tuple" else keys))
    decoders = {
        key: decoder
        for key, decoder in view.decoding.items()
        if names[key] in mapped or not isinstance(decoder, Seekable)
    }
    opening = ColumnMap(dict.fromkeys(mapped - {names[key] for key in decoders}, _opened))
    opening.checked = True
    functions = view.functions
    if opening and view.open_images:
        functions = (opening, *functions)
    return replace(view, open_images=False, decoders=decoders, transform=None, maps=functions)


def _opened(value: Any) -> Any:
    """Return a value with a PIL image for each image file in it."""
    return values.decode(*values.encode(value))


def _is_as_stored(view: View) -> bool:
    """Tell whether the table's columns are the samples' own, under the same keys."""
    keys = view.schema.keys
    renumbered = view.schema.form == "tuple" and keys != list(range(len(keys)))
    return not (view.functions or view.decoding or view.getitem or renumbered)


def _range_starts(view: View) -> list[int]:
    """Return where ranges of about equal bytes start, from the index alone."""
    layout = view.selection.layout
    if not layout.length:
        return []
    if layout.arrangement is None:
        blocks, edges = np.arange(len(layout.sizes)), layout.starts
    else:
        blocks, edges = layout.blocks_of(np.arange(layout.length)), np.arange(layout.length + 1)
    costs = np.maximum(view.table.row_bytes(blocks, copied=True), _ROW_BYTES) * np.diff(edges)
    totals = np.concatenate([[0], costs.cumsum()])
    starts = np.interp(np.arange(0, totals[-1], _RANGE_BYTES), totals, edges).astype(np.int64)
    return list(np.unique(starts.clip(0, layout.length - 1)).tolist())


def _samples(rows: Window) -> Iterator[Any]:
    for row in range(len(rows)):
        sample = rows.sample(row)
        try:
            yield sample
        except UnsupportedValueError as error:  # the writer throws it back
            raise blame(error, f"Cannot write {rows.name_of(row)}") from error.__cause__


def _stored_rows(rows: Window) -> Iterator[RawBlock]:
    yield RawBlock(len(rows), {key: _segment(column) for key, column in rows.stored_columns(0).items()})


def _segment(column: Column) -> RawSegment:
    lengths = np.asarray(column.lengths, np.int64)
    tags = repeated(0, len(lengths)) if column.tags is None else column.tags.astype(np.int64)
    parts = [column.data.tobytes()] if isinstance(column.data, np.ndarray) else list(map(bytes, column.data))
    return RawSegment(list(map(stored_type, column.types)), tags, lengths, parts)
