"""The crew of worker processes on this machine."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

from streamfmt.errors import WorkerError
from streamfmt.writing.parallel.bundles import large_bytes
from streamfmt.writing.parallel.crews import Crew, Job, WorkerLost, pack_call, pack_context, usable_cpus
from streamfmt.writing.parallel.jobs import PART_BYTES, Context
from streamfmt.writing.parallel.spool import Place, Spool

# A new interpreter, since a fork would inherit locks that threads hold, and multiprocessing's own
# start would run the user's script again.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from streamfmt.writing.parallel.worker import serve; serve(*map(int, sys.argv[2:]))"
)
_EXIT_SECONDS = 10


class _Spooled:
    """The handle to a payload in the spool."""

    def __init__(self, spool: Spool, place: Place) -> None:
        self.place = place
        weakref.finalize(self, spool.release, place.pages)


class ProcessCrew(Crew):
    """Starts its workers at once, so that they load while the run is being set up."""

    def __init__(self, workers: int) -> None:
        self.size = workers
        self._spool = Spool()
        self._jobs: queue.SimpleQueue[tuple[Future[Any], bytes, Sequence[Any]] | None] = queue.SimpleQueue()
        self._workers: list[tuple[subprocess.Popen[bytes], Connection]] = []
        self._threads: list[threading.Thread] = []
        self._unfinished = 0
        try:
            for number in range(workers):
                self._workers.append(self._launch(number))
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise WorkerError(f"Cannot start {workers} workers ({error}). Lower num_workers.") from error
            raise

    def start(self, context: Context) -> None:
        self._payload_bytes = PART_BYTES + large_bytes(context.settings)
        greeting = (sys.argv, pack_context(context))
        for number in range(self.size):
            thread = threading.Thread(target=self._attend, args=(number, greeting), daemon=True)
            thread.start()
            self._threads.append(thread)

    def submit(self, job: Job, argument: Any, payloads: Sequence[Any] = ()) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((future, pack_call(job, argument), payloads))
        self._unfinished += 1
        return future

    def collect(self, future: Future[Any]) -> tuple[Any, Any]:
        self._unfinished -= 1
        return super().collect(future)

    def close(self) -> None:
        try:
            for _ in self._threads:
                self._jobs.put(None)
            # Idle workers end by themselves, which flushes the files that `fn` has left open.
            if self._threads and not self._unfinished:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    for process, _ in self._workers:
                        process.wait(_EXIT_SECONDS)
        finally:
            for process, _ in self._workers:
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            for thread in self._threads:
                thread.join(1)
            for _, connection in self._workers[len(self._threads) :]:
                connection.close()
            self._spool.close()

    def _launch(self, number: int) -> tuple[subprocess.Popen[bytes], Connection]:
        # Libraries would otherwise start a thread for each processor in every worker.
        threads = {"OMP_NUM_THREADS": str(max(1, usable_cpus() // self.size))}
        path = json.dumps([os.fspath(folder) for folder in sys.path])
        ours, theirs = socket.socketpair()
        with ours, theirs:
            for end in (ours, theirs):
                end.setblocking(True)  # whatever socket.setdefaulttimeout says
            shared = (theirs.fileno(), self._spool.descriptor)
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, path, *map(str, (os.getpid(), number, *shared))],
                stdin=subprocess.DEVNULL,
                pass_fds=shared,
                env={**threads, **os.environ},
                process_group=0,  # Ctrl-C then reaches only the main process, which stops the workers
            )
            return process, Connection(ours.detach())

    def _attend(self, number: int, greeting: Any) -> None:
        """Bring jobs to one worker, and their results back."""
        with self._workers[number][1] as connection:
            with contextlib.suppress(OSError):  # its first job will report that it is dead
                connection.send(greeting)
            while job := self._jobs.get():
                try:
                    job[0].set_result(self._exchange(number, job[1], job[2]))
                except Exception as error:  # noqa: BLE001
                    job[0].set_exception(error)
                    return
                del job

    def _exchange(self, number: int, call: bytes, payloads: Sequence[Any]) -> tuple[Any, Any]:
        process, connection = self._workers[number]
        pages = [] if payloads else self._spool.reserve(self._payload_bytes)
        places = [payload.place if isinstance(payload, _Spooled) else payload for payload in payloads]
        try:
            connection.send((call, places, pages))
            # A child that `fn` has forked may keep the socket open after the worker's death.
            while not connection.poll(0.5):
                if process.poll() is not None:
                    raise EOFError
            result, payload = connection.recv()
        except (EOFError, OSError):
            raise WorkerLost(_obituary(process), self._spool.position_of(number)) from None
        if isinstance(payload, Place):
            self._spool.release(pages[len(payload.pages) :])
            return result, _Spooled(self._spool, payload)
        self._spool.release(pages)
        return result, payload


def _obituary(process: subprocess.Popen[bytes]) -> str:
    try:
        status = process.wait(_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        return "it closed its connection"
    if status == -signal.SIGKILL:
        return "it was killed, perhaps for want of memory"
    return (
        f"it exited with status {status}" if status >= 0 else f"signal {-status}, {signal.strsignal(-status)}"
    )
