"""Parquet and Arrow files: a sample for each row."""

from __future__ import annotations

import abc
import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from streamfmt.errors import InputError, StorageError
from streamfmt.sources.compressed import open_content
from streamfmt.sources.files import SourceFile
from streamfmt.sources.formats import arrow_values
from streamfmt.sources.reader import PIECE_BYTES, AmbiguousInputError, Bad, Context, Piece, Reader, Records

_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_BATCH_ROWS = 4096
# A worker decodes a row group from its start to reach its own slice, so slices are large and few.
_SLICE_BYTES, _SLICE_ROWS, _MOST_SLICES = 8 << 20, 1 << 16, 16


class _TableReader(Reader[Piece]):
    unit = "row"

    def __init__(self, sources: Sequence[SourceFile], context: Context) -> None:
        super().__init__(sources, context)
        self._labels: dict[str, list[str]] = {}
        for file in sources:
            with contextlib.suppress(InputError, UnicodeDecodeError):  # reading the file will tell the user
                schema = self._schema(file)
                self.columns = [*schema.names, *_folder_values(file)]
                self._labels = arrow_values.class_names(schema)
                break
        self._text_partitions = {
            name
            for file in sources
            for name, text in _folder_values(file).items()
            if text is not None and not _INTEGER.fullmatch(text)
        }
        wanted = {name: names for name, names in self._labels.items() if self._wanted(name)}
        self.classes = wanted.get("label") or (next(iter(wanted.values())) if len(wanted) == 1 else ())
        self.metadata = {"column_classes": wanted} if len(wanted) > 1 else {}

    @abc.abstractmethod
    def _schema(self, file: SourceFile) -> pa.Schema: ...

    def _wanted(self, name: str) -> bool:
        return self.options.columns is None or name in self.options.columns

    def _partition(self, file: SourceFile) -> dict[str, str | int | None]:
        return {
            name: text if text is None or name in self._text_partitions else int(text)
            for name, text in _folder_values(file).items()
        }

    def _check(self, schema: pa.Schema) -> None:
        if len(set(schema.names)) < len(schema.names):
            raise InputError(f"some of its columns share a name: {', '.join(schema.names)}.")
        for name, classes in arrow_values.class_names(schema).items():
            if self._wanted(name) and self._labels.get(name, classes) != classes:
                raise AmbiguousInputError(
                    f"the labels in its column {name!r} stand for other classes than in the first file. "
                    "Convert the files apart, or leave the column out with --columns."
                )

    def _rows(self, file: SourceFile, batch: pa.RecordBatch, schema: pa.Schema, first: int) -> Records:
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
            yield from self._rows(file, batch.slice(0, half), schema, first)
            yield from self._rows(file, batch.slice(half), schema, first + half)
            return
        shared = {name: value for name, value in self._partition(file).items() if name not in schema.names}
        for number, *values in zip(range(first, first + batch.num_rows), *columns.values()):
            sample = dict(zip(columns, values)) | shared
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
            described = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
        groups: list[int] = []
        above = rows = size = 0
        for index, group in enumerate(described):
            groups.append(index)
            rows, size = rows + group.num_rows, size + group.total_byte_size
            slices = min(max(size // _SLICE_BYTES, rows // _SLICE_ROWS), _MOST_SLICES)
            if slices or index == len(described) - 1:
                step = max(math.ceil(rows / max(slices, 1)), 1)
                batch_rows = min(rows * PIECE_BYTES // max(size, 1) + 1, _BATCH_ROWS)
                for start in range(0, rows, step):
                    yield _Slice(groups, above, start, min(start + step, rows), batch_rows)
                groups, above, rows, size = [], above + rows, 0, 0

    def read(self, file: SourceFile, piece: _Slice) -> Records:
        place = f"a part of rows {piece.rows_above + piece.start + 1} to {piece.rows_above + piece.end}"
        # The columns of a large group are read in turns, far apart; small groups are read straight through.
        with self._open(
            file, place, read_ahead=len(piece.groups) > 1 and not self.options.columns
        ) as parquet:
            schema = parquet.schema_arrow
            wanted = list(filter(self._wanted, schema.names))
            position = 0
            for group in piece.groups:
                for batch in parquet.iter_batches(piece.batch_rows, [group], wanted, use_threads=False):
                    start, end = max(piece.start, position), min(piece.end, position + batch.num_rows)
                    if start < end:
                        own = batch.slice(start - position, end - start)
                        yield from self._rows(file, own, schema, piece.rows_above + start + 1)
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
        self, file: SourceFile, place: str = "it", read_ahead: bool = False
    ) -> Iterator[pq.ParquetFile]:
        with self.files.open(file, read_ahead) as stream, _blaming_the_file(place, "Parquet"):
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
        return self._rows(file, stream.read_next_batch(), stream.schema, first)

    def _schema(self, file: SourceFile) -> pa.Schema:
        with self._open(file) as (schema, _):
            return schema

    @contextlib.contextmanager
    def _open(self, file: SourceFile) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
        with open_content(self.files, file) as (stream, stored_plain), _blaming_the_file("it", "Arrow"):
            if not stream.peek(6).startswith(b"ARROW1"):
                batches = pa.ipc.open_stream(stream)
                yield batches.schema, iter(batches)
                return
            table = pa.ipc.open_file(stream if stored_plain else stream.read())
            yield table.schema, map(table.get_batch, range(table.num_record_batches))


def _folder_values(file: SourceFile) -> dict[str, str | None]:
    """Return the columns that a partitioned table keeps only in its folders' names, as in year=2024/."""
    pairs = (folder.split("=", 1) for folder in file.name.split("/")[:-1] if "=" in folder)
    return {name: None if text == "__HIVE_DEFAULT_PARTITION__" else unquote(text) for name, text in pairs}


@contextlib.contextmanager
def _blaming_the_file(place: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (StorageError, InputError):
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError, MemoryError) as error:
        cause = " ".join(str(error).split()).removesuffix(".") or "it needs more memory than there is"
        raise InputError(f"{place} is damaged, or is not {kind} ({cause}).") from error
