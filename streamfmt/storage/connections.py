"""This process's fsspec filesystems: one for each set of options, and none that a parent made."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import fsspec.asyn

T = TypeVar("T")

POOL_SIZE = 128  # connections to one store; a request that had to queue for one would look stalled

_shared: dict[str, Any] = {}
_lock = threading.Lock()


def shared(identity: object, connect: Callable[[], T]) -> T:
    """Return what `connect` made for `identity` in this process, calling it the first time."""
    key = repr(identity)
    with _lock:
        if key not in _shared:
            _shared[key] = connect()
        connection: T = _shared[key]
        return connection


def close_only_here(filesystem: Any) -> None:
    """Keep a forked child from closing this filesystem's session. Call it before the session is opened."""
    close, owner = getattr(filesystem, "close_session", None), os.getpid()
    if close is not None:
        filesystem.close_session = lambda *session: close(*session) if os.getpid() == owner else None


def _leak_inherited() -> None:
    global _shared, _lock
    # Collecting them, even as the interpreter exits, would wait for an event loop that no longer runs, and
    # take the parent's sockets out of the poller that both processes share.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_shared))
    _shared, _lock = {}, threading.Lock()
    fsspec.asyn.reset_lock()  # fsspec's own hook, where it has one, keeps a lock that may be held


os.register_at_fork(after_in_child=_leak_inherited)
