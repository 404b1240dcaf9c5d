"""A worker process: it builds the batches of whatever spans it is sent, and holds no state of the order."""

from __future__ import annotations

import contextlib
import ctypes
import os
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data._utils import collate as torch_collate
from torch.utils.data._utils import worker as torch_worker

from streamfmt.datasets.base import SampleSequence
from streamfmt.datasets.pipeline.job import Span
from streamfmt.datasets.pipeline.prefetch import threads_for
from streamfmt.errors import WorkerError, blame
from streamfmt.loader import wire
from streamfmt.loader.batches import BatchBuilder, BatchOptions
from streamfmt.loader.messages import BatchMessage
from streamfmt.loader.seeding import seed_all
from streamfmt.order.permutation import derive
from streamfmt.processes import lifetime, messages, pickling

#: How long a worker that has been told to stop may take to finish its batch and run its own clean-up.
GRACE_SECONDS = 1.0

_TRIM_SECONDS = 0.5
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


@dataclass(frozen=True)
class WorkerSetup:
    """What every worker of a loader is started with."""

    dataset: SampleSequence
    batch_options: BatchOptions
    workers: int
    worker_init_fn: Callable[[int], object] | None
    seed: int
    decode_threads: int


class SetupCarrier:
    """Takes the setup to a worker. Under fork it is inherited, and else it is the connection's first message.

    Locks and shared values can be pickled only while a process is being started, so `__reduce__` pickles the
    setup. It is kept out of the process's arguments, where a large one would block the start for ever if the
    worker died early.
    """

    def __init__(self, setup: WorkerSetup | None = None, send: Callable[[bytes], None] | None = None) -> None:
        self.setup, self._send = setup, send

    def __reduce__(self) -> tuple[Any, ...]:
        what = "The dataset, with its transforms, collate_fn and worker_init_fn,"
        advice = "Create what cannot be pickled on first use"
        data = pickling.dumps_by_name(self.setup, what, advice)
        # A worker imports a script anew, but not a notebook or a package's __main__.
        script = os.path.basename(getattr(sys.modules["__main__"], "__file__", None) or "__main__.py")
        if script == "__main__.py" and b"__main__" in data:
            data = pickling.dumps(self.setup, what, advice)
        if self._send is not None:
            self._send(data)
        return SetupCarrier, ()


def serve(connection: socket.socket, lifeline: socket.socket, carrier: SetupCarrier, number: int) -> None:
    """Answer (generation, span) messages with (generation, batches or error), until the connection closes.

    A new generation means that the spans before it are no longer wanted.
    """
    _leave_signals_to_parent()
    lifetime.die_with_parent(lifeline)
    lifetime.resume_collection()
    try:
        data = b"" if carrier.setup else messages.unpack(messages.receive(connection))
    except EOFError:
        return
    worker = _Worker(connection)
    threading.Thread(target=worker.listen, daemon=True).start()
    try:
        setup = _set_up(carrier.setup or pickling.loads(data, "the dataset or a function"), number)
    except Exception as error:  # noqa: BLE001 - the training process raises it
        worker.report(None, pickling.Raised(error))
    else:
        worker.work(setup)


def _leave_signals_to_parent() -> None:
    """Ignore Ctrl-C and SIGTERM. They reach the whole process group, and the trainer may go on to save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: None)  # the programs that a transform runs would inherit SIG_IGN
    signal.set_wakeup_fd(-1)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


class _Worker:
    """The two loops of a worker: `listen` runs on a background thread, and `work` on the main one."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._messages: queue.SimpleQueue[tuple[int, Span | None] | None] = queue.SimpleQueue()
        self._newest_generation = -1
        self._builder: BatchBuilder | None = None
        self._trimmed_at = time.monotonic()

    def listen(self) -> None:
        """Queue the spans that arrive, and end the process when the connection closes."""
        with contextlib.suppress(EOFError):
            while True:
                generation, span = messages.unpack(messages.receive(self._connection))
                if generation != self._newest_generation:
                    self._newest_generation = generation
                    self._cancel()
                self._messages.put((generation, span))
        self._newest_generation = -1
        self._cancel()
        self._messages.put(None)
        # The user's code may hang, and the training process may no longer be there to kill this one.
        time.sleep(2 * GRACE_SECONDS)
        os._exit(1)

    def work(self, setup: WorkerSetup) -> None:
        """Build and send batches until the connection closes. Waiting spans are added first."""
        generation = -1
        while True:
            builder = self._builder
            if (
                builder is not None
                and builder.has_work
                and generation == self._newest_generation
                and self._messages.empty()
            ):
                self._build(builder, generation)
                continue
            if (message := self._messages.get()) is None:
                return
            span_generation, span = message
            if span_generation != generation:
                if builder is not None:
                    builder.close()
                generation, mixture = span_generation, setup.dataset._mixture
                self._builder = BatchBuilder(
                    mixture, setup.batch_options, threads_for(mixture, worker=True), setup.decode_threads
                )
            if self._builder is not None and span is not None:
                self._trim_memory()
                self._builder.add(span)

    def report(self, generation: int | None, result: BatchMessage | pickling.Raised) -> None:
        """Send batches or an error to the training process."""
        try:
            message = wire.pack((generation, result))
        except Exception as error:  # noqa: BLE001 - pickling runs the user's code
            failure = WorkerError(
                f"A batch cannot be pickled to leave its worker ({type(error).__name__}: {error}). "
                "Have the transform and collate_fn return plain data, or give num_workers=0."
            )
            message = wire.pack((generation, pickling.Raised(failure)))
        with contextlib.suppress(OSError):  # the training process has gone, which `listen` handles
            messages.send(self._connection, message)

    def _build(self, builder: BatchBuilder, generation: int) -> None:
        result: BatchMessage | pickling.Raised
        try:
            result = builder.next_message()
        except Exception as error:  # noqa: BLE001 - the training process raises it
            builder.close()
            self._builder, result = None, pickling.Raised(error)
        if generation == self._newest_generation:
            self.report(generation, result)

    def _trim_memory(self) -> None:
        """Have glibc return free memory. Small objects fragment the heap, so freed windows would pile up."""
        if _malloc_trim and time.monotonic() > self._trimmed_at + _TRIM_SECONDS:
            _malloc_trim(ctypes.c_size_t(0))
            self._trimmed_at = time.monotonic()

    def _cancel(self) -> None:
        if (builder := self._builder) is not None:
            builder.cancel()


def _set_up(setup: WorkerSetup, number: int) -> WorkerSetup:
    """Prepare this process as torch prepares its own workers, and return the setup."""
    seed = derive("worker", setup.seed, number) >> 1
    torch.set_num_threads(1)
    seed_all(seed)
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=number, num_workers=setup.workers, seed=seed, dataset=setup.dataset
    )
    # In a worker, torch's default_collate would stack tensors in /dev/shm, which may be small.
    if torch_collate.default_collate_fn_map[torch.Tensor] is torch_collate.collate_tensor_fn:
        torch_collate.default_collate_fn_map[torch.Tensor] = lambda batch, **_: torch.stack(list(batch))
    if setup.worker_init_fn is not None:
        try:
            setup.worker_init_fn(number)
        except Exception as error:
            raise blame(error, f"worker_init_fn({number})") from error
    return setup
