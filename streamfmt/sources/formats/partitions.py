"""The columns that a partitioned table keeps only in its folders' names, as in year=2024/."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from streamfmt.format.batches import encode_column
from streamfmt.format.raw import RawBlock
from streamfmt.sources.files import SourceFile
from streamfmt.sources.reader import ExtendedReader, Reader, Records

_INTEGER = re.compile(r"0|-?[1-9][0-9]*")


def folder_values(file: SourceFile) -> dict[str, str | None]:
    """Return the text of each column that the file's folders give."""
    pairs = (folder.split("=", 1) for folder in file.folder.split("/") if "=" in folder)
    return {name: None if text == "__HIVE_DEFAULT_PARTITION__" else unquote(text) for name, text in pairs}


def partition_values(sources: Sequence[SourceFile]) -> list[dict[str, str | int | None]]:
    """Return the values that each file's folders give. A column holds ints if it does in all of them."""
    texts = list(map(folder_values, sources))
    pairs = {pair for values in texts for pair in values.items()}
    words = {name for name, text in pairs if text is not None and not _INTEGER.fullmatch(text)}
    return [
        {name: text if text is None or name in words else int(text) for name, text in values.items()}
        for values in texts
    ]


class PartitionedReader(ExtendedReader[Any]):
    def __init__(self, inner: Reader[Any], sources: Sequence[SourceFile]) -> None:
        self._values = {file.folder: values for file, values in zip(sources, partition_values(sources))}
        super().__init__(
            inner, {name: None for values in self._values.values() for name in values}, inner.context
        )

    def cut(self, file: SourceFile) -> Iterator[Any]:
        return self.inner.cut(file)

    def read(self, file: SourceFile, piece: Any) -> Records:
        return self._extended(file, self.inner.read(file, piece))

    def read_columns(self, file: SourceFile, piece: Any) -> Records:
        return self._extended(file, self.inner.read_columns(file, piece))

    def _extended(self, file: SourceFile, records: Records) -> Records:
        shared = self._values[file.folder]
        for number, record in records:
            if isinstance(record, RawBlock):
                segments = dict(record.segments)
                for name, value in shared.items():
                    if name not in segments:
                        segments[name] = encode_column([value] * record.rows)
                yield number, RawBlock(record.rows, segments)
                continue
            if isinstance(record, dict):
                for name, value in shared.items():
                    record.setdefault(name, value)
            yield number, record

    def estimate_pieces(self, file: SourceFile) -> int:
        return self.inner.estimate_pieces(file)
