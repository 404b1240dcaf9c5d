# mypy: disable-error-code="import-untyped"
"""The clocks. Each function runs one job, the same way for every library, and returns its figures."""

from __future__ import annotations

import dataclasses
import gc
import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter, sleep
from types import ModuleType
from typing import Any

import numpy as np
import psutil

from benchmarks import workloads
from benchmarks.cases import TRAINER_BYTES_A_SECOND
from benchmarks.job import Figures, Job

MEMORY_LOOKS = 16

# Some workers are slow for their first dozens of batches. So a trial runs past its cap until it has this many
# batches, or has taken this long.
TRIAL_BATCHES, LONGEST_TRIAL = 128, 3.0

# Epochs that were cut short end with the process: closing one in good order can take seconds.
_abandoned: list[Any] = []


def _start_clock() -> float:
    gc.freeze()  # No library should pay for collections that walk the harness's own objects.
    return perf_counter()


def _check(job: Job, marks: list[Any], whole: bool) -> None:
    expected = workloads.expected_marks(job.workload, Path(job.raw), job.length)
    workloads.check(np.concatenate(marks), expected, whole)


def build(library: ModuleType, job: Job) -> Figures:
    """Store a workload, untimed."""
    library.write(job, workloads.samples(job.workload, Path(job.raw), job.times))
    return {}


def read(library: ModuleType, job: Job) -> Figures:
    """Time one epoch, from opening the dataset to the last batch."""
    mark = workloads.marker(job.workload)
    marks, times, whole = [], [], True
    start = _start_clock()
    epoch = iter(library.batches(job))
    for batch in epoch:
        times.append(perf_counter() - start)
        marks.append(mark(batch))
        if job.cap and times[-1] - times[0] > (job.cap if len(times) >= TRIAL_BATCHES else LONGEST_TRIAL):
            whole = False
            _abandoned.append(epoch)
            break
    _check(job, marks, whole)
    left = job.length - sum(map(len, marks))
    seconds = times[-1] + left / job.batch_size * _best_pace(times) if left else times[-1]
    return {"rate": job.length / seconds, "first_batch": times[0], "whole": not left}


def _best_pace(times: list[float]) -> float:
    """Return the seconds a batch in the fastest quarter of a cut run, so that one stall is not multiplied."""
    last = len(times) - 1
    parts = max(1, min(4, last // 8))  # Workers deliver a few batches in bursts.
    edges = [last * part // parts for part in range(parts + 1)]
    return min((times[end] - times[start]) / (end - start) for start, end in itertools.pairwise(edges))


def write(library: ModuleType, job: Job) -> Figures:
    """Time writing samples that are already in memory, one call each, until the dataset is complete."""
    samples = list(workloads.samples(job.workload, Path(job.raw)))
    written = 0

    def slices() -> Iterator[list[workloads.Sample]]:
        nonlocal written
        while written < len(samples) and (job.cap is None or perf_counter() - start < job.cap):
            some = samples[written : written + job.batch_size]
            written += len(some)
            yield some

    start = _start_clock()
    library.write(job, itertools.chain.from_iterable(slices()))
    seconds = perf_counter() - start
    if (stored := library.count(job)) != written:
        raise ValueError(f"{written} samples were written, but {stored} are stored")
    return {"rate": written / seconds, "whole": written == len(samples)}


def optimize(library: ModuleType, job: Job) -> Figures:
    """Time converting files with worker processes, then read the result back."""
    function, inputs = workloads.conversion(job.workload, Path(job.raw))
    start = _start_clock()
    library.optimize(job, function, inputs)
    seconds = perf_counter() - start
    batches = library.batches(dataclasses.replace(job, workers=0))
    _check(job, list(map(workloads.marker(job.workload), batches)), whole=True)
    return {"rate": job.length / seconds, "whole": True}


def decoding(limits: ModuleType, job: Job) -> Figures:
    """Time only decompressing streamfmt's frames, from memory, on two cores."""
    decode, share = limits.prepare_decoding(Path(job.url))
    start = _start_clock()
    decode()
    return {"rate": job.length * share / (perf_counter() - start), "whole": True}


def download(limits: ModuleType, job: Job) -> Figures:
    """Time only downloading streamfmt's files."""
    fetch = limits.prepare_download(job.url, job.endpoint, Path(job.scratch))
    start = _start_clock()
    fetch()
    return {"rate": job.length / (perf_counter() - start), "whole": True}


def train(library: ModuleType, job: Job) -> Figures:
    """Time the waits of a trainer that takes JPEG files at a fixed rate, for an epoch or until the cap."""
    mark = workloads.marker(job.workload)
    marks, waits, taken = [], [], 0
    start = asked = _start_clock()
    epoch = iter(library.batches(job))
    _abandoned.append(epoch)
    for batch in epoch:
        waits.append(perf_counter() - asked)
        marks.append(mark(batch))
        size = sum(map(len, batch["jpeg"]))
        taken += size
        sleep(size / TRAINER_BYTES_A_SECOND)
        asked = perf_counter()
        if job.cap and asked - start > job.cap:
            break
    whole = not job.cap or asked - start <= job.cap
    _check(job, marks, whole)
    later = {"longest_wait": max(waits[1:], default=0.0), "later_waits": sum(waits[1:])}
    return {"first_batch": waits[0], **later, "needed": taken, "whole": whole}


def _private_bytes(worker: psutil.Process, job: Job) -> int:
    # A mapped file that one process alone has touched counts as private, but it is only page cache.
    areas = (area for area in worker.memory_maps() if not area.path.startswith(job.url))
    return sum(area.private_clean + area.private_dirty for area in areas)


def memory(library: ModuleType, job: Job) -> Figures:
    """Find a worker's peak private memory over one epoch."""
    mark = workloads.marker(job.workload)
    loader = library.batches(job, persistent_workers=True)
    looks = {len(loader) * part // MEMORY_LOOKS for part in range(MEMORY_LOOKS)} | {len(loader) - 1}
    marks, readings = [], []
    for step, batch in enumerate(loader):
        marks.append(mark(batch))
        if step in looks:
            readings += [_private_bytes(worker, job) for worker in psutil.Process().children(recursive=True)]
    _check(job, marks, whole=True)
    return {"private": max(readings), "whole": True}


def epochs(library: ModuleType, job: Job) -> Figures:
    """Time the first batch of later epochs, and an ordinary batch, with persistent workers."""
    mark = workloads.marker(job.workload)
    loader = library.batches(job, persistent_workers=True)
    marks, firsts, others = [], [], []
    last = _start_clock()
    for _ in range(4):
        waits, seen = [], []
        for batch in loader:
            now = perf_counter()
            waits.append(now - last)
            seen.append(mark(batch))
            last = now
        marks.append(seen)
        firsts.append(waits[0])
        others += waits[1:]
    for seen in marks:
        _check(job, seen, whole=True)
    return {"later_first": statistics.median(firsts[1:]), "ordinary": statistics.mean(others), "whole": True}
