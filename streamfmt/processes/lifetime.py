"""How a worker process begins and ends: never later than its parent, and for a reason that can be told."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import multiprocessing.connection
import os
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

_PARENT_ENDS: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_starting = threading.RLock()
_pausing_thread: int | None = None  # the one that has turned garbage collection off


@contextlib.contextmanager
def starting_workers() -> Iterator[None]:
    """Let one thread at a time start workers, with no garbage collection. Each calls `resume_collection`.

    Some libraries' hooks around a fork fail if another fork is under way. And a forked child must not
    collect its parent's garbage, whose finalizers may wait for threads that the child lacks.
    """
    global _pausing_thread
    with _starting:
        if gc.isenabled():
            _pausing_thread = threading.get_ident()
            gc.disable()
        try:
            yield
        finally:
            _end_pause()


def resume_collection() -> None:
    """Collect this worker's own garbage alone. That also keeps its parent's memory pages shared."""
    gc.freeze()
    _end_pause()


def _end_pause() -> None:
    global _pausing_thread
    if _pausing_thread is not None:
        gc.enable()
        _pausing_thread = None


def close_in_forks(*ends: socket.socket) -> None:
    """Have every fork of this process close these sockets, so that they close when this process dies."""
    _PARENT_ENDS.update(ends)


def _drop_inherited() -> None:
    global _starting
    _starting = threading.RLock()
    if _pausing_thread != threading.get_ident():  # this is another thread's fork, and no worker
        _end_pause()
    for end in list(_PARENT_ENDS):
        end.close()


os.register_at_fork(after_in_child=_drop_inherited)


def die_with_parent(lifeline: socket.socket) -> None:
    """Have this process killed when the parent's end of a socket pair closes. Nothing is ever sent on it.

    On Linux the kernel does it, even if the user's code holds the GIL. PR_SET_PDEATHSIG would follow the
    thread that started the worker, or the fork server. A thread serves other systems, and an early death.
    """

    def watch() -> None:
        multiprocessing.connection.wait([lifeline])  # while a recv waits, the kernel sends no signal
        os.kill(os.getpid(), signal.SIGKILL)

    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=watch, name="streamfmt-lifeline", daemon=True).start()


class ExitReason(NamedTuple):
    """The signal that killed a process."""

    signal: int
    description: str | None
    #: Whether it is the one that the kernel sends when memory runs out.
    maybe_out_of_memory: bool


def exit_reason(code: int | None) -> ExitReason | None:
    """Return the signal behind an exit code, or None if the process exited by itself or still runs."""
    if code is None or code >= 0:
        return None
    return ExitReason(-code, signal.strsignal(-code), -code == signal.SIGKILL)
