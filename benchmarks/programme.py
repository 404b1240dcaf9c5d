"""The order of work: cells are measured in rounds, in each of which every library runs once."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence

from benchmarks.bench import Bench
from benchmarks.cases import PEERS, Case
from benchmarks.cells import Cell
from benchmarks.race import Memory, race
from benchmarks.results import Record, Results, describe_machine


def is_complete(cell: Cell, results: Results, runs: int) -> bool:
    """Return whether the saved results have `runs` whole runs for each of the cell's groups."""
    record = results.record(cell.row, cell.workload)
    return all(
        any(
            standing.whole_runs >= (1 if _is_single(group) else runs)
            for standing in filter(None, map(record.standing, group))
        )
        for group in cell.groups
    )


def _is_single(group: Sequence[Case]) -> bool:
    """One run of these holds many readings."""
    return group[0].task in ("memory", "epochs")


def _join(cells: list[Cell]) -> list[list[Cell]]:
    """Put together the cells that have peers' settings in common, so that each run serves them all."""
    joined = defaultdict(list)
    for cell in cells:
        joined[cell.cases[0].task, "tokens" if cell.workload == "packed" else cell.workload].append(cell)
    return list(joined.values())


def _take_turns(cells: list[Cell], bench: Bench, runs: int, margin: float) -> Record:
    record, memory = Record(describe_machine()), Memory(bench.remembered, margin)
    groups = [
        memory.shortlist(group) if group[0].library in PEERS else group
        for cell in cells
        for group in cell.groups
    ]
    for turn in range(1, runs + 1):
        for group in groups:
            if not _is_single(group):
                race(group, record, bench.run, turn, memory)
            elif group[0].key not in record.runs:
                record.add(group[0], bench.run(group[0], None))
    raced = {case for group in groups for case in group if case.library in PEERS and case.key in record.runs}
    standings = {case.key: record.standing(case) for case in raced}
    bench.remember({key: standing.rate if standing else 0 for key, standing in standings.items()})
    return record


def measure(cells: list[Cell], bench: Bench, runs: int, margin: float) -> Iterator[tuple[Cell, Record]]:
    """Yield each cell's record, as soon as it is complete."""
    parts = _join([cell for cell in cells if cell.row != "size"])
    for number, part in enumerate(parts, 1):
        print(f"{', '.join(cell.name for cell in part)} ({number} of {len(parts)})", file=sys.stderr)
        shared = _take_turns(part, bench, runs, margin)
        for cell in part:
            own = {case.key: shared.runs[case.key] for case in cell.cases if case.key in shared.runs}
            yield cell, Record(shared.machine, bench.versions(case.library for case in cell.cases), own)
