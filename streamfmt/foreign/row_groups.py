"""Decodes some columns of one Parquet row group, a batch at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from streamfmt.foreign import footers
from streamfmt.foreign.access import SourceAccess
from streamfmt.foreign.arrow import encode_columns
from streamfmt.foreign.shards import BATCH_BYTES, BATCH_ROWS
from streamfmt.format.batches import encode_column
from streamfmt.format.raw import RawBlock, RawSegment
from streamfmt.sources.files import FileRange, RangeStream, SourceFile
from streamfmt.sources.formats import arrow, arrow_values, hub_features
from streamfmt.sources.number_lists import with_arrays

# Columns of up to this size are downloaded at once. Larger ones are read through buffers of so much in all.
_DOWNLOAD_BYTES = 64 << 20
_SMALLEST_BUFFER, _LARGEST_BUFFER = 256 << 10, 16 << 20


def decode_row_group(
    access: SourceAccess, file: SourceFile, footer: pq.ParquetFile, number: int, names: list[str]
) -> Iterator[RawBlock]:
    """Yield the rows of a row group, with one or more of its columns. No other column is downloaded."""
    with footers.blaming_the_file():
        group, leaves = footer.metadata.row_group(number), footers.leaves_by_column(footer)
        chunks = {name: list(map(group.column, leaves[name])) for name in names}
        spans = [footers.span_of(chunk) for own in chunks.values() for chunk in own]
        legacy = [name for name in names if any(chunk.physical_type == "INT96" for chunk in chunks[name])]
        buffer_size = min(max(_DOWNLOAD_BYTES // max(len(spans), 1), _SMALLEST_BUFFER), _LARGEST_BUFFER)
        options = {"buffer_size": buffer_size, "pre_buffer": False, "page_checksum_verification": True}
        with pa.OSFile(file.path) if file.local else _Download(access, file, spans) as stream:
            opened = functools.partial(pq.ParquetFile, stream, metadata=footer.metadata, **options)
            coarse: Any = None
            if legacy:
                coarse = opened(coerce_int96_timestamp_unit="us").read_row_group(number, legacy, False)
            features, first = hub_features.of(footer.schema_arrow), 0
            for batch in _batches(opened(), number, names):
                block = encode_columns(batch, features, [name for name in names if name not in legacy])
                for name in legacy:
                    block.segments[name] = _times(batch[name], coarse[name].slice(first, batch.num_rows))
                first += batch.num_rows
                yield block


def _batches(parquet: pq.ParquetFile, number: int, names: list[str]) -> Iterator[pa.RecordBatch]:
    """Yield a row group in batches. They start small, since rows may repeat one large stored value."""
    group = parquet.metadata.row_group(number)
    most = min(group.num_rows * BATCH_BYTES // max(group.total_byte_size, 1) + 1, BATCH_ROWS)
    rows = min(most, 8 * BATCH_BYTES // arrow.longest_repeated(group) + 1)
    for batch in parquet.iter_batches(rows, [number], names, use_threads=False):
        rows = min(8 * rows, most, batch.num_rows * BATCH_BYTES // (batch.nbytes + 1) + 1)
        parquet.reader.set_batch_size(rows)
        if batch.num_rows:
            yield batch


def _times(nanoseconds: pa.Array, microseconds: pa.ChunkedArray) -> RawSegment:
    """Return Spark's INT96 times, which have both nanoseconds and any year, from two readings of them."""
    exact, coarse = (
        arrow_values.finished(own, None, True) for own in (nanoseconds, microseconds.combine_chunks())
    )
    return encode_column(list(map(with_arrays, map(arrow.in_range, exact, coarse))))


class _Download(RangeStream):
    """A remote file, of which some ranges are downloaded together, if they are not too large for that."""

    def __init__(self, access: SourceAccess, file: SourceFile, spans: list[FileRange]) -> None:
        super().__init__(access, file)
        joined: list[FileRange] = []
        for span in sorted(spans, key=lambda span: span.start):
            touches = joined and span.start <= joined[-1].end
            joined.append(FileRange(joined.pop().start, span.end) if touches else span)
        if sum(span.end - span.start for span in joined) > _DOWNLOAD_BYTES:
            joined = []
        self._access, self._parts = access, list(zip(joined, access.download(file, joined)))

    def read(self, size: int = -1) -> bytes:
        start = self.tell()
        end = self.seek(min(start + size, self.file.size) if size >= 0 else self.file.size)
        for span, data in self._parts:
            if span.start <= start and end <= span.end:
                return data[start - span.start : end - span.start]
        return self._access.download(self.file, [FileRange(start, max(start, end))])[0]
