"""Gives each pass its feed, and keeps persistent workers reading from one pass into the next."""

from __future__ import annotations

import multiprocessing
import numbers
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Any

import torch

from streamfmt.datasets.base import SampleSequence
from streamfmt.datasets.pipeline.grouped_job import job_for
from streamfmt.datasets.pipeline.prefetch import threads_for
from streamfmt.errors import OptionError
from streamfmt.loader.batches import BatchBuilder, BatchOptions
from streamfmt.loader.feeds import Feed, LocalFeed, WorkerFeed
from streamfmt.loader.messages import BatchMessage
from streamfmt.loader.planner import Step, StepPlanner
from streamfmt.loader.pool import Pool
from streamfmt.loader.stats import Stats
from streamfmt.loader.worker import WorkerSetup
from streamfmt.options import check_choice
from streamfmt.order.groups import GroupedSteps
from streamfmt.order.permutation import derive
from streamfmt.order.steps import Cluster, Place, Steps
from streamfmt.processes.cores import usable_cpus

# The owner of persistent workers between passes.
_BETWEEN_PASSES = object()


@dataclass(frozen=True)
class WorkerOptions:
    """The loader's options that say who builds the batches. None of them changes a batch."""

    count: int
    prefetch: int
    persistent: bool
    start_method: str | None
    init_fn: Callable[[int], object] | None
    pin_memory: bool
    timeout: float | None
    #: The decoding threads of each process that builds batches, or None for its share of the cores.
    threads: int | None = None


def check_start_method(context: BaseContext | str | None) -> str | None:
    """Return the start method that a `multiprocessing_context` names."""
    method = context.get_start_method() if isinstance(context, BaseContext) else context
    return check_choice("multiprocessing_context", method, [None, *multiprocessing.get_all_start_methods()])


def check_timeout(timeout: Any) -> float | None:
    """Return a timeout in seconds, or None for none."""
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
        raise OptionError(f"timeout={timeout!r} is not allowed. Give seconds, or 0 to wait for ever.")
    return float(timeout) if 0 < float(timeout) < threading.TIMEOUT_MAX else None


class FeedManager:
    """The feeds of a loader's passes.

    There is no lock, because the garbage collector may release a pass at any moment and on any thread, and
    waiting there could hang. Instead, a thread pops a feed from `_idle`, which is atomic, before using it.
    """

    def __init__(
        self, dataset: SampleSequence, batch_options: BatchOptions, workers: WorkerOptions, stats: Stats
    ) -> None:
        self._dataset, self._batch_options, self._workers, self._stats = (
            dataset,
            batch_options,
            workers,
            stats,
        )
        self._idle: dict[object, Feed] = {}  # by owner
        self._mixture = dataset._mixture
        _MANAGERS.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _MANAGERS.add(self)

    def next(self, owner: object, steps: Steps | GroupedSteps, place: Place) -> tuple[Any, Step]:
        """Return the batch at `place`. The feed goes on reading ahead until its owner releases it."""
        if self._mixture is not self._dataset._mixture:  # it has been given another transform
            self._mixture = self._dataset._mixture
            self.close()
        feed = self._idle.pop(owner, None) or self._idle.pop(_BETWEEN_PASSES, None)
        try:
            if feed is None or not feed.continues(steps, place):
                feed = self._start(steps, place, feed)
            result = feed.next()
        except BaseException:
            if feed is not None:
                feed.close()
            raise
        self._idle[owner] = feed
        return result

    def release(self, owner: object, *, finished: bool = False) -> None:
        """Close the feed of a pass that ended or was abandoned. One set of persistent workers is kept."""
        if (feed := self._idle.pop(owner, None)) is None:
            return
        if self._workers.persistent and isinstance(feed, WorkerFeed):
            if not finished:
                feed.cancel()
            if self._idle.setdefault(_BETWEEN_PASSES, feed) is feed:
                return
        feed.close()

    def release_all(self) -> None:
        """Treat earlier passes as abandoned, so that their workers can be reused.

        If one of them continues after all, it gets a new feed.
        """
        for owner in self._idle.copy().keys() - {_BETWEEN_PASSES}:
            self.release(owner)

    def close(self) -> None:
        """End the workers."""
        for owner in self._idle.copy():
            if feed := self._idle.pop(owner, None):
                feed.close()

    def _start(self, steps: Steps | GroupedSteps, place: Place, old: Feed | None) -> Feed:
        """Return a new feed that begins at `place`. It takes over the old feed's workers, if any."""
        workers, seed = self._workers, self._batch_options.seed
        unpack = _unpacker(workers.pin_memory, on_own_thread=workers.count > 0)
        job = job_for(self._mixture, steps, seed, max(1, workers.count))
        planner = StepPlanner(job, steps, place, endless=workers.persistent)
        threads = workers.threads or _share_of_cores(steps.cluster, workers.count)
        if not workers.count:
            if old is not None:
                old.close()
            # A read on the caller's own thread could not be timed out.
            gatherers = max(threads_for(self._mixture), 1 if workers.timeout else 0)
            builder = BatchBuilder(self._mixture, self._batch_options, gatherers, threads)
            return LocalFeed(planner, builder, unpack, self._stats, workers.timeout)
        if isinstance(old, WorkerFeed):
            old.cancel()
            pool = old.pool
        else:
            base_seed = derive(seed, place.epoch, steps.cluster.rank)
            setup = WorkerSetup(
                self._dataset, self._batch_options, workers.count, workers.init_fn, base_seed, threads
            )
            pool = Pool(multiprocessing.get_context(workers.start_method), setup, workers.prefetch, unpack)
        return WorkerFeed(planner, pool, workers.count, self._stats, workers.timeout)


def _share_of_cores(cluster: Cluster, workers: int) -> int:
    """Return the cores for each of this node's readers, rounded up so that none is left idle."""
    # Launchers count the processes of a machine even where the order does not treat them as one node.
    counted = [os.environ.get(name, "") for name in ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE")]
    ranks = max([len(cluster.node_ranks), *(int(count) for count in counted if count.isdecimal())])
    return -(-usable_cpus() // (ranks * max(1, workers)))


_MANAGERS: weakref.WeakSet[FeedManager] = weakref.WeakSet()


def _drop_inherited_feeds() -> None:
    """Forget all feeds in a forked child, which lacks their threads and should not pin their blocks."""
    for feed_manager in list(_MANAGERS):
        feed_manager._idle.clear()


os.register_at_fork(after_in_child=_drop_inherited_feeds)


def _unpacker(pin_memory: bool, on_own_thread: bool) -> Callable[[BatchMessage], object]:
    """Return a function that unpacks a message, into pinned memory if asked. Any thread may call it."""
    device_type = "cuda"
    if pin_memory and hasattr(torch, "accelerator") and torch.accelerator.is_available():  # from torch 2.6
        device_type = getattr(torch.accelerator.current_accelerator(), "type", device_type)
    # Apple's accelerator shares the processor's memory.
    if not pin_memory or device_type == "mps" or not getattr(torch, device_type).is_available():
        return lambda message: message.unpack(pin=False)
    device = getattr(torch, device_type).current_device()

    def unpack(message: BatchMessage) -> None:
        if on_own_thread:
            torch.set_num_threads(1)  # for this thread, as in torch's own pinning thread
        # A new thread would otherwise start a context on device 0.
        with getattr(torch, device_type).device(device):
            message.unpack(pin=True)

    return unpack
