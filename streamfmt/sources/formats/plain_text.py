"""Plain text: a sample for each line or paragraph."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator
from typing import ClassVar

from streamfmt.sources.files import SourceFile
from streamfmt.sources.reader import Bad, Reader, Records
from streamfmt.sources.text.encodings import UNDECODABLE
from streamfmt.sources.text.passages import Passage, after_last_line, open_text, too_large

_THROUGH_LAST_BLANK_LINE = re.compile(rb"(?s:.*)(?:\n|\r(?!\n))[ \t\f\v]*(?:\r?\n|\r(?=[^\n]))")


class TextReader(Reader[Passage]):
    settings: ClassVar[tuple[str, ...]] = ("encoding", "split")
    columns: Collection[str] | None = ("text",)

    def cut(self, file: SourceFile) -> Iterator[Passage]:
        paragraphs = self.options.split == "paragraph"
        with open_text(file, self.context) as text:
            yield from text.passages(_after_last_paragraph if paragraphs else after_last_line, by_line=True)

    def read(self, file: SourceFile, piece: Passage) -> Records:
        if piece.content is None:
            yield piece.line, Bad(too_large(self.options.max_record_size))
            return
        lines: Iterator[tuple[int, bytes]]
        lines = enumerate(self.files.fetch(file, piece.content).splitlines(), piece.line)
        if self.options.split == "paragraph":
            lines = _paragraphs(lines)
        for number, line in lines:
            if line and not line.isspace():
                try:
                    sample: object = {"text": line.decode()}
                except UnicodeDecodeError:
                    sample = Bad(UNDECODABLE)
                yield number, sample


def _after_last_paragraph(data: bytes) -> int:
    match = _THROUGH_LAST_BLANK_LINE.match(data)
    return match.end() if match else 0


def _paragraphs(lines: Iterator[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
    for _, run in itertools.groupby(lines, key=lambda line: not line[1].strip()):
        numbers, texts = zip(*run)
        yield numbers[0], b"\n".join(texts)
