"""The order of work: which cells `--only` picks, and what is run for each."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from benchmarks import cases
from benchmarks.bench import Bench
from benchmarks.cases import MAIN_WORKLOADS, OURS, PEERS, ROWS, STORED_WORKLOADS, Case
from benchmarks.race import race
from benchmarks.results import Results

OTHER_ROWS = ("size", "limit", "epochs", "growth")


@dataclass(frozen=True)
class Cell:
    """One row on one workload. The cases of a group compete, and the fastest of them is reported."""

    row: str
    workload: str
    groups: list[list[Case]]

    @property
    def cases(self) -> list[Case]:
        return [case for group in self.groups for case in group]


def _all_cells() -> Iterator[Cell]:
    for row in ROWS:
        for workload in row.targets:
            settings = functools.partial(cases.cases, row, workload)
            yield Cell(row.name, workload, [settings(OURS), [c for peer in PEERS for c in settings(peer)]])
    for workload in MAIN_WORKLOADS:
        yield Cell("limit", workload, [[cases.limit_case(workload)]])
    for workload in STORED_WORKLOADS:
        yield Cell("size", workload, [cases.size_cases(workload)])
        yield Cell("epochs", workload, [[cases.epochs_case(workload)]])
    for workload in STORED_WORKLOADS:
        yield Cell("growth", workload, [[case] for case in cases.growth_cases(workload)])


def _matches(pattern: str, names: tuple[str, str, str]) -> bool:
    parts = pattern.split("/")
    return len(parts) <= len(names) and all(
        any(fnmatchcase(name, choice) for choice in part.split(",")) for name, part in zip(names, parts)
    )


def select(patterns: Sequence[str]) -> list[Cell]:
    """Return the cells, cut down to the cases that match any ROW/WORKLOAD/LIBRARY pattern."""
    cells = []
    for cell in _all_cells():
        groups = [
            [
                case
                for case in group
                if any(_matches(p, (cell.row, cell.workload, case.library)) for p in patterns)
            ]
            for group in cell.groups
        ]
        if any(groups):
            cells.append(Cell(cell.row, cell.workload, [group for group in groups if group]))
    return cells


def forget(cells: list[Cell], results: Results) -> None:
    """Drop the earlier runs of the cells' cases."""
    for cell in cells:
        for case in cell.cases if cell.row != "size" else ():
            results.cases.pop(case.key, None)


def measure(cells: list[Cell], bench: Bench, results: Results, save: Callable[[], None]) -> None:
    """Run whatever the cells still lack, and call `save` after each."""
    for number, cell in enumerate(cells, 1):
        print(f"{cell.row}/{cell.workload} ({number} of {len(cells)})", file=sys.stderr)
        if cell.cases[0].task in ("write", "optimize"):
            # These runs are long, so the libraries take turns, and a machine's drift falls on all alike.
            for runs, group in itertools.product(range(1, results.runs), cell.groups):
                race(group, results, bench.run, runs)
        for group in cell.groups:
            if cell.row == "size":
                for case in group:
                    bench.prepare(case)
            elif group[0].task not in ("memory", "epochs"):
                race(group, results, bench.run)
            elif group[0].key not in results.cases:  # One run of these holds many readings.
                results.add(group[0], bench.run(group[0]))
        save()
