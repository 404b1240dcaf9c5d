"""Merges new results into the published ones, and renders those into the docs."""

from __future__ import annotations

import sys
from pathlib import Path

from benchmarks import chart, markdown, page
from benchmarks.cases import DECODING, DOWNLOAD, OURS, RELEASE, slow_link_case
from benchmarks.cells import Cell, select
from benchmarks.programme import is_complete
from benchmarks.results import Results

FEWEST_RUNS = 3


def _is_fit(cell: Cell, results: Results) -> bool:
    """Return whether the figures that users see, streamfmt's and the fastest peer's, are medians."""
    compared = [group for group in cell.groups if group[0].library not in (RELEASE, DECODING, DOWNLOAD)]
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
    """Update the results, the page, the chart and the README's table in the clone at `root`."""
    path, docs = root / "benchmarks" / "results.json", root / "docs" / "benchmarks.md"
    readme = root / "README.md"
    published = Results.load(path)
    if left_out := merge(published, new):
        print(
            f"Left out, for lack of {FEWEST_RUNS} runs of each library: {', '.join(left_out)}",
            file=sys.stderr,
        )
    published.save(path)
    docs.write_text(markdown.fill(docs.read_text(), "results", page.results_section(published)))
    chart.draw(published, docs.with_suffix(".svg"))
    readme.write_text(markdown.fill(readme.read_text(), "headline", page.headline(published)))
    print("Updated benchmarks/results.json, docs/benchmarks.md, its chart and README.md.", file=sys.stderr)
