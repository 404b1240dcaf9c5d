"""Parquet and Arrow files: a sample for each row."""

from __future__ import annotations

import abc
import contextlib
import datetime
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from streamfmt.errors import InputError, StorageError, UnsupportedValueError
from streamfmt.sources.compressed import open_content
from streamfmt.sources.files import SourceFile
from streamfmt.sources.formats import arrow_columns, arrow_values, hub_features
from streamfmt.sources.formats.parquet_chunks import check_chunks
from streamfmt.sources.reader import PIECE_BYTES, AmbiguousInputError, Bad, Context, Piece, Reader, Records

_BATCH_ROWS, _BATCH_BYTES = 4096, 32 << 20
_USUAL_DICTIONARY_BYTES = 1 << 20
# A worker decodes a row group from its start to reach its own slice, so slices are large and few.
_SLICE_BYTES, _SLICE_ROWS, _MOST_SLICES = 8 << 20, 1 << 16, 16

#: Makes records of a record batch, its features and the number of its first row.
_Converter = Callable[[pa.RecordBatch, dict[str, Any], int], Records]


class _TableReader(Reader[Piece]):
    unit = "row"

    def __init__(self, sources: Sequence[SourceFile], context: Context) -> None:
        super().__init__(sources, context)
        self._labels: dict[str, list[str]] = {}
        for file in sources:
            with contextlib.suppress(InputError, UnicodeDecodeError):  # reading the file will tell the user
                self._describe(self._schema(file))
                break

    def _describe(self, schema: pa.Schema) -> None:
        self.columns = schema.names
        features = {name: feature for name, feature in hub_features.of(schema).items() if self.wants(name)}
        self._labels = hub_features.class_names(features)
        self.classes, self.metadata = hub_features.legends(features)
        vectors = [field.name for field in schema if arrow_values.is_vector(field.type)]
        if not self.options.arrays and (name := next(filter(self.wants, vectors), None)):
            self.context.note(
                f"Column {name!r} is stored as Python lists. Give --arrays for NumPy arrays, which are "
                "faster to read and make a tensor in a batch."
            )

    def read(self, file: SourceFile, piece: Piece) -> Records:
        return self._records(file, piece, self._rows)

    def read_columns(self, file: SourceFile, piece: Piece) -> Records:
        return self._records(file, piece, self._columns)

    @abc.abstractmethod
    def _records(self, file: SourceFile, piece: Piece, convert: _Converter) -> Records: ...

    @abc.abstractmethod
    def _schema(self, file: SourceFile) -> pa.Schema: ...

    def _check(self, schema: pa.Schema) -> None:
        if len(set(schema.names)) < len(schema.names):
            raise InputError(f"some of its columns share a name: {', '.join(schema.names)}.")
        for name, classes in hub_features.class_names(hub_features.of(schema)).items():
            if self._labels.get(name, classes) != classes:
                raise AmbiguousInputError(
                    f"the labels in its column {name!r} stand for other classes than in the first file. "
                    "Convert the files apart, or leave the column out with --columns."
                )

    def _columns(self, batch: pa.RecordBatch, features: dict[str, Any], first: int) -> Records:
        wanted = batch.select(list(filter(self.wants, batch.schema.names)))
        try:
            block = arrow_columns.encode_record_batch(wanted, features, self.options.arrays)
        except (InputError, UnsupportedValueError):  # row by row, each bad record is told or skipped
            return self._rows(batch, features, first)
        return iter([(first, block)])

    def _rows(self, batch: pa.RecordBatch, features: dict[str, Any], first: int) -> Records:
        columns = {}
        finishers = {}
        try:
            for name in filter(self.wants, batch.schema.names):
                columns[name], finish = arrow_values.to_values(
                    batch.column(name), features.get(name), self.options.arrays
                )
                if finish:
                    finishers[name] = finish
        except (ValueError, OverflowError, pa.ArrowException) as error:
            if batch.num_rows == 1:
                yield first, Bad(f"column {name!r} holds what Python cannot: {error}.")
                return
            half = batch.num_rows // 2
            yield from self._rows(batch.slice(0, half), features, first)
            yield from self._rows(batch.slice(half), features, first + half)
            return
        for number, *values in zip(range(first, first + batch.num_rows), *columns.values()):
            sample = dict(zip(columns, values))
            try:
                for name, finish in finishers.items():
                    if sample[name] is not None:
                        sample[name] = finish(sample[name])
            except InputError as error:
                yield number, Bad(f"column {name!r}: {error}")
            else:
                yield number, sample


@dataclass(frozen=True, slots=True)
class _Slice:
    """The rows from `start` to `end` of one large row group, or of several small ones."""

    groups: list[int]
    rows_above: int  # in the groups before them
    start: int
    end: int
    batch_rows: int


class ParquetReader(_TableReader[_Slice]):
    def cut(self, file: SourceFile) -> Iterator[_Slice]:
        with self._open(file) as parquet:
            self._check(parquet.schema_arrow)
            check_chunks(parquet.metadata, file.size)
            described = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
        groups: list[int] = []
        above = rows = size = longest = 0
        for index, group in enumerate(described):
            groups.append(index)
            rows, size = rows + group.num_rows, size + group.total_byte_size
            longest = max(longest, longest_repeated(group))
            slices = min(max(size // _SLICE_BYTES, rows // _SLICE_ROWS), _MOST_SLICES)
            if slices or index == len(described) - 1:
                step = max(math.ceil(rows / max(slices, 1)), 1)
                rows_by_size = min(rows * PIECE_BYTES // max(size, 1), _BATCH_BYTES // longest)
                batch_rows = min(rows_by_size + 1, _BATCH_ROWS)
                for start in range(0, rows, step):
                    yield _Slice(groups, above, start, min(start + step, rows), batch_rows)
                groups, above, rows, size, longest = [], above + rows, 0, 0, 0

    def _records(self, file: SourceFile, piece: _Slice, convert: _Converter) -> Records:
        place = f"a part of rows {piece.rows_above + piece.start + 1} to {piece.rows_above + piece.end}"
        # The columns of a large group are read in turns, far apart; small groups are read straight through.
        with self._open(file, place, len(piece.groups) > 1 and not self.options.columns) as parquet:
            wanted = list(filter(self.wants, parquet.schema_arrow.names))
            paths = [column.path for column in parquet.schema if column.physical_type == "INT96"]
            legacy = [name for name in wanted if any(f"{path}.".startswith(f"{name}.") for path in paths)]
            if not legacy:
                yield from self._read(parquet, piece, wanted, convert)
                return
            # Spark's INT96 times have both nanoseconds and any year. No one unit of Arrow's holds that.
            with self._open(file, place, int96_unit="us") as again:
                both = (
                    self._read(parquet, piece, wanted, self._rows),
                    self._read(again, piece, legacy, self._rows),
                )
                for (number, exact), (_, coarse) in zip(*both):
                    if isinstance(coarse, Bad):
                        yield number, coarse
                    else:
                        yield number, exact if isinstance(exact, Bad) else exact | in_range(exact, coarse)

    def _read(
        self, parquet: pq.ParquetFile, piece: _Slice, columns: list[str], convert: _Converter
    ) -> Records:
        features, position = hub_features.of(parquet.schema_arrow), 0
        for group in piece.groups:
            for batch in parquet.iter_batches(piece.batch_rows, [group], columns, use_threads=False):
                start, end = max(piece.start, position), min(piece.end, position + batch.num_rows)
                if start < end:
                    rows = batch.slice(start - position, end - start)
                    yield from convert(rows, features, piece.rows_above + start + 1)
                position += batch.num_rows
                if position >= piece.end:
                    return

    def estimate_pieces(self, file: SourceFile) -> int:
        with contextlib.suppress(InputError):
            return sum(1 for _ in self.cut(file))
        return 1

    def _schema(self, file: SourceFile) -> pa.Schema:
        with self._open(file) as parquet:
            return parquet.schema_arrow

    @contextlib.contextmanager
    def _open(
        self, file: SourceFile, place: str = "it", read_ahead: bool = False, int96_unit: str | None = None
    ) -> Iterator[pq.ParquetFile]:
        with self.files.open(file, read_ahead) as stream, _as_input_errors(place, "Parquet"):
            yield pq.ParquetFile(
                stream,
                buffer_size=PIECE_BYTES,
                pre_buffer=False,
                coerce_int96_timestamp_unit=int96_unit,
                page_checksum_verification=True,
            )


class ArrowReader(_TableReader[tuple[int, bytes]]):
    def cut(self, file: SourceFile) -> Iterator[tuple[int, bytes]]:
        first = 1
        with self._open(file) as (schema, batches):
            self._check(schema)
            for batch in batches:
                if not batch.num_rows:
                    continue  # pyarrow crashes on measuring an empty union
                batch.validate(full=True)  # wrong offsets would be followed blindly
                step = min(batch.num_rows * PIECE_BYTES // (batch.nbytes + 1) + 1, _SLICE_ROWS)
                for start in range(0, batch.num_rows, step):
                    sink = pa.BufferOutputStream()
                    with pa.ipc.new_stream(sink, schema) as writer:
                        writer.write_batch(batch.slice(start, step))
                    yield first + start, sink.getvalue().to_pybytes()
                first += batch.num_rows

    def _records(self, file: SourceFile, piece: tuple[int, bytes], convert: _Converter) -> Records:
        first, data = piece
        stream = pa.ipc.open_stream(data)
        return convert(stream.read_next_batch(), hub_features.of(stream.schema), first)

    def _schema(self, file: SourceFile) -> pa.Schema:
        with self._open(file) as (schema, _):
            return schema

    @contextlib.contextmanager
    def _open(self, file: SourceFile) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
        with open_content(self.files, file) as (stream, stored_plain), _as_input_errors("it", "Arrow"):
            if not stream.peek(6).startswith(b"ARROW1"):
                batches = pa.ipc.open_stream(stream)
                yield batches.schema, iter(batches)
                return
            table = pa.ipc.open_file(stream if stored_plain else stream.read())
            yield table.schema, map(table.get_batch, range(table.num_record_batches))


def longest_repeated(group: pq.RowGroupMetaData) -> int:
    """Return about the most bytes of a value that a row group stores once, and that any row may repeat."""
    longest = 1
    for column in map(group.column, range(group.num_columns)):
        if column.physical_type not in ("BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY"):
            continue
        if column.has_dictionary_page:
            dictionary_bytes = column.data_page_offset - column.dictionary_page_offset
            share = dictionary_bytes / max(column.total_compressed_size, 1)
            size = max(int(share * column.total_uncompressed_size), _USUAL_DICTIONARY_BYTES)
        else:
            size = _USUAL_DICTIONARY_BYTES if "DELTA_BYTE_ARRAY" in column.encodings else 0
        longest = max(longest, min(size, column.total_uncompressed_size))
    return longest


def in_range(exact: Any, coarse: Any) -> Any:
    """Return a value that was read in nanoseconds, with microseconds for the times that those cannot hold."""
    if isinstance(coarse, datetime.datetime):
        return exact if 1677 < coarse.year < 2262 else coarse
    if isinstance(coarse, dict):
        return {key: in_range(exact[key], value) for key, value in coarse.items()}
    if isinstance(coarse, list | tuple):
        return type(coarse)(map(in_range, exact, coarse))
    return exact


@contextlib.contextmanager
def _as_input_errors(place: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (StorageError, InputError):
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError, MemoryError) as error:
        cause = " ".join(str(error).split()).removesuffix(".") or "it needs more memory than there is"
        raise InputError(f"{place} is damaged, or is not {kind} ({cause}).") from error
