"""Decides each CSV column's type from what all its cells look like."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from streamfmt.sources.reader import AmbiguousInputError
from streamfmt.sources.text.csv_cells import look

# Most columns of numbers are recognised in one pass, without a call for each cell.
_UNIFORM = {
    "int": re.compile(r"(?:-?(?:[1-9][0-9]{0,14}|0)\n|\n)*"),
    "point": re.compile(r"(?:-?(?:[1-9][0-9]{0,14}|0)\.[0-9]{1,99}(?:e[-+][0-9]{2})?\n|\n)*"),
}

_NEUTRAL = {"int": "int", "long": "int", "exponent": "float", "special": "float"}
#: For each decimal mark, the type of every look that is a number.
_NUMBERS = {
    mark: _NEUTRAL
    | {name: "float", f"three_after_{name}": "float"}
    | dict.fromkeys([f"three_after_{other}", f"grouped_by_{other}s", "grouped_by_spaces"], "int")
    for mark, name, other in ((".", "point", "comma"), (",", "comma", "point"))
}
_CODE = re.compile(r"\s*[0+][0-9 ]+\s*")


@dataclass
class CellCounts:
    """The looks of one column's cells: how many of each, and the line and text of the first."""

    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    examples: dict[str, tuple[int, str]] = field(default_factory=dict)

    @classmethod
    def of(cls, cells: Sequence[str], lines: Sequence[int], nulls: Collection[str]) -> CellCounts:
        first = next((index for index, cell in enumerate(cells) if cell), 0)
        if not nulls and (name := look(cells[first])) in _UNIFORM:
            joined = "\n".join(cells) + "\n"
            if joined.count("\n") == len(cells) and _UNIFORM[name].fullmatch(joined):
                filled = collections.Counter({name: len(cells) - cells.count("")})
                return cls(filled, {name: (lines[first], cells[first][:40])})
        known = {cell: "empty" if cell.strip() in nulls else look(cell) for cell in set(cells)}
        looks = list(map(known.__getitem__, cells))
        counts = collections.Counter(looks)
        del counts["empty"]
        firsts = {name: looks.index(name) for name in counts}
        return cls(counts, {name: (lines[index], cells[index][:40]) for name, index in firsts.items()})

    def extend(self, later: CellCounts) -> None:
        self.counts += later.counts
        self.examples = later.examples | self.examples

    @property
    def numeric(self) -> bool:
        """Whether every cell could be a number, under one decimal mark."""
        looks = self.counts.keys()
        return any(looks <= numbers.keys() for numbers in _NUMBERS.values()) and bool(looks - {"special"})


def decimal_mark(name: str, column: CellCounts, file_marks: set[str], delimiter: str) -> str:
    """Return a column's decimal mark, from its own cells or else from those of the file's other columns."""
    marks = certain_marks([column]) if column.numeric else {"."}
    doubtful = [look for look in ("three_after_comma", "three_after_point") if look in column.counts]
    # Cells such as "1,2" may as well be lists.
    lists = marks == {","} and column.counts.keys() <= {"int", "comma", "three_after_comma"}
    if lists and (delimiter == "," or "." in file_marks):
        marks, doubtful = set(), ["comma"]
    elif not marks:
        marks = file_marks - {delimiter}
        if doubtful == ["three_after_point"] and not marks and delimiter != ";":
            return "."
    if len(marks) == 1 or not doubtful:
        return min(marks, default=".")
    line, cell = column.examples[doubtful[0]]
    raise AmbiguousInputError(
        f"in column {name!r}, {cell!r} at line {line} can be read in more than one way. Say which is the "
        f"decimal mark with --decimal point or --decimal comma, or keep the text with --type '{name}=str'."
    )


def certain_marks(columns: Iterable[CellCounts]) -> set[str]:
    """Return the decimal marks that cells in columns of numbers leave no doubt about."""
    looks = {name for column in columns if column.numeric for name in column.counts}
    return {
        mark for name, mark in (("point", "."), ("grouped_by_commas", "."), ("comma", ",")) if name in looks
    }


def cell_types(column: CellCounts, mark: str) -> collections.Counter[str]:
    """Return how many cells are of each type. "long" is an int that no float holds."""
    types: collections.Counter[str] = collections.Counter()
    for name, count in column.counts.items():
        types[_cell_type(name, column, mark)] += count
    return types


def column_type(types: Collection[str]) -> str:
    """Return the one type that holds cells of all these types without loss."""
    for name, holds in (("bool", {"bool"}), ("int", {"int", "long"}), ("float", {"int", "float"})):
        if types and set(types) <= holds:
            return name
    return "str"


def first_non_number(column: CellCounts, mark: str) -> tuple[int, str] | None:
    """Return the line and text of the first cell that is no float, unless it is a code such as 007."""
    odd = [
        example
        for name, example in column.examples.items()
        if _cell_type(name, column, mark) not in ("int", "float") and not _CODE.fullmatch(example[1])
    ]
    return min(odd, default=None)


def _cell_type(name: str, column: CellCounts, mark: str) -> str:
    if name in ("bool", "long"):
        return name
    # On their own, these are as likely to be addresses, phone numbers and words.
    if column.counts.keys() <= {"special", "grouped_by_points", "grouped_by_spaces"}:
        return "str"
    return _NUMBERS[mark].get(name, "str")
