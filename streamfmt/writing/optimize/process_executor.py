"""The executor that runs jobs in worker processes on this machine."""

from __future__ import annotations

import contextlib
import json
import multiprocessing.connection
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from streamfmt.errors import WorkerError, naming
from streamfmt.processes import lifetime, messages
from streamfmt.processes.cores import usable_cpus
from streamfmt.writing.optimize.bundles import large_bytes
from streamfmt.writing.optimize.executors import JobExecutor, JobFunction, WorkerLost, pack_call, pack_context
from streamfmt.writing.optimize.jobs import PART_BYTES, JobContext
from streamfmt.writing.optimize.spool import Spool, SpoolLocation
from streamfmt.writing.optimize.worker import JobMessage

# A new interpreter, since a fork would inherit locks that threads hold, and multiprocessing's own
# start would run the user's script again. The collector skips the modules, which speeds up start and exit.
_BOOT = (
    "import gc, json, sys; sys.path[:] = json.loads(sys.argv[1]); gc.disable(); "
    "from streamfmt.writing.optimize.worker import serve; "
    "gc.freeze(); gc.enable(); serve(*map(int, sys.argv[2:]))"
)
_EXIT_SECONDS = 10


class _Spooled:
    """The handle to a payload in the spool."""

    def __init__(self, spool: Spool, place: SpoolLocation) -> None:
        self.place = place
        weakref.finalize(self, spool.release, place.pages)


class _Queued(NamedTuple):
    future: Future[Any]
    call: bytes
    payloads: list[Any]


class ProcessExecutor(JobExecutor):
    """Starts its workers at once, so that they load while the run is being set up."""

    backlog = 2  # a worker may be uploading for one job while it runs the next

    def __init__(self, workers: int) -> None:
        self.size = workers
        self.uses_all_cores = workers >= usable_cpus()
        self._spool = Spool()
        self._jobs: queue.SimpleQueue[_Queued | None] = queue.SimpleQueue()
        self._workers: list[_WorkerProcess] = []
        self._unfinished = 0
        try:
            for number in range(workers):
                self._workers.append(_WorkerProcess(number, self._spool, max(1, usable_cpus() // workers)))
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                message = f"Cannot start {workers} workers ({error}). Lower num_workers."
                raise naming(WorkerError(message), "num_workers") from error
            raise

    def start(self, context: JobContext) -> None:
        setup = (sys.argv, pack_context(context))
        for worker in self._workers:
            worker.start(setup, self._jobs, PART_BYTES + large_bytes(context.settings))

    def submit(self, job: JobFunction, argument: Any, payloads: Sequence[Any] = ()) -> Future[Any]:
        future: Future[Any] = Future()
        queued = _Queued(future, pack_call(job, argument), list(payloads))
        self._unfinished += 1  # first, so that an interruption cannot hide a running job from `close`
        self._jobs.put(queued)
        return future

    def collect(self, future: Future[Any]) -> tuple[Any, Any]:
        self._unfinished -= 1
        return super().collect(future)

    def close(self) -> None:
        try:
            for _ in self._workers:
                self._jobs.put(None)
            if not self._unfinished:
                self._spool.clear()  # which takes about as long as the workers' exit
            # Idle workers end by themselves, which flushes the files that `fn` has left open.
            deadline = time.monotonic() + (0 if self._unfinished else _EXIT_SECONDS)
            for worker in self._workers:
                worker.wait(deadline)
        finally:
            for worker in self._workers:
                worker.kill()
            for worker in self._workers:
                worker.close()
            self._spool.close()


class _WorkerProcess:
    """A process, with one thread that sends it jobs and one that receives its results."""

    def __init__(self, number: int, spool: Spool, cpus: int) -> None:
        self._number = number
        self._spool = spool
        self._threads: list[threading.Thread] = []
        self._free = threading.Semaphore(0)
        self._lock = threading.Lock()
        self._pending: dict[int, tuple[_Queued, list[int]]] = {}
        self._lost: Exception | None = None
        path = json.dumps([os.fspath(folder) for folder in sys.path])
        self._connection, theirs = messages.connect()
        self._lifeline, their_lifeline = socket.socketpair()
        lifetime.close_in_forks(self._connection, self._lifeline)
        with theirs, their_lifeline, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(self._connection)
            on_failure.enter_context(self._lifeline)
            shared = (theirs.fileno(), their_lifeline.fileno(), spool.descriptor)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, path, *map(str, (number, *shared))],
                stdin=subprocess.DEVNULL,
                pass_fds=shared,
                # Libraries would otherwise start a thread for each processor in every worker.
                env={"OMP_NUM_THREADS": str(cpus), **os.environ},
                process_group=0,  # Ctrl-C then reaches only the main process, which stops the workers
            )
            on_failure.pop_all()

    def start(self, setup: Any, jobs: queue.SimpleQueue[_Queued | None], room: int) -> None:
        """Begin to take jobs from the queue. Each may leave a payload of `room` bytes in the spool."""
        for target, args in ((self._send_jobs, (setup, jobs, room)), (self._listen, ())):
            thread = threading.Thread(target=target, args=args, name="streamfmt-worker", daemon=True)
            thread.start()
            self._threads.append(thread)

    def wait(self, deadline: float) -> None:
        """Wait for the process to end, if it has been told to."""
        if self._threads:
            self._threads[-1].join(max(0, deadline - time.monotonic()))

    def kill(self) -> None:
        """End the process, and those that it has started."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        """Free what a process that has ended still holds."""
        self._process.wait()
        for thread in self._threads:
            thread.join()
        self._connection.close()
        self._lifeline.close()

    def _send_jobs(self, setup: Any, jobs: queue.SimpleQueue[_Queued | None], room: int) -> None:
        self._send(setup)
        for number, job in enumerate(iter(jobs.get, None)):
            pages = [] if job.payloads else self._spool.reserve(PART_BYTES, room)
            with self._lock:
                if self._lost is not None:
                    if not self._pending:  # else the job that it died on has reported the death
                        job.future.set_exception(self._lost)
                    return
                self._pending[number] = job, pages
            places = [held.place if isinstance(held, _Spooled) else held for held in job.payloads]
            self._send(JobMessage(number, job.call, places, pages))
            self._free.acquire()
            job.payloads.clear()  # they have been read, so their pages can serve again
        self._send(None)

    def _send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # `_listen` reports the death
            messages.send(self._connection, messages.pack(message))

    def _listen(self) -> None:
        lost: Exception
        try:
            while True:
                self._handle(self._receive())
        except (EOFError, OSError):
            lost = WorkerLost(_describe_exit(self._process), self._spool.position_of(self._number))
        except Exception as error:  # noqa: BLE001
            lost = error
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)  # or a send might wait for ever
        with self._lock:
            self._lost = lost
            # One failure ends the run, and it is the last job that names the culprit.
            if self._pending:
                job, _ = self._pending[max(self._pending)]
                job.future.set_exception(lost)
        self._free.release()

    def _receive(self) -> Any:
        # A child that `fn` has forked may keep the socket open after the worker's death.
        while not self._has_message(0.25):
            if self._process.poll() is not None and not self._has_message(0):
                raise EOFError
        return messages.unpack(messages.receive(self._connection))

    def _has_message(self, timeout: float) -> bool:
        return bool(multiprocessing.connection.wait([self._connection], timeout))

    def _handle(self, answer: Any) -> None:
        if answer is None:
            self._free.release()
            return
        number, result, payload = answer
        job, pages = self._pending.pop(number)
        if isinstance(payload, SpoolLocation):
            pages, payload = pages[len(payload.pages) :], _Spooled(self._spool, payload)
        self._spool.release(pages)
        job.future.set_result((result, payload))


def _describe_exit(process: subprocess.Popen[bytes]) -> str:
    try:
        status = process.wait(_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        return "it closed its connection"
    reason = lifetime.exit_reason(status)
    if reason is None:
        return f"it exited with status {status}"
    if reason.maybe_out_of_memory:
        return "it was killed, perhaps for want of memory"
    return f"signal {reason.signal}, {reason.description}"
