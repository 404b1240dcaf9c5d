"""This process's download threads, and its budgets for bytes in flight and bytes that missed the cache."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from streamfmt.reading.threads import Threads
from streamfmt.storage import retry

T = TypeVar("T")

#: The most bytes of whole blocks that a process keeps in memory when the cache has no room for them.
MEMORY_BYTES = 256 << 20

_THREADS = 32
_IN_FLIGHT_BYTES = 96 << 20


class _Downloads:
    def __init__(self) -> None:
        self.threads = Threads(_THREADS, "streamfmt-download")
        self.changed = threading.Condition()
        self.in_flight = 0
        self.kept: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


_state = _Downloads()


def _reset() -> None:
    global _state
    _state = _Downloads()


os.register_at_fork(after_in_child=_reset)


def submit(task: Callable[[], T], size: int, cancelled: threading.Event | None) -> Future[T]:
    """Run a task that downloads about `size` bytes, once those fit in flight."""

    def run() -> T:
        with _in_flight(_state, size), retry.cancel_on(cancelled or threading.Event()):
            return task()

    return _state.threads.submit(run)


def keep_in_memory(owner: object, size: int) -> bool:
    """Tell whether `size` more bytes may stay in memory, and count them until `owner` is collected."""
    with _state.changed:
        if sum(_state.kept.values()) + size > MEMORY_BYTES:
            return False
        _state.kept[owner] = _state.kept.get(owner, 0) + size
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
