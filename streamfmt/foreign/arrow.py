"""Arrow's record batches as our columns, in which a value that cannot be stored spoils only its own row."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from streamfmt.errors import InputError, UnsupportedValueError
from streamfmt.foreign.pages import IN_FILE, unreadable
from streamfmt.format.raw import WIDE_BYTES, RawBlock, RawSegment, join_blocks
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


def encode_chunk(batches: list[pa.RecordBatch], keys: Sequence[Key], file: Any | None) -> Iterator[RawBlock]:
    """Yield the batches of an Arrow file. If that is the mapped `file`, large bytes are left in it."""
    names = [name for name in batches[0].schema.names if name in keys] if file is not None else []
    mapped = pa.py_buffer(file or b"")
    left = [name for name in names if _stays_in(mapped, [batch[name] for batch in batches])]
    for batch in batches:
        block = encode_columns(batch, {}, [key for key in keys if key not in left])
        block.segments.update({name: _ranges(mapped, batch[name]) for name in left})
        yield block


def _stays_in(file: pa.Buffer, column: list[pa.Array]) -> bool:
    """Tell whether a column has only bytes, large on average, which lie uncompressed in a mapped file."""
    if any(part.type != pa.binary() or part.null_count or not part.buffers()[2] for part in column):
        return False
    buffers = [part.buffers()[2] for part in column]
    is_inside = all(0 <= own.address - file.address <= file.size - own.size for own in buffers)
    return is_inside and sum(own.size for own in buffers) >= WIDE_BYTES * sum(map(len, column))


def _ranges(file: pa.Buffer, column: pa.Array) -> RawSegment:
    _, offsets, data = column.buffers()
    edges = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset).astype(np.int64)
    edges += data.address - file.address
    ranges = np.stack([edges[:-1], edges[1:]], axis=1).astype("<i8")
    return RawSegment.of_equal_values(IN_FILE, len(column), ranges.tobytes())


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
