"""The index: a readable root, and the binary table that it names."""

from __future__ import annotations

import json
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamfmt.errors import CorruptDataError, FormatVersionError
from streamfmt.format import limits
from streamfmt.format.columns import ColumnStats, width_of
from streamfmt.format.contents import BLOCK, CHUNK, MODULUS, Contents
from streamfmt.format.frames import content_name
from streamfmt.format.rows import Key, form_of
from streamfmt.format.types import MISSING, parse_type

FORMAT_VERSION = 1

#: A copy of the newest root, for stores that cannot list.
NEWEST_PATH = "index.json"

_NAME = re.compile(r"[0-9a-f]{32}")
_FIRST_LINE = '{{"checksum": "{}",\n'


class ForeignIndexError(CorruptDataError):
    """An index.json is some other format's."""


def version_path(version: int) -> str:
    """Return where a version's root lies within its dataset."""
    return f"versions/{version:08d}.json"


@dataclass(frozen=True, eq=False)
class Root:
    """One version of a dataset, without its table."""

    version: int
    created: str
    #: Random. It tells a writer whether a root is its own.
    commit: str
    metadata: Mapping[str, Any]
    fingerprint: int
    forms: Mapping[str, int]
    columns: Mapping[Key, ColumnStats]
    dictionaries: Mapping[str, int]
    table: str
    chunks: int
    blocks: int
    optional_features: tuple[str, ...] = ()

    @property
    def samples(self) -> int:
        """The number of samples."""
        return sum(self.forms.values())

    @property
    def table_path(self) -> str:
        """Where the table lies within the dataset."""
        return f"tables/{self.table}"

    @property
    def table_size(self) -> int:
        """The table's bytes."""
        counted = sum(column.has_vectors for column in self.columns.values())
        return self.chunks * CHUNK.itemsize + self.blocks * (BLOCK.itemsize + 4 * counted)


def pack_index(
    contents: Contents, version: int, metadata: Mapping[str, Any], created: str, commit: str
) -> tuple[bytes, bytes]:
    """Return the root and the table of a new version."""
    counts = [contents.elements[key] for key, column in contents.columns.items() if column.has_vectors]
    table = b"".join(array.tobytes() for array in [contents.blocks, contents.chunks, *counts])
    fields = {
        "format": "streamfmt",
        "format_version": FORMAT_VERSION,
        "required_features": [],
        "optional_features": [],
        "version": version,
        "created": created,
        "commit": commit,
        "samples": contents.samples,
        "forms": contents.forms,
        "fingerprint": f"{contents.fingerprint:032x}",
        "chunks": len(contents.chunks),
        "blocks": len(contents.blocks),
        "table": content_name(table),
        "dictionaries": contents.dictionaries,
        "metadata": metadata,
    }
    columns = [
        {
            "key": key,
            "types": [[*kind, count] for kind, count in column.types.items()],
            "shape": column.shape,
            "raw_bytes": column.raw_bytes,
            "stored_bytes": column.stored_bytes,
        }
        for key, column in contents.columns.items()
    ]
    lines = [f' "{name}": {json.dumps(value)},\n' for name, value in fields.items()]
    listed = ",".join(f"\n  {json.dumps(column)}" for column in columns)
    return seal(f'{"".join(lines)} "columns": [{listed}\n ]\n}}\n'.encode()), table


def seal(rest: bytes) -> bytes:
    """Return a whole root: a first line with the checksum of `rest`, and then `rest`."""
    return _FIRST_LINE.format(content_name(rest)).encode() + rest


def parse_root(data: bytes) -> Root:
    """Return the root that these bytes hold, if they are intact and this release can read it."""
    _require(len(data) <= limits.MAX_ROOT_BYTES, "it is too large")
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CorruptDataError(f"it is not valid JSON ({error})") from error
    if not isinstance(fields, dict) or (fields.get("format") != "streamfmt" and "commit" not in fields):
        raise ForeignIndexError("it is not a streamfmt index")
    # A later format may seal its root in another way, so its number is looked at first.
    version, required = fields.get("format_version"), fields.get("required_features")
    if type(version) is int and version > FORMAT_VERSION:
        raise FormatVersionError(
            f"it has format version {version!s:.20}, and this release reads {FORMAT_VERSION}"
        )
    if required and isinstance(required, list):
        raise FormatVersionError(
            f"it needs the features {reprlib.repr(required):.200}, which this release lacks"
        )
    if seal(data.partition(b"\n")[2]) != data:
        raise CorruptDataError("checksum mismatch")
    try:
        return _build_root(fields)
    except CorruptDataError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise CorruptDataError(f"a field is missing or malformed ({error!r})") from error


def parse_table(root: Root, data: bytes) -> Contents:
    """Return the contents of a version. The arrays share the table's memory."""
    if len(data) != root.table_size or content_name(data) != root.table:
        raise CorruptDataError("checksum mismatch")
    blocks = np.frombuffer(data, BLOCK, root.blocks)
    chunks = np.frombuffer(data, CHUNK, root.chunks, blocks.nbytes)
    keys = [key for key, column in root.columns.items() if column.has_vectors]
    counts = np.frombuffer(data, "<u4", offset=blocks.nbytes + chunks.nbytes).reshape(len(keys), root.blocks)
    rows = blocks["rows"]
    _require(rows.sum(dtype=np.int64) == root.samples, "the blocks do not add up to the samples")
    _require(chunks["blocks"].sum(dtype=np.int64) == root.blocks, "the chunks do not add up to the blocks")
    _require(chunks["blocks"].all() and rows.all(), "a chunk or block is empty")
    _require(rows.max(initial=0) <= limits.MAX_BLOCK_ROWS, "a block has too many samples")
    _require(blocks["size"].max(initial=0) <= 2 * limits.MAX_BLOCK_BYTES, "a block is too large")
    _require((blocks["header_size"] <= blocks["size"]).all(), "a header is larger than its block")
    _require((blocks["header_size"] > 4).all(), "a block has no header")
    _require(blocks["header_size"].max(initial=0) <= 4 + limits.MAX_HEADER_BYTES, "a header is too large")
    _require(counts.max(initial=0) <= limits.MAX_BLOCK_BYTES, "a block has too many elements")
    elements = dict(zip(keys, counts))
    return Contents(chunks, blocks, root.columns, elements, root.forms, root.dictionaries, root.fingerprint)


def is_too_deep(metadata: Mapping[str, Any]) -> bool:
    """Return whether metadata is nested past the limit."""
    level: list[Any] = [metadata]
    for _ in range(limits.MAX_NESTING):
        items = (item for outer in level for item in (outer if type(outer) is list else outer.values()))
        level = [item for item in items if type(item) in (list, dict)]
        if not level:
            return False
    return True


def _build_root(fields: dict[str, Any]) -> Root:
    known = fields["format"] == "streamfmt" and _count(fields["format_version"]) == FORMAT_VERSION
    _require(known and fields["required_features"] == [], "the format is unknown")
    root = Root(
        version=_count(fields["version"]),
        created=_typed(fields["created"], str),
        commit=_typed(fields["commit"], str),
        metadata=_typed(fields["metadata"], dict),
        fingerprint=int(_name(fields["fingerprint"]), 16) % MODULUS,
        forms={form: _count(count) for form, count in fields["forms"].items()},
        columns={_key(column["key"]): _build_column(column) for column in _typed(fields["columns"], list)},
        dictionaries={_name(name): _count(size) for name, size in fields["dictionaries"].items()},
        table=_name(fields["table"]),
        chunks=_count(fields["chunks"]),
        blocks=_count(fields["blocks"]),
        optional_features=tuple(_typed(name, str) for name in _typed(fields["optional_features"], list)),
    )
    _require(root.version > 0 and root.samples == _count(fields["samples"]), "the counts do not agree")
    _require(not is_too_deep(root.metadata), "the metadata is nested too deeply")
    _require(
        set(root.forms) <= {"dict", "tuple", "value"} and all(root.forms.values()), "a form is malformed"
    )
    _require(len(fields["columns"]) == len(root.columns) <= limits.MAX_COLUMNS, "there are too many columns")
    _require(root.table_size <= limits.MAX_TABLE_BYTES, "the table is too large")
    _require(max(root.dictionaries.values(), default=0) <= limits.MAX_DICTIONARY_BYTES, "a size is too large")
    for key, column in root.columns.items():
        _require(0 < column.count <= root.forms.get(form_of([key]), 0), "a column does not fit the samples")
        _require(column.raw_bytes <= root.blocks * limits.MAX_BLOCK_BYTES, "a column is too large")
        if kind := column.stacked(root.samples):
            _require(
                all(len(each.shape) == len(kind.shape) for each in column.types), "a column's shape is wrong"
            )
            _require(
                width_of(parse_type(kind)) * root.samples == column.raw_bytes, "a column's size is wrong"
            )
    return root


def _build_column(fields: dict[str, Any]) -> ColumnStats:
    types = {parse_type(_typed(entry, list)[:3]): _count(entry[3]) for entry in fields["types"]}
    _require(len(types) == len(fields["types"]) and all(types.values()), "a column's types are malformed")
    _require(MISSING not in types, "a column counts the samples that lack it")
    shape = None if fields["shape"] is None else tuple(map(_count, _typed(fields["shape"], list)))
    _require(len(shape or ()) <= limits.MAX_DIMENSIONS, "a column has too many dimensions")
    return ColumnStats(types, shape, _count(fields["raw_bytes"]), _count(fields["stored_bytes"]))


def _key(value: Any) -> Key:
    if type(value) is str:
        valid = len(value.encode("utf-8", "surrogatepass")) <= limits.MAX_NAME_BYTES
    else:
        valid = value is None or (type(value) is int and 0 <= value < limits.MAX_COLUMNS)
    _require(valid, "a column's key is malformed")
    key: Key = value
    return key


def _typed(value: Any, cls: type) -> Any:
    if type(value) is not cls:
        raise CorruptDataError(f"{reprlib.repr(value):.40} is no {cls.__name__}")
    return value


def _count(value: Any) -> int:
    _require(0 <= _typed(value, int) < 1 << 62, "a count is out of range")
    return int(value)


def _name(value: Any) -> str:
    # Names become paths, so nothing but a hash may pass.
    _require(_NAME.fullmatch(_typed(value, str)), f"{value!r:.40} is no hash")
    return str(value)


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise CorruptDataError(fault)
