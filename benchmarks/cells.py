"""The cells of the tables, and which of their cases a pattern picks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from benchmarks import cases
from benchmarks.cases import DECODING, DOWNLOAD, OURS, RELEASE, ROWS, STORED_WORKLOADS, Case

OTHER_ROWS = ("size", "epochs", "growth")
#: A name for the rows that compare rates of reading.
READ_ROWS = "reads"


@dataclass(frozen=True)
class Cell:
    """One row on one workload. The cases of a group compete, and the fastest of them is reported."""

    row: str
    workload: str
    groups: tuple[tuple[Case, ...], ...]

    @property
    def name(self) -> str:
        return f"{self.row}/{self.workload}"

    @property
    def cases(self) -> list[Case]:
        return [case for group in self.groups for case in group]


def all_cells() -> Iterator[Cell]:
    for row in ROWS:
        for workload in row.workloads:
            groups = (
                tuple(case for library in libraries for case in cases.cases(row, workload, library))
                for libraries in ([OURS], [RELEASE], row.rivals, [DECODING], [DOWNLOAD])
            )
            yield Cell(row.name, workload, tuple(filter(None, groups)))
    for workload in STORED_WORKLOADS:
        yield Cell("size", workload, (tuple(cases.size_cases(workload)),))
        yield Cell("epochs", workload, ((cases.epochs_case(workload),),))
    for workload in STORED_WORKLOADS:
        yield Cell("growth", workload, tuple((case,) for case in cases.growth_cases(workload)))


def _matches(pattern: str, cell: Cell, case: Case) -> bool:
    reads = any(row.reads and row.name == cell.row for row in ROWS)
    names = ([cell.row, READ_ROWS] if reads else [cell.row], [cell.workload], [case.library])
    parts = pattern.split("/")
    return len(parts) <= len(names) and all(
        any(fnmatchcase(name, choice) for name in aliases for choice in part.split(","))
        for aliases, part in zip(names, parts)
    )


def select(patterns: Sequence[str], with_release: bool = True) -> list[Cell]:
    """Return the cells, cut down to the cases that match any ROW/WORKLOAD/LIBRARY pattern."""

    def is_picked(cell: Cell, case: Case) -> bool:
        is_at_hand = with_release or case.library != RELEASE
        return is_at_hand and any(_matches(pattern, cell, case) for pattern in patterns)

    cells = []
    for cell in all_cells():
        groups = [tuple(case for case in group if is_picked(cell, case)) for group in cell.groups]
        if any(groups):
            cells.append(Cell(cell.row, cell.workload, tuple(filter(None, groups))))
    return cells
