"""A worker process: it takes jobs from its parent, and never outlives it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import os
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from streamfmt.processes import lifetime, messages
from streamfmt.writing.optimize import spool
from streamfmt.writing.optimize.executors import run_packed, unload_context
from streamfmt.writing.optimize.parts import Payload

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class JobMessage(NamedTuple):
    """A job, with the payloads that it reads and the pages of the spool that it may write."""

    number: int
    call: bytes
    payloads: list[bytes | bytearray | spool.SpoolLocation]
    pages: list[int]


def serve(number: int, connection: int, lifeline: int, spooled: int) -> None:
    """Run jobs until the parent sends None. All but the worker's `number` are file descriptors."""
    lifetime.die_with_parent(socket.socket(fileno=lifeline))
    _reuse_memory()
    for descriptor in (connection, lifeline, spooled):
        os.set_inheritable(descriptor, False)
    with _exit_on_error():
        _Server(socket.socket(fileno=connection), spooled, number).run()
    unload_context()


@contextlib.contextmanager
def _exit_on_error() -> Iterator[None]:
    """End the process on any error. Its other threads would keep it, and the parent's wait, going."""
    try:
        yield
    except (EOFError, ConnectionError):
        os._exit(1)
    except BaseException as error:  # noqa: BLE001
        traceback.print_exc()
        os._exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)


class _Server:
    """Sends the result of each job. It sends None when it is ready for the next, which may come first."""

    def __init__(self, connection: socket.socket, spooled: int, number: int) -> None:
        self._connection = connection
        self._spooled = spooled
        self._current_input = spool.position_cell(spooled, number)
        self._sending = threading.Lock()
        self._storing: Future[None] | None = None
        self._pool = ThreadPoolExecutor(2)
        sys.argv[:], self._context = self._receive()

    def run(self) -> None:
        while job := self._receive():
            if job.payloads:
                self._store(job)
            else:
                self._answer(job)
            self._send(None)

    def _store(self, job: JobMessage) -> None:
        """Run a job that stores rows, and leave its upload to go on beside the next job."""
        idle, earlier = threading.Event(), self._storing
        collecting = gc.isenabled()
        gc.disable()  # no code of the user's runs now, and rows are many small tuples in no cycle
        self._storing = self._pool.submit(self._answer, job, on_idle=idle.set)
        self._storing.add_done_callback(lambda _: idle.set())
        idle.wait()
        if collecting:
            gc.enable()
        if earlier is not None:
            earlier.result()

    @_exit_on_error()
    def _answer(self, job: JobMessage, **changes: Any) -> None:
        payloads = [_open(self._spooled, handle) for handle in job.payloads]
        new_buffer = functools.partial(spool.SpoolBuffer, self._spooled, job.pages)
        result, handle = run_packed(
            self._context,
            job.call,
            payloads,
            current_input=self._current_input,
            new_buffer=new_buffer,
            **changes,
        )
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        self._send((job.number, result, handle))

    def _send(self, answer: Any) -> None:
        with self._sending:
            messages.send(self._connection, messages.pack(answer))

    def _receive(self) -> Any:
        return messages.unpack(messages.receive(self._connection))


def _open(spooled: int, handle: bytes | bytearray | spool.SpoolLocation) -> Payload:
    return (
        spool.SpoolBuffer(spooled, *handle) if isinstance(handle, spool.SpoolLocation) else memoryview(handle)
    )


def _reuse_memory() -> None:
    """Have glibc keep freed memory for the next job. Fresh pages cost a fifth of the time on images."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
