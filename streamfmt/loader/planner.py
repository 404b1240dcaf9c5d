"""Keeps a pass's readers supplied with spans, and knows which step is delivered next."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from streamfmt.datasets.pipeline.job import SPANS_AHEAD, Job, Span
from streamfmt.order.groups import GroupedSteps
from streamfmt.order.permutation import Ints
from streamfmt.order.steps import Place, Steps


class Step(NamedTuple):
    """What the training process knows of a batch before it arrives."""

    after: Place
    last: bool
    padding: int
    sources: Ints  # of its rows that are not repeats


class StepPlanner:
    """The steps of a pass from a place on, and with `endless` those of the later epochs too."""

    def __init__(self, job: Job, steps: Steps | GroupedSteps, place: Place, *, endless: bool = False) -> None:
        self._job, self._steps = job, steps
        self._planned: deque[Step] = deque()
        self._at = self._place = place  # of the next step to deliver, and of the next to plan
        self._endless, self._first_epoch = endless, place.epoch
        self._all_planned = not steps.left(place)
        self._spans: deque[int] = deque()  # the steps in each span that is not yet wholly delivered

    def deliver(self) -> Step:
        """Return the next step, which is being delivered."""
        self._spans[0] -= 1
        if not self._spans[0]:
            self._spans.popleft()
        step = self._planned.popleft()
        self._at = Place(step.after.epoch + 1, 0) if step.last else step.after
        return step

    def continues(self, steps: Steps | GroupedSteps, place: Place) -> bool:
        """Tell whether the next step to deliver is the one at that place."""
        alike = steps is self._steps or (
            steps.order is self._steps.order and steps.cluster == self._steps.cluster
        )
        return alike and place == self._at

    def next_span(self, step_seconds: float | None) -> Span | None:
        """Return another span, if the readers should have one now. `step_seconds` is the trainer's pace."""
        if self._at.position == 0 and self._planned and self._at.epoch != self._first_epoch:
            return None  # a later epoch's first batch is waiting, and planning can follow it
        # Little is planned before the trainer's pace is known.
        if self._all_planned or len(self._spans) >= SPANS_AHEAD - (step_seconds is None):
            return None
        epoch, left = self._place.epoch, self._steps.left(self._place)
        span, places = self._job.next_steps(self._place, step_seconds)
        self._spans.append(len(span.sizes))
        if len(span.sizes) == left:
            places[-1] = Place(epoch, self._steps.order.length)
        lasts = (np.arange(len(span.sizes)) == left - 1).tolist()
        starts = np.cumsum(span.sizes) - span.sizes
        real = map(slice, starts.tolist(), (starts + span.sizes - span.padding).tolist())
        self._planned.extend(
            map(Step, places, lasts, span.padding.tolist(), map(span.sources.__getitem__, real))
        )
        self._place = self._planned[-1].after
        if len(span.sizes) == left:
            self._place = Place(epoch + 1, 0)
            self._all_planned = not self._endless or not self._steps.left(self._place)
            self._job.restart()
        return span
