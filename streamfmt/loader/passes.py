"""Where a loader stands, and the passes that move it on."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, Self

from streamfmt.loader.feeds import Feed
from streamfmt.loader.state import Place
from streamfmt.loader.stats import Stats
from streamfmt.loader.supply import Supply
from streamfmt.options import check_int
from streamfmt.order.steps import Steps


class Progress:
    """A loader's place. It is also its `sampler`, on which Lightning and many loops call `set_epoch`."""

    def __init__(self) -> None:
        #: What a saved state says.
        self.shown = Place(0, 0)
        #: Where the next pass begins. A peek moves only `shown`.
        self.next = Place(0, 0)
        #: How many rows at the end of the latest batch are repeats.
        self.padding = 0
        #: Counts the user's own choices of `next`, which a pass that is under way must not undo.
        self.choices = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch."""
        epoch = check_int("epoch", epoch)
        if epoch != self.next.epoch:
            self.move(Place(epoch, 0))
        elif epoch != self.shown.epoch:
            self.move(self.next)

    def move(self, place: Place) -> None:
        """Make the next pass begin at `place`."""
        self.shown = self.next = place
        self.choices += 1


class Pass:
    """One iteration over a loader. Nothing is decided before its first `next`.

    After an error it stands where it stood, so another `next` tries the same step again.
    """

    def __init__(self, progress: Progress, supply: Supply, stats: Stats, begin: Callable[[], Steps]) -> None:
        self._progress, self._supply, self._stats, self._begin = progress, supply, stats, begin
        self._steps: Steps | None = None
        self._feed: Feed | None = None
        self._place, self._choices = progress.next, progress.choices
        self._delivered = self._left = 0
        self._ended = False

    def __iter__(self) -> Self:
        return self

    def __del__(self) -> None:
        self.close()

    def __next__(self) -> Any:
        progress, began = self._progress, time.perf_counter()
        if self._steps is None:
            self._steps = self._begin()
            self._place, self._choices = progress.next, progress.choices
            self._left = self._steps.count(self._place.position)
            progress.shown, progress.padding = self._place, 0
        if not self._left:
            if not self._ended:
                self._ended = True
                self._use_up_epoch()
                progress.shown = progress.next
            raise StopIteration
        try:
            self._feed = self._supply.feed(self._steps, self._place)
            batch, step = self._feed.next()
        except BaseException:
            self._supply.close()
            raise
        self._place = progress.shown = step.after
        progress.padding = step.padding
        self._delivered, self._left = self._delivered + 1, self._left - 1
        if self._delivered == 2 or not self._left:
            self._use_up_epoch()
        # Trainers that know the length never ask for the batch after the last.
        if not self._left:
            self.close()
        self._stats.count_step(step, time.perf_counter() - began)
        return batch

    def close(self) -> None:
        """Stop reading ahead for this pass."""
        feed, self._feed = self._feed, None
        if feed is not None:
            self._supply.rest(feed, finished=not self._left)

    def _use_up_epoch(self) -> None:
        if self._progress.choices == self._choices:
            self._progress.next = Place(self._place.epoch + 1, 0)
