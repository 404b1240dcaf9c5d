"""Turns a case into a run: starts its library, stores or reuses its dataset, and serves that from S3."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import json
import os
import platform
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

import streamfmt
from benchmarks import workloads
from benchmarks.cases import (
    DECODING,
    DOWNLOAD,
    JSON_TEXT,
    PEERS,
    RELEASE,
    REMOTE_TASKS,
    WRITING_TASKS,
    Case,
)
from benchmarks.environments import HERE, Runner, peers_python
from benchmarks.job import Figures, Job
from benchmarks.results import save_json
from benchmarks.s3 import CREDENTIALS, Server

# Seconds after which a job has failed.
TRIAL_TIMEOUT, RUN_TIMEOUT, LONG_TIMEOUT = 20, 90, 1800
_LONG_ACTIONS = ("build", "train")

_MODULES = {
    RELEASE: "benchmarks.libraries.streamfmt",
    JSON_TEXT: "benchmarks.libraries.json_text",
    DECODING: "benchmarks.limits",
    DOWNLOAD: "benchmarks.limits",
}


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _warm(folder: Path) -> None:
    """Bring a folder into the page cache, so that no run depends on the disk or on what ran before it."""
    buffer = bytearray(1 << 20)
    for path in _files(folder):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _action(case: Case) -> str:
    """Return the function of benchmarks.measure that runs the case."""
    if case.library in (DECODING, DOWNLOAD):
        return case.library
    if case.task == "slow-link":
        return "train"
    return "read" if case.task in ("local", *REMOTE_TASKS) else case.task


def _describe(figures: Figures) -> str:
    if "error" in figures:
        return str(figures["error"])
    parts = [f"{figures['rate']:,.0f}/s" if "rate" in figures else "done"]
    if "first_batch" in figures:
        parts.append(f"first batch {figures['first_batch']:.2f} s")
    return ", ".join(parts if figures["whole"] else [*parts, "cut short"])


class Bench(contextlib.ExitStack):
    """The processes and datasets of one scale. Each is made when it is first needed.

    `peers` is the folder of the peers' environment, and `release` that of a release's source.
    """

    def __init__(self, folder: Path, peers: Path, release: Path | None = None) -> None:
        super().__init__()
        self._folder, self._peers, self._release = folder, peers, release
        self._raw, self._scratch = folder / "raw", folder / "scratch"
        lock = self.enter_context((folder / "lock").open("w"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            raise SystemExit(f"Another benchmark is using {folder}. Wait for it to end.") from None
        self._runners: dict[str, Runner] = {}
        self._length = functools.cache(lambda workload: workloads.length(workload, self._raw))
        #: The bytes of each dataset that was used, by `Case.dataset`.
        self.sizes: dict[str, int] = {}
        self._memory = folder / "settings.json"
        #: The latest rate of each peer's setting that was ever tried here, by `Case.key`.
        self.remembered: dict[str, float] = (
            json.loads(self._memory.read_text()) if self._memory.exists() else {}
        )

    @functools.cached_property
    def server(self) -> Server:
        return self.enter_context(Server(self._folder / "minio"))

    def _runner(self, library: str) -> Runner:
        if library not in self._runners:
            python = peers_python(self._peers) if library in PEERS else Path(sys.executable)
            variables = CREDENTIALS | {
                "HOME": str(self._scratch),
                "DATA_OPTIMIZER_CACHE_FOLDER": str(self._scratch / "chunks"),
                "DATA_OPTIMIZER_DATA_CACHE_FOLDER": str(self._scratch / "data"),
            }
            if library == RELEASE:
                # A safe path keeps the working folder, which has the current package, from coming first.
                variables |= {
                    "PYTHONSAFEPATH": "1",
                    "PYTHONPATH": f"{self._release}{os.pathsep}{HERE.parent}",
                }
            module = _MODULES.get(library, f"benchmarks.libraries.{library}")
            self._runners[library] = Runner(python, module, self._folder / f"{library}.log", variables)
            self.callback(self._runners[library].close)
        return self._runners[library]

    def versions(self, libraries: Iterable[str]) -> dict[str, str]:
        """Return the versions of Python, torch and these libraries."""
        versions = {"Python": platform.python_version(), "torch": metadata.version("torch")}
        versions |= {library: self._runner(library).version for library in libraries}
        if self._release and RELEASE in versions:
            versions[RELEASE] += f" at {self._release.name}"
        return versions

    def remember(self, rates: dict[str, float]) -> None:
        self.remembered |= rates
        save_json(self.remembered, self._memory)

    def _job(self, case: Case, action: str, url: Path | str) -> Job:
        return Job(
            action,
            case.workload,
            case.layout,
            str(url),
            raw=str(self._raw),
            scratch=str(self._scratch / "cache"),
            length=self._length(case.workload) * case.times,
            timeout=LONG_TIMEOUT if action in _LONG_ACTIONS else RUN_TIMEOUT * case.times,
            workers=case.workers,
            times=case.times,
            threads=case.threads,
            prefetch=case.prefetch,
        )

    @contextlib.contextmanager
    def empty_scratch(self) -> Iterator[None]:
        """Give a run an empty cache, even after a run that was killed."""
        shutil.rmtree(self._scratch, ignore_errors=True)
        (self._scratch / "cache").mkdir(parents=True)
        try:
            yield
        finally:
            shutil.rmtree(self._scratch, ignore_errors=sys.exception() is not None)

    def _submit(self, library: str, job: Job) -> Figures:
        while True:
            with self.empty_scratch():
                figures = self._runner(library).run(job)
            # A run that had to import something is run again, now that the runner has imported it.
            if not figures.pop("imported") or job.action in _LONG_ACTIONS or "error" in figures:
                return figures

    def discard(self, library: str) -> None:
        """Delete a library's stored datasets."""
        shutil.rmtree(self._folder / "datasets" / library, ignore_errors=True)

    def _dataset(self, case: Case) -> Path:
        """Return the folder of the case's dataset, stored now unless the same version did so before."""
        folder = self._folder / "datasets" / case.dataset
        if case.dataset in self.sizes:
            return folder
        stamp = folder.with_suffix(".stored")
        version = self._runner(case.writer).version if case.writer in PEERS else streamfmt.__version__
        if not stamp.exists() or stamp.read_text() != version:
            print(f"  storing {case.dataset}", file=sys.stderr)
            for outdated in (stamp, folder.with_suffix(".uploaded")):
                outdated.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.parent.mkdir(parents=True, exist_ok=True)
            if error := self._submit(case.writer, self._job(case, "build", folder)).get("error"):
                raise SystemExit(f"{case.dataset} could not be stored: {error}")
            stamp.write_text(version)
            os.sync()  # Writing back must not compete with the runs that follow.
        self.sizes[case.dataset] = sum(path.stat().st_size for path in _files(folder))
        return folder

    def prepare(self, case: Case) -> None:
        """Store, and upload, what the case reads."""
        if case.task in WRITING_TASKS:
            return
        folder = self._dataset(case)
        if case.task in REMOTE_TASKS and not (stamp := folder.with_suffix(".uploaded")).exists():
            self.server.upload(folder, case.dataset)
            stamp.touch()
            os.sync()

    def _cache_limit(self, case: Case) -> int:
        # The peers unpack compressed chunks into their caches, so they get half of the uncompressed size.
        basis = dataclasses.replace(case, layout="plain") if case.library in PEERS else case
        self._dataset(basis)
        return self.sizes[basis.dataset] // 2

    def plan(self, case: Case) -> Job:
        """Return the case's job, with all that it reads in the page cache."""
        self.prepare(case)
        if case.task in WRITING_TASKS:
            _warm(self._raw)
            return self._job(case, _action(case), self._scratch / "output")
        if case.task not in REMOTE_TASKS:
            _warm(self._dataset(case))
            return self._job(case, _action(case), self._dataset(case))
        _warm(self.server.folder(case.dataset))
        return dataclasses.replace(
            self._job(case, _action(case), self.server.url(case.dataset)),
            endpoint=self.server.endpoint(case.task),
            cache_limit=self._cache_limit(case) if case.task == "small-cache" else None,
        )

    def run(self, case: Case, cap: float | None = None) -> Figures:
        """Run the case once, for at most about `cap` seconds, and return its figures."""
        start = time.monotonic()
        job = self.plan(case)
        if cap is not None and job.action != "optimize":  # which cannot be cut short
            timeout = job.timeout if job.action == "train" else TRIAL_TIMEOUT
            job = dataclasses.replace(job, cap=cap, timeout=timeout)
        figures = self._submit(case.library, job)
        print(f"  {case.key}: {_describe(figures)} [{time.monotonic() - start:.1f} s]", file=sys.stderr)
        return figures
