"""Runs the first pass over the input on the workers that `optimize` would use."""

from __future__ import annotations

import contextlib
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from streamfmt.cores import usable_cpus
from streamfmt.errors import WorkerError
from streamfmt.shipping import Raised
from streamfmt.storage.store import Store
from streamfmt.writing.parallel import jobs
from streamfmt.writing.parallel.crews import WorkerLost
from streamfmt.writing.parallel.processes import ProcessCrew
from streamfmt.writing.parallel.ray_crew import RayCrew
from streamfmt.writing.settings import Settings

T = TypeVar("T")

# Fewer are done sooner than workers start.
_FEWEST_PARTS_SHARED = 8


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
        if count < _FEWEST_PARTS_SHARED:
            return map(fn, items)
        from tqdm import tqdm

        results = map(fn, items) if self.workers == 0 else self._share(fn, items, count)
        shown: Iterable[T] = tqdm(
            results, "First pass", count, leave=False, unit=" inputs", disable=not self.progress
        )
        return iter(shown)

    def _share(self, fn: Callable[[Any], T], items: Iterable[Any], count: int) -> Iterator[T]:
        on_ray = self.executor == "ray"
        crew = RayCrew(self.workers) if on_ray else ProcessCrew(min(self.workers or usable_cpus(), count))
        running: deque[Future[Any]] = deque()

        def oldest() -> Any:
            try:
                result, _ = crew.collect(running.popleft())
            except WorkerLost as lost:
                raise WorkerError(f"A worker died in the first pass over the input: {lost}.") from lost
            if isinstance(result, Raised):
                raise result.error
            return result

        with contextlib.closing(crew):
            crew.start(jobs.Context(fn, self.store, self.settings, skip=False, witness=""))
            for item in items:
                running.append(crew.submit(_apply, item))
                if len(running) > 2 * crew.size:
                    yield oldest()
            while running:
                yield oldest()


def _apply(context: jobs.Context, item: Any) -> tuple[Any, bytes]:
    return context.fn(item), b""
