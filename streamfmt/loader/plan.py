"""Keeps a pass's readers supplied with spans, and knows which step is delivered next."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from streamfmt.datasets.job import SPANS_AHEAD, Job, Span
from streamfmt.loader.state import Place
from streamfmt.order.permutation import Ints
from streamfmt.order.steps import Steps


class Step(NamedTuple):
    """What the training process knows of a batch before it arrives."""

    after: Place
    last: bool
    padding: int
    sources: Ints  # of its rows that are not repeats


class Plan:
    """The steps of a pass from a place on, and with `endless` those of the later epochs too."""

    def __init__(self, job: Job, place: Place, *, endless: bool = False) -> None:
        self._job, self._steps = job, job.steps
        self._planned: deque[Step] = deque()
        self._at = self._place = place  # of the next step to deliver, and of the next to plan
        self._endless, self._first_epoch = endless, place.epoch
        self._spans: deque[int] = deque()  # the steps in each span that is not yet wholly delivered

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

    def next_span(self, step_seconds: float | None) -> Span | None:
        """Return another span, if the readers should have one now. `step_seconds` is the trainer's pace."""
        steps, (epoch, start) = self._steps, self._place
        if self._at.position == 0 and self._planned and self._at.epoch != self._first_epoch:
            return None  # a later epoch's first batch is waiting, and planning can follow it
        # Little is planned before the trainer's pace is known.
        if len(self._spans) >= SPANS_AHEAD - (step_seconds is None) or not (left := steps.count(start)):
            return None
        span = self._job.next_span(epoch, start, step_seconds)
        self._spans.append(len(span.sizes))
        afters = [*span.positions[1:].tolist(), steps.position(start, len(span.sizes))]
        ends = np.cumsum(span.sizes).tolist()
        for step, (after, size, end, padding) in enumerate(
            zip(afters, span.sizes.tolist(), ends, span.padding.tolist()), 1
        ):
            place = Place(epoch, steps.order.length if step == left else after)
            self._planned.append(Step(place, step == left, padding, span.sources[end - size : end - padding]))
        self._place = self._planned[-1].after
        if len(span.sizes) == left and self._endless:
            self._place = Place(epoch + 1, 0)
            self._job.restart()
        return span
