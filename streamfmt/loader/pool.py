"""The training process's side of its workers: starting them, talking to them, and ending them."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from streamfmt.errors import StallError, WorkerError
from streamfmt.loader import wire
from streamfmt.loader.parcels import Parcel
from streamfmt.loader.plan import Span
from streamfmt.loader.worker import Job, Shipped, serve
from streamfmt.shipping import Raised

_TICK_SECONDS = 0.1

# How long a worker that has been let go may take to finish its batch and run its own clean-up.
_GRACE_SECONDS = 1.0


class _Link:
    """One worker, with a thread that sends to it and a thread that receives from it."""

    def __init__(self, context: Any, job: Job, number: int, prefetch: int) -> None:
        self.generation = 0
        self.outbox: queue.SimpleQueue[tuple[int, Span | None] | None] = queue.SimpleQueue()
        self.inbox: queue.Queue[tuple[int | None, Parcel | Raised | None]] = queue.Queue(prefetch)
        self._closed = False
        self._connection, theirs = wire.connect()
        self.process = context.Process(target=serve, args=(theirs, Shipped(job), number), daemon=True)
        with theirs:
            self.process.start()

    def start(self, unpack: Callable[[Parcel], object]) -> None:
        threading.Thread(target=self._send, name="streamfmt-send", daemon=True).start()
        threading.Thread(target=self._receive, args=(unpack,), name="streamfmt-receive", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        self.outbox.put(None)
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self.drain()

    def drain(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self.inbox.get_nowait()

    def join(self, deadline: float) -> None:
        self.process.join(max(0.0, deadline - time.monotonic()))
        self.process.kill()
        self.process.join()
        self._connection.close()

    def _send(self) -> None:
        with contextlib.suppress(OSError):
            while message := self.outbox.get():
                wire.send(self._connection, wire.pack(message))

    def _receive(self, unpack: Callable[[Parcel], object]) -> None:
        try:
            while not self._closed:
                generation, result = wire.unpack(wire.receive(self._connection))
                if generation in (None, self.generation):
                    if isinstance(result, Parcel):
                        unpack(result)
                    self.inbox.put((generation, result))
        except EOFError:
            result = None
        except Exception as error:  # noqa: BLE001 - unpickling and pinning run the user's code
            result = Raised(
                WorkerError(f"A worker's batch cannot be received ({type(error).__name__}: {error}).")
            )
            result.error.__cause__ = error
        if not self._closed:
            self.inbox.put((None, result))


class Pool:
    """Worker processes. They end on `close`, when the pool is collected, and with this process."""

    def __init__(self, context: Any, job: Job, prefetch: int, unpack: Callable[[Parcel], object]) -> None:
        self._links: list[_Link] = []
        self._owner = os.getpid()
        self.close = weakref.finalize(self, _end, self._links, self._owner)
        try:
            for number in range(job.workers):
                self._links.append(_Link(context, job, number, prefetch))
        except BaseException:
            self.close()
            raise
        # Only now, so that no worker is forked beside these threads.
        for link in self._links:
            link.start(unpack)

    @property
    def usable(self) -> bool:
        """Whether the pool is open, and this process's own."""
        return self.close.alive and self._owner == os.getpid()

    def forget(self) -> None:
        """Drop every span that was sent, and its batches."""
        for link in self._links:
            link.generation += 1
            link.outbox.put((link.generation, None))
            link.drain()

    def send(self, worker: int, span: Span) -> None:
        """Give a worker more steps."""
        link = self._links[worker]
        link.outbox.put((link.generation, span))

    def receive(self, worker: int, timeout: float | None) -> Parcel:
        """Return a worker's next batches, or raise its error."""
        link, began, dead = self._links[worker], time.monotonic(), False
        while True:
            try:
                generation, result = link.inbox.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                # A child of the worker's may keep the connection open. One more tick lets last words arrive.
                if dead:
                    raise _death(worker, link.process) from None
                dead = not link.process.is_alive()
                if timeout and time.monotonic() - began > timeout:
                    raise stall(timeout, f"worker {worker} (pid {link.process.pid})") from None
                continue
            if result is None:
                raise _death(worker, link.process)
            if generation in (None, link.generation):
                if isinstance(result, Raised):
                    raise result.error
                return result


def stall(timeout: float, who: str) -> StallError:
    """Return the error for a batch that did not arrive in time."""
    return StallError(
        f"No batch came from {who} within timeout={timeout:g} s. Look for a transform that hangs or a store "
        "that is slow, or raise timeout."
    )


def _death(worker: int, process: Any) -> WorkerError:
    process.join(_GRACE_SECONDS)
    code = process.exitcode
    how, advice = f"exited with code {code}", "Its output may say why"
    if code == 1:
        advice += '; under spawn and forkserver a script needs an if __name__ == "__main__" guard'
    elif code is not None and code < 0:
        how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        advice = "It may have run out of memory" if code == -signal.SIGKILL else advice
    return WorkerError(
        f"Worker {worker} (pid {process.pid}) {how}. {advice}. Run with num_workers=0 to see an error "
        "in this process. The loader's state still resumes."
    )


def _end(links: list[_Link], owner: int) -> None:
    if os.getpid() == owner:
        for link in links:
            link.close()
        deadline = time.monotonic() + _GRACE_SECONDS
        for link in links:
            link.join(deadline)
