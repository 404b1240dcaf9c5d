"""Plans a pass's steps a few spans ahead of the trainer, and tracks which step is delivered next."""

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

    after: Place  # the loader's place once the batch is delivered
    last: bool  # whether it ends its epoch
    padding: int  # how many rows at its end are repeats
    sources: Ints  # the source of each row that is not a repeat


class StepPlanner:
    """The steps of a pass from a place on, and with `endless` those of the later epochs too."""

    def __init__(self, job: Job, steps: Steps | GroupedSteps, place: Place, *, endless: bool = False) -> None:
        self._job, self._steps = job, steps
        self._planned: deque[Step] = deque()
        self._next_to_deliver = self._next_to_plan = place
        self._endless, self._first_epoch = endless, place.epoch
        self._all_planned = not steps.left(place)
        self._undelivered: deque[int] = deque()  # how many steps are left of each planned span

    def deliver(self) -> Step:
        """Count the next step as delivered, and return it."""
        self._undelivered[0] -= 1
        if not self._undelivered[0]:
            self._undelivered.popleft()
        step = self._planned.popleft()
        self._next_to_deliver = Place(step.after.epoch + 1, 0) if step.last else step.after
        return step

    def continues(self, steps: Steps | GroupedSteps, place: Place) -> bool:
        """Tell whether the next step to deliver is the one at that place."""
        same_steps = steps is self._steps or (
            steps.order is self._steps.order and steps.cluster == self._steps.cluster
        )
        return same_steps and place == self._next_to_deliver

    def next_span(self, step_seconds: float | None) -> Span | None:
        """Return another span, if the readers should have one now.

        `step_seconds` is the time that the trainer takes for a step, or None if that is not yet known.
        """
        upcoming = self._next_to_deliver
        if upcoming.position == 0 and self._planned and upcoming.epoch != self._first_epoch:
            return None  # a later epoch's first batch is already planned, so deliver it before planning more
        # Plan one span less until the trainer's speed is known.
        max_spans = SPANS_AHEAD - 1 if step_seconds is None else SPANS_AHEAD
        if self._all_planned or len(self._undelivered) >= max_spans:
            return None
        epoch, left = self._next_to_plan.epoch, self._steps.left(self._next_to_plan)
        span, places = self._job.next_steps(self._next_to_plan, step_seconds)
        self._undelivered.append(len(span.sizes))
        ends_epoch = len(span.sizes) == left
        if ends_epoch:
            places[-1] = Place(epoch, self._steps.order.length)
        is_last = (np.arange(len(span.sizes)) == left - 1).tolist()
        starts = np.cumsum(span.sizes) - span.sizes
        stops = starts + span.sizes - span.padding
        sources = [span.sources[start:stop] for start, stop in zip(starts.tolist(), stops.tolist())]
        self._planned.extend(map(Step, places, is_last, span.padding.tolist(), sources))
        self._next_to_plan = self._planned[-1].after
        if ends_epoch:
            self._next_to_plan = Place(epoch + 1, 0)
            self._all_planned = not self._endless or not self._steps.left(self._next_to_plan)
            self._job.restart()
        return span
