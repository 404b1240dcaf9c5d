"""Checks the rows of a CSV file against its header, and counts what the first pass needs to know of them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from streamfmt.sources.reader import (
    Bad,
)
from streamfmt.sources.text.csv_layout import CsvLayout
from streamfmt.sources.text.csv_types import CellCounts
from streamfmt.sources.text.encodings import UNDECODABLE
from streamfmt.sources.text.passages import Passage

#: A file's layout, and some of its rows.
CsvPiece = tuple[CsvLayout, Passage]

UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


@dataclass
class FileSurvey:
    """What the first pass found in a file, or in a piece of one."""

    layout: CsvLayout
    columns: list[CellCounts]
    bare_newlines: bool = False
    crlf_in_cells: bool = False
    empty_rows: int = 0
    lone_cr: bool = False  # outside quotes, among lines that end in LF
    # The first and last line of the first row that a stray quote seems to have made of several.
    joined_lines: tuple[int, int] | None = None

    def extend(self, later: FileSurvey) -> None:
        for column, more in zip(self.columns, later.columns):
            column.extend(more)
        self.bare_newlines |= later.bare_newlines
        self.crlf_in_cells |= later.crlf_in_cells
        self.empty_rows += later.empty_rows
        self.lone_cr |= later.lone_cr
        self.joined_lines = self.joined_lines or later.joined_lines


def survey_piece(text: str, piece: CsvPiece, nulls: Collection[str]) -> FileSurvey:
    """Return what the cells and the line ends in a piece's text look like."""
    layout = piece[0]
    has_cr = "\r" in text  # far quicker than a search for two characters
    bare_newlines = text.count("\n") > text.count("\r\n") if has_cr else "\n" in text
    table = FileSurvey(layout, [CellCounts() for _ in layout.names], bare_newlines)
    found = [(line, row) for line, row in checked_rows(text, piece) if not isinstance(row, Bad)]
    rows = [(line, row) for line, row in found if row]
    table.empty_rows = len(found) - len(rows)
    lines = [line for line, _ in rows]
    crs_in_cells = 0
    for index, cells in zip(range(len(layout.names)), zip(*(row for _, row in rows))):
        table.columns[index] = CellCounts.of(cells, lines, nulls)
        joined = " ".join(cells)
        table.crlf_in_cells |= has_cr and "\r\n" in joined
        crs_in_cells += _lone_crs(joined)
        if "\n" in joined:
            table.joined_lines = table.joined_lines or _rows_joined_by_quote(rows, index, layout)
    table.lone_cr = "\n" in text and _lone_crs(text) > crs_in_cells
    return table


def checked_rows(text: str, piece: CsvPiece) -> Iterator[tuple[int, list[str] | Bad]]:
    """Yield each row with at least a cell for every column, or with none if all are empty."""
    layout, passage = piece
    width = len(layout.names)
    named = max((index + 1 for index, name in enumerate(layout.names) if name), default=width)
    damaged = not text.isascii() and UNDECODED_BYTE.search(text)
    for first, last, row in layout.dialect.rows(text, passage.line):
        if not isinstance(row, Bad):
            if not (row and row[0].strip()) and not "".join(row).strip():
                if len(row) > 1 or (width == 1 and any(row)):
                    row = []
                elif width > 1 or not row:
                    continue
            elif damaged and UNDECODED_BYTE.search("".join(row)):
                row = Bad(UNDECODABLE)
            elif len(row) < named or "".join(row[width:]).strip():
                row = _wrong_width(named, row, layout.dialect.delimiter)
            elif len(row) < width:
                row += [""] * (width - len(row))
        if last > first and isinstance(row, Bad):
            row = Bad(f"{row.reason} The row runs to line {last}.")
        yield first, row


def _lone_crs(text: str) -> int:
    return text.count("\r") - text.count("\r\n") - text.count("\r\r\n") if "\r" in text else 0


def _rows_joined_by_quote(
    rows: list[tuple[int, list[str]]], column: int, layout: CsvLayout
) -> tuple[int, int] | None:
    """Return the first and last line of the first row that a stray quote seems to have made of several."""
    delimiter, width = layout.dialect.delimiter, len(layout.names)
    if width == 1 and delimiter != "\t":
        return None  # any line would look like a row
    # Such a cell holds the rest of its row, any whole rows, and the start of one more.
    text = rf"[^{re.escape(delimiter)}\n]*+"
    rest, whole, start = (
        rf"{text}(?:{re.escape(delimiter)}{text}){{{count}}}"
        for count in (width - 1 - column, width - 1, column)
    )
    spans_rows = re.compile(rf"{rest}\n(?:{whole}\n)*+{start}").fullmatch
    for line, row in rows:
        if spans_rows(cell := row[column]):
            lines = delimiter.join(row[:width]).split("\n")
            if all(text_line.count(delimiter) == width - 1 for text_line in lines):
                return line, line + cell.count("\n")
    return None


def _wrong_width(named: int, row: list[str], delimiter: str) -> Bad:
    cells = f"{len(row)}: {delimiter.join(row)[:60]!r}"
    if named == 1:
        return Bad(
            f"the header has one cell, and this row has {cells}. If the file is one column, give a "
            "--delimiter that it lacks, such as '|'; if that is a title, give --header-line."
        )
    return Bad(
        f"the header has {named} cells, and this row has {cells}. If the file was misread, "
        f"give --delimiter (now {delimiter!r}), --quote or --header-line."
    )
