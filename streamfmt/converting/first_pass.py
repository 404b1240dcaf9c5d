"""Runs the first pass over the input on the workers that `optimize` would use."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from streamfmt.errors import WorkerError
from streamfmt.processes.cores import usable_cpus
from streamfmt.processes.pickling import Raised
from streamfmt.storage.executors import done_in_order
from streamfmt.storage.store import Store
from streamfmt.writing.optimize import jobs
from streamfmt.writing.optimize.executors import WorkerLost
from streamfmt.writing.optimize.process_executor import ProcessExecutor
from streamfmt.writing.optimize.ray_executor import RayExecutor
from streamfmt.writing.settings import Settings

T = TypeVar("T")

# The main process finishes fewer parts than this before workers would have started.
_FEWEST_PARTS_FOR_WORKERS = 8


@dataclass(frozen=True)
class ParallelMap:
    """Like `map`, on the workers that `optimize` would use, and in bounded memory."""

    executor: str
    workers: int | None
    progress: bool
    store: Store
    settings: Settings

    def __call__(self, fn: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        count = operator.length_hint(items)
        if count < _FEWEST_PARTS_FOR_WORKERS:
            return map(fn, items)
        from tqdm import tqdm

        results = map(fn, items) if self.workers == 0 else self._map_on_workers(fn, items, count)
        shown: Iterable[T] = tqdm(
            results, "First pass", count, leave=False, unit=" inputs", disable=not self.progress
        )
        return iter(shown)

    def _map_on_workers(self, fn: Callable[[Any], T], items: Iterable[Any], count: int) -> Iterator[T]:
        on_ray = self.executor == "ray"
        executor = (
            RayExecutor(self.workers)
            if on_ray
            else ProcessExecutor(min(self.workers or usable_cpus(), count))
        )
        with contextlib.closing(executor):
            executor.start(jobs.JobContext(fn, self.store, self.settings, skip=False, marker_file=""))
            futures = (executor.submit(_apply, item) for item in items)
            for future in done_in_order(futures, lambda: 2 * executor.size):
                try:
                    result, _ = executor.collect(future)
                except WorkerLost as lost:
                    raise WorkerError(f"A worker died in the first pass over the input: {lost}.") from lost
                if isinstance(result, Raised):
                    raise result.error
                yield result


def _apply(context: jobs.JobContext, item: Any) -> tuple[Any, bytes]:
    return context.fn(item), b""
