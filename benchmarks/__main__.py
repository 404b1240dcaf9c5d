"""The command: `python -m benchmarks`."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from benchmarks import cells, programme, report
from benchmarks.cases import LIBRARIES, OURS, ROWS
from benchmarks.environments import HERE
from benchmarks.publish import publish
from benchmarks.results import Results
from benchmarks.workspace import FOLDER, SETTINGS, Workspace, release_option, scale_option, work_option

PARTS = f"""\b
Rows: {", ".join(row.name for row in ROWS if row.reads)} (together: {cells.READ_ROWS}),
  {", ".join([*(row.name for row in ROWS if not row.reads), *cells.OTHER_ROWS])}
Workloads: {", ".join(dict.fromkeys(workload for row in ROWS for workload in row.workloads))}
Libraries: {", ".join(LIBRARIES)}

\b
Examples:
  python -m benchmarks                                   everything
  python -m benchmarks --only local,s3/text              two cells
  python -m benchmarks --only s3/jpeg/streamfmt,release --release HEAD~1 --runs 3
                                                         one cell, against the commit before
  python -m benchmarks --scale 0.02 --runs 1             a quick check that everything runs
"""


@click.command(epilog=PARTS, context_settings=SETTINGS)
@work_option
@click.option("--peers", type=FOLDER, help="The peers' virtual environment.  [default: WORK/peers]")
@scale_option
@release_option
@click.option("--runs", type=click.IntRange(1), default=5, help="Whole runs behind each median.")
@click.option("--only", multiple=True, metavar="ROW/WORKLOAD/LIBRARY", help="A part to run; takes * and a,b.")
@click.option("--resume", is_flag=True, help="Leave out the cells that already have their runs.")
@click.option(
    "--margin",
    type=click.FloatRange(1),
    default=1.5,
    help="Try the peers' settings that were within this factor of the fastest before; inf tries all.",
)
@click.option(
    "--rebuild", is_flag=True, help="Store streamfmt's datasets again, after a change to its writer."
)
@click.option("--prepare", is_flag=True, help="Only store the datasets.")
@click.option(
    "--report", "publishing", is_flag=True, help="Only merge the saved results into those in docs/."
)
def main(
    work: Path,
    peers: Path | None,
    scale: float,
    release: str | None,
    runs: int,
    only: tuple[str, ...],
    resume: bool,
    margin: float,
    rebuild: bool,
    prepare: bool,
    publishing: bool,
) -> None:
    """Compare streamfmt with litdata, mosaic streaming, webdataset and Lance, and print the tables."""
    space = Workspace(work, scale)
    if publishing:
        if scale != 1:
            raise click.UsageError("docs/ takes only full-size results. Leave out --scale.")
        if not space.saved.exists():
            raise click.UsageError(
                f"There is no {space.saved}. Run without --report first, with the same --work."
            )
        publish(space.load_results(), HERE.parent)
        return
    for pattern in only:
        if not cells.select([pattern], release is not None):
            advice = "Give --release REF." if cells.select([pattern]) else "--help lists the names."
            raise click.UsageError(f"--only {pattern} matches nothing. {advice}")

    chosen = cells.select(only or ["*"], release is not None)
    with space.open_bench(release, peers) as bench:
        results = space.load_results()
        if rebuild:
            bench.discard(OURS)
        for case in (case for cell in chosen for case in cell.cases):
            bench.prepare(case)
        results.sizes |= bench.sizes
        results.save(space.saved)
        if prepare:
            return
        missing = [cell for cell in chosen if not (resume and programme.is_complete(cell, results, runs))]
        for cell, record in programme.measure(missing, bench, runs, margin):
            results.update(cell.name, record)
            results.save(space.saved)

    shown = {cell.name: results.cells[cell.name] for cell in chosen if cell.name in results.cells}
    print(report.tables(Results(scale, bench.sizes, shown)))
    (space.folder / "results.md").write_text(report.tables(results))
    print(f"All results so far are in {space.folder}, as results.json and results.md.", file=sys.stderr)
    ours = [(cell, case) for cell in chosen for case in cell.cases if case.library == OURS]
    if any(results.record(cell.row, cell.workload).failed(case) for cell, case in ours):
        raise SystemExit(f"A run of streamfmt failed: see {space.folder / OURS}.log")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
