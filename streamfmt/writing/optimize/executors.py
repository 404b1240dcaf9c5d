"""The interface of what runs jobs, and the executors for this process and for a user's own pool."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from streamfmt.errors import WorkerError
from streamfmt.format import codecs
from streamfmt.processes import pickling
from streamfmt.processes.cores import usable_cpus
from streamfmt.writing.optimize.jobs import JobContext
from streamfmt.writing.optimize.parts import Payload

#: Called with the context, an argument and some payloads. Returns a result, and a handle to a payload.
JobFunction = Callable[..., tuple[Any, Any]]


class WorkerLost(Exception):
    """A worker died. `position` is the input that it was at, if that is known."""

    def __init__(self, reason: str, position: int | None = None) -> None:
        super().__init__(reason)
        self.position = position


class JobExecutor(abc.ABC):
    """Runs jobs on workers.

    A job's packed rows, its payload, stay with the workers for as long as the handle to them lives. A small
    payload is its own handle.
    """

    #: How many jobs can run at once.
    size = 1
    #: How many jobs may wait for each one that runs.
    backlog = 1
    #: Whether a job may run twice, and must then stop at the same input.
    may_repeat = False
    #: Whether the workers leave no processor idle.
    uses_all_cores = False

    @abc.abstractmethod
    def start(self, context: JobContext) -> None:
        """Give the workers what all jobs need."""

    @abc.abstractmethod
    def submit(self, job: JobFunction, argument: Any, payloads: Sequence[Any] = ()) -> Future[Any]:
        """Start a job."""

    def collect(self, future: Future[Any]) -> tuple[Any, Any]:
        """Return the result of a job that is done and a handle to its payload."""
        done: tuple[Any, Any] = future.result()
        return done

    @abc.abstractmethod
    def close(self) -> None:
        """Stop all jobs."""


class InlineExecutor(JobExecutor):
    """Runs each job at once, in the caller's thread."""

    backlog = 0

    def start(self, context: JobContext) -> None:
        self._context = context

    def submit(self, job: JobFunction, argument: Any, payloads: Sequence[Any] = ()) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(job(self._context, argument, *_opened(payloads)))
        return future

    def close(self) -> None:
        """Nothing runs between two calls."""


class FuturesExecutor(JobExecutor):
    """Runs jobs on an executor, which stays its owner's. Payloads pass through the main process."""

    def __init__(self, executor: Executor, workers: int | None) -> None:
        self.size = workers or getattr(executor, "_max_workers", None) or usable_cpus()
        self.backlog = 0 if workers else 1
        self._executor = executor
        self._futures: set[Future[Any]] = set()

    def start(self, context: JobContext) -> None:
        self._context = context
        self._packed = None if isinstance(self._executor, ThreadPoolExecutor) else pack_context(context)

    def submit(self, job: JobFunction, argument: Any, payloads: Sequence[Any] = ()) -> Future[Any]:
        try:
            if self._packed is None:
                future = self._executor.submit(job, self._context, argument, *_opened(payloads))
            else:
                call = pack_call(job, argument)
                future = self._executor.submit(run_remotely, self._packed, call, *payloads)
        except BrokenExecutor as error:
            future = Future()
            future.set_exception(error)
        self._futures.add(future)
        return future

    def collect(self, future: Future[Any]) -> tuple[Any, Any]:
        self._futures.discard(future)
        if future.cancelled():
            raise WorkerError("The executor cancelled a job. Keep it open until optimize returns.")
        if isinstance(error := future.exception(), BrokenExecutor):
            raise WorkerLost(str(error)) from error
        return super().collect(future)

    def close(self) -> None:
        for future in self._futures:
            future.cancel()


def _opened(payloads: Iterable[bytes | bytearray]) -> list[Payload]:
    return [memoryview(payload) for payload in payloads]


def pack_context(context: JobContext) -> bytes:
    """Return the context, with this process's codecs, for `run_packed`."""
    advice = "Let fn open files, connections and locks by itself"
    return pickling.dumps((context, codecs.registered()), "fn, or a registered codec,", advice)


def pack_call(job: JobFunction, argument: Any) -> bytes:
    """Return a job with its argument, for `run_packed`."""
    return pickling.dumps((job, argument), "An input", "Give plain values, such as paths")


@functools.lru_cache(maxsize=1)
def _load_context(packed: bytes) -> JobContext:
    loaded: tuple[JobContext, list[codecs.Codec]] = pickling.loads(packed, "fn")
    codecs.adopt(loaded[1])
    return loaded[0]


def unload_context() -> None:
    """Drop this worker's `fn`, which closes the files that it has left open. Python's exit may not."""
    _load_context.cache_clear()


def run_packed(context: bytes, call: bytes, payloads: Iterable[Payload], **changes: Any) -> tuple[Any, Any]:
    """Run a job in a worker, which loads the context once. An error is returned, to keep its type."""
    try:
        loaded = replace(_load_context(context), **changes)
        job, argument = pickling.loads(call, "its inputs")
        done: tuple[Any, Any] = job(loaded, argument, *payloads)
    except Exception as error:  # noqa: BLE001
        return pickling.Raised(error), b""
    return done


def run_remotely(context: bytes, call: bytes, *payloads: bytes | bytearray) -> tuple[Any, Any]:
    """Run a job whose payloads have come with it."""
    return run_packed(context, call, _opened(payloads))
