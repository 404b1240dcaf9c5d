"""Reads every sample in order, for iteration, `filter` and export. It needs no torch."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

from streamfmt.datasets.mixture import Mixture, warn_of_cache_problems
from streamfmt.datasets.pipeline.job import SPANS_AHEAD, Job
from streamfmt.datasets.pipeline.prefetch import Prefetcher, threads_for
from streamfmt.datasets.pipeline.window import Window
from streamfmt.processes.cores import usable_cpus


def scan(mixture: Mixture, seed: int = 0) -> Iterator[Any]:
    """Yield every sample in order, reading ahead. The decoders' random choices follow from `seed`."""
    with contextlib.closing(scan_windows(mixture, seed)) as windows:
        for window in windows:
            yield from map(window.sample, range(len(window)))
            del window


def scan_windows(
    mixture: Mixture, seed: int = 0, batch_size: int = 1, start: int = 0
) -> Generator[Window, None, None]:
    """Yield every row from `start` on, a window at a time. A window holds whole batches."""
    done = start
    while done < len(mixture):
        with contextlib.closing(_windows(mixture, done, seed, batch_size)) as windows:
            for window in windows:
                warn_of_cache_problems(mixture.cache_problems())
                done += len(window)
                yield window
                del window


def _windows(mixture: Mixture, start: int, seed: int, batch_size: int) -> Generator[Window, None, None]:
    """Yield the rows from `start` on. They end early in a forked child, which lacks the reading threads."""
    job, process = Job.in_order(mixture, batch_size), os.getpid()
    prefetcher = Prefetcher[Window](
        mixture,
        lambda span, rows, window: window,
        threads_for(mixture),
        split_steps=False,
        decode_threads=usable_cpus(),
        seed=seed,
    )
    ends: deque[int] = deque()  # of the spans that are not wholly delivered
    try:
        while process == os.getpid() and start < len(mixture):
            while len(ends) < SPANS_AHEAD:
                planned = ends[-1] if ends else start
                if planned >= len(mixture):
                    break
                span = job.next_span(0, planned, step_seconds=0)
                prefetcher.add(span)
                ends.append(planned + int(span.sizes.sum()))
            window = prefetcher.take().result
            start += len(window)
            if start == ends[0]:
                ends.popleft()
            yield window
            del window
    finally:
        if process == os.getpid():  # in a child, a thread that is gone may hold its locks
            prefetcher.close()
