"""JSON: a sample for each line, for each item of an array, or for each of several indented values."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import Any

from streamfmt.options import suggest
from streamfmt.sources.files import SourceFile
from streamfmt.sources.names import suffix
from streamfmt.sources.reader import PIECE_BYTES, AmbiguousInputError, Bad, Context, Reader, Records
from streamfmt.sources.text import json_values
from streamfmt.sources.text.passages import (
    Boundary,
    Passage,
    after_last_line,
    count_lines,
    open_text,
    too_large,
)

_Piece = tuple[str, Passage]  # the file's layout, and some of its records

_BOUNDARIES: dict[str, Boundary] = {
    "lines": after_last_line,
    "array": json_values.after_last_item,
    "values": json_values.after_last_value,
}
_FIRST_LINES = re.compile(rb"\s*([^\r\n]*)\s*([^\r\n]*)")


class JsonReader(Reader[_Piece]):
    settings = ("encoding", "json_key")

    def __init__(self, sources: Sequence[SourceFile], context: Context) -> None:
        super().__init__(sources, context)
        self._is_only_file = len(sources) == 1

    def cut(self, file: SourceFile) -> Iterator[_Piece]:
        with open_text(file, self.context) as text:
            head, _ = text.head(PIECE_BYTES)
            layout = _layout(head, self._by_line(file))
            if layout == "array":
                text.skip(head[: head.index(b"[") + 1])
            for passage in text.passages(_BOUNDARIES[layout]):
                yield layout, passage

    def read(self, file: SourceFile, piece: _Piece) -> Records:
        layout, passage = piece
        if passage.content is None:
            return iter([(passage.line, Bad(too_large(self.options.max_record_size)))])
        data = self.files.fetch(file, passage.content)
        records = _lines(data, passage.line) if layout == "lines" else _values(data, passage, layout)
        if self.options.json_key is not None:
            return _listed_under(self.options.json_key, records)
        if self._is_only_file and layout != "array" and passage.line == 1 and not self._by_line(file):
            return _refuse_wrapper(records)
        return records

    def _by_line(self, file: SourceFile) -> bool:
        """Return whether the name or --format says JSON Lines. The content may still show otherwise."""
        return self.options.format == "jsonl" or suffix(file.name) in (".jsonl", ".ndjson")


def _layout(head: bytes, by_line: bool) -> str:
    """Return "lines", "array" or "values": how the records lie in a file that starts with `head`."""
    match = _FIRST_LINES.match(head)
    first, second = (line.strip() for line in match.groups()) if match else (b"", b"")
    whole = not isinstance(json_values.parse(first), Bad)
    if whole and second:
        return "lines"
    if first.startswith(b"["):
        of_objects = first[1:].lstrip()[:1] in (b"{", b"") or first == b"[]"
        return "array" if of_objects or not by_line else "lines"
    # A damaged first line of JSON Lines is followed by a whole one.
    if not first.startswith(b"{") or isinstance(json_values.parse(second), dict):
        return "lines"
    return "lines" if by_line and first != b"{" else "values"


def _lines(data: bytes, first_line: int) -> Records:
    parse = json_values.parse
    for number, line in enumerate(data.splitlines(), first_line):
        if line and not line.isspace() and line != codecs.BOM_UTF8:
            yield number, parse(line)


def _values(data: bytes, passage: Passage, layout: str) -> Records:
    line, start = passage.line, 0

    def take(end: int, resume: int) -> Records:
        nonlocal line, start
        record = data[start:end].lstrip()
        line += count_lines(data[start : end - len(record)])
        if record:
            yield line, json_values.parse(record)
        line, start = line + count_lines(record), resume

    for position, mark, closes_array in json_values.marks(data):
        if mark == b",":
            yield from take(position, position + 1)
        elif layout == "values":
            yield from take(position + 1, position + 1)
        elif closes_array and mark == b"]":
            yield from take(position, position + 1)
            if data[start:].strip():
                yield line, Bad("the file's array ends here, and more text follows it.")
            return
    yield from take(len(data), len(data))
    if layout == "array" and passage.last:
        yield line, Bad('the file ends before its array is closed by "]". It may be cut short.')


def _listed_under(key: str, records: Records) -> Records:
    for line, record in records:
        if isinstance(record, Bad):
            yield line, record
        elif isinstance(record, dict) and isinstance(record.get(key), list):
            yield from ((line, item) for item in record[key])
        else:
            hint = suggest(key, record) if isinstance(record, dict) and key not in record else ""
            yield line, Bad(f"it has no list under the key {key!r}, which --json-key names.{hint}")


def _refuse_wrapper(records: Records) -> Records:
    """Pass the records on, unless the whole input is one object around a list of objects."""
    found = list(records)
    if len(found) == 1 and isinstance(wrapper := found[0][1], dict):
        for key, value in wrapper.items():
            if _holds_records(value):
                raise AmbiguousInputError(
                    f"it is one object, with {len(value):,} objects under the key {key!r}. Give "
                    f"--json-key {key} to make those the samples, or --format jsonl for one sample."
                )
    yield from found


def _holds_records(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and all(isinstance(item, dict) for item in value)
