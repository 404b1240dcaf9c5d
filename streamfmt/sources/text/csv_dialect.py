"""Splits CSV text into rows, given its delimiter, its quote and its escape."""

from __future__ import annotations

import csv
import io
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from streamfmt.sources.reader import Bad
from streamfmt.sources.text.passages import after_last_line


@dataclass(frozen=True, slots=True)
class Dialect:
    """How rows and cells are marked."""

    delimiter: str
    quote: str | None
    padded: bool = False  # a space follows each delimiter
    escape: str | None = None  # before a quote or a delimiter, it makes that ordinary text

    def rows(self, text: str, first_line: int) -> Iterator[tuple[int, int, list[str] | Bad]]:
        """Yield each row's first and last line, and its cells."""
        csv.field_size_limit(sys.maxsize)  # records were measured when the file was cut
        lines = io.StringIO(text, newline="")
        rows = csv.reader(
            map(self._with_plain_escapes_doubled, lines) if self.escape else lines,
            delimiter=self.delimiter,
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar=self.escape,
            skipinitialspace=self.padded,
            strict=True,
        )
        line = first_line
        while True:
            row: list[str] | Bad
            try:
                row = next(rows)
            except StopIteration:
                return
            except csv.Error as error:
                fault = "is never closed" if "end of data" in str(error) else "closes in the middle of a cell"
                row = Bad(
                    f"a quote {fault}. If quotes are ordinary text in this file, give --quote none; "
                    "if a backslash stands before those that are, give --escape '\\'."
                )
            following = first_line + rows.line_num
            yield line, following - 1, row
            line = following

    def _with_plain_escapes_doubled(self, line: str) -> str:
        """Double each escape that escapes nothing, which `csv` would otherwise drop from C:\\data."""
        if not self.escape or self.escape not in line:
            return line
        escape, marks = re.escape(self.escape), re.escape(f"{self.escape}{self.delimiter}{self.quote or ''}")
        return re.sub(rf"({escape}[{marks}\r\n])|({escape})", r"\1\2\2", line)

    def after_last_row(self, data: bytes) -> int:
        """Return where the last whole row ends, or 0. As in `csv`, a quote counts only at a cell's start."""
        end = after_last_line(data)
        if not any(mark and mark.encode() in data for mark in (self.quote, self.escape)):
            return end
        delimiter, quote = re.escape(self.delimiter), re.escape(self.quote or "\0")
        escape = re.escape(self.escape or "")
        escaped = rf"|{escape}(?s:.)" if escape else ""
        opening = (" *" if self.padded else "") + quote
        rest = rf"(?:[^{delimiter}{escape}\r\n]++{escaped})*+"
        quoted = rf"{opening}(?:[^{quote}{escape}]++|{quote}{quote}{escaped})*+{quote}"
        # After text that follows a closing quote, `csv` gives up on the line.
        cell = rf"(?>{quoted}(?:[^{delimiter}\r\n][^\r\n]*)?|(?!{opening}){rest})"
        match = re.compile(rf"(?>{cell}(?:{delimiter}{cell})*(?:\r\n?|\n))*".encode()).match(data, 0, end)
        return match.end() if match else 0
