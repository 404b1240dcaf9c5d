"""The training process's side of its workers: starting them, talking to them, and ending them."""

from __future__ import annotations

import contextlib
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import queue
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from streamfmt.datasets.pipeline.job import Span
from streamfmt.errors import StallError, WorkerError
from streamfmt.loader.messages import BatchMessage
from streamfmt.loader.worker import GRACE_SECONDS, Setup, Shipped, serve
from streamfmt.processes import lifetime, messages
from streamfmt.processes.pickling import Raised

_TICK_SECONDS = 0.1
# What multiprocessing reports of every child of a fork server that has died, as it does of SIGTERM.
_FORKSERVER_GONE = 255

_Result = tuple[int | None, BatchMessage | Raised | None]


class _Link:
    """One worker, with a thread that sends to it and a thread that receives from it.

    The collector may close it on one of those very threads, and of all queues only SimpleQueue allows that.
    """

    def __init__(self, context: Any, setup: Setup, number: int, prefetch: int) -> None:
        self.generation = 0
        self.outbox: queue.SimpleQueue[tuple[int, Span | None] | bytes | None] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[_Result] = queue.SimpleQueue()
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()  # an entry for each free place in the inbox
        for _ in range(prefetch):
            self._room.put(None)
        self._threads: list[threading.Thread] = []
        self._closed = False
        self._connection, theirs = messages.connect()
        # Nothing is ever sent on it. The kernel kills the worker when this end closes.
        self._lifeline, their_lifeline = socket.socketpair()
        lifetime.close_in_forks(self._connection, self._lifeline)
        shipped = Shipped(setup, self.outbox.put)
        arguments = (theirs, their_lifeline, shipped, number)
        self.process = context.Process(target=serve, args=arguments, daemon=True)
        try:
            with theirs, their_lifeline, _termination_blocked(context.get_start_method()):
                self.process.start()
        except BaseException:
            self._connection.close()
            self._lifeline.close()
            raise

    def start(self, unpack: Callable[[BatchMessage], object]) -> None:
        for work in (self._send, lambda: self._receive(unpack)):
            thread = threading.Thread(target=work, name="streamfmt-link", daemon=True)
            thread.start()
            self._threads.append(thread)

    def take(self, timeout: float) -> _Result:
        result = self._inbox.get(timeout=timeout)
        self._room.put(None)
        return result

    def drain(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self.take(0)

    def close(self) -> None:
        self._closed = True
        self.outbox.put(None)
        self._room.put(None)
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def join(self, deadline: float) -> None:
        self.process.join(max(0.0, deadline - time.monotonic()))
        self._lifeline.close()
        self.process.kill()
        self.process.join()
        # A thread that is still inside torch when Python exits aborts the process.
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(GRACE_SECONDS)
        self._connection.close()
        self.drain()

    def _send(self) -> None:
        with contextlib.suppress(OSError):
            while message := self.outbox.get():
                messages.send(self._connection, messages.pack(message))

    def _receive(self, unpack: Callable[[BatchMessage], object]) -> None:
        failure = None
        try:
            while not self._closed:
                try:
                    buffers = messages.receive(self._connection)
                except EOFError:
                    break
                generation, result = messages.unpack(buffers)
                if generation in (None, self.generation):
                    if isinstance(result, BatchMessage):
                        unpack(result)
                    self._room.get()
                    self._inbox.put((generation, result))
        except Exception as error:  # noqa: BLE001 - unpickling and pinning run the user's code
            failure = Raised(
                WorkerError(
                    f"A worker's batch cannot be received ({type(error).__name__}: {error}). "
                    "Have the transform and collate_fn return plain data, or give num_workers=0."
                )
            )
            failure.error.__cause__ = error
        self._inbox.put((None, failure))


class Pool:
    """Worker processes. They end on `close`, when the pool is collected, and with this process."""

    def __init__(
        self, context: Any, setup: Setup, prefetch: int, unpack: Callable[[BatchMessage], object]
    ) -> None:
        self._links: list[_Link] = []
        # At exit this runs before multiprocessing sends its children SIGTERM and waits for them, for ever.
        self.close = multiprocessing.util.Finalize(self, _end, [self._links], exitpriority=0)
        try:
            for number in range(setup.workers):
                with _interrupt_deferred():
                    self._links.append(_Link(context, setup, number, prefetch))
            # Only now, so that no worker is forked beside these threads.
            for link in self._links:
                link.start(unpack)
        except BaseException as error:
            self.close()
            # The assertion is multiprocessing's, that a daemon may have no children.
            if isinstance(error, OSError | AssertionError):
                raise WorkerError(
                    f"A worker cannot be started ({error}). Give fewer workers, or none."
                ) from error
            raise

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

    def receive(self, worker: int, timeout: float | None) -> BatchMessage:
        """Return a worker's next batches, or raise its error."""
        link, began, dead = self._links[worker], time.monotonic(), False
        while True:
            try:
                generation, result = link.take(_TICK_SECONDS)
            except queue.Empty:
                # A child of the worker's may keep the connection open. One more tick lets last words arrive.
                if dead:
                    raise _death(worker, link.process) from None
                dead = _has_ended(link.process)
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


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Hold Ctrl-C back. In the hooks around a fork, Python would drop it and leave their locks held."""
    handler, pending = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: pending.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending:
            handler(*pending[0])


@contextlib.contextmanager
def _termination_blocked(start_method: str) -> Iterator[None]:
    """Have a worker that is started within this block hold SIGTERM back, until it is ready for it."""
    if start_method == "forkserver":  # the server would hand the mask to all its children, not only ours
        yield
        return
    if start_method == "spawn":
        multiprocessing.resource_tracker.ensure_running()  # starting it unblocks the signal
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _has_ended(process: Any) -> bool:
    if process.exitcode != _FORKSERVER_GONE:
        return process.exitcode is not None
    try:
        os.kill(process.pid, 0)
    except ProcessLookupError:
        return True
    return False


def _death(worker: int, process: Any) -> WorkerError:
    process.join(GRACE_SECONDS)
    code = process.exitcode
    how, advice = f"exited with code {code}", "Its output may say why"
    if code == 1:
        advice += '; under spawn and forkserver a script needs an if __name__ == "__main__" guard'
    elif reason := lifetime.exit_reason(code):
        how = f"was killed by signal {reason.signal} ({reason.description})"
        advice = "It may have run out of memory" if reason.maybe_out_of_memory else advice
    return WorkerError(
        f"Worker {worker} (pid {process.pid}) {how}. {advice}. Run with num_workers=0 to see an error "
        "in this process. The loader's state still resumes."
    )


def _end(links: list[_Link]) -> None:
    for link in links:
        link.close()
    deadline = time.monotonic() + GRACE_SECONDS
    for link in links:
        link.join(deadline)
