"""Turns a case into a run: starts its library, stores or reuses its dataset, and serves that from S3."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import hashlib
import os
import shutil
import sys
import time
from pathlib import Path

from benchmarks import workloads
from benchmarks.cases import OURS, REMOTE_TASKS, Case
from benchmarks.environments import HERE, Runner, peers_python
from benchmarks.job import Figures, Job
from benchmarks.results import Results
from benchmarks.s3 import CREDENTIALS, Store

# Seconds after which a job has failed.
TRIAL_TIMEOUT, RUN_TIMEOUT, BUILD_TIMEOUT = 30, 90, 1800


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _warm(folder: Path) -> None:
    """Bring a folder into the page cache, so that no run depends on the disk or on what ran before it."""
    buffer = bytearray(1 << 20)
    for path in _files(folder):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


@functools.cache
def _writer_digest() -> str:
    package = HERE.parent / "streamfmt"
    sources = sorted(path for part in ("format", "writing") for path in (package / part).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


class Bench(contextlib.ExitStack):
    """The processes and datasets of one scale. Each is made when it is first needed."""

    def __init__(self, folder: Path, peers: Path, results: Results) -> None:
        super().__init__()
        self._folder, self._peers, self._results = folder, peers, results
        self._raw, self._scratch = folder / "raw", folder / "scratch"
        lock = self.enter_context((folder / "lock").open("w"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            raise SystemExit(f"Another benchmark is using {folder}. Wait for it to end.") from None
        # What a killed run left would warm the next one's cache.
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._runners: dict[str, Runner] = {}
        self._length = functools.cache(lambda workload: workloads.length(workload, self._raw))

    @functools.cached_property
    def _store(self) -> Store:
        return self.enter_context(Store(self._folder / "minio"))

    def _runner(self, library: str) -> Runner:
        if library not in self._runners:
            python = Path(sys.executable) if library == OURS else peers_python(self._peers)
            variables = CREDENTIALS | {
                "HOME": str(self._scratch),
                "DATA_OPTIMIZER_CACHE_FOLDER": str(self._scratch / "chunks"),
                "DATA_OPTIMIZER_DATA_CACHE_FOLDER": str(self._scratch / "data"),
            }
            runner = self._runners[library] = Runner(
                python, library, self._folder / f"{library}.log", variables
            )
            self.callback(runner.close)
            self._results.versions[library] = runner.version
        return self._runners[library]

    def _job(self, case: Case, action: str, url: Path | str) -> Job:
        return Job(
            action,
            case.workload,
            case.layout,
            str(url),
            raw=str(self._raw),
            scratch=str(self._scratch / "cache"),
            length=self._length(case.workload) * case.times,
            timeout=BUILD_TIMEOUT if action == "build" else RUN_TIMEOUT * case.times,
            workers=case.workers,
            times=case.times,
        )

    def _submit(self, case: Case, job: Job) -> Figures:
        while True:
            Path(job.scratch).mkdir(parents=True, exist_ok=True)
            try:
                figures = self._runner(case.library).run(job)
            finally:
                shutil.rmtree(self._scratch, ignore_errors=sys.exception() is not None)
            # A run that had to import something is run again, now that the runner has imported it.
            if not figures.pop("imported") or job.action == "build" or "error" in figures:
                return figures

    def discard(self, library: str) -> None:
        """Delete a library's stored datasets."""
        shutil.rmtree(self._folder / "datasets" / library, ignore_errors=True)

    def dataset(self, case: Case) -> Path:
        """Return the folder of the case's dataset, stored now unless the same writer has stored it before."""
        folder = self._folder / "datasets" / case.dataset
        stamp = folder.with_suffix(".stored")
        writer = _writer_digest() if case.library == OURS else self._runner(case.library).version
        if not stamp.exists() or stamp.read_text() != writer:
            print(f"  storing {case.dataset}", file=sys.stderr)
            for outdated in (stamp, folder.with_suffix(".uploaded")):
                outdated.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.parent.mkdir(parents=True, exist_ok=True)
            if error := self._submit(case, self._job(case, "build", folder)).get("error"):
                raise SystemExit(f"{case.dataset} could not be stored: {error}")
            stamp.write_text(writer)
            os.sync()  # Writing back must not compete with the runs that follow.
        self._results.sizes[case.dataset] = sum(path.stat().st_size for path in _files(folder))
        return folder

    def _uploaded(self, case: Case) -> None:
        folder = self.dataset(case)
        if not (stamp := folder.with_suffix(".uploaded")).exists():
            self._store.upload(folder, case.dataset)
            stamp.touch()
            os.sync()

    def prepare(self, case: Case) -> None:
        """Store, and upload, what the case reads."""
        if case.task in REMOTE_TASKS:
            self._uploaded(case)
        elif case.task not in ("write", "optimize"):
            self.dataset(case)

    def _cache_limit(self, case: Case) -> int:
        # The peers unpack compressed chunks into their caches, so they get half of the uncompressed size.
        basis = case if case.library == OURS else dataclasses.replace(case, layout="plain")
        self.dataset(basis)
        return self._results.sizes[basis.dataset] // 2

    def _plan(self, case: Case) -> tuple[Job, Path]:
        """Return the case's job, and the folder that it reads."""
        if case.task in ("write", "optimize"):
            return self._job(case, case.task, self._scratch / "output"), self._raw
        if case.task not in REMOTE_TASKS:
            folder = self.dataset(case)
            return self._job(case, "read" if case.task == "local" else case.task, folder), folder
        self._uploaded(case)
        job = dataclasses.replace(
            self._job(case, "read", self._store.url(case.dataset)),
            endpoint=self._store.delayed_endpoint if case.task == "delayed" else self._store.endpoint,
            cache_limit=self._cache_limit(case) if case.task == "small-cache" else None,
            transport="direct" if case.task == "direct" else "s3fs",
        )
        return job, self._store.folder(case.dataset)

    def run(self, case: Case, cap: float | None = None) -> Figures:
        """Run the case once, for at most about `cap` seconds, and return its figures."""
        start = time.monotonic()
        job, source = self._plan(case)
        _warm(source)
        if cap is not None and job.action != "optimize":  # which cannot be cut short
            job = dataclasses.replace(job, cap=cap, timeout=TRIAL_TIMEOUT)
        figures = self._submit(case, job)
        outcome = figures.get("error") or (f"{figures['rate']:,.0f}/s" if "rate" in figures else "done")
        cut = "" if figures.get("whole", True) else ", cut short"
        print(f"  {case.key}: {outcome}{cut} [{time.monotonic() - start:.1f} s]", file=sys.stderr)
        return figures
