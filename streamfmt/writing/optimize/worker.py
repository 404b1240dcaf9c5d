"""The life of a worker process: it takes jobs from its parent, and never outlives it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from streamfmt.writing.optimize import spool
from streamfmt.writing.optimize.executors import run_packed
from streamfmt.writing.optimize.parts import Payload

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Message(NamedTuple):
    """A job, with the payloads that it reads and the pages of the spool that it may write."""

    number: int
    call: bytes
    payloads: list[bytes | bytearray | spool.SpoolLocation]
    pages: list[int]


def serve(parent: int, number: int, socket: int, spooled: int) -> None:
    """Run jobs until the parent sends None."""
    _die_with(parent)
    _reuse_memory()
    for descriptor in (socket, spooled):
        os.set_inheritable(descriptor, False)
    with _or_exit():
        _Server(Connection(socket), spooled, number).run()


@contextlib.contextmanager
def _or_exit() -> Iterator[None]:
    """End the process on any error. Its other threads would keep it, and the parent's wait, going."""
    try:
        yield
    except (EOFError, ConnectionError):
        os._exit(1)
    except BaseException as error:  # noqa: BLE001
        traceback.print_exc()
        os._exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)


class _Server:
    """Answers each job with its result, and says None when it can take the next, which may be sooner."""

    def __init__(self, connection: Connection, spooled: int, number: int) -> None:
        self._connection = connection
        self._spooled = spooled
        self._at_hand = spool.position_cell(spooled, number)
        self._sending = threading.Lock()
        self._storing: Future[None] | None = None
        self._pool = ThreadPoolExecutor(2)
        sys.argv[:], self._context = connection.recv()

    def run(self) -> None:
        while job := self._connection.recv():
            if job.payloads:
                self._store(job)
            else:
                self._answer(job)
            self._send(None)

    def _store(self, job: Message) -> None:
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

    @_or_exit()
    def _answer(self, job: Message, **changes: Any) -> None:
        payloads = [_open(self._spooled, handle) for handle in job.payloads]
        new_sheet = functools.partial(spool.SpoolBuffer, self._spooled, job.pages)
        result, handle = run_packed(
            self._context, job.call, payloads, at_hand=self._at_hand, new_sheet=new_sheet, **changes
        )
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        self._send((job.number, result, handle))

    def _send(self, answer: Any) -> None:
        with self._sending:
            self._connection.send(answer)


def _open(spooled: int, handle: bytes | bytearray | spool.SpoolLocation) -> Payload:
    return (
        spool.SpoolBuffer(spooled, *handle) if isinstance(handle, spool.SpoolLocation) else memoryview(handle)
    )


def _reuse_memory() -> None:
    """Have glibc keep freed memory for the next job. Fresh pages cost a fifth of the time on images."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def _die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    if sys.platform == "linux":  # unlike a thread, this works while `fn` holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    threading.Thread(target=watch, name="streamfmt-parent", daemon=True).start()
