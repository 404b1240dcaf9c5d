"""A mixture's draws through all epochs: from the start of training, or from its last change."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from streamfmt.errors import OutOfRangeError
from streamfmt.order.interleave import Share
from streamfmt.order.permutation import Ints
from streamfmt.order.recipe import Recipe


class SourceProgress(NamedTuple):
    """How far one source has been read."""

    #: With the seed and the lanes, it fixes the source's shuffle.
    number: int
    draws: int = 0
    #: How many of the draws were made in the present epoch.
    in_epoch: int = 0

    def left(self, length: int) -> int:
        """Return the draws left in its pass. If a pass ended in this epoch, the next has not begun."""
        if remaining := -self.draws % max(length, 1):
            return remaining
        return 0 if self.in_epoch else length


class Change(NamedTuple):
    """Where another mixture took over, and how far each of its sources had been read by then."""

    epoch: int
    position: int
    #: The samples since the start of training. Earlier epochs may have had other lengths.
    trained: int
    #: Whether the rest of the epoch is what is left of each source's pass, and does not follow weights.
    by_passes: bool
    sources: Sequence[SourceProgress]
    #: What a state keeps of sources that may return. It has no effect on this order.
    dropped: Sequence[Any] = ()
    #: The same sources' order before the change, if some samples of it still wait for their group's step.
    earlier: Timeline | None = None

    @classmethod
    def to(
        cls, recipe: Recipe, epoch: int, position: int, trained: int, sources: Sequence[SourceProgress]
    ) -> Change:
        """Return the change to a new recipe at a place.

        The position is moved if need be, so that the rest of the epoch has room for exactly what is left of
        it.
        """
        if recipe.each_once:
            position = recipe.length - sum(map(SourceProgress.left, sources, recipe.lengths))
        return cls(epoch, min(position, recipe.length), trained, recipe.each_once, sources)


class _Stage(NamedTuple):
    """Some epochs that one interleaving covers: the place of its first slot, and the draws before it."""

    recipe: Recipe
    epoch: int
    position: int
    draws: Sequence[int]


class Timeline:
    """Which source, and which of its draws, is at each position of each epoch.

    After a change, the rest of its epoch and the later epochs each have an interleaving of their own.
    """

    def __init__(self, recipe: Recipe, shuffle: bool, change: Change | None = None) -> None:
        self.recipe, self.change, self._shuffle = recipe, change, shuffle
        count = len(recipe.lengths)
        self.numbers = list(range(count)) if change is None else [source.number for source in change.sources]
        self._rest = self._later = _Stage(recipe, 0, 0, [0] * count)
        if change is None:
            return
        size = recipe.length - change.position
        if change.by_passes:
            left = list(map(SourceProgress.left, change.sources, recipe.lengths))
            rest = Recipe(left, run_length=recipe.run_length)
        else:
            rest = recipe.starting_at(change.trained if shuffle else change.position, size)
        self._rest = _Stage(rest, change.epoch, change.position, [source.draws for source in change.sources])
        if shuffle:
            later = recipe.starting_at(change.trained + size, recipe.length)
            self._later = _Stage(later, change.epoch + 1, 0, self.counts(change.epoch, recipe.length))

    def start(self, epoch: int) -> int:
        """Return an epoch's first position that is known: 0, or that of a change."""
        if not self.change or epoch != self.change.epoch:
            return 0
        return self.change.earlier.start(epoch) if self.change.earlier else self.change.position

    def check(self, epoch: int, position: int) -> None:
        """Refuse a place before the first that is known."""
        if self.change and (epoch, position) < (self.change.epoch, self.start(self.change.epoch)):
            raise OutOfRangeError(
                f"Position {position} of epoch {epoch} lies before the mixture was changed, at position "
                f"{self.change.position} of epoch {self.change.epoch}, and the order up to there is not "
                "kept. To go back, load an earlier state into a loader of the mixture of that time."
            )

    def draws(self, epoch: int, positions: Ints) -> Iterator[Share]:
        """Yield the sources of an epoch's positions, each with its draws."""
        if self.change is None:
            yield from self.recipe.draws(epoch if self._shuffle else 0, positions)
            return
        todo = np.arange(len(positions))
        while len(todo):  # from the latest stage back
            stage, stage_epoch = self._stage(epoch, int(positions[todo].max()))
            within = positions[todo] >= stage.position
            in_stage, todo = todo[within], todo[~within]
            for source, rows, draws in stage.recipe.draws(stage_epoch, positions[in_stage] - stage.position):
                yield Share(source, in_stage[rows], draws + stage.draws[source])

    def counts(self, epoch: int, position: int) -> list[int]:
        """Return each source's draws before a position. Unshuffled, they start anew with each epoch."""
        stage, stage_epoch = self._stage(epoch, position)
        counts = stage.recipe.counts(stage_epoch * stage.recipe.length + position - stage.position)
        return [before + count for before, count in zip(stage.draws, counts)]

    def shares(self, epoch: int, position: int) -> list[Fraction]:
        """Return the sources' shares at a position."""
        stage, stage_epoch = self._stage(epoch, position)
        return stage.recipe.shares(stage_epoch * stage.recipe.length + position - stage.position)

    def progress(self, epoch: int, position: int) -> list[SourceProgress]:
        """Return how far each source has been read before a position."""
        if self.change and epoch == self.change.epoch:
            earlier = [source.draws - source.in_epoch for source in self.change.sources]
        else:
            earlier = self.counts(epoch, 0)
        counts = zip(self.numbers, self.counts(epoch, position), earlier)
        return [SourceProgress(number, draws, draws - before) for number, draws, before in counts]

    def _stage(self, epoch: int, position: int) -> tuple[_Stage, int]:
        """Return the stage of a place, and which of its own epochs that lies in."""
        self.check(epoch, position)
        if (
            self.change
            and self.change.earlier
            and (epoch, position) < (self.change.epoch, self.change.position)
        ):
            return self.change.earlier._stage(epoch, position)
        stage = self._rest if self.change and epoch == self.change.epoch else self._later
        return stage, epoch - stage.epoch if self._shuffle else 0
