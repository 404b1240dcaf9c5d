"""Runs requests side by side, on threads that neither outlive their use nor keep Python from exiting."""

from __future__ import annotations

import concurrent.futures
import contextvars
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from streamfmt.errors import StorageError
from streamfmt.storage import retry

T = TypeVar("T")
R = TypeVar("R")

_IDLE_SECONDS = 1.0

_THREADS = 16
_BYTES_IN_FLIGHT = 256 << 20


class _Task(NamedTuple):
    future: Future[Any]
    function: Callable[[], Any]
    context: contextvars.Context
    weight: float


class Executor:
    """Runs tasks in order on daemon threads, while their weights add up to no more than `capacity`.

    The standard pool is joined when Python exits, so a download that is being retried would keep a finished
    job alive for minutes. A task is cancelled by the same events as the code that submitted it.
    """

    def __init__(self, capacity: float, name: str) -> None:
        self._capacity, self._name = capacity, name
        self._changed = threading.Condition()
        self._urgent: deque[_Task] = deque()
        self._background: deque[_Task] = deque()
        self._admitted: deque[_Task] = deque()
        self._running: list[float] = []  # the weights of the tasks that were admitted and have not ended
        self._threads = 0

    def submit(self, function: Callable[[], T], weight: float = 1, *, background: bool = False) -> Future[T]:
        """Queue a task. One in the `background` waits for all others. One that is too heavy runs alone."""
        task = _Task(Future(), function, contextvars.copy_context(), weight)
        with self._changed:
            (self._background if background else self._urgent).append(task)
            self._admit()
        return task.future

    def _admit(self) -> None:
        while queue := self._urgent or self._background:
            if queue[0].future.cancelled():
                queue.popleft().future.set_running_or_notify_cancel()
                continue
            if self._running and sum(self._running) + queue[0].weight > self._capacity:
                return
            self._running.append(queue[0].weight)
            self._admitted.append(queue.popleft())
            self._changed.notify()
            if self._threads < len(self._running):
                self._threads += 1
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            if not self._changed.wait_for(lambda: self._admitted, _IDLE_SECONDS):
                self._threads -= 1
                return False
            future, function, context, weight = self._admitted.popleft()
        if future.set_running_or_notify_cancel():
            try:
                context.run(raise_if_cancelled)
                future.set_result(context.run(function))
            except BaseException as error:  # noqa: BLE001 - whoever waits for the future gets it
                future.set_exception(error)
        # A result may hold much memory, or a pin on the cache.
        del future, function
        with self._changed:
            self._running.remove(weight)
            self._admit()
        return True


def wait_for_any(futures: Iterable[Future[T]]) -> set[Future[T]]:
    """Wait briefly, and return the futures that are done, if any. It raises if the work was cancelled."""
    raise_if_cancelled()
    return concurrent.futures.wait(futures, retry.TICK, concurrent.futures.FIRST_COMPLETED).done


def in_parallel(work: Callable[[T], R], items: Iterable[T], item_bytes: int = 1) -> Iterator[R]:
    """Yield `work(item)` in order, from as many threads as items of that size leave memory for.

    When the caller stops, or an item fails, the requests of the others are cancelled and waited for.
    """
    threads = min(_THREADS, max(1, _BYTES_IN_FLIGHT // max(1, item_bytes)))
    executor, stopped = Executor(threads, "streamfmt-parallel"), threading.Event()
    unread: set[Future[R]] = set()

    def submit(item: T) -> Future[R]:
        with retry.cancel_on(stopped):
            future = executor.submit(functools.partial(work, item))
        unread.add(future)
        return future

    def read(future: Future[R]) -> R:
        result = future.result()
        unread.remove(future)
        return result

    try:
        yield from map(read, done_in_order(map(submit, items), lambda: 2 * threads))
    finally:
        if unread:  # after a success, what the work left running on purpose goes on
            stopped.set()
        concurrent.futures.wait([future for future in unread if not future.cancel()])


def done_in_order(futures: Iterable[Future[T]], ahead: Callable[[], int]) -> Iterator[Future[T]]:
    """Yield each future once it is done, having drawn at most `ahead()` later ones.

    One that fails comes out of turn, so that its error does not wait for the others.
    """
    queue: deque[Future[T]] = deque()
    for future in futures:
        queue.append(future)
        while len(queue) > ahead():
            yield _pop_done(queue)
    while queue:
        yield _pop_done(queue)


def _pop_done(queue: deque[Future[T]]) -> Future[T]:
    """Take the first future once it is done, or another that fails before then."""
    running = set(queue)
    while not queue[0].done():
        done, running = concurrent.futures.wait(running, return_when=concurrent.futures.FIRST_COMPLETED)
        for future in done:
            if future.exception() is not None:
                queue.remove(future)
                return future
    return queue.popleft()


def raise_if_cancelled() -> None:
    """Raise StorageError if an event of `retry.cancel_on` has been set."""
    if retry.is_cancelled():
        raise StorageError("The request was cancelled.")
