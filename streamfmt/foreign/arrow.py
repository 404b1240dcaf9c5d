"""Arrow's record batches as our columns, in which a value that cannot be stored spoils only its own row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from streamfmt.errors import InputError, UnsupportedValueError
from streamfmt.foreign.pages import unreadable
from streamfmt.format.raw import RawBlock, RawSegment, join_blocks
from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType
from streamfmt.sources.formats import arrow_values
from streamfmt.sources.formats.arrow_columns import encode_record_batch


def encode_columns(batch: pa.RecordBatch, features: Mapping[str, Any], keys: Sequence[Key]) -> RawBlock:
    """Return those of some columns that a batch has, as `convert --arrays` stores them."""
    named = zip(batch.schema.names, batch.columns)
    return RawBlock(
        batch.num_rows, {name: _encode(own, features.get(name)) for name, own in named if name in keys}
    )


def _encode(column: pa.Array, feature: Any) -> RawSegment:
    if arrow_values.is_image(column.type, feature) and not column.null_count:
        files = column.field("bytes")
        if not files.null_count:  # they are not looked into: a broken one fails where it is decoded
            segment = _encode(files, None)
            return replace(segment, types=[ValueType("image")])
    try:
        return encode_record_batch(pa.record_batch([column], [""]), {"": feature}, True).segments[""]
    except (InputError, UnsupportedValueError) as error:
        if len(column) == 1:
            kind, reason = unreadable(str(error).removeprefix("column '': "))
            return RawSegment.of_values([kind], [reason])
    halves = column[: len(column) // 2], column[len(column) // 2 :]
    return join_blocks([RawBlock(len(half), {"": _encode(half, feature)}) for half in halves]).segments[""]
