"""Feeds, which return a pass's batches in order, built either in this process or by workers."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any

from streamfmt.datasets.mixture import warn_of_cache_problems
from streamfmt.datasets.pipeline.job import Span
from streamfmt.datasets.pipeline.prefetch import NotReadyError
from streamfmt.loader.batches import BatchBuilder
from streamfmt.loader.messages import BatchMessage
from streamfmt.loader.planner import Step, StepPlanner
from streamfmt.loader.pool import Pool, stall_error
from streamfmt.loader.stats import Stats
from streamfmt.order.groups import GroupedSteps
from streamfmt.order.steps import Place, Steps


class Feed(ABC):
    """Sends spans to its readers, and returns their batches. The readers take turns, one step each."""

    def __init__(self, planner: StepPlanner, readers: int, stats: Stats, timeout: float | None) -> None:
        self._planner, self._cancelled = planner, False
        self._stats, self._timeout = stats, timeout
        self._ready: list[deque[Any]] = [deque() for _ in range(readers)]
        self._planned = self._delivered = 0
        self._busy_seconds = 0.0  # the total time that the trainer has spent between batches
        self._returned_at = 0.0  # when it got the latest batch

    def continues(self, steps: Steps | GroupedSteps, place: Place) -> bool:
        """Tell whether the next batch is the one at that place."""
        return not self._cancelled and self._planner.continues(steps, place)

    def next(self) -> tuple[Any, Step]:
        """Return the next batch and its step, after giving the readers more to read ahead."""
        readers = len(self._ready)
        step_seconds = None
        if self._delivered:
            self._busy_seconds += time.perf_counter() - self._returned_at
            step_seconds = self._busy_seconds / self._delivered
        while span := self._planner.next_span(step_seconds):
            self._distribute(span)
        reader = self._delivered % readers
        ready = self._ready[reader]
        if not ready:
            message = self._receive(reader)
            ready.extend(message.batches)
            self._stats.count_message(message)
            warn_of_cache_problems(message.cache_problems)
        self._delivered, self._returned_at = self._delivered + 1, time.perf_counter()
        return ready.popleft(), self._planner.deliver()

    def _distribute(self, span: Span) -> None:
        """Send each reader its steps of a span. Step n of the feed goes to reader n % readers."""
        readers = len(self._ready)
        for reader in range(readers):
            share = span if readers == 1 else span.share((reader - self._planned) % readers, readers)
            if share:
                self._send(reader, share)
        self._planned += len(span.sizes)

    @abstractmethod
    def close(self) -> None:
        """End the readers."""

    @abstractmethod
    def _send(self, reader: int, span: Span) -> None: ...

    @abstractmethod
    def _receive(self, reader: int) -> BatchMessage:
        """Return a reader's next message, unpacked."""


class LocalFeed(Feed):
    """Builds the batches in this process."""

    def __init__(
        self,
        planner: StepPlanner,
        builder: BatchBuilder,
        unpack: Callable[[BatchMessage], object],
        stats: Stats,
        timeout: float | None,
    ) -> None:
        super().__init__(planner, 1, stats, timeout)
        self._builder, self._unpack = builder, unpack

    def close(self) -> None:
        self._builder.close()

    def _send(self, reader: int, span: Span) -> None:
        self._builder.add(span)

    def _receive(self, reader: int) -> BatchMessage:
        try:
            message = self._builder.next_message(self._timeout)
        except NotReadyError:
            raise stall_error(self._timeout or 0, "the store") from None
        self._unpack(message)
        return message


class WorkerFeed(Feed):
    """Has workers build the batches."""

    def __init__(
        self, planner: StepPlanner, pool: Pool, workers: int, stats: Stats, timeout: float | None
    ) -> None:
        super().__init__(planner, workers, stats, timeout)
        self.pool = pool

    def cancel(self) -> None:
        """Drop whatever has been read ahead, and leave the workers free for another feed."""
        self._cancelled = True
        self.pool.cancel()
        for ready in self._ready:
            ready.clear()

    def close(self) -> None:
        self.pool.close()

    def _send(self, reader: int, span: Span) -> None:
        self.pool.send(reader, span)

    def _receive(self, reader: int) -> BatchMessage:
        return self.pool.receive(reader, self._timeout)
