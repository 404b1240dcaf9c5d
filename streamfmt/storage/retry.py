"""The one retry policy: back-off with jitter, a time limit for each request, and an overall deadline."""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import logging
import numbers
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from streamfmt.errors import OptionError, StorageError, StreamfmtError, naming

T = TypeVar("T")

DEFAULT_RETRY_SECONDS = 180.0

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_SHORTEST_STALL, _LONGEST_STALL = 1.0, 20.0
TICK = 0.1  # how often a waiting thread looks for progress and for cancellation
_NOTICE_AFTER, _NOTICE_EVERY = 10.0, 30.0

_log = logging.getLogger("streamfmt")
_cancel_events = contextvars.ContextVar[tuple[threading.Event, ...]]("cancel_events", default=())
_jitter = random.SystemRandom()  # has no state to share with a forked child, or with the training process


class Transient(Exception):
    """A failure that is worth retrying. Its message is the cause, in words that hold no secret."""

    def __init__(self, cause: str, silent_for: float = 0.0) -> None:
        super().__init__(cause)
        self.silent_for = silent_for


class _Cancelled(Exception):
    """The event of `cancel_on` was set."""


@contextlib.contextmanager
def cancel_on(event: threading.Event) -> Iterator[None]:
    """Requests that this block makes, or gives to an `Executor`, end with an error once `event` is set."""
    token = _cancel_events.set((*_cancel_events.get(), event))
    try:
        yield
    finally:
        _cancel_events.reset(token)


def check_retry_seconds(value: object) -> float:
    """Return `value` as a deadline in seconds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        message = f"retry_seconds={value!r} is not allowed. Give a number of seconds, 0 or more."
        raise naming(OptionError(message), "retry_seconds")
    return float(value)


def stall_seconds(retry_seconds: float) -> float:
    """Return how long a request may make no progress. With retries off, the one try gets the longest time."""
    return min(max(retry_seconds / 4, _SHORTEST_STALL), _LONGEST_STALL) if retry_seconds else _LONGEST_STALL


def pause(seconds: float) -> None:
    """Sleep for half to all of `seconds`, or until this thread is cancelled."""
    until = time.monotonic() + seconds * _jitter.uniform(0.5, 1)
    while (left := until - time.monotonic()) > 0 and not is_cancelled():
        time.sleep(min(left, TICK))


class Attempt:
    """One try of a request, which is given up when it stops making progress."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.began = time.monotonic()
        self._idle = 0.0

    def progress(self) -> None:
        """Note that bytes have moved."""
        self._idle = 0.0

    def check_cancelled(self) -> None:
        """Give up if the request is no longer wanted."""
        if is_cancelled():
            raise _Cancelled

    def tick(self, extra: float = 0.0) -> None:
        """Note that no byte has moved for a `TICK`, and give up if that was one too many."""
        # Counting ticks, not the clock, keeps a suspended or starved process from blaming the store.
        self._idle += TICK
        self.check_cancelled()
        if self._idle > self.limit + extra:
            raise Transient(f"no answer for {self.limit + extra:.3g} s", self._idle)

    def wait(self, future: concurrent.futures.Future[T], extra: float = 0.0) -> T:
        """Return the result of a request that runs on another thread, and may be silent `extra` longer."""
        try:
            while not concurrent.futures.wait([future], TICK).done:
                self.tick(extra)
            return future.result()
        finally:
            future.cancel()


class Policy:
    """Runs the requests of one store, and counts those that were tried again."""

    _last_notice = float("-inf")  # shared, so that 64 failing requests log one line

    def __init__(self, seconds: float, classify: Callable[[Exception, Attempt], Exception]) -> None:
        """`classify` turns a library's error into a Transient, or into our error with only the cause."""
        self.seconds = seconds
        self.stall = stall_seconds(seconds)
        self.retries = 0
        self._classify = classify
        self._lock = threading.Lock()

    def count_retry(self) -> None:
        with self._lock:
            self.retries += 1

    def run(self, what: str, request: Callable[[Attempt], T]) -> T:
        """Return `request`'s result. `what` completes "Could not ...", and names the URL."""
        limit, delay, tries, since = self.stall, _FIRST_PAUSE, 0, None
        while not is_cancelled():
            tries += 1
            attempt = Attempt(limit)
            try:
                return request(attempt)
            except _Cancelled:
                break
            except StreamfmtError:
                raise
            except Exception as error:  # noqa: BLE001 - a back end may raise anything
                verdict = error if isinstance(error, Transient) else self._classify(error, attempt)
            # Raised outside the handler: the library's error may hold a secret, and must not be chained.
            if not isinstance(verdict, Transient):
                raise naming(type(verdict)(f"Could not {what}: {verdict}"), "storage_options")
            now = time.monotonic()
            # The deadline counts from the first sign of trouble, so a long transfer does not use it up.
            since = now - verdict.silent_for if since is None else since
            left = since + self.seconds - now
            if left <= 0:
                message = (
                    f"Could not {what}: {verdict}. Gave up after try {tries}, {now - since:.0f} s after the "
                    f"first failure. Check that the store is up and its address is right, or wait longer "
                    f"with retry_seconds= (now {self.seconds:g})."
                )
                raise naming(StorageError(message), "retry_seconds= (now")
            if now - since > _NOTICE_AFTER and now - Policy._last_notice > _NOTICE_EVERY:
                Policy._last_notice = now
                _log.warning("streamfmt cannot %s: %s. Trying for %.0f s more.", what, verdict, left)
            self.count_retry()
            pause(min(delay, max(left, _FIRST_PAUSE)))
            delay = min(2 * delay, _LONGEST_PAUSE)
            limit = min(self.stall, max(since + self.seconds - time.monotonic(), _SHORTEST_STALL))
        raise StorageError(f"Could not {what}: it was cancelled.")


def is_cancelled() -> bool:
    """Tell whether the running code's requests should give up."""
    return any(event.is_set() for event in _cancel_events.get())
