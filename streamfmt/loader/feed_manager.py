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
from streamfmt.loader.worker import Setup
from streamfmt.options import check_choice
from streamfmt.order.groups import GroupedSteps
from streamfmt.order.permutation import derive
from streamfmt.order.steps import Cluster, Place, Steps
from streamfmt.processes.cores import usable_cpus

# The owner of persistent workers between passes.
_NOBODY = object()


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

    A pass may be collected at any moment and on any thread, where waiting for a lock could hang. So whoever
    works on a feed first takes it out of `_idle`, in one atomic step, and then has it alone.
    """

    def __init__(
        self, dataset: SampleSequence, batching: BatchOptions, workers: WorkerOptions, stats: Stats
    ) -> None:
        self._dataset, self._batching, self._workers, self._stats = dataset, batching, workers, stats
        self._idle: dict[object, Feed] = {}  # by owner
        self._mixture = dataset._mixture
        _SUPPLIES.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _SUPPLIES.add(self)

    def next(self, owner: object, steps: Steps | GroupedSteps, place: Place) -> tuple[Any, Step]:
        """Return the batch at `place`. The feed goes on reading ahead until its owner releases it."""
        if self._mixture is not self._dataset._mixture:  # it has been given another transform
            self._mixture = self._dataset._mixture
            self.close()
        feed = self._idle.pop(owner, None) or self._idle.pop(_NOBODY, None)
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
        """Note that a pass has ended, or was left. Only one set of persistent workers stays."""
        if (feed := self._idle.pop(owner, None)) is None:
            return
        if self._workers.persistent and isinstance(feed, WorkerFeed):
            if not finished:
                feed.halt()
            if self._idle.setdefault(_NOBODY, feed) is feed:
                return
        feed.close()

    def release_all(self) -> None:
        """Take the earlier passes for left, as they mostly are. One that goes on gets a new feed."""
        for owner in self._idle.copy().keys() - {_NOBODY}:
            self.release(owner)

    def close(self) -> None:
        """End the workers."""
        for owner in self._idle.copy():
            if feed := self._idle.pop(owner, None):
                feed.close()

    def _start(self, steps: Steps | GroupedSteps, place: Place, old: Feed | None) -> Feed:
        workers, seed = self._workers, self._batching.seed
        unpack = _unpacker(workers.pin_memory, on_own_thread=workers.count > 0)
        job = job_for(self._mixture, steps, seed, max(1, workers.count))
        plan = StepPlanner(job, steps, place, endless=workers.persistent)
        threads = workers.threads or _share_of_cores(steps.cluster, workers.count)
        if not workers.count:
            if old is not None:
                old.close()
            builder = BatchBuilder(self._mixture, self._batching, threads_for(self._mixture), threads)
            return LocalFeed(plan, builder, unpack, self._stats, workers.timeout)
        if isinstance(old, WorkerFeed):
            old.halt()
            pool = old.pool
        else:
            own_seed = derive(seed, place.epoch, steps.cluster.rank)
            setup = Setup(self._dataset, self._batching, workers.count, workers.init_fn, own_seed, threads)
            pool = Pool(multiprocessing.get_context(workers.start_method), setup, workers.prefetch, unpack)
        return WorkerFeed(plan, pool, workers.count, self._stats, workers.timeout)


def _share_of_cores(cluster: Cluster, workers: int) -> int:
    """Return the cores for each of this node's readers, rounded up so that none is left idle."""
    # Launchers count the processes of a machine even where those do not deal as one node.
    counted = [os.environ.get(name, "") for name in ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE")]
    ranks = max([len(cluster.node_ranks), *(int(count) for count in counted if count.isdecimal())])
    return -(-usable_cpus() // (ranks * max(1, workers)))


_SUPPLIES: weakref.WeakSet[FeedManager] = weakref.WeakSet()


def _drop_inherited() -> None:
    """A fork has none of the feeds' threads and workers, and should not pin their blocks in the cache."""
    for feed_manager in list(_SUPPLIES):
        feed_manager._idle.clear()


os.register_at_fork(after_in_child=_drop_inherited)


def _unpacker(pin_memory: bool, on_own_thread: bool) -> Callable[[BatchMessage], object]:
    """Return what makes a message ready for the trainer, on any thread."""
    kind = "cuda"
    if pin_memory and hasattr(torch, "accelerator") and torch.accelerator.is_available():  # from torch 2.6
        kind = getattr(torch.accelerator.current_accelerator(), "type", kind)
    # Apple's accelerator shares the processor's memory.
    if not pin_memory or kind == "mps" or not getattr(torch, kind).is_available():
        return lambda message: message.unpack(pin=False)
    device = getattr(torch, kind).current_device()

    def unpack(message: BatchMessage) -> None:
        if on_own_thread:
            torch.set_num_threads(1)  # for this thread, as in torch's own pinning thread
        # A new thread would otherwise start a context on device 0.
        with getattr(torch, kind).device(device):
            message.unpack(pin=True)

    return unpack
