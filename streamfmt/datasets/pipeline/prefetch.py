"""Reads ahead within one budget of bytes: one thread fetches rows, and others gather them into windows."""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from streamfmt.datasets.mixture import FetchedMixture, Mixture
from streamfmt.datasets.pipeline.decoding import DecodeThreads
from streamfmt.datasets.pipeline.held_rows import HeldRows
from streamfmt.datasets.pipeline.job import Span
from streamfmt.datasets.pipeline.window import Window
from streamfmt.datasets.view import View
from streamfmt.order.permutation import Ints, derive
from streamfmt.reading import OpenBlocks
from streamfmt.storage import retry
from streamfmt.storage.executors import Executor

T = TypeVar("T")
R = TypeVar("R")

#: The bytes of rows that a reader holds ahead of time, fetched, gathered or decoded. Large decoded steps
#: raise it.
BUDGET_BYTES = 64 << 20

# A fetch costs a fixed time for each open block, which many rows should share.
_FETCHES_IN_THE_BUDGET = 4

# A window should stay in the processor's cache. But on threads, each hands the GIL over dozens of times.
_WINDOW_BYTES, _THREADED_WINDOW_BYTES = 4 << 20, 8 << 20
_FEW_ROWS, _WINDOW_ROWS = 512, 8192

# If a decoder's results vary in size, a decoded row is assumed to be this large until some are measured.
_FIRST_DECODED_BYTES = 4 << 20
# A value that is read as a file counts as this many bytes, so that a window opens only a few.
_OPEN_FILE_BYTES = 1 << 20


class NotReadyError(Exception):
    """A window did not arrive within the timeout."""


class Prefetched(NamedTuple, Generic[T]):
    """What `finish` returned for a window."""

    result: T
    #: The time that gathering, decoding and finishing it took.
    seconds: float


@dataclass
class _Fetch:
    """Some rows of a span that are fetched together."""

    span: Span
    rows: slice
    size: int
    #: Where, counted from its first row, a window may end.
    edges: Ints
    future: Future[FetchedMixture] | None = None
    #: The windows that have not begun, with their bytes. None until the rows have arrived.
    windows: deque[tuple[int, int, int]] | None = None


class Prefetcher(Generic[T]):
    """A queue of windows. One thread adds spans and takes results; others do the reading.

    `finish(span, rows, window)` runs on the thread that has gathered a window.
    """

    def __init__(
        self,
        mixture: Mixture,
        finish: Callable[[Span, slice, Window], T],
        threads: int,
        *,
        split_steps: bool = True,
        decode_threads: int = 0,
        seed: int = 0,
    ) -> None:
        """With no `threads`, each window is read when it is taken. Decoders draw on `seed` and a row's time.

        A window holds whole steps, unless a step is too large for the budget and `split_steps` allows it.
        """
        _keep_freed_memory()
        self._mixture, self._finish, self._threads, self._split_steps = mixture, finish, threads, split_steps
        self._fetcher = Executor(1, "streamfmt-fetch")
        self._gatherers = Executor(threads, "streamfmt-gather")
        self._decoders, self._seed = DecodeThreads(decode_threads), decode_seed(seed)
        # For each source: the bytes of a row's decoded columns, where their shapes are fixed.
        self._fixed_bytes = np.array([_fixed_bytes(view) for view in mixture.views])
        self._varies = any(
            decoder.shape is None for view in mixture.drawn for decoder in view.decoding.values()
        )
        self._seen_bytes = _FIRST_DECODED_BYTES if self._varies else 0  # of a row of the latest windows
        self._waiting: deque[_Fetch] = deque()
        self._fetching: deque[_Fetch] = deque()
        self._gathering: deque[tuple[Future[Prefetched[T]], int]] = deque()  # with the bytes that each frees
        self._held = self._taken = 0  # bytes; those of the latest window count until the next is taken
        self._budget, self._started = BUDGET_BYTES, False
        self._open_blocks = [OpenBlocks() for _ in mixture.views]
        self._held_rows = HeldRows(mixture)
        self.cancelled = threading.Event()

    def add(self, span: Span) -> None:
        """Queue a span."""
        costs, max_bytes = self._costs(span)
        ends = span.sizes.cumsum()
        if self._split_steps and self._mixture.decodes:
            ends = np.arange(1, len(costs) + 1)
        elif self._split_steps:
            ends = _split_large(costs, ends)
        for start, stop, size in _cut(costs, ends, max_bytes):
            edges = ends[ends.searchsorted(start, "right") : ends.searchsorted(stop, "right")] - start
            self._waiting.append(_Fetch(span, slice(start, stop), size, edges))
        if self._threads:
            self._begin_fetches()

    def take(self, timeout: float | None = None) -> Prefetched[T]:
        """Return the next window's result. It raises NotReadyError if that is not there in time."""
        self._held, self._taken = self._held - self._taken, 0
        self._begin()
        while not self._gathering:
            _wait(self._fetching[0].future, timeout)
            self._begin()
        _wait(self._gathering[0][0], timeout)
        ready = self._gathering[0][0].result()
        self._taken, self._started = self._gathering.popleft()[1], True
        if self._threads:
            self._begin()
        return ready

    def close(self) -> None:
        """Stop reading, and release every block."""
        self.cancelled.set()
        for queue in (self._waiting, self._fetching, self._gathering):
            queue.clear()
        for blocks in self._open_blocks:
            blocks.clear()

    def _costs(self, span: Span) -> tuple[Ints, int]:
        """Return the memory that each row takes when it is fetched, and the most that one fetch may take."""
        forecast, max_bytes = span.forecast, BUDGET_BYTES // _FETCHES_IN_THE_BUDGET
        if forecast.demand < BUDGET_BYTES:
            costs = self._mixture.row_bytes(span.sources, span.blocks, copied=True)
            # Large rows come by range if their blocks are late. A slow trainer should not wait for many.
            if costs.mean() > _WINDOW_BYTES / _FEW_ROWS:
                return costs, int(np.clip(forecast.demand / 2, _WINDOW_BYTES, max_bytes))
        in_place = forecast.roomy and bool(forecast.whole.all())
        return self._mixture.row_bytes(span.sources, span.blocks, copied=not in_place), max_bytes

    def _begin(self) -> None:
        """Begin the windows, and then the fetches, that the budget allows. The next one always begins."""
        # Decoding takes so long that all of the budget should go on it while the trainer is busy.
        depth = math.inf if self._mixture.decodes else self._threads + 1
        while self._fetching and len(self._gathering) < depth and self._begin_window(self._fetching[0]):
            pass
        self._begin_fetches()

    def _begin_fetches(self) -> None:
        while self._waiting:
            idle = not self._fetching and not self._gathering and not self._taken
            # Two fetches keep the windows coming. The first window does not share the GIL with a second.
            full = len(self._fetching) > 1 or self._held + self._waiting[0].size > self._budget
            if not idle and (full or not self._threads or not self._started):
                break
            fetch = self._waiting.popleft()
            fetch.future = self._submit(self._fetcher, functools.partial(self._fetch, fetch.span, fetch.rows))
            self._fetching.append(fetch)
            self._held += fetch.size

    def _begin_window(self, fetch: _Fetch) -> bool:
        """Begin a fetch's next window if the budget allows, and tell whether to try another."""
        future = fetch.future
        # A failed fetch raises only after the windows before it have been used.
        if future is None or not future.done() or (future.exception() and (self._gathering or self._taken)):
            return False
        fetched = future.result()
        if fetch.windows is None:
            fetch.windows = deque(self._windows(fetch, fetched))
        start, stop, size = fetch.windows[0]
        # The last window takes over from its fetch, and a large value is the same object in both.
        growth = max(0, size - fetch.size) if len(fetch.windows) == 1 else size
        if (self._gathering or self._taken) and self._held + growth > self._budget:
            return False
        fetch.windows.popleft()
        rows = slice(fetch.rows.start + start, fetch.rows.start + stop)
        task = functools.partial(self._gather, fetch.span, rows, fetched, start, stop)
        self._held += growth
        self._gathering.append(
            (self._submit(self._gatherers, task), growth + (0 if fetch.windows else fetch.size))
        )
        if not fetch.windows:
            self._fetching.popleft()
        return bool(self._threads)

    def _windows(self, fetch: _Fetch, fetched: FetchedMixture) -> list[tuple[int, int, int]]:
        """Return the start, stop and bytes of each window of a fetch, and fit the budget to decoded steps."""
        max_bytes = _THREADED_WINDOW_BYTES if self._threads > 1 else _WINDOW_BYTES
        sizes = np.maximum(fetched.sizes, max_bytes // _WINDOW_ROWS)
        if self._mixture.decodes:
            fixed = self._fixed_bytes[fetch.span.sources[fetch.rows]]
            sizes = np.maximum(sizes + fixed, self._seen_bytes)
            # Each decoding thread should have a row.
            max_bytes = int(np.clip(self._decoders.count * sizes.mean(), max_bytes, BUDGET_BYTES // 4))
            # However large a batch is, the next is decoded while the trainer has it. Half is for the fetches.
            step = (fixed if self._split_steps else sizes).mean() * fetch.span.sizes.max()
            self._budget = max(BUDGET_BYTES, BUDGET_BYTES // 2 + int(2.5 * step))
        if self._split_steps:  # rows that compress well show their size only now
            return _cut(sizes, _split_large(sizes, fetch.edges), max_bytes)
        return _cut(sizes, fetch.edges, 0 if fetch.span.by_source else max_bytes)

    def _submit(self, executor: Executor, task: Callable[[], R]) -> Future[R]:
        with retry.cancel_on(self.cancelled):
            if self._threads:
                return executor.submit(task)
            done: Future[R] = Future()
            done.set_result(task())
            return done

    def _fetch(self, span: Span, rows: slice) -> FetchedMixture:
        if span.early is None:
            end = span.times[rows.stop] if rows.stop < len(span.times) else span.forecast.end
            forecast = replace(span.forecast[rows], end=end)
            fetched = self._mixture.fetch(span.sources[rows], span.indices[rows], forecast, self._open_blocks)
        else:
            fetched, end = self._held_rows.fetch(span, span.early, rows, self._open_blocks)
            forecast = replace(span.early.forecast, end=end)
        for open_blocks in self._open_blocks:
            open_blocks.expire(end)
        self._mixture.preload(span.upcoming, forecast, self._open_blocks)
        return fetched

    def _gather(
        self, span: Span, rows: slice, fetched: FetchedMixture, start: int, stop: int
    ) -> Prefetched[T]:
        began = time.perf_counter()
        window = fetched.gather(start, stop)
        if self._mixture.decodes:
            window = window.decode(
                [self._seed | row_time for row_time in span.times[rows].tolist()], self._decoders
            )
        if self._varies:
            self._seen_bytes = max(int(window.sizes().mean()), self._seen_bytes // 2)
        result = self._finish(span, rows, window)
        return Prefetched(result, time.perf_counter() - began)


def decode_seed(seed: int) -> int:
    """Return the high bits of the seeds that decoders get. The low 64 are a row's time."""
    return derive("decode", seed) << 64


def threads_for(mixture: Mixture, *, worker: bool = False) -> int:
    """Return how many gathering threads help: in the training process two, so that one is always in zstd.

    Handing the GIL back and forth costs up to a third of the time. That pays while downloading, and while
    zstd or a read runs without the GIL, unless other workers are there to use the cores.
    """
    if mixture.decodes:  # so that the decoding threads pass from one window to the next without a pause
        return 2
    if not worker and any(view.table.gains_from_threads for view in mixture.drawn):
        return 2
    return 1 if mixture.caches else 0


def _fixed_bytes(view: View) -> int:
    shaped = [
        (decoder.shape, decoder.dtype) for decoder in view.decoding.values() if decoder.shape is not None
    ]
    files = 0 if view.prefetched is view.table else _OPEN_FILE_BYTES
    return files + sum(math.prod(shape) * dtype.itemsize for shape, dtype in shaped)


def _wait(future: Future[Any] | None, timeout: float | None) -> None:
    if future and not future.done() and not concurrent.futures.wait([future], timeout).done:
        raise NotReadyError


def _split_large(sizes: Ints, edges: Ints) -> Ints:
    """Return the edges, with one after each row of a run that is too large for the budget."""
    counts = np.diff(edges, prepend=0)
    large = np.add.reduceat(sizes, edges - counts) > BUDGET_BYTES // _FETCHES_IN_THE_BUDGET
    return np.union1d(edges, np.flatnonzero(large.repeat(counts)) + 1) if large.any() else edges


def _cut(sizes: Ints, edges: Ints, max_bytes: int) -> list[tuple[int, int, int]]:
    """Cut rows at some of the `edges`, into runs of up to `max_bytes`. Return each start, stop and size."""
    totals = np.concatenate([[0], sizes.cumsum()[edges - 1]])
    cuts = [0]
    while cuts[-1] < len(edges):
        cuts.append(max(cuts[-1] + 1, int(totals.searchsorted(totals[cuts[-1]] + max_bytes, "right")) - 1))
    rows = np.concatenate([[0], edges])[cuts].tolist()
    return [(*run, size) for run, size in zip(itertools.pairwise(rows), np.diff(totals[cuts]).tolist())]


@functools.cache
def _keep_freed_memory() -> None:
    """Free one large, untouched buffer, from which glibc learns to keep smaller ones for reuse.

    Else it returns each window's memory to the kernel, and faulting it in again costs more than filling it.
    """
    np.empty(30 << 20, np.uint8)
