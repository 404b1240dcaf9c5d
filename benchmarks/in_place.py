"""Parquet, MDS and litdata data read where it lies: `python -m benchmarks.in_place`.

Each loader reads two shuffled epochs, each in a new process: the first with an empty cache, and the second
with what that left. The loaders take turns. The first round tries each one's settings, and later rounds
repeat its best. A peer with under half the fastest peer's rate in both epochs runs in the first round only,
and is marked with a ~. The last column is streamfmt on the data's conversion.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import shutil
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks import raw, workloads
from benchmarks.environments import Runner, peers_python
from benchmarks.job import Job
from benchmarks.s3 import CREDENTIALS, Server
from benchmarks.workspace import SETTINGS, Workspace, scale_option, work_option

OURS, CONVERTED = "streamfmt", "converted"


class Loader(NamedTuple):
    module: str
    is_peer: bool
    settings: list[dict[str, int]]


_WORKERS: list[dict[str, int]] = [{}, {"workers": 2}]
LOADERS = {
    OURS: Loader("benchmarks.libraries.streamfmt", False, _WORKERS),
    "datasets": Loader("benchmarks.table_loaders.datasets", False, _WORKERS),
    "mosaic": Loader("benchmarks.libraries.mosaic", True, _WORKERS),
    "litdata": Loader("benchmarks.libraries.litdata", True, [*_WORKERS, {"threads": 2}]),
    "litdata-parquet": Loader("benchmarks.table_loaders.litdata_parquet", True, [*_WORKERS, {"threads": 2}]),
    "zephon": Loader("benchmarks.table_loaders.zephon", True, [{}, {"threads": 2, "prefetch": 8192}]),
}
#: For each format: its own loader, which also writes it, and the other peers.
FORMATS = {
    "parquet": ["datasets", "litdata-parquet", "zephon"],
    "mds": ["mosaic", "litdata", "zephon"],
    "litdata": ["litdata", "zephon"],
}
#: What `write` calls the layout of text, which is compressed, and of JPEG files, which are not.
LAYOUTS = {"mosaic": ("zstd", "plain"), "litdata": ("zstd-small", "plain-small")}

Rates = tuple[float, float]  # samples a second, in the first epoch and in the second


class Race(contextlib.ExitStack):
    """The loaders' processes, the datasets and the server. Each is made when it is first needed."""

    def __init__(self, space: Workspace) -> None:
        super().__init__()
        self._space, self._folder = space, space.folder / "in-place"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._server = self.enter_context(Server(self._folder / "minio"))
        self._runners: dict[str, Runner] = {}
        self._uploaded: set[str] = set()

    def epochs(
        self, library: str, format: str, workload: str, remote: bool, setting: dict[str, int]
    ) -> Rates:
        """Return the rates of two epochs, or zeros if the loader fails or does not give each sample once."""
        folder = self._dataset(library if library in (CONVERTED, "litdata-parquet") else format, workload)
        job = dataclasses.replace(self._job("read", workload, folder), **setting)  # type: ignore[arg-type]
        if remote:
            if folder.name not in self._uploaded:
                self._server.upload(folder, folder.name)
                self._uploaded.add(folder.name)
            job = dataclasses.replace(
                job, url=self._server.url(folder.name), endpoint=self._server.endpoint()
            )
        runner = self._runner(OURS if library == CONVERTED else library)
        while True:
            shutil.rmtree(job.scratch, ignore_errors=True)
            Path(job.scratch).mkdir(parents=True)
            first = runner.run(job)
            if "error" in first or not first["imported"]:  # else the next run has less to import
                break
        second = first if "error" in first else runner.run(job)
        if "error" in second:
            print(f"{library} {setting} on {job.url}: {second['error']}", file=sys.stderr)
            return 0, 0
        return first["rate"], second["rate"]

    def _dataset(self, kind: str, workload: str) -> Path:
        folder = self._folder / f"{kind}-{workload}"
        if not (done := folder.with_suffix(".done")).exists():
            shutil.rmtree(folder, ignore_errors=True)
            writer = FORMATS[kind][0] if kind in FORMATS else OURS if kind == CONVERTED else kind
            layout = LAYOUTS.get(writer, ("zstd", "zstd"))[workload == "jpeg"]
            if writer == "litdata-parquet":
                layout = self._dataset("parquet", workload).name
            job = dataclasses.replace(self._job("build", workload, folder), layout=layout)
            if error := self._runner(writer).run(job).get("error"):
                raise SystemExit(f"{writer} could not write {folder}: {error}")
            done.touch()
        return folder

    def _job(self, action: str, workload: str, folder: Path) -> Job:
        source = self._space.folder / "raw"
        length, scratch = workloads.length(workload, source), self._folder / "scratch" / "cache"
        return Job(action, workload, "", str(folder), str(source), str(scratch), length, timeout=60)

    def _runner(self, library: str) -> Runner:
        if library not in self._runners:
            module, is_peer, _ = LOADERS[library]
            python = peers_python(self._space.work / "peers") if is_peer else Path(sys.executable)
            # Whichever variable a library looks at, it finds the server on loopback.
            variables = {"HOME": str(self._folder / "scratch"), "AWS_ENDPOINT_URL": self._server.endpoint()}
            self._runners[library] = Runner(
                python, module, self._folder / f"{library}.log", CREDENTIALS | variables
            )
            self.callback(self._runners[library].close)
        return self._runners[library]


def _far_behind(rates: dict[str, Rates]) -> set[str]:
    """Return the peers that have under half the fastest one's rate in both epochs."""
    first, second = map(max, zip(*rates.values()))
    return {peer for peer, own in rates.items() if own[0] < first / 2 and own[1] < second / 2}


def row(race: Race, format: str, workload: str, remote: bool, runs: int) -> Iterable[str]:
    """Yield the cells of one format, workload and place."""
    rates: dict[str, list[Rates]] = defaultdict(list)
    best: dict[str, dict[str, int]] = {}
    behind: set[str] = set()
    for turn in range(runs):
        if turn == 1:
            behind = _far_behind({peer: rates[peer][0] for peer in FORMATS[format]})
        for library in (OURS, *(peer for peer in FORMATS[format] if peer not in behind), CONVERTED):
            settings = [best[library]] if library in best else LOADERS.get(library, LOADERS[OURS]).settings
            tried = [(race.epochs(library, format, workload, remote, own), own) for own in settings]
            found, best[library] = max(tried, key=lambda pair: statistics.harmonic_mean(pair[0]))
            rates[library].append(found)
    medians = {library: [statistics.median(own) for own in zip(*found)] for library, found in rates.items()}
    shown = {
        library: f"{'~' if library in behind else ''}{first:,.0f} / {second:,.0f}" if first else "failed"
        for library, (first, second) in medians.items()
    }
    fastest, own = max(medians[peer][1] for peer in FORMATS[format]), medians[FORMATS[format][0]][0]
    yield from (format, workload, "MinIO" if remote else "local", shown[OURS])
    yield "; ".join(f"{peer.removesuffix('-parquet')} {shown[peer]}" for peer in FORMATS[format])
    yield from (f"{ours / other:.2f}" if other else "" for ours, other in zip(medians[OURS], (own, fastest)))
    yield shown[CONVERTED]


@click.command(help=__doc__, context_settings=SETTINGS)
@work_option
@scale_option
@click.option("--runs", type=click.IntRange(1), default=5, help="Rounds behind each median.")
@click.option("--format", "formats", type=click.Choice(list(FORMATS)), multiple=True, default=list(FORMATS))
@click.option(
    "--workload", "kinds", type=click.Choice(["text", "jpeg"]), multiple=True, default=["text", "jpeg"]
)
@click.option("--place", "places", type=click.Choice(["local", "s3"]), multiple=True, default=["local", "s3"])
def main(
    work: Path, scale: float, runs: int, formats: list[str], kinds: list[str], places: list[str]
) -> None:
    space = Workspace(work, scale)
    raw.build(space.folder / "raw", scale)
    print("Samples a second, in the first epoch / in the second.\n")
    ratios = "First, to its own loader | Second, to the fastest"
    print(f"| Format | Data | Place | streamfmt | Peers | {ratios} | Converted |\n{'|---' * 8}|")
    with Race(space) as race:
        for format, workload, place in itertools.product(formats, kinds, places):
            print(f"| {' | '.join(row(race, format, workload, place == 's3', runs))} |", flush=True)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.in_place")
