"""Parquet and Arrow files: a sample for each row."""

from __future__ import annotations

import abc
import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from streamfmt.errors import InputError, StorageError
from streamfmt.sources import arrow_values
from streamfmt.sources.compressed import open_content
from streamfmt.sources.files import SourceFile
from streamfmt.sources.reader import PIECE_BYTES, AmbiguousInputError, Bad, Context, Piece, Reader, Records

_BATCH_ROWS = 4096
# A worker decodes a row group from its start to reach its own slice, so slices are large and few.
_SLICE_BYTES, _SLICE_ROWS, _MOST_SLICES = 8 << 20, 1 << 16, 16


class _TableReader(Reader[Piece]):
    unit = "row"

    def __init__(self, sources: Sequence[SourceFile], context: Context) -> None:
        super().__init__(sources, context)
        self._labels: dict[str, list[str]] = {}
        for file in sources:
            with contextlib.suppress(InputError):  # reading the file will tell the user
                schema = self._schema(file)
                self.columns, self._labels = schema.names, arrow_values.class_names(schema)
                break
        wanted = {name: names for name, names in self._labels.items() if self._wanted(name)}
        self.classes = wanted.get("label") or (next(iter(wanted.values())) if len(wanted) == 1 else ())
        self.metadata = {"column_classes": wanted} if len(wanted) > 1 else {}

    @abc.abstractmethod
    def _schema(self, file: SourceFile) -> pa.Schema: ...

    def _wanted(self, name: str) -> bool:
        return self.options.columns is None or name in self.options.columns

    def _check(self, schema: pa.Schema) -> None:
        if len(set(schema.names)) < len(schema.names):
            raise InputError(f"some of its columns share a name: {', '.join(schema.names)}.")
        for name, classes in arrow_values.class_names(schema).items():
            if self._wanted(name) and self._labels.get(name, classes) != classes:
                raise AmbiguousInputError(
                    f"the labels in its column {name!r} stand for other classes than in the first file. "
                    "Convert the files apart, or leave the column out with --columns."
                )

    def _rows(self, batch: pa.RecordBatch, schema: pa.Schema, first: int) -> Records:
        features = arrow_values.features(schema)
        columns = {}
        unfinished = {}
        try:
            for name in filter(self._wanted, schema.names):
                columns[name], finish = arrow_values.to_values(batch.column(name), features.get(name))
                if finish:
                    unfinished[name] = finish
        except (ValueError, OverflowError, pa.ArrowException) as error:
            if batch.num_rows == 1:
                yield first, Bad(f"column {name!r} holds what Python cannot: {error}.")
                return
            half = batch.num_rows // 2
            yield from self._rows(batch.slice(0, half), schema, first)
            yield from self._rows(batch.slice(half), schema, first + half)
            return
        for number, *values in zip(range(first, first + batch.num_rows), *columns.values()):
            sample = dict(zip(columns, values))
            try:
                for name, finish in unfinished.items():
                    if sample[name] is not None:
                        sample[name] = finish(sample[name])
            except InputError as error:
                yield number, Bad(f"column {name!r}: {error}")
            else:
                yield number, sample


@dataclass(frozen=True, slots=True)
class _Slice:
    """Some rows of a row group."""

    group: int
    rows_above: int  # in the groups before it
    start: int
    end: int


class ParquetReader(_TableReader[_Slice]):
    def cut(self, file: SourceFile) -> Iterator[_Slice]:
        with self._open(file) as parquet:
            self._check(parquet.schema_arrow)
            groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
        above = 0
        for index, group in enumerate(groups):
            rows = group.num_rows
            slices = min(max(group.total_byte_size // _SLICE_BYTES, rows // _SLICE_ROWS, 1), _MOST_SLICES)
            step = max(math.ceil(rows / slices), 1)
            for start in range(0, rows, step):
                yield _Slice(index, above, start, min(start + step, rows))
            above += rows

    def read(self, file: SourceFile, piece: _Slice) -> Records:
        with self._open(file, f"row group {piece.group}") as parquet:
            schema, group = parquet.schema_arrow, parquet.metadata.row_group(piece.group)
            rows = min(group.num_rows * PIECE_BYTES // (group.total_byte_size + 1) + 1, _BATCH_ROWS)
            wanted = list(filter(self._wanted, schema.names))
            position = 0
            for batch in parquet.iter_batches(rows, [piece.group], wanted, use_threads=False):
                start, end = max(piece.start, position), min(piece.end, position + batch.num_rows)
                if start < end:
                    own = batch.slice(start - position, end - start)
                    yield from self._rows(own, schema, piece.rows_above + start + 1)
                position += batch.num_rows
                if position >= piece.end:
                    break

    def estimate_pieces(self, file: SourceFile) -> int:
        with contextlib.suppress(InputError):
            return sum(1 for _ in self.cut(file))
        return 1

    def _schema(self, file: SourceFile) -> pa.Schema:
        with self._open(file) as parquet:
            return parquet.schema_arrow

    @contextlib.contextmanager
    def _open(self, file: SourceFile, place: str = "it") -> Iterator[pq.ParquetFile]:
        with self.files.open(file) as stream, _blaming_the_file(place, "Parquet"):
            yield pq.ParquetFile(stream, buffer_size=PIECE_BYTES, pre_buffer=False)


class ArrowReader(_TableReader[tuple[int, bytes]]):
    def cut(self, file: SourceFile) -> Iterator[tuple[int, bytes]]:
        first = 1
        with self._open(file) as (schema, batches):
            self._check(schema)
            for batch in batches:
                batch.validate(full=True)  # wrong offsets would be followed blindly
                step = min(batch.num_rows * PIECE_BYTES // (batch.nbytes + 1) + 1, _SLICE_ROWS)
                for start in range(0, batch.num_rows, step):
                    sink = pa.BufferOutputStream()
                    with pa.ipc.new_stream(sink, schema) as writer:
                        writer.write_batch(batch.slice(start, step))
                    yield first + start, sink.getvalue().to_pybytes()
                first += batch.num_rows

    def read(self, file: SourceFile, piece: tuple[int, bytes]) -> Records:
        first, data = piece
        stream = pa.ipc.open_stream(data)
        return self._rows(stream.read_next_batch(), stream.schema, first)

    def _schema(self, file: SourceFile) -> pa.Schema:
        with self._open(file) as (schema, _):
            return schema

    @contextlib.contextmanager
    def _open(self, file: SourceFile) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
        with open_content(self.files, file) as (stream, _), _blaming_the_file("it", "Arrow"):
            # After its magic, the file format holds the stream format, which needs no seeking.
            if stream.peek(6).startswith(b"ARROW1"):  # type: ignore[attr-defined]
                stream.read(8)
                while stream.peek(4).startswith(bytes(4)):  # type: ignore[attr-defined]
                    stream.read(4)
            batches = pa.ipc.open_stream(stream)
            yield batches.schema, iter(batches)


@contextlib.contextmanager
def _blaming_the_file(place: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (StorageError, InputError):
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = " ".join(str(error).split()).removesuffix(".")
        raise InputError(f"{place} is damaged, or is not {kind} ({cause}).") from error
