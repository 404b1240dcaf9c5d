"""Merges new results into the published ones, and renders those into the docs."""

from __future__ import annotations

import sys
from pathlib import Path

from benchmarks import chart, report
from benchmarks.cases import OURS, RELEASE, slow_link_case
from benchmarks.cells import Cell, select
from benchmarks.programme import is_complete
from benchmarks.results import Results

FEWEST_RUNS = 3


def _is_fit(cell: Cell, results: Results) -> bool:
    """Return whether every figure that the cell has, and at least streamfmt's and a rival's, is a median."""
    ran = results.record(cell.row, cell.workload).runs
    compared = [g for g in cell.groups if g[0].library != RELEASE or any(case.key in ran for case in g)]
    return is_complete(Cell(cell.row, cell.workload, tuple(compared)), results, FEWEST_RUNS)


def merge(published: Results, new: Results) -> list[str]:
    """Put the new results' complete cells in place of the published ones. Return the names of the others."""
    fit = {cell.name for cell in select(["*"]) if _is_fit(cell, new)}
    # Its figures are set by the link and not by the machine, so one whole epoch will do.
    if (slow := new.record("slow-link", "photos").standing(slow_link_case(OURS))) and slow.whole_runs:
        fit.add("slow-link/photos")
    published.sizes |= new.sizes
    published.cells |= {name: record for name, record in new.cells.items() if name in fit}
    return [name for name in new.cells if name not in fit]


def publish(new: Results, root: Path) -> None:
    """Update the results, the page and the chart in the clone at `root`."""
    path, page = root / "benchmarks" / "results.json", root / "docs" / "benchmarks.md"
    published = Results.load(path)
    if left_out := merge(published, new):
        print(
            f"Left out, for lack of {FEWEST_RUNS} runs of each library: {', '.join(left_out)}",
            file=sys.stderr,
        )
    page.write_text(report.fill(page.read_text(), report.tables(published)))
    chart.draw(published, page.with_suffix(".svg"))
    published.save(path)
    print("Updated docs/benchmarks.md, docs/benchmarks.svg and benchmarks/results.json.", file=sys.stderr)
