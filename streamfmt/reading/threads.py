"""A pool of daemon threads.

The standard pool is joined when Python exits, so a download that is being retried would keep a
finished or interrupted job alive for minutes.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_IDLE_SECONDS = 2.0


class Threads:
    """Runs tasks in order on up to `limit` threads, which start when needed and end when idle.

    With a limit of 0, `submit` runs each task itself.
    """

    def __init__(self, limit: int, name: str) -> None:
        self._limit = limit
        self._name = name
        self._tasks: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._changed = threading.Condition()
        self._running = self._idle = 0
        self._closed = False

    def submit(self, task: Callable[[], T]) -> Future[T]:
        """Queue a task."""
        future: Future[T] = Future()
        if not self._limit:
            try:
                future.set_result(task())
            except Exception as error:  # noqa: BLE001 - whoever waits for the future gets it
                future.set_exception(error)
            return future
        with self._changed:
            self._tasks.append((future, task))
            self._changed.notify()
            if len(self._tasks) > self._idle and self._running < self._limit:
                self._running += 1
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
        return future

    def close(self) -> None:
        """Cancel the tasks that have not begun, and let the threads end."""
        with self._changed:
            self._closed = True
            while self._tasks:
                self._tasks.popleft()[0].cancel()
            self._changed.notify_all()

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._tasks or self._closed, _IDLE_SECONDS)
            self._idle -= 1
            if not self._tasks:
                self._running -= 1
                return False
            future, task = self._tasks.popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(task())
            except BaseException as error:  # noqa: BLE001 - whoever waits for the future gets it
                future.set_exception(error)
        return True
