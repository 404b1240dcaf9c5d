"""Draws the README's chart: each library's rate on the four workloads, locally and from S3."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from benchmarks.cases import OURS, PEERS, ROWS, STORED_WORKLOADS
from benchmarks.report import Contest
from benchmarks.results import Results

LIBRARIES = (OURS, *PEERS)
CHARTED = {"local": "local disk,\nno workers", "s3": "cold S3"}
OUR_COLOUR, PEER_COLOUR = "#0b6bcb", "#aab2bb"
# Text stays text, and the same results give the same file.
STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "streamfmt", "font.size": 9}


def _label(rate: float) -> str:
    if rate < 999.5:
        return f"{rate:.0f}"
    return f"{rate / 1e6:.2f}M" if rate >= 999_500 else f"{rate / 1e3:.3g}k"


def _panel(axes: Any, contest: Contest) -> None:
    standings = [contest.best(library) for library in LIBRARIES]
    rates = [one.rate if one else 0 for one in standings]
    labels = [f"{'' if one.whole_runs else '~'}{_label(one.rate)}" if one else "" for one in standings]
    colours = [OUR_COLOUR if library == OURS else PEER_COLOUR for library in LIBRARIES]
    axes.bar_label(axes.barh(LIBRARIES, rates, color=colours), labels, padding=3)
    axes.set(xticks=[], xlim=(0, 1.3 * max(rates) or 1), ylim=(len(LIBRARIES) - 0.4, -0.6))
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9.5, 3.5), layout="constrained")
        grid = figure.subplots(len(CHARTED), len(STORED_WORKLOADS), sharey=True)
        for line, row in zip(grid, (row for row in ROWS if row.name in CHARTED)):
            line[0].set_ylabel(CHARTED[row.name], fontweight="bold")
            for axes, workload in zip(line, STORED_WORKLOADS):
                _panel(axes, Contest(results, row, workload))
        for axes, workload in zip(grid[0], STORED_WORKLOADS):
            axes.set_title(workload, loc="left", fontweight="bold")
        figure.suptitle("Shuffled samples a second: streamfmt with zstd, each peer at its best setting")
        machines = {results.record(row, name).machine for row in CHARTED for name in STORED_WORKLOADS} - {""}
        figure.supxlabel(f"{'; '.join(sorted(machines))}. ~ is from a short trial.", fontsize=8)
        figure.savefig(path, metadata={"Date": None})
