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

from streamfmt.datasets.blend import Blend, Blended
from streamfmt.order.permutation import Ints
from streamfmt.reading.blocks import OpenBlock
from streamfmt.reading.source import Outlook
from streamfmt.reading.threads import Threads

T = TypeVar("T")

# A window should stay in the processor's cache, and still be worth a thread's while.
_WINDOW_BYTES = 2 << 20
_WINDOW_ROWS = 8192

# Finding rows costs a fixed time for each open block, which a long span shares among many rows.
_SPAN_ROWS = 1 << 16
_SPAN_BLOCKS = 512
_LOCAL_SPAN_BYTES = 1 << 30
_REMOTE_SPAN_BYTES = 64 << 20
_SPANS_IN_A_CACHE = 16


class Pace(NamedTuple):
    """How many rows a reader decodes at a time, how many it finds at a time, and how many spans it holds."""

    window: int
    span: int
    depth: int

    @classmethod
    def of(cls, blend: Blend, readers: int = 1, *, crowded: bool = False) -> Pace:
        """Return the pace of each of this many readers that share a cache."""
        weighted = [(view.rows, share) for view, share in zip(blend.views, blend.shares) if share]
        row_bytes = max(1.0, sum(rows.row_bytes * share for rows, share in weighted))
        blocks_a_row = sum(rows.reader.root.blocks / max(1, rows.count) * share for rows, share in weighted)
        span_bytes = _LOCAL_SPAN_BYTES
        for cache in blend.caches:
            # What is read ahead is pinned. But where open blocks do not fit, long spans save downloads.
            room = (
                _REMOTE_SPAN_BYTES
                if crowded or not cache.limit
                else cache.limit // (_SPANS_IN_A_CACHE * readers)
            )
            span_bytes = min(span_bytes, _REMOTE_SPAN_BYTES, room)
        span = max(1, int(min(_SPAN_ROWS, span_bytes / row_bytes, _SPAN_BLOCKS / max(blocks_a_row, 1e-9))))
        return cls(
            max(1, int(min(_WINDOW_ROWS, _WINDOW_BYTES / row_bytes, span))), span, 3 if blend.caches else 2
        )


class _Window(NamedTuple):
    located: Future[Callable[[int, int], Blended]]
    start: int
    stop: int
    finish: Callable[[Blended], Any]
    last: bool


class ReadAhead(Generic[T]):
    """A queue of windows. One thread adds spans and takes results; others do the reading."""

    def __init__(self, blend: Blend, threads: int) -> None:
        #: How many spans still have windows to take.
        self.spans = 0
        self._blend = blend
        self._depth = threads + 1
        self._finder = Threads(1, "streamfmt-locate")
        self._decoders = Threads(threads, "streamfmt-decode")
        self._waiting: deque[_Window] = deque()
        self._begun: deque[tuple[Future[tuple[T, float]], bool]] = deque()
        self._holds: dict[OpenBlock, float] = {}
        self.cancelled = threading.Event()

    def add(
        self,
        sources: Ints,
        indices: Ints,
        outlook: Outlook,
        windows: Sequence[tuple[int, int, Callable[[Blended], T]]],
    ) -> None:
        """Queue a span. Each window is a start, a stop, and what a decoding thread makes of its rows."""
        outlook = replace(outlook, holds=self._holds, cancelled=self.cancelled)
        located = self._finder.submit(functools.partial(self._locate, sources, indices, outlook))
        self._waiting.extend(_Window(located, *window, window is windows[-1]) for window in windows)
        self.spans += 1
        self._begin()

    def wait(self, timeout: float) -> bool:
        """Wait for the next window, and tell whether it came in time."""
        return bool(concurrent.futures.wait([self._begun[0][0]], timeout).done)

    def take(self) -> tuple[T, float]:
        """Return the next window's result, and the seconds that decoding it took."""
        future, last = self._begun[0]
        result = future.result()
        self._begun.popleft()
        self.spans -= last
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

    def _begin(self) -> None:
        while self._waiting and len(self._begun) < self._depth:
            window = self._waiting.popleft()
            self._begun.append((self._decoders.submit(functools.partial(_decode, window)), window.last))

    def _locate(self, sources: Ints, indices: Ints, outlook: Outlook) -> Callable[[int, int], Blended]:
        if outlook.clock is not None:
            for block in [block for block, until in list(self._holds.items()) if until <= outlook.clock.now]:
                self._holds.pop(block, None)
        return self._blend.locate(sources, indices, outlook)


def _decode(window: _Window) -> tuple[Any, float]:
    decode = window.located.result()
    began = time.perf_counter()
    return window.finish(decode(window.start, window.stop)), time.perf_counter() - began
