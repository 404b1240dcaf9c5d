"""A worker process: it builds the batches of whatever spans it is sent, and holds no state of the order."""

from __future__ import annotations

import contextlib
import ctypes
import gc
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

#: How long a worker that has been let go may take to finish its batch and run its own clean-up.
GRACE_SECONDS = 1.0

_TRIM_SECONDS = 0.5
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


@dataclass(frozen=True)
class Setup:
    """What every worker of a loader is started with."""

    dataset: SampleSequence
    batching: BatchOptions
    workers: int
    worker_init_fn: Callable[[int], object] | None
    seed: int
    decode_threads: int


class Shipped:
    """Hands a job to a worker: as it is under fork, and else pickled, as the connection's first message.

    It is pickled while the process is started, since locks and shared values allow no other time. But among
    the arguments, a large job would block that start for ever if the worker died early.
    """

    def __init__(self, setup: Setup | None = None, send: Callable[[bytes], None] | None = None) -> None:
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
        return Shipped, ()


def serve(connection: socket.socket, lifeline: socket.socket, shipped: Shipped, number: int) -> None:
    """Answer (generation, span) messages with (generation, message or error), until the connection closes.

    A new generation means that the spans before it are no longer wanted.
    """
    _leave_signals_to_parent()
    lifetime.die_with_parent(lifeline)
    # Collecting what was inherited would copy its pages.
    gc.freeze()
    try:
        data = b"" if shipped.setup else messages.unpack(messages.receive(connection))
    except EOFError:
        return
    worker = _Worker(connection)
    threading.Thread(target=worker.listen, daemon=True).start()
    try:
        setup = _set_up(shipped.setup or pickling.loads(data, "the dataset or a function"), number)
    except Exception as error:  # noqa: BLE001 - the training process raises it
        worker.report(None, pickling.Raised(error))
    else:
        worker.work(setup)


def _leave_signals_to_parent() -> None:
    """Outlast Ctrl-C and SIGTERM. They reach the whole process group, and the trainer may go on to save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: None)  # the programs that a transform runs would inherit SIG_IGN
    signal.set_wakeup_fd(-1)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


class _Worker:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._messages: queue.SimpleQueue[tuple[int, Span | None] | None] = queue.SimpleQueue()
        self._newest = -1
        self._builder: BatchBuilder | None = None
        self._trimmed = time.monotonic()

    def listen(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                generation, span = messages.unpack(messages.receive(self._connection))
                if generation != self._newest:
                    self._newest = generation
                    self._cancel()
                self._messages.put((generation, span))
        self._newest = -1
        self._cancel()
        self._messages.put(None)
        # The user's code may hang, and the training process may no longer be there to kill this one.
        time.sleep(2 * GRACE_SECONDS)
        os._exit(1)

    def work(self, setup: Setup) -> None:
        generation = -1
        while True:
            builder = self._builder
            if (
                builder is not None
                and builder.has_work
                and generation == self._newest
                and self._messages.empty()
            ):
                self._build(builder, generation)
                continue
            if (message := self._messages.get()) is None:
                return
            if message[0] != generation:
                if builder is not None:
                    builder.close()
                generation, mixture = message[0], setup.dataset._mixture
                self._builder = BatchBuilder(
                    mixture, setup.batching, threads_for(mixture, worker=True), setup.decode_threads
                )
            if self._builder is not None and message[1] is not None:
                self._trim()
                self._builder.add(message[1])

    def report(self, generation: int | None, result: BatchMessage | pickling.Raised) -> None:
        try:
            message = wire.pack((generation, result))
        except Exception as error:  # noqa: BLE001 - pickling runs the user's code
            failure = WorkerError(
                f"A batch cannot be pickled to leave its worker ({type(error).__name__}: {error}). "
                "Have the transform and collate_fn return plain data, or give num_workers=0."
            )
            message = wire.pack((generation, pickling.Raised(failure)))
        with contextlib.suppress(OSError):  # the training process has left, as `listen` finds too
            messages.send(self._connection, message)

    def _build(self, builder: BatchBuilder, generation: int) -> None:
        result: BatchMessage | pickling.Raised
        try:
            result = builder.next_message()
        except Exception as error:  # noqa: BLE001 - the training process raises it
            builder.close()
            self._builder, result = None, pickling.Raised(error)
        if generation == self._newest:
            self.report(generation, result)

    def _trim(self) -> None:
        """Have glibc return free memory. Small objects split the windows' buffers, which would pile up."""
        if _malloc_trim and time.monotonic() > self._trimmed + _TRIM_SECONDS:
            _malloc_trim(ctypes.c_size_t(0))
            self._trimmed = time.monotonic()

    def _cancel(self) -> None:
        if (builder := self._builder) is not None:
            builder.cancel()


def _set_up(setup: Setup, number: int) -> Setup:
    seed = derive("worker", setup.seed, number) >> 1
    torch.set_num_threads(1)
    seed_all(seed)
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=number, num_workers=setup.workers, seed=seed, dataset=setup.dataset
    )
    # Where it sees a worker, torch's own rule stacks tensors in /dev/shm, which may be small.
    if torch_collate.default_collate_fn_map[torch.Tensor] is torch_collate.collate_tensor_fn:
        torch_collate.default_collate_fn_map[torch.Tensor] = lambda batch, **_: torch.stack(list(batch))
    if setup.worker_init_fn is not None:
        try:
            setup.worker_init_fn(number)
        except Exception as error:
            raise blame(error, f"worker_init_fn({number})") from error
    return setup
