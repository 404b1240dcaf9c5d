"""Whether `streamfmt convert` grows with its input: `python -m benchmarks.convert_memory`.

It converts one JSON Lines file and one ten times as large, and reports the time and the peak resident memory
of the largest process. The text is Python's own standard library.
"""

from __future__ import annotations

import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import psutil

from streamfmt.options import parse_size

_LINES_A_RECORD = 12


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int  # of the largest process
    samples: int
    cpu_seconds: float


def write_input(path: Path, size: int) -> int:
    """Write `size` bytes of JSON Lines, and return the number of records."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    lines = [line for source in sources for line in source.read_text("utf-8").splitlines(keepends=True)]
    starts = range(0, len(lines), _LINES_A_RECORD)
    texts = itertools.cycle(json.dumps("".join(lines[start : start + _LINES_A_RECORD])) for start in starts)
    count = 0
    with path.open("w") as file:
        while size > 0:
            size -= file.write(f'{{"id": {count}, "score": {count % 997 / 997}, "text": {next(texts)}}}\n')
            count += 1
    return count


def convert(
    source: Path,
    destination: Path,
    workers: int,
    options: Sequence[str] = (),
    checkout: Path = Path(__file__).parents[1],
) -> Run:
    """Run the command. Its descendants are polled, since the kernel reports only those that it waited for."""
    command = [sys.executable, "-m", "cli.main", "convert", str(source), str(destination), *options]
    peaks, ended = [0], threading.Event()
    began = time.perf_counter()
    process = psutil.Popen(
        [*command, "--quiet", f"--workers={workers}"], stdout=subprocess.PIPE, text=True, cwd=checkout
    )

    def poll() -> None:
        while not ended.wait(0.1):
            try:
                peaks.extend(child.memory_info().rss for child in process.children(recursive=True))
            except psutil.NoSuchProcess:
                continue

    watcher = threading.Thread(target=poll)
    watcher.start()
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    ended.set()
    watcher.join()
    if status:
        raise click.ClickException(f"The conversion of {source} failed.")
    own_peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Run(
        seconds,
        max(own_peak, *peaks),
        int(output.split()[1].replace(",", "")),
        usage.ru_utime + usage.ru_stime,
    )


@click.command(help=__doc__)
@click.option("--size", default="200MB", show_default=True, help="The smaller input.")
@click.option("--workers", default=2, show_default=True)
@click.option("--runs", default=3, show_default=True, help="The time is their median, the memory their peak.")
@click.option("--folder", type=click.Path(exists=True, file_okay=False), help="Where to put the files.")
def main(size: str, workers: int, runs: int, folder: str | None) -> None:
    small = parse_size("--size", size)
    click.echo("| input | records | seconds | MB/s | peak memory of a process |\n|---|---|---|---|---|")
    times = []
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source, destination = Path(scratch, "input.jsonl").resolve(), Path(scratch, "dataset").resolve()
        for total in (small, 10 * small):
            records, results = write_input(source, total), []
            for _ in range(runs):
                results.append(convert(source, destination, workers))
                shutil.rmtree(destination)
            if {run.samples for run in results} != {records}:
                raise click.ClickException(f"{records:,} records gave {results[0].samples:,} samples.")
            times.append(seconds := statistics.median(run.seconds for run in results))
            peak = max(run.peak_bytes for run in results)
            rate = total / seconds / 1e6
            click.echo(
                f"| {total / 1e6:,.0f} MB | {records:,} | {seconds:.1f} | {rate:.0f} | {peak / 1e6:.0f} MB |"
            )
    click.echo(f"\nTen times the input took {times[1] / times[0]:.1f} times as long, with {workers} workers.")


if __name__ == "__main__":
    main()
