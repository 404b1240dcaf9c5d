"""Turns the order into spans: the next steps of one rank, with what its readers need to know of them."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from streamfmt.cache.cache import Clock
from streamfmt.datasets.blend import Blend
from streamfmt.datasets.pace import Pace
from streamfmt.loader.state import Place
from streamfmt.order.permutation import Ints, derive
from streamfmt.order.steps import Dealt, Steps
from streamfmt.reading.cuts import ranges
from streamfmt.reading.source import Outlook

# Spans start at one step and grow by a factor, so that the first batch waits for little. On a local disk
# it is mostly the number of spans that costs.
_REMOTE_GROWTH, _LOCAL_GROWTH = 8, 128

# On several nodes, planning looks at every rank's positions.
_MOST_POSITIONS = 1 << 20


class Step(NamedTuple):
    """What the training process knows of a batch before it arrives."""

    after: Place
    last: bool
    padding: int
    sources: Ints  # of its rows that are not repeats


@dataclass(frozen=True)
class Span:
    """Some steps for one reader. It is all that a worker is told."""

    epoch: int
    rank: int
    positions: Ints  # [steps]: where each step starts in the epoch
    sizes: Ints  # [steps]
    sources: Ints  # [rows]
    indices: Ints  # [rows]
    outlook: Outlook
    window: int  # steps
    by_source: bool  # whether a step of one source takes that source's own form

    def share(self, first: int, readers: int) -> Span | None:
        """Return every `readers`-th step from `first`, if there is one."""
        steps = np.arange(first, len(self.sizes), readers)
        if not len(steps):
            return None
        rows = ranges((np.cumsum(self.sizes) - self.sizes)[steps], self.sizes[steps])
        return replace(
            self,
            positions=self.positions[steps],
            sizes=self.sizes[steps],
            sources=self.sources[rows],
            indices=self.indices[rows],
            outlook=self.outlook[rows],
        )


class Plan:
    """The steps of a pass from a place on, and with `endless` those of the later epochs too."""

    def __init__(
        self, blend: Blend, steps: Steps, place: Place, seed: int, readers: int = 1, *, endless: bool = False
    ) -> None:
        self._planned: deque[Step] = deque()
        self._blend, self._steps = blend, steps
        self._at = self._place = place  # of the next step to deliver, and of the next to plan
        self._readers, self._endless, self._first_epoch = readers, endless, place.epoch
        self._size = 1  # steps in the next span, for each reader
        self._spans: deque[int] = deque()  # the steps in each span that is not yet wholly delivered
        self._job = derive(*(view.fingerprint for view in blend.views), steps.order.shuffle, seed)
        self._depth = 1
        self._paces: dict[bool, Pace] = {}
        #: Whether a reader has found its cache too small.
        self.crowded = False

    def deliver(self) -> Step:
        """Return the next step, which is being delivered."""
        self._spans[0] -= 1
        if not self._spans[0]:
            self._spans.popleft()
        step = self._planned.popleft()
        self._at = Place(step.after.epoch + 1, 0) if step.last else step.after
        return step

    def continues(self, steps: Steps, place: Place) -> bool:
        """Tell whether the next step to deliver is the one at that place."""
        return place == self._at and steps.order is self._steps.order and steps.cluster == self._steps.cluster

    def next_span(self) -> Span | None:
        """Return another span, if the readers should have one now."""
        if self._at.position == 0 and self._planned and self._at.epoch != self._first_epoch:
            return None  # a later epoch's first batch is waiting, and planning can follow it
        wanted = len(self._spans) < self._depth and self._steps.count(self._place.position)
        return self.cut_span() if wanted else None

    def cut_span(self) -> Span:
        """Return the next span. The first is one step for each reader."""
        steps, (epoch, start) = self._steps, self._place
        left = steps.count(start)
        width = steps.batch_size * steps.cluster.world_size
        pace = self._pace()
        longest = max(1, min(pace.span // steps.batch_size, _MOST_POSITIONS // (width * self._readers)))
        count = min(left, min(self._size, longest) * self._readers)
        dealt = steps.take(epoch, start, 0, count)
        growth = _REMOTE_GROWTH if self._blend.caches else _LOCAL_GROWTH
        self._size, self._depth = min(self._size * growth, longest), pace.depth
        self._spans.append(count)
        ends = np.cumsum(dealt.sizes).tolist()
        for step, (size, end, padding) in enumerate(
            zip(dealt.sizes.tolist(), ends, dealt.padding.tolist()), 1
        ):
            position = steps.order.length if step == left else start + step * width
            self._planned.append(
                Step(Place(epoch, position), step == left, padding, dealt.source[end - size : end - padding])
            )
        self._place = self._planned[-1].after
        if count == left and self._endless:
            self._place, self._size = Place(epoch + 1, 0), 1
        recipe = self._blend.recipe
        by_source = recipe is not None and recipe.run_length > 1 and recipe.run_length % width == 0
        # A batch of columns whose values may fail to decode is built on its own.
        fallible = not self._blend.transformed and not self._blend.schema.plain
        return Span(
            epoch=epoch,
            rank=steps.cluster.rank,
            positions=start + width * np.arange(count),
            sizes=dealt.sizes,
            sources=dealt.source,
            indices=dealt.index,
            outlook=self._outlook(dealt, epoch, start, steps.position(start, count)),
            window=1 if by_source or fallible else max(1, pace.window // steps.batch_size),
            by_source=by_source,
        )

    def _pace(self) -> Pace:
        if self.crowded not in self._paces:
            order, cluster = self._steps.order, self._steps.cluster
            ranks = len(cluster.node_ranks)
            lanes = (
                np.ceil(order.lanes_in_use * ranks / cluster.world_size).tolist() if order.shuffle else None
            )
            self._paces[self.crowded] = Pace.of(
                self._blend, self._readers * ranks, self._steps.batch_size, lanes, crowded=self.crowded
            )
        return self._paces[self.crowded]

    def _outlook(self, dealt: Dealt, epoch: int, start: int, stop: int) -> Outlook:
        """Return what the cache should know of the rows from one position of an epoch to another."""
        if not self._blend.caches:
            return Outlook(dealt.home)
        order, ranks, pace = self._steps.order, self._steps.cluster.world_size, self._pace()
        now, end = float(epoch * order.length + start), float(epoch * order.length + stop)
        # A block's times are those of its last row.
        blocks = dealt.block * len(self._blend.views) + dealt.source
        _, last, inverse = np.unique(blocks[::-1], return_index=True, return_inverse=True)
        until, again = order.forecast(epoch, dealt.position[::-1][last])
        # A block that another lane goes on with, or that the next span returns to, stays open for that span.
        until = np.where(again < 2 * end - now, np.maximum(until, end + 1), until)
        times = np.stack([until, np.maximum(until, again)], axis=1)[inverse[::-1]]
        # A forecast names a round of all lanes, and readers are some spans apart.
        clock = Clock(self._job, now, 2.0 * sum(order.lanes) + pace.depth * pace.span * self._readers * ranks)
        return Outlook(dealt.home, times, clock, end if pace.hurried else None, pace.room != "short")
