"""A mixture's weights, epoch size and run length, checked: which source is at each position."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from streamfmt.errors import OptionError
from streamfmt.lazy import cached_property
from streamfmt.order.epochs import epoch_length
from streamfmt.order.interleave import Share
from streamfmt.order.permutation import Ints
from streamfmt.order.runs import Runs, RunsThenTails
from streamfmt.order.weights import Schedule, Weights, lowest_terms, parse_count, parse_schedule


class Recipe:
    """How sources of the given lengths are mixed. `names` serve only to word errors.

    `weights` is None (by length), a number for each source, or a schedule of these by samples since the
    start of training.

    >>> Recipe([10, 10_000], [0.01, 0.99], epoch_size=500).counts(500)
    [5, 495]
    """

    def __init__(
        self,
        lengths: Sequence[int],
        weights: Any = None,
        epoch_size: int | str | None = None,
        run_length: int = 1,
        names: Sequence[object] | None = None,
    ) -> None:
        self.lengths = [int(length) for length in lengths]
        if not self.lengths:
            raise OptionError("A mixture has no sources. Give one dataset or more.")
        labels = [f"source {name!r}" for name in (range(len(lengths)) if names is None else names)]
        self.run_length = parse_count("run_length", run_length, 1)
        self._schedule = parse_schedule(weights, self.lengths, labels)
        by_rule = weights is None and epoch_size in ("first_exhausted", "all_exhausted")
        self.length = epoch_length(
            None if by_rule else epoch_size, self._schedule, self.lengths, self.run_length
        )
        self.epoch_size, self.has_schedule = epoch_size, len(self._schedule) > 1
        #: Whether no weights were given, and so an epoch holds each sample once.
        self.each_once = weights is None and self.length == sum(self.lengths)
        self._tails = self.each_once and any(length % self.run_length for length in self.lengths)
        self._runs = (
            RunsThenTails(self.lengths, self.run_length)
            if self._tails
            else Runs(self._schedule, self.run_length, max(self.length, 1))
        )

    @classmethod
    def described(cls, lengths: Sequence[int], saved: Mapping[str, Any], *, each_once: bool) -> Recipe:
        """Return the recipe whose `describe()` gave `saved`. That does not record `each_once`."""
        weights = None if each_once or saved["tails"] else _as_given(saved["weights"], lengths)
        return cls(lengths, weights, saved["epoch_size"] or None, saved["run_length"])

    def starting_at(self, trained: int, length: int) -> Recipe:
        """Return a recipe with epochs of `length`, whose schedule is this one's after `trained` samples."""
        if not length:
            return Recipe([0] * len(self.lengths))
        if length == self.length and not self.has_schedule:
            return self
        phases = [(max(start - trained, 0), weights) for start, weights in self._schedule]
        return Recipe(self.lengths, _as_given(phases, self.lengths), length, self.run_length)

    @cached_property
    def covers_all(self) -> bool:
        """Whether there is no schedule, and one epoch shows every sample of every source that has weight."""
        sources = zip(self.counts(self.length), self.lengths, self._schedule[0][1])
        return not self.has_schedule and all(count >= size or not weight for count, size, weight in sources)

    def shares(self, position: int = 0) -> list[Fraction]:
        """Return the sources' shares at a position, counted since the start of training."""
        return list(_normalise(tuple(self._runs.weights_at(*divmod(position, max(self.length, 1))))))

    def largest_shares(self) -> list[Fraction]:
        """Return each source's largest share anywhere in the schedule."""
        return [max(shares) for shares in zip(*(_normalise(tuple(weights)) for _, weights in self._schedule))]

    def counts(self, position: int) -> list[int]:
        """Return the samples of each source among the first `position` of shuffled training."""
        if not self.length:
            return [0] * len(self.lengths)
        epoch, position = divmod(position, self.length)
        return [int(count) for count in self._runs.counts(epoch, np.array([position]))[:, 0]]

    def draws(self, epoch: int, positions: Ints) -> Iterator[Share]:
        """Yield the sources of an epoch's positions, each with its draws since the start of training."""
        return self._runs.shares(epoch, positions)

    def unshuffled(self, positions: ArrayLike) -> tuple[Ints, Ints]:
        """Return the source and the index of the samples at some positions of the unshuffled epoch."""
        wanted = np.asarray(positions, np.int64).ravel()
        sources, indices = np.empty_like(wanted), np.empty_like(wanted)
        for source, rows, draws in self.draws(0, wanted):
            sources[rows], indices[rows] = source, draws % self.lengths[source]
        return sources, indices

    def describe(self) -> dict[str, Any]:
        """Return what fixes the sources' order, as JSON holds it."""
        return {
            "weights": [[start, list(weights)] for start, weights in self._schedule],
            "epoch_size": self.length,
            "run_length": self.run_length,
            "tails": self._tails,
        }

    def describe_mismatch(
        self, saved: Mapping[str, Any], epoch: int, position: int, trained: int | None
    ) -> str | None:
        """Return how a saved `describe()` differs from this recipe before a saved position, if it does."""
        try:
            length, run_length, tails = int(saved["epoch_size"]), saved["run_length"], saved["tails"]
            schedule = [(int(start), tuple(weights)) for start, weights in saved["weights"]]
        except (KeyError, TypeError, ValueError):
            return f"The state does not describe a mixture: it has {saved!r}."
        done = epoch * length + position if trained is None else trained
        if not done:
            return None
        if run_length != self.run_length:
            return (
                f"The state has run_length={run_length}, but this mixture has run_length={self.run_length}."
            )
        if tails != self._tails:
            return (
                f"With run_length={run_length}, a mixture without weights has an order of its own. The state "
                f"was saved {'without' if tails else 'with'} weights, and this mixture has "
                f"{'weights or another epoch_size' if tails else 'none'}. Resume with the saved settings."
            )
        before = [phase for phase in schedule if phase[0] < done]
        if before != [phase for phase in self._schedule if phase[0] < done]:
            ahead = [(start, weights) for start, weights in self._schedule if start > done]
            now = [weights for start, weights in self._schedule if start <= done][-1]
            return (
                f"The state was saved after {done} samples with weights={_show(schedule)}, but this mixture "
                f"has weights={_show(self._schedule)}. To change the weights from there on, give the "
                f"schedule weights={_show([*before, (done, now), *ahead])}."
            )
        if length != self.length and (epoch or position > self.length):
            return (
                f"The state was saved at sample {position} of epoch {epoch} with epochs of {length} samples, "
                f"but this mixture's have {self.length}. Give epoch_size={length}."
            )
        return None


def _as_given(schedule: Schedule, lengths: Sequence[int]) -> dict[int, Weights | None]:
    """Return the schedule that parses to these phases. Weights by length must not be rounded."""
    by_length = lowest_terms(lengths)
    return {start: None if tuple(weights) == by_length else weights for start, weights in schedule}


@functools.lru_cache(maxsize=8)  # a forecast asks once for each source, and there may be thousands
def _normalise(weights: tuple[int, ...]) -> tuple[Fraction, ...]:
    return tuple(map(Fraction, weights, itertools.repeat(sum(weights) or 1)))


def _show(schedule: Schedule) -> str:
    phases = {start: list(weights) for start, weights in schedule}
    return str(phases[0] if list(phases) == [0] else phases)
