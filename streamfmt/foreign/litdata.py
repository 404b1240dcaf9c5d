"""litdata's chunks, as their index.json describes them."""

from __future__ import annotations

import contextlib
import functools
import io
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from streamfmt.errors import InputError
from streamfmt.foreign.access import SourceAccess, damaged
from streamfmt.foreign.items import Field, ItemLayout, ItemShards, checked_offsets
from streamfmt.foreign.shards import SHARD, ColumnFacts, digest
from streamfmt.format.raw import RawBlock
from streamfmt.format.rows import Key, form_of
from streamfmt.format.types import ValueType
from streamfmt.order.permutation import Ints
from streamfmt.sources.compressed import unpacked
from streamfmt.sources.files import FileRange, SourceFile
from streamfmt.sources.formats import litdata, litdata_values
from streamfmt.sources.formats.serialized import MALFORMED
from streamfmt.sources.number_lists import with_arrays

_STORED_AS = {"str": "str", "text": "str", "int": "int", "float": "float", "bool": "bool"}
_STORED_AS |= {"jpeg": "image", "image": "image"}
# Dicts of only such leaves may be stored as Arrow, which only the chunk itself shows.
_FIT_FOR_ARROW = {"str", "int", "float", "bool", "bytes", "json", "pickle"}
_ARRAYS = ("numpy", "tensor", "no_header_")
_LISTS_OF_NUMBERS = [{"type": "list", "value": kind} for kind in ("int", "float")]
_MOST_BYTES = 1 << 32  # offsets have 32 bits


class LitdataShards(ItemShards):
    """Each chunk is one shard."""

    format, noun = "litdata", "chunk"

    def __init__(self, access: SourceAccess, files: Sequence[SourceFile]) -> None:
        super().__init__(access, files)
        if lone := next((file for file in files if not file.attached), None):
            raise InputError(f"No index.json of litdata's lists {lone}. Give the folder that holds both.")
        owners = [file.attached[0][1] for file in files]
        self._indexes = {owner: litdata.Index.read(access, owner) for owner in dict.fromkeys(owners)}
        counts = [self._counts(file, owner) for file, owner in zip(files, owners)]
        self.records = np.array(
            [(n, 0, rows, files[n].size, size) for n, (rows, size) in enumerate(counts) if rows], SHARD
        )
        described = {owner: self._description(owner) for owner in self._indexes}
        configs = [index.config for index in self._indexes.values()]
        may_be_arrow = any(map(_may_be_arrow, self._indexes.values()))
        self.has_offsets = not may_be_arrow and not any(config.get("compression") for config in configs)
        in_frames = any(config.get("compression_level") in ("batch", "sample") for config in configs)
        item_bytes = self.records["raw"] - 4 * (self.records["rows"] + 2)
        self.describe([described[owner] for owner in owners], None if in_frames else item_bytes)
        if may_be_arrow:
            self._describe_arrow()
        forms = {form_of(list(self.layout(description).fields)) for description in self.descriptions}
        self.form = forms.pop() if len(forms) == 1 else "mixed"
        # The time of writing tells apart datasets that the sizes do not.
        written = [json.loads(access.read(owner)).get("updated_at") for owner in self._indexes]
        self.fingerprint = digest([self.format, written, self.descriptions, *counts])
        for owner, index in self._indexes.items():
            for key, field in self.layout(described[owner]).fields.items():
                encodings = index.encodings[field.leaves.start : field.leaves.stop]
                for encoding in {own for own in encodings if litdata_values.decoder(own) is None}:
                    what = "the samples" if key is None else f"the column {key!r}"
                    note = f"Values of {what} that litdata stored as {encoding!r} are never loaded"
                    self.notes.append((key, f"{owner}: {note}, and are kept as bytes."))

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def layout(description: tuple[str, tuple[str, ...], bool]) -> ItemLayout:
        text, encodings, is_tokens = description
        spec, sizes = json.loads(text), None if is_tokens else [None] * len(encodings)
        if spec["type"] is None:
            is_ids = (kind := _stored_as(encodings[0])) and kind.is_vector and kind.name[1] in "iu"
            return ItemLayout(sizes, {"tokens" if is_ids else None: _field(spec, encodings, 0, False)})
        if spec["type"] == "builtins.list" or not spec["children_spec"]:
            return ItemLayout(sizes, {None: _field(spec, encodings, 0, False)})
        is_dict = spec["type"] in ("builtins.dict", "collections.OrderedDict")
        if is_dict and not all(type(key) is str for key in spec["keys"]):  # such a dict is one value
            return ItemLayout(sizes, {None: _field(spec, encodings, 0, True)})
        fields, first = {}, 0
        keys = spec["keys"] if is_dict else range(len(spec["children_spec"]))
        for key, child in zip(keys, spec["children_spec"], strict=True):
            fields[key] = _field(child, encodings, first, is_dict)
            first = fields[key].leaves.stop
        return ItemLayout(sizes, fields)

    def offsets(self, number: int) -> Ints | None:
        if not self.has_offsets:
            return None
        file, rows = self.file_of(number), int(self.records["rows"][number])
        table = np.frombuffer(
            self.access.read(file, FileRange(0, 4 * (rows + 2))).ljust(4 * (rows + 2)), "<u4"
        )
        if table[0] != rows or table[-1] != file.size:  # it may end with Arrow; `decode_whole` will tell
            return None
        return checked_offsets(table[1:].astype(np.int64), table.nbytes, file.size)

    def lengths(self, number: int, key: Key) -> Ints | None:
        kinds = self.columns[key].types
        if self._index_of(number).is_tokens and len(kinds) == 1 and (dtype := kinds[0].dtype) is not None:
            offsets = self.offsets(number)
            return None if offsets is None else np.diff(offsets) // dtype.itemsize
        return None

    def decode_whole(self, number: int, keys: Sequence[Key]) -> Iterator[RawBlock]:
        file, index = self.file_of(number), self._index_of(number)
        _, _, rows, _, size = self.records.item(number)
        data: Any
        is_mapped = file.local and "bytes" in index.encodings and not index.config.get("compression")
        if is_mapped:
            data = self.access.map(file)
        else:
            (data,) = self.access.download(file, [FileRange(0, file.size)])
            source: Any = io.BufferedReader(io.BytesIO(data))
            with source, unpacked(source) as stream:
                if stream is not source:
                    data = stream.read(size + 4 * (rows + 2) + 1)
        if not _is_size(len(data), rows, size):
            raise InputError(f"it does not hold the {size:,} bytes that its index lists.")
        with litdata.blaming_the_chunk():
            if litdata.has_arrow(data):
                from streamfmt.foreign.arrow import encode_chunk  # which needs pyarrow

                return encode_chunk(litdata.arrow_batches(data, rows), keys, data if is_mapped else None)
            items = list(map(index.unpack, litdata.items(data[:], rows)))
        return self.decode_items(number, items, keys)

    def _index_of(self, number: int) -> litdata.Index:
        return self._indexes[self.file_of(number).attached[0][1]]

    def _counts(self, file: SourceFile, owner: SourceFile) -> tuple[int, int]:
        """Return a chunk's rows and bytes, as its index has them."""
        index = self._indexes[owner]
        rows, size = index.chunks.get(file.basename, -1), index.sizes.get(file.basename)
        if type(size) is not int or not 0 <= size < _MOST_BYTES or not 0 <= rows < _MOST_BYTES // 4:
            raise damaged(owner, f"it does not give the items and the bytes of {file.basename}")
        if not index.config.get("compression") and not _is_size(file.size, rows, size):
            raise damaged(file, f"it has {file.size:,} bytes, and {owner} says {size:,}")
        return rows, size

    def _description(self, owner: SourceFile) -> tuple[str, tuple[str, ...], bool]:
        index = self._indexes[owner]
        description = json.dumps(index.spec), tuple(index.encodings), index.is_tokens
        try:
            fields = self.layout(description).fields.values()
            leaves = max(field.leaves.stop for field in fields)
            if leaves != len(index.encodings) or (index.is_tokens and leaves != 1):
                raise ValueError("its tree does not fit its encodings")
        except (*MALFORMED, AttributeError) as error:
            raise damaged(owner, f"it does not describe the items as litdata does ({error})") from error
        return description

    def _describe_arrow(self) -> None:
        """Follow the types that the writer saw in all rows, since its encodings are those of the first."""
        listed = [index.config.get("types") for index in self._indexes.values()]
        seen = [types if isinstance(types, dict) else {} for types in listed]
        columns = {}
        for key in dict.fromkeys([*self.columns, *(key for types in seen for key in types)]):
            first = seen[0].get(key) if all(types.get(key) == seen[0].get(key) for types in seen) else None
            if first in ("int", "float", "bool", "str", "bytes"):
                kind = ValueType(first)
                columns[key] = ColumnFacts([kind], kind if kind.is_numeric else None)
            else:
                columns[key] = ColumnFacts(may_stack=first in _LISTS_OF_NUMBERS)
        self.columns = columns


def _may_be_arrow(index: litdata.Index) -> bool:
    is_dict = index.spec["type"] == "builtins.dict" and isinstance(index.config.get("types"), dict)
    return is_dict and _FIT_FOR_ARROW.issuperset(index.encodings)


def _is_size(found: int, rows: int, listed: int) -> bool:
    return found in (listed, listed + 4 * (rows + 2))  # early versions left the offsets out


def _field(spec: dict[str, Any], encodings: Sequence[str], first: int, arrays: bool) -> Field:
    """Return the field of a part of the tree, whose leaves start at `first`."""
    leaves = range(first, first + _count_leaves(spec))
    decoders: list[Callable[[bytes], Any]] = [litdata_values.decoder(encodings[n]) or bytes for n in leaves]

    def decode(*data: bytes) -> Any:
        value = litdata_values.assemble(spec, iter([own(leaf) for own, leaf in zip(decoders, data)]))
        return with_arrays(value) if arrays else value

    if spec["type"] is not None:
        return Field(leaves, decode)
    return Field(leaves, decode, _stored_as(encodings[first]), encodings[first].startswith(_ARRAYS))


def _count_leaves(spec: dict[str, Any]) -> int:
    return 1 if spec["type"] is None else sum(map(_count_leaves, spec["children_spec"]))


def _stored_as(encoding: str) -> ValueType | None:
    """Return our type whose bytes are those of an encoding, if there is one."""
    if litdata_values.decoder(encoding) in (None, bytes):
        return ValueType("bytes")
    if kind := _STORED_AS.get(encoding.partition(":")[0]):
        return ValueType(kind)
    with contextlib.suppress(*MALFORMED):
        return ValueType("array", litdata_values.vector_dtype(encoding).str, (None,))
    return None
