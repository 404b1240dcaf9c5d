"""Reads ahead along a plan: finds long spans of rows on one thread, and decodes short windows on others."""

from __future__ import annotations

import concurrent.futures
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from streamfmt.datasets.blend import Blend, Blended
from streamfmt.order.permutation import Ints
from streamfmt.reading.source import Holds, Outlook
from streamfmt.reading.threads import Threads

T = TypeVar("T")

_NEARLY_RAW = 0.95


class _Window(NamedTuple):
    located: Future[Callable[[int, int], Blended]]
    start: int
    stop: int
    finish: Callable[[Blended], Any]
    last: bool


class ReadAhead(Generic[T]):
    """A queue of windows. One thread adds spans and takes results; others do the reading."""

    def __init__(self, blend: Blend, threads: int) -> None:
        """With no `threads`, spans are found when they are added, and windows decoded when they are taken."""
        _keep_freed_memory()
        self._blend = blend
        self._depth = threads + 1 if threads else 0
        self._finder = Threads(min(threads, 1), "streamfmt-locate")
        self._decoders = Threads(threads, "streamfmt-decode")
        self._waiting: deque[_Window] = deque()
        self._begun: deque[tuple[Future[tuple[T, float]], bool]] = deque()
        self._holds = Holds()
        self._due: deque[threading.Event] = deque()  # for each span; the first is set
        self.cancelled = threading.Event()

    @property
    def spans(self) -> int:
        """How many spans still have windows to take."""
        return len(self._due)

    def add(
        self,
        sources: Ints,
        indices: Ints,
        outlook: Outlook,
        windows: Sequence[tuple[int, int, Callable[[Blended], T]]],
    ) -> None:
        """Queue a span. Each window is a start, a stop, and what a decoding thread makes of its rows."""
        self._due.append(threading.Event())
        outlook = replace(outlook, holds=self._holds, cancelled=self.cancelled, due=self._due[-1])
        located = self._finder.submit(functools.partial(self._locate, sources, indices, outlook))
        self._waiting.extend(_Window(located, *window, window is windows[-1]) for window in windows)
        self._begin()

    def wait(self, timeout: float) -> bool:
        """Wait for the next window, and tell whether it came in time."""
        return not self._depth or bool(concurrent.futures.wait([self._begun[0][0]], timeout).done)

    def take(self) -> tuple[T, float]:
        """Return the next window's result, and the seconds that decoding it took."""
        self._begin(at_least=1)
        future, last = self._begun[0]
        result = future.result()
        self._begun.popleft()
        if last:
            self._due.popleft()
        self._begin()
        return result

    def close(self) -> None:
        """Stop reading, and let go of every block."""
        self.cancelled.set()
        self._finder.close()
        self._decoders.close()
        self._waiting.clear()
        self._begun.clear()
        self._holds.clear()

    def _begin(self, at_least: int = 0) -> None:
        if self._due:
            self._due[0].set()
        while self._waiting and len(self._begun) < max(self._depth, at_least):
            window = self._waiting.popleft()
            self._begun.append((self._decoders.submit(functools.partial(_decode, window)), window.last))

    def _locate(self, sources: Ints, indices: Ints, outlook: Outlook) -> Callable[[int, int], Blended]:
        if outlook.clock is not None:
            self._holds.expire(outlook.clock.now)
        return self._blend.locate(sources, indices, outlook)


def _decode(window: _Window) -> tuple[Any, float]:
    decode = window.located.result()
    began = time.perf_counter()
    return window.finish(decode(window.start, window.stop)), time.perf_counter() - began


def threads_for(blend: Blend, *, worker: bool = False) -> int:
    """Return how many decoding threads help: in the training process two, so that one is always in zstd.

    Handing the GIL back and forth costs up to a third of the time. That pays while downloading, and while
    zstd or a read runs without the GIL, unless other workers are there to use the cores.
    """
    columns = [view.rows.reader.root.columns.values() for view in blend.drawn]
    compressed = any(sum(c.stored_bytes - c.raw_bytes * _NEARLY_RAW for c in own) < 0 for own in columns)
    if worker:
        return 1 if blend.caches else 0
    by_position = any(view.rows.reader.source.by_position for view in blend.drawn)
    return 2 if blend.caches or compressed or by_position else 0


@functools.cache
def _keep_freed_memory() -> None:
    """Free one large, untouched buffer, from which glibc learns to keep smaller ones for reuse.

    Else it returns each window's memory to the kernel, and faulting it in again costs more than filling it.
    """
    np.empty(30 << 20, np.uint8)
