"""Cuts one rank's share of an order into spans, and forecasts when each span's blocks are needed."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from streamfmt.datasets.mixture import Mixture
from streamfmt.datasets.view import View
from streamfmt.order.order import Order
from streamfmt.order.permutation import Ints, derive, ranges
from streamfmt.order.steps import Cluster, Place, RankBatches, Steps
from streamfmt.order.timeline import Change
from streamfmt.reading import MANY_RANGES, MEMORY_BYTES, Forecast

#: How many spans a reader is given ahead of time.
SPANS_AHEAD = 3

# Planning a span costs a fixed time, so a span should have many rows. On several nodes, planning looks at
# the positions of all ranks, which the second limit bounds.
_SPAN_ROWS = 1 << 16
_SPAN_POSITIONS = 1 << 20
# A span covers at most this many bytes of remote blocks, and at least this many spans fit in the cache.
_REMOTE_SPAN_BYTES = 256 << 20
_SPANS_IN_A_CACHE = 16
# Spans start at one step and grow by this factor, so that the first batches wait for little.
_GROWTH = 4


class ShuffleOptions(NamedTuple):
    """The options that fix an order."""

    shuffle: bool = False
    seed: int = 0
    shuffle_blocks: int = 1

    def order(self, mixture: Mixture, lanes: list[int] | None = None, change: Change | None = None) -> Order:
        """Return the order of a dataset or a mixture."""
        layouts = [view.selection.layout for view in mixture.views]
        costs = [view.table.lane_cost for view in mixture.views]
        return Order(layouts, mixture.recipe, lanes=lanes, change=change, costs=costs, **self._asdict())


class UpcomingBlocks(NamedTuple):
    """The blocks of one source that will be wanted whole, in the order of need."""

    source: int
    blocks: Ints
    times: Ints


class EarlyRows(NamedTuple):
    """Rows that are read in the ordinary order, and held until their steps."""

    #: Each row's step, counted from the first of its span. It may lie in a later span.
    steps: Ints
    sources: Ints
    indices: Ints
    times: Ints
    forecast: Forecast

    def part(self, rows: Ints | slice) -> EarlyRows:
        """Return some of the rows."""
        return EarlyRows(
            self.steps[rows], self.sources[rows], self.indices[rows], self.times[rows], self.forecast[rows]
        )


@dataclass(frozen=True)
class Span:
    """Some steps for one reader. It is all that a worker is told."""

    epoch: int
    rank: int
    # One entry a step:
    positions: Ints  # where it starts in the epoch
    sizes: Ints
    padding: Ints
    # One entry a row:
    sources: Ints
    indices: Ints
    blocks: Ints
    times: Ints
    forecast: Forecast
    upcoming: list[UpcomingBlocks]
    #: Whether a step of one source takes that source's own form.
    by_source: bool
    #: If set, the span's own rows are among these and those of earlier spans.
    early: EarlyRows | None = None

    def share(self, first: int, readers: int) -> Span | None:
        """Return every `readers`-th step from `first`, if there is one."""
        steps = np.arange(first, len(self.sizes), readers)
        if not len(steps):
            return None
        rows = ranges((np.cumsum(self.sizes) - self.sizes)[steps], self.sizes[steps])
        by_step = {name: getattr(self, name)[steps] for name in ("positions", "sizes", "padding")}
        by_row = {
            name: getattr(self, name)[rows] for name in ("sources", "indices", "blocks", "times", "forecast")
        }
        early = self.early and self.early.part(np.flatnonzero(self.early.steps % readers == first))
        return replace(self, **by_step, **by_row, early=early)


class _WorkingSet(NamedTuple):
    """What a job asks of one cache, in stored bytes: in all, at a time, and for each row that it reads."""

    total: float = 0
    open: float = 0
    per_row: float = 0


class Job:
    """Cuts one rank's steps into spans for `readers` processes."""

    def __init__(self, mixture: Mixture, steps: Steps, seed: int = 0, readers: int = 1) -> None:
        self.mixture, self.steps, self.readers = mixture, steps, readers
        order, cluster = steps.order, steps.cluster
        self._name = derive(*(view.fingerprint for view in mixture.views), order.shuffle, seed)
        self._width = steps.batch_size * cluster.world_size
        self._node_readers = readers * len(cluster.node_ranks)
        # Without a shuffle, such a view may leave a block and come back to it at any time.
        self._scattered = np.array(
            [not order.shuffle and layout.arrangement is not None for layout in order.layouts]
        )
        self._size = 1  # the steps in the next span, for each reader
        self._generation = 0.0  # the positions in which all open blocks are replaced
        self._row_bytes = 0.0  # the average bytes of remote blocks for each row
        # For each source: whether its blocks are worth downloading whole, and also before they are needed.
        self._whole = np.array([not _is_part_of_one_block(view) for view in mixture.views])
        self._early = np.ones(len(mixture.views), bool)
        self._roomy = True
        #: Whether a block may be evicted before the epoch ends.
        self.outgrows_cache = False
        rows = min(_SPAN_ROWS, _SPAN_POSITIONS / (cluster.world_size * readers), self._rows_for_the_caches())
        self._longest = max(1, int(rows / steps.batch_size))

    @classmethod
    def in_order(cls, mixture: Mixture, batch_size: int = 1) -> Job:
        """Return the job that reads every sample in order."""
        return cls(mixture, Steps(ShuffleOptions().order(mixture), Cluster(0, 1), batch_size, "short"))

    def next_span(self, epoch: int, start: int, step_seconds: float | None = None) -> Span:
        """Return the steps from a position on: first one for each reader, and later more.

        `step_seconds` is how long the trainer takes for a step, if that is known yet.
        """
        count = self._next_count(self.steps.count(start))
        batches, stop = self.steps.take(epoch, start, 0, count), self.steps.position(start, count)
        forecast = self._forecast(epoch, batches, start, stop, step_seconds)
        return self._span(epoch, batches, start + self._width * np.arange(count), forecast, stop)

    def next_steps(self, place: Place, step_seconds: float | None) -> tuple[Span, list[Place]]:
        """Return the span from a place on, and the place after each of its steps."""
        span = self.next_span(place.epoch, place.position, step_seconds)
        ends = [*span.positions[1:].tolist(), self.steps.position(place.position, len(span.sizes))]
        return span, list(map(Place, itertools.repeat(place.epoch), ends))

    def restart(self) -> None:
        """Make the next span short again."""
        self._size = 1

    def _next_count(self, left: int) -> int:
        """Return the number of steps in the next span, of those that are left in the epoch."""
        count = min(left, self._size * self.readers)
        self._size = min(self._size * (_GROWTH if self.mixture.caches else _GROWTH**4), self._longest)
        return count

    def _forecast(
        self, epoch: int, batches: RankBatches, start: int, stop: int, step_seconds: float | None
    ) -> Forecast:
        """Return the forecast of rows that are read while the order moves from `start` to `stop`."""
        order = self.steps.order
        clock = epoch * order.length
        # A block that is in use is met again within a few rounds of all lanes. For local data that will do.
        rounds = 4 * self.readers * (sum(order.lanes) + self._width)
        until = again = soon = (clock + batches.position + rounds).astype(np.float64)
        if self.mixture.caches:
            scattered = self._scattered[batches.source]
            until, again = (
                np.where(scattered, soon + stop - start, forecast_times)
                for forecast_times in order.forecast(epoch, batches.position)
            )
        # A forecast names a round of all lanes, and readers are some spans apart.
        lag = 2 * sum(order.lanes) + SPANS_AHEAD * self._longest * self.readers * self._width
        return Forecast(
            batches.home & self._whole[batches.source],
            until,
            again,
            job=self._name,
            now=clock + start - lag,
            end=clock + stop,
            readers=self._node_readers,
            demand=self._demand(step_seconds),
            roomy=self._roomy,
        )

    def _span(self, epoch: int, batches: RankBatches, positions: Ints, forecast: Forecast, stop: int) -> Span:
        runs = 1 if self.mixture.recipe is None else self.mixture.recipe.run_length
        return Span(
            epoch=epoch,
            rank=self.steps.cluster.rank,
            positions=positions,
            sizes=batches.sizes,
            padding=batches.padding,
            sources=batches.source,
            indices=batches.index,
            blocks=batches.block,
            times=epoch * self.steps.order.length + batches.position,
            forecast=forecast,
            upcoming=self._upcoming(epoch, batches.position[forecast.whole], stop)
            if self.mixture.caches
            else [],
            by_source=runs > 1 and runs % self._width == 0,
        )

    def _rows_for_the_caches(self) -> float:
        """Return how many rows a reader's span may have, so that all readers stay within the same blocks."""
        order, cluster = self.steps.order, self.steps.cluster
        working_sets: dict[str, _WorkingSet] = defaultdict(_WorkingSet)  # by folder
        for view, share, lanes in zip(self.mixture.views, self.mixture.shares, order.lanes_in_use.tolist()):
            if share and len(view) and view.table.cache:
                blocks = np.flatnonzero(view.selection.layout.sizes)
                sample = blocks[:: len(blocks) // 1000 + 1]
                total = float(view.table.download_bytes(sample).kept.mean()) * len(blocks)
                node_lanes = min(len(blocks), math.ceil(lanes * len(cluster.node_ranks) / cluster.world_size))
                added = _WorkingSet(total, total * node_lanes / len(blocks), share * total / len(view))
                working_sets[view.table.cache.folder] = _WorkingSet(
                    *np.add(working_sets[view.table.cache.folder], added)
                )
                self._generation += len(view) * min(1, lanes / len(blocks))
                self._row_bytes += added.per_row
        rows = _REMOTE_SPAN_BYTES / max(self._row_bytes, 1)
        for source, view in enumerate(self.mixture.views):
            cache = view.table.cache
            if not cache:
                continue
            working_set, scattered = working_sets[cache.folder], self._scattered[source]
            if working_set.total <= cache.limit:
                continue
            self.outgrows_cache = True
            # A block that is evicted before the order comes back to it is not worth downloading whole.
            self._whole[source] &= not (scattered or _is_sparse(view))
            self._early[source] = not scattered and 2 * working_set.open < cache.limit
            # If all blocks are open at once, and can stay so, none waits for another's room.
            all_stay = working_set.total <= min(working_set.open, cache.limit + MEMORY_BYTES)
            self._roomy &= bool(self._early[source] or (all_stay and not scattered))
            # If even the open blocks do not fit, the cache is of little use, and long spans save more.
            if working_set.open <= cache.limit:
                rows = min(rows, cache.limit / (_SPANS_IN_A_CACHE * self._node_readers * working_set.per_row))
        return rows

    def _demand(self, step_seconds: float | None) -> float:
        """Return the stored bytes that this machine's trainers take in a second."""
        step_bytes = self._row_bytes * self.steps.batch_size * len(self.steps.cluster.node_ranks)
        if step_seconds is not None:
            return step_bytes / step_seconds if step_bytes and step_seconds else math.inf
        # Before the first step, assume slow trainers, if being wrong would download little extra.
        stored = sum(table.stored_bytes for table in self.mixture.tables if table.cache)
        return 0 if step_bytes and 64 * step_bytes * self.readers < stored else math.inf

    def _upcoming(self, epoch: int, positions: Ints, stop: int) -> list[UpcomingBlocks]:
        """Return the blocks at these positions, and those of the generation after `stop`."""
        order = self.steps.order
        if order.shuffle:
            # Every lane has a turn in each round, so a few rounds show nearly all the blocks to come.
            rounds = np.arange(min(2 * sum(order.lanes), _SPAN_ROWS // 4))
            later = (stop + np.linspace(0, self._generation, 5).astype(np.int64)[:, None] + rounds).ravel()
            positions = np.concatenate(
                [positions[:: len(positions) // len(later) + 1], later[later < order.length]]
            )
        found = order.locate(epoch, positions)
        upcoming = []
        wanted = self.steps.at_home(found) & (self._whole & self._early)[found.source]
        for source in np.unique(found.source[wanted]).tolist():
            rows = np.flatnonzero(wanted & (found.source == source))
            firsts = rows[np.sort(np.unique(found.block[rows], return_index=True)[1])]
            upcoming.append(
                UpcomingBlocks(source, found.block[firsts], epoch * order.length + positions[firsts])
            )
        return upcoming


def _is_part_of_one_block(view: View) -> bool:
    """Tell whether a view is a small part of one block, such as the first few samples."""
    sizes = view.selection.layout.sizes
    if np.count_nonzero(sizes) != 1:
        return False
    return bool(4 * len(view) <= view.table.block_rows[sizes.argmax()])


def _is_sparse(view: View) -> bool:
    """Tell whether a view has so few samples in each of its blocks that ranges get them for far less."""
    blocks = np.flatnonzero(view.selection.layout.sizes)
    return bool(len(view) <= min(MANY_RANGES * len(blocks), view.table.block_rows[blocks].sum() / 4))
