"""Reads one cell with streamfmt in this very process, for a profiler:

\b
py-spy record -o profile.svg -- python -m benchmarks.single s3/jpeg --runs 5

CELL is ROW/WORKLOAD, or slow-link/photos. Nothing is saved.
"""

from __future__ import annotations

import dataclasses
import os
import time
from pathlib import Path

import click

from benchmarks import cases, cells, measure
from benchmarks.cases import OURS, Case
from benchmarks.environments import isolated_environment
from benchmarks.libraries import streamfmt
from benchmarks.s3 import CREDENTIALS
from benchmarks.workspace import SETTINGS, Workspace, scale_option, work_option


def _find(name: str) -> Case:
    if name == "slow-link/photos":
        return cases.slow_link_case(OURS)
    for cell in cells.select([f"{cells.READ_ROWS}/*/{OURS}"]):
        if cell.name == name:
            return cell.cases[0]
    raise click.UsageError(f"{name} is no cell that reads. python -m benchmarks --help lists the names.")


@click.command(help=__doc__, context_settings=SETTINGS)
@click.argument("cell")
@work_option
@scale_option
@click.option("--runs", type=click.IntRange(1), default=1, help="Epochs, each with an empty cache.")
@click.option("--workers", type=click.IntRange(0), help="Workers, in place of the row's fewest.")
def main(cell: str, work: Path, scale: float, runs: int, workers: int | None) -> None:
    case = _find(cell)
    if workers is not None:
        case = dataclasses.replace(case, workers=workers)
    environment = isolated_environment() | CREDENTIALS
    os.environ.clear()
    os.environ.update(environment)
    with Workspace(work, scale).open_bench() as bench, bench.empty_scratch():
        job = bench.plan(case)
        action = getattr(measure, job.action)
        for run in range(runs):
            # A cache that the last run's objects still hold must not be deleted under them.
            cache = f"{job.scratch}/{run}"
            start = time.process_time()
            figures = action(streamfmt, dataclasses.replace(job, scratch=cache))
            figures["cpu_seconds"] = time.process_time() - start
            print(", ".join(f"{name} {value:,.3f}" for name, value in figures.items() if name != "whole"))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.single")
