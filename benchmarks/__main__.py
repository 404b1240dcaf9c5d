"""The command: `python -m benchmarks`."""

from __future__ import annotations

import platform
import shutil
import signal
import sys
from importlib import metadata
from pathlib import Path

import click

from benchmarks import chart, programme, raw, report
from benchmarks.bench import Bench
from benchmarks.cases import LIBRARIES, OURS, ROWS
from benchmarks.environments import HERE
from benchmarks.results import Results, describe_machine

FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)
DOCS = HERE.parent / "docs"
PUBLISHED_RUNS = 3
PARTS = f"""\b
Rows: {", ".join(row.name for row in ROWS)},
  {", ".join(programme.OTHER_ROWS)}
Workloads: arrays, text, tokens, packed, jpeg, decoded, wide
Libraries: {", ".join(LIBRARIES)}

\b
Examples:
  python -m benchmarks                          everything
  python -m benchmarks --only '*/*/streamfmt'   streamfmt again, beside the peers' saved figures
  python -m benchmarks --only local,s3/text     two cells
  python -m benchmarks --scale 0.02 --runs 1    a quick check that everything runs
"""


def _render(results: Results, folder: Path) -> str:
    tables = report.tables(results)
    (folder / "results.md").write_text(tables)
    chart.draw(results, folder / "benchmarks.svg")
    print(tables)
    return tables


def _publish(results: Results, folder: Path) -> None:
    tables = _render(results, folder)
    if results.scale != 1 or results.runs < PUBLISHED_RUNS:
        print(
            f"docs/ is unchanged: it takes only full-size results of {PUBLISHED_RUNS} runs.", file=sys.stderr
        )
        return
    page = DOCS / "benchmarks.md"
    page.write_text(report.fill(page.read_text(), tables))
    shutil.copy(folder / "benchmarks.svg", DOCS)
    results.save(HERE / "results.json")
    print("Updated docs/benchmarks.md, docs/benchmarks.svg and benchmarks/results.json.", file=sys.stderr)


@click.command(epilog=PARTS, context_settings={"show_default": True, "max_content_width": 110})
@click.option("--work", type=FOLDER, default="build/benchmarks", help="Keeps data and results between runs.")
@click.option("--peers", type=FOLDER, help="The peers' virtual environment.  [default: WORK/peers]")
@click.option(
    "--scale", type=click.FloatRange(0.005, 1), default=1.0, help="The share of each workload to use."
)
@click.option("--runs", type=click.IntRange(1), default=PUBLISHED_RUNS, help="Whole runs behind each median.")
@click.option("--only", multiple=True, metavar="ROW/WORKLOAD/LIBRARY", help="A part to run; takes * and a,b.")
@click.option("--resume", is_flag=True, help="Keep the saved runs, and make only those that are missing.")
@click.option(
    "--rebuild", is_flag=True, help="Store streamfmt's datasets again, though its writer is the same."
)
@click.option("--prepare", is_flag=True, help="Only store the datasets.")
@click.option(
    "--report", "publish", is_flag=True, help="Only render the saved results, and put them in docs/."
)
def main(
    work: Path,
    peers: Path | None,
    scale: float,
    runs: int,
    only: tuple[str, ...],
    resume: bool,
    rebuild: bool,
    prepare: bool,
    publish: bool,
) -> None:
    """Compare streamfmt with litdata, mosaic streaming, webdataset and Lance, and print the tables."""
    folder = work / f"scale-{scale:g}"
    saved = folder / "results.json"
    if publish:
        if not saved.exists():
            raise click.UsageError(f"There is no {saved}. Run without --report first, with the same --work.")
        _publish(Results.load(saved), folder)
        return
    if unmatched := [pattern for pattern in only if not programme.select([pattern])]:
        raise click.UsageError(f"--only {unmatched[0]} matches nothing. --help lists the names.")
    if sys.platform != "linux":
        raise click.UsageError("The benchmark runs on Linux only: its data comes from Debian's packages.")

    cells = programme.select(only or ["*"])
    raw.build(folder / "raw", scale)
    results = Results.load(saved) if saved.exists() else Results(scale, runs)
    results.runs, results.machine = runs, describe_machine()
    results.versions |= {"Python": platform.python_version(), "torch": metadata.version("torch")}
    with Bench(folder, peers or work / "peers", results) as bench:
        if rebuild:
            bench.discard(OURS)
        if prepare:
            for case in dict.fromkeys(case for cell in cells for case in cell.cases):
                bench.prepare(case)
            return
        if not resume:
            programme.forget(cells, results)
        programme.measure(cells, bench, results, lambda: results.save(saved))
    _render(results, folder)
    print(f"results.json, results.md and benchmarks.svg are in {folder}.", file=sys.stderr)
    if any(results.failed(case) for cell in cells for case in cell.cases if case.library == OURS):
        raise SystemExit(f"A run of streamfmt failed: see {folder / OURS}.log")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop MinIO and the runners, as Ctrl-C does.
    main(prog_name="python -m benchmarks")
