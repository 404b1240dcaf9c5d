"""Parquet files, as their footers describe them. A row group is a shard."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from streamfmt.cache import Cache, make_once
from streamfmt.errors import InputError
from streamfmt.foreign import footers
from streamfmt.foreign.access import SourceAccess
from streamfmt.foreign.indexing import describe_files
from streamfmt.foreign.row_groups import decode_row_group
from streamfmt.foreign.shards import BATCH_ROWS, SHARD, ColumnFacts, Shards, any_length, digest, identity
from streamfmt.format import values
from streamfmt.format.raw import RawBlock, RawSegment
from streamfmt.format.rows import Key
from streamfmt.format.types import MISSING, NONE, ValueType, parse_type
from streamfmt.sources.files import SourceFile
from streamfmt.sources.formats import hub_features
from streamfmt.sources.formats.parquet_chunks import EncryptedError
from streamfmt.sources.formats.partitions import partition_values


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
        # Hugging Face's features, each with the first file that has them.
        distinct = {str(described[n]["features"]): n for n in reversed(filled)}
        self._features = [(files[n], described[n]["features"]) for n in sorted(distinct.values())]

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
        file, partitions = self.files[own], self._partitions[own]
        footer = _parsed(self._footer(file))
        if names := [name for name in footer.schema_arrow.names if name in keys]:
            blocks = decode_row_group(self.access, file, footer, place, names)
        else:
            blocks = (RawBlock(min(BATCH_ROWS, rows - first), {}) for first in range(0, rows, BATCH_ROWS))
        for block in blocks:
            shared = {key: _repeated(partitions[key], block.rows) for key in partitions if key in keys}
            yield RawBlock(block.rows, {**shared, **block.segments})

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


@functools.lru_cache(maxsize=16)
def _parsed(footer: bytes) -> pq.ParquetFile:
    return footers.parse_footer(footer)


def _repeated(value: Any, rows: int) -> RawSegment:
    kind, data = values.encode(value)
    return RawSegment.of_equal_values(kind, rows, data * rows)
