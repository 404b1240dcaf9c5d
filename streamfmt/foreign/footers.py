"""Parquet's footers: how one is fetched, and what it says of its file's row groups and columns."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from streamfmt.errors import InputError, StreamfmtError
from streamfmt.foreign.access import SourceAccess
from streamfmt.format.types import ValueType
from streamfmt.sources.files import FileRange, SourceFile
from streamfmt.sources.formats import arrow_values, hub_features
from streamfmt.sources.formats.parquet_chunks import EncryptedError, check_chunks

_TAIL_BYTES = 8  # the footer's size, and the magic
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "INT64": 8, "INT96": 12, "FLOAT": 4, "DOUBLE": 8}
_MOST_ROWS = _MOST_BYTES = 1 << 40


def read_footer(access: SourceAccess, file: SourceFile, guess: int) -> bytes:
    """Return a file's last bytes, from its footer on. A good `guess` of their number saves a request."""
    tail = access.read(file, FileRange(max(0, file.size - max(guess, _TAIL_BYTES)), file.size))
    if tail.endswith(b"PARE"):
        raise EncryptedError("it is encrypted")
    size = int.from_bytes(tail[-_TAIL_BYTES:-4], "little") + _TAIL_BYTES
    if not tail.endswith(b"PAR1") or size + 4 > file.size:
        raise InputError("it is cut short, or is not Parquet: it does not end with a footer.")
    if size > len(tail):
        tail = access.read(file, FileRange(file.size - size, file.size - len(tail))) + tail
    return tail[-size:]


def parse_footer(footer: bytes) -> pq.ParquetFile:
    """Return a file of which only the footer can be read."""
    with blaming_the_file():
        return pq.ParquetFile(pa.BufferReader(b"PAR1" + footer))


@contextlib.contextmanager
def blaming_the_file() -> Iterator[None]:
    """Surround calls of pyarrow, so that whatever it trips over is an InputError."""
    try:
        yield
    except (StreamfmtError, FileNotFoundError, PermissionError):
        raise
    except (pa.ArrowException, OSError, ValueError, LookupError, MemoryError) as error:
        cause = " ".join(str(error).split()).removesuffix(".") or "it needs more memory than there is"
        raise InputError(f"it is damaged, or is not Parquet ({cause}).") from error


def leaves_by_column(parquet: pq.ParquetFile) -> dict[str, list[int]]:
    """Return the numbers of the leaves that each of a file's columns is stored as."""
    leaves: dict[str, list[int]] = {name: [] for name in parquet.schema_arrow.names}
    for number, path in enumerate(parquet.reader.column_paths):
        leaves[path[0]].append(number)
    return leaves


def span_of(chunk: pq.ColumnChunkMetaData) -> FileRange:
    """Return where a leaf's pages of one row group lie."""
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return FileRange(start, start + chunk.total_compressed_size)


def describe_footer(footer: bytes, file_size: int) -> dict[str, Any]:
    """Return, as plain data, all that a table needs to know of a file before it reads a row."""
    parquet = parse_footer(footer)
    with blaming_the_file():
        schema, metadata = parquet.schema_arrow, parquet.metadata
        check_chunks(metadata, file_size)
        if len(set(schema.names)) < len(schema.names):
            raise InputError(f"some of its columns share a name: {', '.join(schema.names)}.")
        features, leaves = hub_features.of(schema), leaves_by_column(parquet)
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        sizes = [[group.num_rows, 0, 0] for group in groups]
        if not all(0 <= rows < _MOST_ROWS for rows, _, _ in sizes):
            raise InputError("it is damaged: a row group has an impossible number of rows.")
        columns = {}
        for field in schema:
            feature = features.get(field.name)
            columns[field.name] = {
                "arrow": _name_of(field.type),
                "type": _type_of(field.type, feature),
                "is_array": _may_be_array(field.type, feature),
                **_measure(metadata, groups, leaves[field.name], sizes, file_size),
            }
    return {
        "hash": xxhash.xxh3_128_hexdigest(footer),
        "groups": sizes,
        "columns": columns,
        "features": {name: feature for name, feature in features.items() if name in columns},
    }


def _measure(
    metadata: pq.FileMetaData, groups: list[Any], leaves: list[int], sizes: list[list[int]], file_size: int
) -> dict[str, Any]:
    """Return the figures of one column, and add its bytes to each row group's rows, stored and raw bytes."""
    stored, raw, nulls, counts = 0, 0, False, set()
    for leaf in leaves:
        described = metadata.schema.column(leaf)
        kind, is_optional = described.physical_type, described.max_definition_level > 0
        for group, own in zip(groups, sizes):
            if not own[0]:
                continue
            chunk = group.column(leaf)
            span, values = span_of(chunk), chunk.num_values
            decoded = max(chunk.total_uncompressed_size, values * _WIDTHS.get(kind, 4))
            is_inside = 0 <= span.start <= span.end <= file_size
            if not (is_inside and own[0] <= values and decoded < _MOST_BYTES and chunk.physical_type == kind):
                raise InputError("it is cut short, or its footer is damaged: a column does not fit the file.")
            stored, own[1] = stored + span.end - span.start, own[1] + span.end - span.start
            raw, own[2] = raw + decoded, own[2] + decoded
            nulls = nulls or (is_optional and _may_have_nulls(chunk))
            counts.add(values / own[0])
    return {"stored": stored, "raw": raw, "nulls": nulls, "counts": sorted(counts)[:2]}  # values in a row


def _may_have_nulls(chunk: pq.ColumnChunkMetaData) -> bool:
    statistics = chunk.statistics
    return statistics is None or not statistics.has_null_count or statistics.null_count > 0


def _name_of(kind: pa.DataType) -> str:
    """Return a type's name, without the differences that do not show in its values."""
    if pa.types.is_dictionary(kind):
        return _name_of(kind.value_type)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return f"list<{_name_of(kind.value_type)}>"
    if pa.types.is_struct(kind):
        return str(sorted((field.name, _name_of(field.type)) for field in kind))
    plain = _type_of(kind, None)
    return plain.kind if plain and not plain.shape else str(kind)


def _type_of(kind: pa.DataType, feature: Any) -> ValueType | None:
    """Return the type of a column's values, with its full shape if that is fixed, if there is just one."""
    if arrow_values.is_image(kind, feature):
        return ValueType("image")
    if str(hub_features.type_of(feature)).startswith(("Json", "Array")):
        return None
    if pa.types.is_dictionary(kind):
        return _type_of(kind.value_type, feature)
    if arrow_values.is_numbers(kind):
        dtype = pa.array([], kind.value_type).to_numpy().dtype
        return ValueType("array", dtype.str, (getattr(kind, "list_size", None) or None,))
    names = {
        "int": pa.types.is_integer(kind) and kind != pa.uint64(),
        "float": kind in (pa.float32(), pa.float64()),
        "bool": kind == pa.bool_(),
        "str": kind in (pa.string(), pa.large_string(), pa.string_view()),
        "bytes": kind in (pa.binary(), pa.large_binary(), pa.binary_view()),
    }
    return next((ValueType(name) for name, holds in names.items() if holds), None)


def _may_be_array(kind: pa.DataType, feature: Any) -> bool:
    """Tell whether a column's values are numbers or arrays, of a type or shape that only they can tell."""
    is_tensor = isinstance(kind, pa.FixedShapeTensorType) or str(hub_features.type_of(feature)).startswith(
        "Array"
    )
    return is_tensor or arrow_values.is_numbers(kind) or kind in (pa.float16(), pa.uint64())
