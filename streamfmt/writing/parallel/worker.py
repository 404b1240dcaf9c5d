"""The life of a worker process: it takes jobs from its parent, and never outlives it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

from streamfmt.writing.parallel import spool
from streamfmt.writing.parallel.crews import run_packed

_PR_SET_PDEATHSIG = 1


def serve(parent: int, number: int, socket: int, spooled: int) -> None:
    """Run jobs until the parent closes the socket."""
    _die_with(parent)
    for descriptor in (socket, spooled):
        os.set_inheritable(descriptor, False)
    connection = Connection(socket)
    at_hand = spool.position_cell(spooled, number)
    with contextlib.suppress(EOFError, ConnectionError):
        sys.argv[:], context = connection.recv()
        while True:
            call, payloads, pages = connection.recv()
            loaders = [functools.partial(_load, spooled, payload) for payload in payloads]
            result, payload = run_packed(context, call, loaders, at_hand=at_hand)
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError, AttributeError):
                    stream.flush()
            connection.send((result, spool.write(spooled, pages, payload) or payload))


def _load(spooled: int, payload: Any) -> bytes:
    return payload if isinstance(payload, bytes) else spool.read(spooled, payload)


def _die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    if sys.platform == "linux":  # unlike a thread, this works while `fn` holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    threading.Thread(target=watch, name="streamfmt-parent", daemon=True).start()
