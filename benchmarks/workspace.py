"""What the commands share: their options, and the folder that keeps data and results between runs."""

from __future__ import annotations

import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import click

from benchmarks import raw
from benchmarks.bench import Bench
from benchmarks.environments import release_source
from benchmarks.results import Results

FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)
SETTINGS = {"show_default": True, "max_content_width": 110}

work_option = click.option(
    "--work", type=FOLDER, default="build/benchmarks", help="Keeps data and results between runs."
)
scale_option = click.option(
    "--scale", type=click.FloatRange(0.005, 1), default=1.0, help="The share of each workload to use."
)
release_option = click.option(
    "--release", metavar="REF", help="Also run streamfmt as it is at this git ref, as the library 'release'."
)


@dataclass(frozen=True)
class Workspace:
    work: Path
    scale: float

    @property
    def folder(self) -> Path:
        return self.work / f"scale-{self.scale:g}"

    @property
    def saved(self) -> Path:
        return self.folder / "results.json"

    def load_results(self) -> Results:
        return Results.load(self.saved) if self.saved.exists() else Results(self.scale)

    def open_bench(self, release: str | None = None, peers: Path | None = None) -> Bench:
        if sys.platform != "linux":
            raise click.UsageError("The benchmark runs on Linux only: its data comes from Debian's packages.")
        signal.signal(
            signal.SIGTERM, signal.default_int_handler
        )  # Stop MinIO and the runners, as Ctrl-C does.
        source = release_source(release, self.work / "releases") if release else None
        raw.build(self.folder / "raw", self.scale)
        return Bench(self.folder, peers or self.work / "peers", source)
