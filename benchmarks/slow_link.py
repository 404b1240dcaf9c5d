"""The waits of a trainer behind a slow link: `python -m benchmarks.slow_link`.

The link carries 25 MB/s and adds 30 ms to each request. The trainer takes 10 MB/s of 1.5 GB of JPEG files, so
an epoch lasts 150 s. `python -m benchmarks --report` publishes the result.
"""

from __future__ import annotations

import dataclasses
from pathlib import Path

import click

from benchmarks import report
from benchmarks.bench import Bench
from benchmarks.cases import OURS, RELEASE, Case, slow_link_case
from benchmarks.job import Figures
from benchmarks.results import Record, Results, describe_machine
from benchmarks.workspace import SETTINGS, Workspace, release_option, scale_option, work_option


def train(bench: Bench, case: Case, seconds: float | None) -> Figures:
    """Run the case once, and add the bytes that crossed the link to its figures."""
    link = bench.server.slow_link
    before = link.bytes_answered
    return bench.run(case, seconds) | {"downloaded": link.bytes_answered - before}


@click.command(help=__doc__, context_settings=SETTINGS)
@work_option
@scale_option
@release_option
@click.option("--runs", type=click.IntRange(1), default=1, help="Runs behind each median.")
@click.option(
    "--seconds",
    type=click.FloatRange(0, min_open=True),
    help="Stop after so long. What was read ahead then counts as downloaded, and not as needed.",
)
def main(work: Path, scale: float, release: str | None, runs: int, seconds: float | None) -> None:
    space = Workspace(work, scale)
    libraries = [OURS, RELEASE] if release else [OURS]
    cases = list(map(slow_link_case, libraries))
    with space.open_bench(release) as bench:
        record = Record(describe_machine(), bench.versions(libraries))
        for case in cases:  # A moment without the link lets the library import what it needs.
            bench.run(dataclasses.replace(case, task="s3"), cap=0.1)
        for case in cases * runs:
            record.add(case, train(bench, case, seconds))
        results = space.load_results()
        results.update("slow-link/photos", record)
        results.save(space.saved)
    print(report.slow_link(Results(scale, cells={"slow-link/photos": record})))
    if failed := [case.library for case in cases if record.failed(case)]:
        raise SystemExit(f"A run failed: see {space.folder / failed[0]}.log")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.slow_link")
