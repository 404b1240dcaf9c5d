"""mosaic's MDS shards, as their index.json describes them, or else their own headers."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import itertools
import json
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from streamfmt.cache import Cache
from streamfmt.errors import InputError
from streamfmt.foreign.access import SourceAccess, damaged
from streamfmt.foreign.indexing import describe_files
from streamfmt.foreign.items import Field, ItemLayout, ItemShards, checked_offsets
from streamfmt.foreign.shards import SHARD, digest
from streamfmt.format.raw import RawBlock
from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType, parse_type
from streamfmt.order.permutation import Ints
from streamfmt.sources.files import FileRange, SourceFile
from streamfmt.sources.formats import mds
from streamfmt.sources.formats.serialized import MALFORMED
from streamfmt.sources.layouts.layout import folder_of, read_json
from streamfmt.sources.number_lists import with_arrays

_STORED_AS = {"bytes": "bytes", "str": "str", "int": "int", "jpeg": "image", "png": "image"}
_COLUMN_KEYS = ("names", "encodings", "sizes")
_ONLY_IN_THE_INDEX = ("raw_data", "zip_data", "samples")
_MOST_BYTES = 1 << 32  # offsets have 32 bits


class MdsShards(ItemShards):
    """Each file is one shard."""

    format, noun = "mds", "shard"

    def __init__(
        self, access: SourceAccess, files: Sequence[SourceFile], indexes: Sequence[SourceFile], cache: Cache
    ) -> None:
        super().__init__(access, files)
        listed = dict(pair for index in indexes for pair in _entries(access, index))
        unlisted = [file for file in files if file.path not in listed]
        headers = describe_files(
            cache, unlisted, functools.partial(_entry_from_header, access), "MDS headers"
        )
        listed |= {file.path: (file, entry, entry["raw_data"]) for file, entry in zip(unlisted, headers)}
        records, descriptions, item_bytes, marks = [], [], [], []
        #: For each file, an algorithm and its hash, if the index has one.
        self._hashes: list[tuple[str, str] | None] = []
        for number, file in enumerate(files):
            index, entry, stored = listed[file.path]
            try:
                rows, raw, columns = _checked(entry)
                size, hashes = stored["bytes"], dict(stored.get("hashes") or {})
            except (*MALFORMED, AttributeError) as error:
                raise damaged(index, f"it does not describe {file.basename} as MDS does ({error})") from error
            if index is not file and size != file.size:
                raise damaged(file, f"it has {file.size:,} bytes, and {index} says {size}")
            known = [name for name in hashes if _hasher(name)]
            self._hashes.append((max(known), str(hashes[max(known)])) if known else None)  # xxh sorts last
            descriptions.append(columns)
            marks.append([rows, raw, columns, entry["raw_data"].get("hashes")])
            if rows:
                header = {key: value for key, value in entry.items() if key not in _ONLY_IN_THE_INDEX}
                item_bytes.append(raw - 4 * (rows + 2) - len(json.dumps(header)))
                records.append((number, 0, rows, file.size, raw))
        self.records = np.array(records, SHARD)
        self.describe(descriptions, None if unlisted else np.array(item_bytes, np.int64))
        self.fingerprint = digest([self.format, *marks])
        # A hash is of a whole shard, so one that has a hash is never read in part.
        self.has_offsets = not any(self._hashes) and all(map(_is_plain, files))
        self.checksums = ", ".join(sorted({own[0] for own in self._hashes if own})) or "none"
        for number, columns in enumerate(self.descriptions):
            file = files[int((self.described_by == number).argmax())]
            for name, encoding, _ in columns:
                if mds.decoder(encoding) is None:
                    self.notes.append((name, f"{file}: {mds.kept_as_bytes(name, encoding)}"))

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def layout(description: tuple[mds.MdsColumn, ...]) -> ItemLayout:
        fields: dict[Key, Field] = {}
        for place, (name, encoding, _) in enumerate(description):
            decode = mds.decoder(encoding) or bytes
            if encoding == "json":
                decode = _json_with_arrays
            is_numeric = encoding.startswith(("ndarray", "str_float"))
            fields[name] = Field(range(place, place + 1), decode, _stored_as(encoding), is_numeric)
        return ItemLayout([size for _, _, size in description], fields)

    def offsets(self, number: int) -> Ints | None:
        if not self.has_offsets:
            return None
        file, rows = self.file_of(number), int(self.records["rows"][number])
        return _offsets(self.access.read(file, FileRange(0, 4 * (rows + 2))), rows, file.size)

    def decode_whole(self, number: int, keys: Sequence[Key]) -> Iterator[RawBlock]:
        own, _, rows, _, raw = self.records.item(number)
        file = self.files[own]
        (data,) = self.access.download(file, [FileRange(0, file.size)])
        if (listed := self._hashes[own]) and _hasher(listed[0])(data).hexdigest() != listed[1]:
            raise InputError(f"its {listed[0]} hash is not the one that its index lists.")
        if not _is_plain(file):
            with mds.open_shard(io.BufferedReader(io.BytesIO(data)), file.name) as stream:
                data = stream.read(raw + 1)
        offsets = _offsets(data, rows, len(data)).tolist()
        items = [data[start:end] for start, end in itertools.pairwise(offsets)]
        del data
        return self.decode_items(number, items, keys)


def _entries(access: SourceAccess, index: SourceFile) -> Iterator[tuple[str, tuple[SourceFile, Any, Any]]]:
    """Yield the path of each copy of each shard, with the index, the shard's entry, and that of the copy."""
    start, scheme, folder = folder_of(index).rpartition("://")
    with contextlib.suppress(LookupError, TypeError):  # another program's index.json
        for entry in read_json(access, index, "shards"):
            for copy in filter(None, (entry["raw_data"], entry["zip_data"])):
                yield (
                    start + scheme + posixpath.normpath(f"{folder}/{copy['basename']}"),
                    (index, entry, copy),
                )


def _entry_from_header(access: SourceAccess, file: SourceFile) -> dict[str, Any]:
    with (
        access.reading(file),
        access.open(file, read_ahead=not _is_plain(file)) as source,
        contextlib.nullcontext(source) if _is_plain(file) else mds.open_shard(source, file.name) as stream,
    ):
        columns, sizes = mds.read_header(stream)
        raw = stream.tell() + sum(sizes)
        if _is_plain(file) and raw != file.size:
            raise InputError(f"it has {file.size:,} bytes, and its header says {raw:,}.")
    lists = {f"column_{key}": [own[place] for own in columns] for place, key in enumerate(_COLUMN_KEYS)}
    return {**lists, "samples": len(sizes), "raw_data": {"bytes": raw, "hashes": {}}}


def _checked(entry: Any) -> tuple[int, int, tuple[mds.MdsColumn, ...]]:
    """Return the rows, the bytes and the columns of an entry of the index."""
    rows, raw = entry["samples"], entry["raw_data"]["bytes"]
    if type(rows) is not int or type(raw) is not int or not 0 <= 4 * rows <= raw - 8 < _MOST_BYTES:
        raise ValueError("its counts do not fit together")
    columns = tuple(zip(*(entry[f"column_{key}"] for key in _COLUMN_KEYS), strict=True))
    for name, encoding, size in columns:
        is_size = size is None or (type(size) is int and 0 <= size < _MOST_BYTES)
        if type(name) is not str or type(encoding) is not str or not is_size:
            raise ValueError("a column is malformed")
    return rows, raw, columns


def _offsets(data: bytes, rows: int, size: int) -> Ints:
    """Return the offsets at the start of a shard of `size` bytes."""
    if len(data) < 4 * (rows + 2) or int.from_bytes(data[:4], "little") != rows:
        raise InputError(f"it does not hold the {rows:,} samples that its index lists.")
    return checked_offsets(np.frombuffer(data, "<u4", rows + 1, 4).astype(np.int64), 4 * (rows + 2), size)


def _is_plain(file: SourceFile) -> bool:
    return file.name.lower().endswith(".mds")


def _hasher(name: str) -> Any:
    if name in xxhash.algorithms_available:
        return getattr(xxhash, name)
    return getattr(hashlib, name) if name in hashlib.algorithms_guaranteed and "shake" not in name else None


def _stored_as(encoding: str) -> ValueType | None:
    """Return our type whose bytes are those of an encoding, if there is one."""
    if encoding in _STORED_AS or mds.decoder(encoding) is None:
        return ValueType(_STORED_AS.get(encoding, "bytes"))
    if encoding in mds.DTYPES.values():
        return ValueType("scalar", np.dtype(encoding).str)
    with contextlib.suppress(ValueError):
        _, dtype, sides = encoding.split(":")  # of an array of one dtype and shape
        if dtype in mds.DTYPES.values() and all(shape := [int(side) for side in sides.split(",")]):
            return parse_type(["array", np.dtype(dtype).str, shape])
    return None


def _json_with_arrays(data: bytes) -> Any:
    return with_arrays(json.loads(data))
