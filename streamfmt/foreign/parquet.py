"""Parquet files, as their footers describe them. A row group is a shard."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamfmt.cache import Cache, make_once
from streamfmt.errors import InputError
from streamfmt.foreign import footers
from streamfmt.foreign.access import SourceAccess
from streamfmt.foreign.arrow import encode_columns
from streamfmt.foreign.indexing import describe_files
from streamfmt.foreign.shards import BATCH_BYTES, SHARD, ColumnFacts, Shards, any_length, digest, identity
from streamfmt.format import values
from streamfmt.format.batches import encode_column
from streamfmt.format.raw import RawBlock, RawSegment
from streamfmt.format.rows import Key
from streamfmt.format.types import MISSING, NONE, ValueType, parse_type
from streamfmt.sources.files import RangeStream, SourceFile, Span
from streamfmt.sources.formats import arrow, arrow_values, hub_features
from streamfmt.sources.formats.parquet_chunks import EncryptedError
from streamfmt.sources.formats.partitions import partition_values
from streamfmt.sources.number_lists import with_arrays

# Columns of up to this size are downloaded at once. Larger ones are read through buffers of so much in all.
_DOWNLOAD_BYTES = 64 << 20
_SMALLEST_BUFFER, _LARGEST_BUFFER = 256 << 10, 16 << 20
_BATCH_ROWS = 1 << 14


class ParquetShards(Shards):
    """A shard's place is the number of its row group."""

    format, noun, by_column = "parquet", "row group", True
    checksums = "those of the pages that have one"

    def __init__(self, access: SourceAccess, files: Sequence[SourceFile], cache: Cache) -> None:
        super().__init__(access, files)
        self._cache, self._footer_bytes = cache, 0
        described = describe_files(cache, files, self._describe, "Parquet footers")
        self._partitions = partition_values(files)
        groups = ((n, *own) for n, file in enumerate(described) for own in enumerate(file["groups"]))
        self.records = np.array([(n, place, *sizes) for n, place, sizes in groups if sizes[0]], SHARD)
        marks = [(own["hash"], file.size) for own, file in zip(described, files)]
        self.fingerprint = digest([self.format, *marks, *self._partitions])
        # Whether a partition is a number depends on the other files.
        self.decoding_rules = sorted(
            {(key, type(v).__name__) for own in self._partitions for key, v in own.items()}
        )
        filled = np.unique(self.records["file"]).tolist() or [0]
        tables = [(files[n], described[n]["columns"], self._partitions[n]) for n in filled]
        keys = dict.fromkeys(key for _, columns, partitions in tables for key in (*columns, *partitions))
        self.columns = {key: self._facts(key, tables) for key in keys}
        self._features = [(files[n], described[n]["features"]) for n in filled]
        self._features = [
            own for n, own in enumerate(self._features) if not n or own[1] != self._features[n - 1][1]
        ]

    def metadata(self, keys: Sequence[Key]) -> dict[str, Any]:
        (first, features), *others = [
            (file, {name: own[name] for name in own if name in keys}) for file, own in self._features
        ]
        labels = hub_features.class_names(features)
        for file, own in others:
            for name, classes in hub_features.class_names(own).items():
                if labels.get(name, classes) != classes:
                    raise InputError(
                        f"The labels in the column {name!r} stand for other classes in {file} than in "
                        f"{first}. Open the files apart, or leave the column out with columns=."
                    )
        classes, metadata = hub_features.legends(features)
        return {**metadata, "classes": list(classes)} if classes else metadata

    def decode(self, number: int, keys: Sequence[Key]) -> Iterator[RawBlock]:
        own, place, rows, _, _ = self.records.item(number)
        parsed = _parsed(self._footer(self.files[own]))
        names = [name for name in parsed.schema_arrow.names if name in keys]
        shared = {key: v for key, v in self._partitions[own].items() if key in keys and key not in names}
        blocks = self._blocks(self.files[own], parsed, place, names) if names else _without_columns(rows)
        for block in blocks:
            cells = {key: values.encode(value) for key, value in shared.items()}
            added = {
                k: RawSegment.of_equal_values(t, block.rows, v * block.rows) for k, (t, v) in cells.items()
            }
            yield RawBlock(block.rows, block.segments | added)

    def _blocks(
        self, file: SourceFile, parsed: pq.ParquetFile, place: int, names: list[str]
    ) -> Iterator[RawBlock]:
        with footers.blaming_the_file(), contextlib.ExitStack() as stack:
            group, leaves = parsed.metadata.row_group(place), footers.leaves_by_column(parsed)
            spans = [footers.span_of(group.column(leaf)) for name in names for leaf in leaves[name]]
            stream = stack.enter_context(
                pa.OSFile(file.path) if file.local else _Download(self.access, file, spans)
            )
            opened = functools.partial(
                pq.ParquetFile,
                stream,
                metadata=parsed.metadata,
                buffer_size=int(
                    np.clip(_DOWNLOAD_BYTES // max(len(spans), 1), _SMALLEST_BUFFER, _LARGEST_BUFFER)
                ),
                pre_buffer=False,
                page_checksum_verification=True,
            )
            legacy = [
                n for n in names if any(group.column(leaf).physical_type == "INT96" for leaf in leaves[n])
            ]
            # Spark's INT96 times have both nanoseconds and any year. No one unit of Arrow's holds that.
            coarse: Any = legacy and opened(coerce_int96_timestamp_unit="us").read_row_group(
                place, legacy, False
            )
            features, first = hub_features.of(parsed.schema_arrow), 0
            for batch in _batches(opened(), place, names):
                block = encode_columns(batch, features, [name for name in names if name not in legacy])
                for name in legacy:
                    rough = coarse[name].slice(first, batch.num_rows).combine_chunks()
                    pairs = zip(
                        arrow_values.finished(batch[name], None, True),
                        arrow_values.finished(rough, None, True),
                    )
                    block.segments[name] = encode_column(
                        [with_arrays(arrow.in_range(*pair)) for pair in pairs]
                    )
                first += batch.num_rows
                yield block

    def _footer(self, file: SourceFile) -> bytes:
        def read() -> bytes:
            footer = footers.read_footer(self.access, file, self._footer_bytes)
            self._footer_bytes = len(footer) + len(footer) // 8  # the files of a dataset are much alike
            return footer

        return read() if file.local else make_once(self._cache, f"footer of {identity([file])}", read)[:]

    def _describe(self, file: SourceFile) -> dict[str, Any]:
        with self.access.reading(file), contextlib.suppress(EncryptedError):
            return footers.describe_footer(self._footer(file), file.size)
        raise InputError(f"{file} is encrypted, and no key can be given. Write its rows anew without that.")

    def _facts(
        self, key: str, tables: list[tuple[SourceFile, dict[str, Any], dict[str, Any]]]
    ) -> ColumnFacts:
        """Return what the files say of a column, which any of them may hold, lack or have in its path."""
        kinds: dict[ValueType | None, None] = {}
        by_name: dict[str | None, SourceFile] = {}
        for file, columns, partitions in tables:
            if column := columns.get(key):
                is_null = column["arrow"] == "null"
                kinds[NONE if is_null else column["type"] and parse_type(column["type"])] = None
                kinds |= {NONE: None} if column["nulls"] else {}
                if not is_null:
                    by_name.setdefault(column["arrow"], file)
            elif key in partitions:
                kinds[values.encode(partitions[key])[0]] = None
            else:
                kinds[MISSING] = None
                by_name.setdefault(None, file)
        if len(by_name) > 1 or MISSING in kinds:
            holder = next(file for file, columns, partitions in tables if key in columns or key in partitions)
            self.note_difference(key, holder, next(file for file in by_name.values() if file is not holder))
        stored = [columns[key] for _, columns, _ in tables if key in columns]
        kind, *others = kinds
        is_alike = not others and len(by_name) <= 1
        counts = {count for column in stored for count in column["counts"]}
        return ColumnFacts(
            [] if None in kinds else [any_length(own) for own in kinds if own],
            kind if is_alike and kind and kind.is_numeric and None not in kind.shape else None,
            is_alike and len(counts) == 1 and counts.pop() % 1 == 0 and stored[0]["is_array"],
            sum(column["stored"] for column in stored) / max(1, int(self.records["stored"].sum())),
            sum(column["raw"] for column in stored) / max(1, int(self.records["raw"].sum())),
        )


class _Download(RangeStream):
    """A remote file, of which some ranges are downloaded together, if they are not too large for that."""

    def __init__(self, access: SourceAccess, file: SourceFile, spans: list[Span]) -> None:
        super().__init__(access, file)
        joined: list[Span] = []
        for span in sorted(spans, key=lambda span: span.start):
            touches = joined and span.start <= joined[-1].end
            joined.append(Span(joined.pop().start, span.end) if touches else span)
        if sum(span.end - span.start for span in joined) > _DOWNLOAD_BYTES:
            joined = []
        self._access, self._parts = access, list(zip(joined, access.download(file, joined)))

    def read(self, size: int = -1) -> bytes:
        start = self.tell()
        end = self.seek(min(start + size, self.file.size) if size >= 0 else self.file.size)
        for span, data in self._parts:
            if span.start <= start and end <= span.end:
                return data[start - span.start : end - span.start]
        return self._access.download(self.file, [Span(start, max(start, end))])[0]


@functools.lru_cache(maxsize=16)
def _parsed(footer: bytes) -> pq.ParquetFile:
    return footers.parse_footer(footer)


def _batches(parquet: pq.ParquetFile, place: int, names: list[str]) -> Iterator[pa.RecordBatch]:
    """Yield a row group in batches. They start small, since rows may repeat one large stored value."""
    group = parquet.metadata.row_group(place)
    most = min(group.num_rows * BATCH_BYTES // max(group.total_byte_size, 1) + 1, _BATCH_ROWS)
    rows = min(most, 8 * BATCH_BYTES // arrow.longest_repeated(group) + 1)
    for batch in parquet.iter_batches(rows, [place], names, use_threads=False):
        rows = min(8 * rows, most, batch.num_rows * BATCH_BYTES // (batch.nbytes + 1) + 1)
        parquet.reader.set_batch_size(rows)
        if batch.num_rows:
            yield batch


def _without_columns(rows: int) -> Iterator[RawBlock]:
    return (RawBlock(min(_BATCH_ROWS, rows - first), {}) for first in range(0, rows, _BATCH_ROWS))
