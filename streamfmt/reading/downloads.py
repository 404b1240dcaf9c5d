"""This process's download threads, and its budgets for bytes in flight and bytes that missed the cache."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from typing import NamedTuple, Self

from streamfmt.cache.cache import NoRoom
from streamfmt.reading.blocks import OpenBlock
from streamfmt.reading.threads import Threads
from streamfmt.storage import retry

#: The most bytes of whole blocks that a process keeps in memory when the cache has no room for them.
MEMORY_BYTES = 256 << 20

_THREADS = 32
_IN_FLIGHT_BYTES = 96 << 20

# Readers that share a cache move on to new blocks at nearly the same time. The first gives the others this
# long to let go of the old ones. If that was in vain, it never waits again.
_GRACE_SECONDS = 2.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25


class _Downloads:
    def __init__(self) -> None:
        self.threads = Threads(_THREADS, "streamfmt-download")
        self.changed = threading.Condition()
        self.in_flight = 0
        self.kept: weakref.WeakSet[OpenBlock] = weakref.WeakSet()


_state = _Downloads()


def _reset() -> None:
    global _state
    _state = _Downloads()


os.register_at_fork(after_in_child=_reset)


class Task(NamedTuple):
    """Work that downloads about `size` bytes. Unless `run` is told to insist, it may raise NoRoom."""

    run: Callable[[bool], None]
    size: int


class Job:
    """Tasks that run on the download threads from now on. Leaving its `with` block stops them."""

    def __init__(
        self, tasks: Sequence[Task], cancelled: threading.Event | None, due: threading.Event | None
    ) -> None:
        """With `due`, a task that finds the cache full is put off for as long as that event is not set."""
        self._left = threading.Event()
        self._cancelled, self._due = cancelled or self._left, due
        self._running = self._submit(tasks, insist=due is None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._left.set()
        for _, future in self._running:
            future.cancel()

    def wait(self) -> None:
        """Wait for every task, and raise the first error."""
        pause, progressed = _FIRST_PAUSE, time.monotonic()
        while put_off := [task for task, future in self._running if not future.result()]:
            if len(put_off) < len(self._running):
                pause, progressed = _FIRST_PAUSE, time.monotonic()
            overdue = self._due is None or (
                self._due.is_set() and time.monotonic() > progressed + _GRACE_SECONDS
            )
            if self._cancelled.wait(0 if overdue else pause):
                raise CancelledError
            self._running, pause = self._submit(put_off, insist=overdue), min(2 * pause, _LONGEST_PAUSE)

    def _submit(self, tasks: Sequence[Task], insist: bool) -> list[tuple[Task, Future[bool]]]:
        return [(task, _state.threads.submit(functools.partial(self._run, task, insist))) for task in tasks]

    def _run(self, task: Task, insist: bool) -> bool:
        with _in_flight(_state, task.size), retry.cancel_on(self._cancelled), retry.cancel_on(self._left):
            try:
                task.run(insist)
            except NoRoom:
                return False
        return True


def keep_in_memory(block: OpenBlock, size: int) -> bool:
    """Tell whether `size` more bytes of a block may stay in memory, and count them until it lets go."""
    with _state.changed:
        if sum(kept.in_memory for kept in _state.kept) + size > MEMORY_BYTES:
            return False
        _state.kept.add(block)
        block.in_memory += size
        return True


@contextlib.contextmanager
def _in_flight(state: _Downloads, size: int) -> Iterator[None]:
    with state.changed:
        state.changed.wait_for(lambda: not state.in_flight or state.in_flight + size <= _IN_FLIGHT_BYTES)
        state.in_flight += size
    try:
        yield
    finally:
        with state.changed:
            state.in_flight -= size
            state.changed.notify_all()
