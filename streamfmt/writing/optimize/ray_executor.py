"""The executor that runs jobs on a Ray cluster. Payloads pass through its object store."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from streamfmt.errors import WorkerError, import_extra
from streamfmt.writing.optimize.executors import (
    JobExecutor,
    JobFunction,
    WorkerLost,
    pack_call,
    pack_context,
    run_remotely,
)
from streamfmt.writing.optimize.jobs import JobContext

# How often a job runs again after its worker or node is lost. An input that kills its worker ends the run.
_RETRIES = 4
_RECOUNT_SECONDS = 5
_CANCEL_AFTER_SECONDS = 2


class RayExecutor(JobExecutor):
    """Uses the cluster that this process is connected to, or else connects to a running one."""

    may_repeat = True

    def __init__(self, workers: int | None) -> None:
        self._ray: Any = import_extra("ray", "ray", 'executor="ray"')
        self._connected = not self._ray.is_initialized()
        if self._connected:
            try:
                self._ray.init(address="auto")
            except ConnectionError as error:
                raise WorkerError(
                    f"There is no Ray cluster to run on ({error}). Set RAY_ADDRESS, or call ray.init() "
                    'first. On one machine, the default executor="process" needs no cluster.'
                ) from error
        self._workers = workers
        self.backlog = 0 if workers else 1
        self._references: dict[Future[Any], list[Any]] = {}
        self._count_workers()

    def start(self, context: JobContext) -> None:
        self._context = self._ray.put(pack_context(context))
        self._task = self._ray.remote(num_returns=2, max_retries=_RETRIES)(run_remotely)

    def submit(self, job: JobFunction, argument: Any, payloads: Sequence[Any] = ()) -> Future[Any]:
        references = self._task.remote(self._context, pack_call(job, argument), *payloads)
        future: Future[Any] = references[0].future()
        self._references[future] = references
        return future

    def collect(self, future: Future[Any]) -> tuple[Any, Any]:
        payload = self._references.pop(future)[1]
        if error := future.exception():
            # Our own errors come back as results, so this one is Ray's.
            raise WorkerLost(f"Ray gave up: {type(error).__name__}: {error}") from error
        if time.monotonic() > self._counted + _RECOUNT_SECONDS:
            self._count_workers()
        return future.result(), payload

    def close(self) -> None:
        # Ray can abort this process if a job ends just as it is cancelled. So short jobs get time to end.
        running = [result for result, _ in self._references.values()]
        if running:
            _, running = self._ray.wait(running, num_returns=len(running), timeout=_CANCEL_AFTER_SECONDS)
        for result in running:
            with contextlib.suppress(self._ray.exceptions.RayError):
                self._ray.cancel(result, force=True)
        if self._connected:
            self._ray.shutdown()

    def _count_workers(self) -> None:
        """Follow a cluster that grows or shrinks."""
        self.size = self._workers or max(1, int(self._ray.cluster_resources().get("CPU", 0)))
        self._counted = time.monotonic()
