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
from streamfmt.loader.worker import GRACE_SECONDS, SetupCarrier, WorkerSetup, serve
from streamfmt.processes import lifetime, messages
from streamfmt.processes.pickling import Raised

_POLL_SECONDS = 0.1
# When a fork server dies, as it does on SIGTERM, multiprocessing reports this exit code for all its
# children, even those that are still running.
_FORKSERVER_GONE = 255

# A generation, or None for any; and the batches, an error, or None if the connection has closed.
_Result = tuple[int | None, BatchMessage | Raised | None]


class _WorkerHandle:
    """One worker, with a thread that sends to it and a thread that receives from it.

    The garbage collector may close it from one of those two threads, in the middle of a queue operation.
    So its queues are SimpleQueues, the only kind that is reentrant.
    """

    def __init__(self, context: Any, setup: WorkerSetup, number: int, prefetch: int) -> None:
        self.generation = 0
        self.outbox: queue.SimpleQueue[tuple[int, Span | None] | bytes | None] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[_Result] = queue.SimpleQueue()
        self._free_slots: queue.SimpleQueue[None] = queue.SimpleQueue()  # bounds the inbox
        for _ in range(prefetch):
            self._free_slots.put(None)
        self._threads: list[threading.Thread] = []
        self._closed = False
        self._connection, child_connection = messages.connect()
        # Nothing is ever sent on it. The kernel kills the worker when this end closes.
        self._lifeline, child_lifeline = socket.socketpair()
        lifetime.close_in_forks(self._connection, self._lifeline)
        carrier = SetupCarrier(setup, self.outbox.put)
        arguments = (child_connection, child_lifeline, carrier, number)
        self.process = context.Process(target=serve, args=arguments, daemon=True)
        try:
            with child_connection, child_lifeline, _termination_blocked(context.get_start_method()):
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
        self._free_slots.put(None)
        return result

    def drain(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self.take(0)

    def close(self) -> None:
        self._closed = True
        self.outbox.put(None)
        self._free_slots.put(None)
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
                    self._free_slots.get()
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
        self, context: Any, setup: WorkerSetup, prefetch: int, unpack: Callable[[BatchMessage], object]
    ) -> None:
        self._handles: list[_WorkerHandle] = []
        # At exit this runs before multiprocessing sends its children SIGTERM and waits for them, for ever.
        self.close = multiprocessing.util.Finalize(self, _stop_workers, [self._handles], exitpriority=0)
        try:
            with lifetime.starting_workers():
                for number in range(setup.workers):
                    with _interrupt_deferred():
                        self._handles.append(_WorkerHandle(context, setup, number, prefetch))
                # The threads start after all the workers, so that no worker is forked while they run.
                for handle in self._handles:
                    handle.start(unpack)
        except BaseException as error:
            self.close()
            # multiprocessing raises AssertionError when a daemon process tries to start children.
            if isinstance(error, OSError | AssertionError):
                raise WorkerError(
                    f"A worker cannot be started ({error}). Give fewer workers, or none."
                ) from error
            raise

    def cancel(self) -> None:
        """Drop every span that was sent, and its batches."""
        for handle in self._handles:
            handle.generation += 1
            handle.outbox.put((handle.generation, None))
            handle.drain()

    def send(self, worker: int, span: Span) -> None:
        """Give a worker more steps."""
        handle = self._handles[worker]
        handle.outbox.put((handle.generation, span))

    def receive(self, worker: int, timeout: float | None) -> BatchMessage:
        """Return a worker's next batches, or raise its error."""
        handle, began, dead = self._handles[worker], time.monotonic(), False
        while True:
            try:
                generation, result = handle.take(_POLL_SECONDS)
            except queue.Empty:
                # A dead worker's child may keep the connection open, so check the process too. After it
                # has ended, poll once more in case it sent an error first.
                if dead:
                    raise _exit_error(worker, handle.process) from None
                dead = _has_ended(handle.process)
                if timeout and time.monotonic() - began > timeout:
                    raise stall_error(timeout, f"worker {worker} (pid {handle.process.pid})") from None
                continue
            if result is None:
                raise _exit_error(worker, handle.process)
            if generation in (None, handle.generation):
                if isinstance(result, Raised):
                    raise result.error
                return result


def stall_error(timeout: float, who: str) -> StallError:
    """Return the error for a batch that did not arrive in time."""
    return StallError(
        f"No batch came from {who} within timeout={timeout:g} s. Look for a transform that hangs or a store "
        "that is slow, or raise timeout."
    )


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Delay Ctrl-C. Inside the hooks around a fork, Python would drop it and leave their locks held."""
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
    """Start workers with SIGTERM blocked. Each unblocks it once it has installed its handler."""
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


def _exit_error(worker: int, process: Any) -> WorkerError:
    """Return the error for a worker that has ended unexpectedly, with its likely cause."""
    process.join(GRACE_SECONDS)
    code = process.exitcode
    how, advice = f"exited with code {code}", "Its output may say why"
    if code == 1:
        advice += '; under spawn and forkserver a script needs an if __name__ == "__main__" guard'
    elif reason := lifetime.exit_reason(code):
        how = f"was killed by signal {reason.signal} ({reason.description})"
        if reason.maybe_out_of_memory:
            advice = "It may have run out of memory"
    return WorkerError(
        f"Worker {worker} (pid {process.pid}) {how}. {advice}. Run with num_workers=0 to see an error "
        "in this process. The loader's state still resumes."
    )


def _stop_workers(handles: list[_WorkerHandle]) -> None:
    for handle in handles:
        handle.close()
    deadline = time.monotonic() + GRACE_SECONDS
    for handle in handles:
        handle.join(deadline)
