"""Gives each pass its feed, and keeps persistent workers reading from one pass into the next."""

from __future__ import annotations

import functools
import multiprocessing
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Any

import torch

from streamfmt.datasets.sequence import SampleSequence
from streamfmt.errors import OptionError
from streamfmt.loader.batches import Batching, Builder
from streamfmt.loader.feeds import Feed, LocalFeed, WorkerFeed
from streamfmt.loader.parcels import Parcel
from streamfmt.loader.plan import Plan
from streamfmt.loader.pool import Pool
from streamfmt.loader.state import Place
from streamfmt.loader.stats import Stats
from streamfmt.loader.worker import Job
from streamfmt.options import check_choice
from streamfmt.order.permutation import derive
from streamfmt.order.steps import Steps

# zstd frees the GIL, so a second thread decodes while the first slices and checks.
_DECODE_THREADS = 2


@dataclass(frozen=True)
class Workers:
    """The loader's options that say who builds the batches. None of them changes a batch."""

    count: int
    prefetch: int
    persistent: bool
    start_method: str | None
    init_fn: Callable[[int], object] | None
    pin_memory: bool
    timeout: float | None


def check_start_method(context: BaseContext | str | None) -> str | None:
    """Return the start method that a `multiprocessing_context` names."""
    method = context.get_start_method() if isinstance(context, BaseContext) else context
    return check_choice("multiprocessing_context", method, [None, *multiprocessing.get_all_start_methods()])


def check_timeout(timeout: Any) -> float | None:
    """Return a timeout in seconds, or None for none."""
    if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
        raise OptionError(f"timeout={timeout!r} is not allowed. Give seconds, or 0 to wait for ever.")
    return float(timeout) if timeout else None


class Supply:
    """One feed at a time, and the workers behind it."""

    def __init__(self, dataset: SampleSequence, batching: Batching, workers: Workers, stats: Stats) -> None:
        self._dataset, self._batching, self._workers, self._stats = dataset, batching, workers, stats
        self._pool: Pool | None = None
        self._feed: Feed | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None, "_feed": None}

    def feed(self, steps: Steps, place: Place) -> Feed:
        """Return a feed whose next batch is the one at `place`."""
        if self._pool is not None and not self._pool.usable:  # inherited through a fork
            self._pool = self._feed = None
        if self._feed is None or not self._feed.plan.continues(steps, place):
            self._drop_feed()
            self._feed = self._start(steps, place)
        return self._feed

    def rest(self, feed: Feed, *, finished: bool) -> None:
        """Note that a pass has ended, or was left. Only persistent workers stay."""
        if feed is not self._feed:
            return
        if not self._workers.persistent:
            self.close()
        elif not finished:
            self._drop_feed()

    def close(self) -> None:
        """End the workers."""
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()
        self._drop_feed()

    def _drop_feed(self) -> None:
        feed, self._feed = self._feed, None
        if feed is not None:
            feed.close()

    def _start(self, steps: Steps, place: Place) -> Feed:
        blend, workers, seed = self._dataset._blend, self._workers, self._batching.seed
        pin = workers.pin_memory and torch.cuda.is_available()
        unpack = functools.partial(_unpack, torch.cuda.current_device() if pin else None)
        plan = Plan(blend, steps, place, seed, max(1, workers.count), endless=workers.persistent)
        if not workers.count:
            builder = Builder(blend, self._batching, _DECODE_THREADS)
            return LocalFeed(plan, builder, unpack, self._stats, workers.timeout)
        if self._pool is None:
            own_seed = derive(seed, place.epoch, steps.cluster.rank)
            job = Job(self._dataset, self._batching, workers.count, workers.init_fn, own_seed)
            self._pool = Pool(
                multiprocessing.get_context(workers.start_method), job, workers.prefetch, unpack
            )
        return WorkerFeed(plan, self._pool, workers.count, self._stats, workers.timeout)


def _unpack(device: int | None, parcel: Parcel) -> None:
    if device is None:
        parcel.unpack(pin=False)
    else:
        # A new thread would otherwise start a context on device 0.
        with torch.cuda.device(device):
            parcel.unpack(pin=True)
