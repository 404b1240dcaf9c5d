"""CSV and TSV: a sample for each row. A first pass over all the rows decides the columns' types."""

from __future__ import annotations

import collections
import io
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from streamfmt.errors import InputError
from streamfmt.sources.files import SourceFile
from streamfmt.sources.names import suffix
from streamfmt.sources.reader import (
    PIECE_BYTES,
    AmbiguousInputError,
    Bad,
    Context,
    Reader,
    Records,
    no_column,
)
from streamfmt.sources.survey import survey
from streamfmt.sources.text import csv_types
from streamfmt.sources.text.csv_cells import parser
from streamfmt.sources.text.csv_layout import find_csv_layout
from streamfmt.sources.text.csv_survey import UNDECODED_BYTE, CsvPiece, FileSurvey, checked_rows, survey_piece
from streamfmt.sources.text.csv_types import CellCounts
from streamfmt.sources.text.encodings import UNDECODABLE
from streamfmt.sources.text.passages import LONE_CR, Passage, open_text

_AMOUNT = re.compile(r"'-?(?:[$€£¥] ?-?[0-9][0-9.,]*|[0-9][0-9.,]* ?[$€£¥%])'")  # a cell as a note quotes it


@dataclass
class _RowRules:
    """How one file's rows become samples."""

    crlf_to_lf: bool
    columns: dict[str, tuple[int, str]] = field(default_factory=dict)  # position and decimal mark


class CsvReader(Reader[CsvPiece]):
    settings = (
        *("encoding", "delimiter", "quote", "escape", "keep_crlf"),
        *("decimal", "header_line", "names", "type", "null"),
    )

    def __init__(self, sources: Sequence[SourceFile], context: Context) -> None:
        super().__init__(sources, context)
        tables: dict[SourceFile, FileSurvey] = {}
        for file, table in survey(self, sources, self._survey_piece):
            if tables.setdefault(file, table) is not table:
                tables[file].extend(table)
        names = {name: None for table in tables.values() for name in _names(table)}
        for name in self.options.type.keys() - names.keys():
            raise no_column(name, names, "--type")
        self.columns = list(names)
        for file, table in tables.items():
            if table.columns and (absent := sorted(names.keys() - _names(table))):
                context.note(f"{file} lacks the columns {absent!r:.200}, which other files have.")
                break
        if doubtful := [file for file, table in tables.items() if table.layout.doubtful]:
            layout = tables[doubtful[0]].layout
            context.note(
                f"{doubtful[0]}: line {layout.lines_above} is taken for the header: "
                f"{list(layout.names)!r:.200}. "
                "If it is a sample, give --header-line 0, or --names A,B,..."
            )
        self._rules = {file: self._choose_rules(file, table) for file, table in tables.items()}
        self._types = self._decide_types(tables)

    def cut(self, file: SourceFile) -> Iterator[CsvPiece]:
        with open_text(file, self.context) as text:
            data, whole = text.head(PIECE_BYTES)
            head = data.decode(errors="surrogateescape")
            tabs = self.options.format == "tsv" or suffix(file.name) in (".tsv", ".tab")
            layout = find_csv_layout(head, whole, tabs, self.options)
            if UNDECODED_BYTE.search("".join(layout.names)):
                raise InputError(f"in the header, {UNDECODABLE}")
            above = "".join(itertools.islice(io.StringIO(head, newline=""), layout.lines_above))
            text.skip(above.encode(errors="surrogateescape"))
            for passage in text.passages(layout.dialect.after_last_row):
                yield layout, passage

    def read(self, file: SourceFile, piece: CsvPiece) -> Records:
        rules = self._rules[file]
        text = self._text(file, piece[1])
        columns = [
            (name, index, parser(self._types[name], mark, self.options.null))
            for name, (index, mark) in rules.columns.items()
        ]
        for line, row in checked_rows(text.replace("\r\n", "\n") if rules.crlf_to_lf else text, piece):
            if isinstance(row, Bad):
                yield line, row
            elif row:
                sample: dict[str, Any] = {}
                try:
                    for name, index, parse in columns:
                        sample[name] = parse(row[index])
                except ValueError:
                    yield line, self._wrong_type(name, row[index])
                else:
                    yield line, sample

    def _text(self, file: SourceFile, passage: Passage) -> str:
        return self.files.fetch(file, passage.content or b"").decode(errors="surrogateescape")

    def _survey_piece(self, file: SourceFile, piece: CsvPiece) -> FileSurvey:
        return survey_piece(self._text(file, piece[1]), piece, self.options.null)

    def _choose_rules(self, file: SourceFile, table: FileSurvey) -> _RowRules:
        # Where no line ends otherwise, whatever saved the file also rewrote the line breaks in its cells.
        rules = _RowRules(table.crlf_in_cells and not table.bare_newlines and not self.options.keep_crlf)
        for message in self._notes(table, rules):
            self.context.note(f"{file}: {message}")
        names = _names(table)
        file_marks = csv_types.certain_marks(
            table.columns[position]
            for name, position in names.items()
            if self.options.type.get(name) != "str"
        )
        for name, index in names.items():
            if self.wants(name):
                rules.columns[name] = index, self._decimal_mark(file, table, name, index, file_marks)
        return rules

    def _notes(self, table: FileSurvey, rules: _RowRules) -> Iterator[str]:
        layout = table.layout
        if layout.title:
            yield (
                f"the text above the header is left out: {layout.title[:60]!r}. The header is line "
                f"{layout.lines_above}: {list(layout.names)!r:.200}. If the file is one column, give "
                "--delimiter '|', or another that it lacks."
            )
        if layout.renamed:
            yield f"columns that repeat a name are numbered: {list(layout.renamed)!r:.200}."
        if layout.dialect.escape and not self.options.escape:
            yield "a quote after a backslash is read as text. If that is wrong, give --escape none."
        if table.joined_lines and not self.options.quote:
            first, last = table.joined_lines
            yield (
                f"quotes make one row of lines {first} to {last}, though each looks like a row. "
                "If quotes are ordinary text in this file, give --quote none."
            )
        if table.empty_rows:
            yield f"rows whose cells are all empty are left out: {table.empty_rows:,}."
        if table.lone_cr:
            yield LONE_CR
        if rules.crlf_to_lf:
            yield (
                "every line ends in CRLF, so line breaks inside cells are stored as LF. "
                "To keep them, give --keep-crlf."
            )

    def _decimal_mark(
        self, file: SourceFile, table: FileSurvey, name: str, index: int, file_marks: set[str]
    ) -> str:
        given = self.options.type.get(name)
        if self.options.decimal or given not in (None, "int", "float", "decimal"):
            return self.options.decimal or "."
        column = table.columns[index]
        if given:  # cells that are no numbers will be refused, and say nothing about the rest
            column = CellCounts(
                column.counts - collections.Counter(text=column.counts["text"]), column.examples
            )
        delimiter = table.layout.dialect.delimiter
        try:
            mark = csv_types.decimal_mark(name, column, file_marks, delimiter)
        except AmbiguousInputError as error:
            raise AmbiguousInputError(f"{file}: {error}") from None
        if mark == "," and delimiter != ";" and "comma" in column.counts:
            self.context.note(
                f"Column {name!r} has decimal commas. To keep its text, give --type '{name}=str'."
            )
        return mark

    def _decide_types(self, tables: dict[SourceFile, FileSurvey]) -> dict[str, str]:
        cells: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        non_numbers: dict[str, str] = {}
        for file, rules in self._rules.items():
            for name, (index, mark) in rules.columns.items():
                column = tables[file].columns[index]
                cells[name] += csv_types.cell_types(column, mark)
                if name not in non_numbers and (found := csv_types.first_non_number(column, mark)):
                    non_numbers[name] = f"{found[1]!r} in {file}, line {found[0]}"
        types = {name: self._column_type(name, counts) for name, counts in cells.items()}
        for name, place in non_numbers.items():
            numbers = cells[name]["int"] + cells[name]["float"]
            if types[name] == "str" and name not in self.options.type and numbers * 2 >= cells[name].total():
                self.context.note(
                    f"Column {name!r} is mostly numbers, and is kept as text because of {place}. "
                    f"If that marks a missing value, give it to --null; or give --type '{name}=float'."
                )
            elif types[name] == "str" and name not in self.options.type and _AMOUNT.match(place):
                self.context.note(f"Column {name!r} is kept as text, with its units, as in {place}.")
        return types | self.options.type

    def _column_type(self, name: str, cells: Collection[str]) -> str:
        """Return a column's type. On an append, it keeps the dataset's type if that holds all its cells."""
        detected, stored = csv_types.column_type(cells), self.context.types.get(name)
        if stored is None or stored == detected or csv_types.column_type({*cells, stored}) != stored:
            return detected
        if cells and name not in self.options.type:
            self.context.note(f"Column {name!r} is read as {stored}, which is its type in the dataset.")
        return stored

    def _wrong_type(self, name: str, cell: str) -> Bad:
        return Bad(
            f"{cell[:40]!r} in column {name!r} is not of type {self._types[name]}. "
            "Change --type, or give --null if it marks a missing value."
        )


def _names(table: FileSurvey) -> dict[str, int]:
    """Return each column's position. One with no name and no value is left out, as a trailing delimiter."""
    names = {}
    for index, (name, column) in enumerate(zip(table.layout.names, table.columns)):
        if not name and column.counts:
            name = f"column_{index + 1}"
            while name in table.layout.names:
                name += "_"
        if name:
            names[name] = index
    return names
