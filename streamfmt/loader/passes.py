"""A loader's progress through its epochs, and the iterator that advances it."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from streamfmt.errors import OutOfRangeError
from streamfmt.loader.feed_manager import FeedManager
from streamfmt.loader.stats import Stats
from streamfmt.options import check_int
from streamfmt.order.groups import GroupedSteps
from streamfmt.order.steps import Place, Steps
from streamfmt.order.timeline import Timeline


class _Jump(NamedTuple):
    """Tells a pass that is under way to continue somewhere else."""

    place: Place
    #: The value of `Progress.next` that the pass then counts as its own start, if any.
    start: Place | None


class Progress:
    """A loader's epoch and position.

    It is also the loader's `sampler`, because Lightning and many training loops call `sampler.set_epoch`.
    """

    def __init__(self) -> None:
        #: The place that `state_dict` reports.
        self.shown = Place(0, 0)
        #: Where the next pass begins. A peek, which is a pass that takes one batch, moves only `shown`.
        self.next = Place(0, 0)
        #: The place in the state that was loaded last.
        self.loaded = Place(0, 0)
        #: How many rows at the end of the latest batch are repeats.
        self.padding = 0
        #: Set by a load or a skip, and cleared when a pass asks for a batch.
        self.jump: _Jump | None = None
        #: The loaded state's timeline, which refuses places before a change of the mixture.
        self.timeline: Timeline | None = None

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch."""
        epoch = check_int("epoch", epoch)
        if epoch != self.next.epoch:
            if self.timeline is not None:
                self.timeline.check(epoch, 0)
            self.move(Place(epoch, 0))
        elif epoch != self.shown.epoch:
            self.move(self.next)

    def move(self, place: Place) -> None:
        """Make the next pass begin at `place`."""
        self.shown = self.next = place

    def load(self, place: Place) -> None:
        """Make the next batch the one at `place`, whichever pass asks for it."""
        self.move(place)
        self.jump, self.loaded = _Jump(place, place), place

    def skip(self, steps: Steps | GroupedSteps, count: int) -> None:
        """Pass over the next `count` steps. If they reach into a later epoch, a pass under way ends."""
        epoch, place = self.shown.epoch, _after(steps, self.shown, count)
        # After a peek the next pass begins before `shown`, and so do the steps that it passes over.
        self.next = _after(steps, self.next, count) if self.next.epoch == epoch else place
        self.shown = place
        if place.epoch == epoch:
            self.jump = _Jump(place, self.next)
        else:
            self.jump = _Jump(Place(epoch, steps.order.length), None)


def _after(steps: Steps | GroupedSteps, place: Place, count: int) -> Place:
    """Return the place that a state would show `count` steps later."""
    while count > (left := steps.left(place)):
        if not left and not place.position:
            raise OutOfRangeError(f"{count:,} steps cannot be skipped, because an epoch has none.")
        place, count = Place(place.epoch + 1, 0), count - left
        if isinstance(steps, Steps) and steps.count():  # then all epochs have the same number of steps
            epochs = (count - 1) // steps.count()
            place, count = Place(place.epoch + epochs, 0), count - epochs * steps.count()
    return steps.after(place, count)


class Pass:
    """One iteration over a loader. Nothing is decided before its first `next`.

    An error does not advance it, so another `next` tries the same step again. Until it has ended, it
    follows `load_state_dict` and `skip`.
    """

    def __init__(
        self,
        progress: Progress,
        feed_manager: FeedManager,
        stats: Stats,
        begin: Callable[[], Steps | GroupedSteps],
    ) -> None:
        self._progress, self._feed_manager, self._stats, self._begin = progress, feed_manager, stats, begin
        self._steps: Steps | GroupedSteps | None = None
        self._place = progress.next
        self._start: Place | None = None
        self._ended = False
        self._delivered = self._left = 0
        self._owner = object()  # the key of its feed; `self` would keep the pass from being collected
        # Unlike __del__, this also runs at exit, while the threads that it stops still can.
        weakref.finalize(self, feed_manager.release, self._owner)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        progress, began = self._progress, time.perf_counter()
        if self._steps is None:
            self._steps = self._begin()
            self._start = self._place = progress.shown = progress.next
            self._left, progress.padding = self._steps.left(self._place), 0
            progress.jump = None
            self._feed_manager.release_all()
        elif progress.jump is not None and not self._ended:
            self._steps = self._begin()
            self._place, self._start = progress.jump
            progress.jump = None
            self._left = self._steps.left(self._place)
        if not self._left:
            self._ended = True
            self._feed_manager.release(self._owner)
            self._advance_epoch()
            if progress.shown is self._place:
                progress.shown = progress.next
            raise StopIteration
        batch, step = self._feed_manager.next(self._owner, self._steps, self._place)
        self._place = progress.shown = step.after
        progress.padding = step.padding
        self._delivered += 1
        self._left -= 1
        # A pass that takes only one batch is a peek, and leaves the epoch for the next pass.
        if self._delivered >= 2 or not self._left:
            self._advance_epoch()
        # Trainers that know the length never ask for the batch after the last.
        if not self._left:
            self._feed_manager.release(self._owner, finished=True)
        self._stats.count_step(step, time.perf_counter() - began)
        return batch

    def close(self) -> None:
        """Stop reading ahead for this pass."""
        self._feed_manager.release(self._owner)

    def _advance_epoch(self) -> None:
        """Make the next pass begin the following epoch, unless another start has been chosen meanwhile."""
        # Compared by identity, so that a later choice holds even if it equals this pass's start.
        if self._progress.next is self._start:
            self._progress.next = Place(self._place.epoch + 1, 0)
