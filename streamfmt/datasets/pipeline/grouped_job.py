"""A job whose steps each hold one group, so that rows are delivered later than the order reaches them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamfmt.datasets.mixture import Mixture
from streamfmt.datasets.pipeline.job import EarlyRows, Job, Span
from streamfmt.order.groups import GlobalSteps, GroupedSteps
from streamfmt.order.permutation import Ints
from streamfmt.order.steps import Place, RankBatches, Steps
from streamfmt.reading import Forecast

# A row whose step lies more positions ahead than this is not read early. It is fetched again, by range.
_HORIZON = 1 << 21
# The places after a span's steps have at most this many entries between them.
_MOST_QUEUES = 1 << 18


class _Backlog(NamedTuple):
    """The steps that are dealt, but not yet in a span."""

    batches: RankBatches
    # One entry a step, for all ranks together:
    groups: Ints
    sizes: Ints
    ends: Ints


class GroupedJob(Job):
    """Cuts one rank's grouped steps into spans.

    If the cache cannot keep the data, a row's block may be gone by the time of its step. So then each span
    also names the rows to read early, in the ordinary order, which their reader holds until their step.
    """

    def __init__(self, mixture: Mixture, steps: GroupedSteps, seed: int = 0, readers: int = 1) -> None:
        super().__init__(mixture, steps.ungrouped, seed, readers)
        self._grouped = steps
        self._longest = min(
            self._longest, max(1, _MOST_QUEUES // max(1, len(steps.groups.batch_sizes)) // readers)
        )
        self._place: Place | None = None  # of the backlog's first step
        self._walk: Iterator[GlobalSteps] = iter(())
        self._backlog: _Backlog
        self._left = 0  # the steps from there to the epoch's end
        self._read = np.zeros(0, bool)  # for each row of the backlog: whether a span has it as an early row
        self._first = self._reached = 0  # the furthest position before the pass, and before the backlog

    def next_steps(self, place: Place, step_seconds: float | None) -> tuple[Span, list[Place]]:
        if place != self._place:
            self._begin(place)
        count, epoch = self._next_count(self._left), place.epoch
        while len(self._backlog.sizes) < count:
            self._deal_more(epoch)
        stop = max(self._reached, int(self._backlog.ends[count - 1]))
        early = self._early_rows(place, stop, step_seconds) if self.outgrows_cache else None
        backlog = self._backlog
        batches, rest = backlog.batches.split(count)
        groups, sizes, ends = (per_step[:count] for per_step in backlog[1:])
        forecast = self._forecast_at(
            epoch, batches, ends.repeat(batches.sizes), self._first, stop, step_seconds
        )
        span = replace(
            self._span(epoch, batches, place.position + sizes.cumsum() - sizes, forecast, stop),
            by_source=self._grouped.groups.are_sources,
            early=early,
        )
        if early is not None:
            span = replace(span, forecast=replace(forecast, roomy=False))
        places = self._grouped.places(place, groups, sizes, ends)
        self._backlog = _Backlog(rest, *(per_step[count:] for per_step in backlog[1:]))
        self._read, self._left = self._read[len(batches.index) :], self._left - count
        self._place, self._reached = places[-1], stop
        return span, places

    def _begin(self, place: Place) -> None:
        self._place, self._walk, self._left = place, self._grouped.walk(place), self._grouped.left(place)
        self._first = self._reached = max(position for _, position in self._grouped.queues(place))
        self._backlog = self._deal(place.epoch, next(self._walk))
        self._read = np.zeros(len(self._backlog.batches.index), bool)

    def _deal(self, epoch: int, steps: GlobalSteps) -> _Backlog:
        return _Backlog(self._grouped.deal(epoch, steps), steps.groups, steps.sizes, steps.ends)

    def _deal_more(self, epoch: int) -> None:
        old, new = self._backlog, self._deal(epoch, next(self._walk))
        self._backlog = _Backlog(old.batches.join(new.batches), *map(np.concatenate, zip(old[1:], new[1:])))
        self._read = np.concatenate([self._read, np.zeros(len(new.batches.index), bool)])

    def _early_rows(self, place: Place, stop: int, step_seconds: float | None) -> EarlyRows:
        """Return the rows before the position `stop` that no span has read yet, of any step."""
        epoch, wanted = place.epoch, self._grouped.undelivered(place) > 0
        # A row's rank is known once its step is complete. So deal until each group has a step past `stop`.
        while len(self._backlog.sizes) < self._left and self._backlog.ends[-1] < stop + _HORIZON:
            wanted[self._backlog.groups[self._backlog.ends >= stop]] = False
            if not wanted.any():
                break
            self._deal_more(epoch)
        batches = self._backlog.batches
        rows = np.flatnonzero((batches.position < stop) & ~self._read)
        rows = rows[np.argsort(batches.position[rows], kind="stable")]
        self._read[rows] = True
        early = batches.rows(rows)
        forecast = self._forecast_at(epoch, early, early.position, self._reached, stop, step_seconds)
        steps = batches.sizes.cumsum().searchsorted(rows, "right")
        return EarlyRows(
            steps, early.source, early.index, epoch * self.steps.order.length + early.position, forecast
        )

    def _forecast_at(
        self,
        epoch: int,
        batches: RankBatches,
        read_at: Ints,
        since: int,
        stop: int,
        step_seconds: float | None,
    ) -> Forecast:
        """Return the forecast of rows that are read when the order has reached the positions `read_at`.

        A block that the order left before the position `since` is not downloaded whole again for them.
        """
        forecast = self._forecast(epoch, batches, self._reached, stop, step_seconds)
        clock = epoch * self.steps.order.length
        whole = forecast.whole & (forecast.until > clock + since) if self.mixture.caches else forecast.whole
        until = forecast.until + (read_at - batches.position)
        return replace(forecast, whole=whole, until=until, again=np.maximum(forecast.again, until))


def job_for(mixture: Mixture, steps: Steps | GroupedSteps, seed: int, readers: int = 1) -> Job:
    """Return the job that reads these steps."""
    if isinstance(steps, GroupedSteps):
        return GroupedJob(mixture, steps, seed, readers)
    return Job(mixture, steps, seed, readers)
