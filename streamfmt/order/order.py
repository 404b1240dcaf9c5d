"""The sample at each position of each epoch, for one dataset or a mixture."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamfmt.errors import OptionError, StateError
from streamfmt.order.lanes import MAX_LANES, Layout, ShuffledPasses, StoredPasses
from streamfmt.order.permutation import STRIDE, Ints, derive, subkeys
from streamfmt.order.recipe import Recipe
from streamfmt.order.timeline import Change, Timeline
from streamfmt.order.weights import MAX_POSITION

ORDER_VERSION = 1

_MIN_LANES = 8
# Sources whose open blocks each cost several lanes share this many, unless `shuffle_blocks` is more.
_USUAL_LANES = 256

Floats = NDArray[np.float64]


class Located(NamedTuple):
    """The samples at some positions."""

    source: Ints
    index: Ints  # type: ignore[assignment]
    block: Ints
    lane: Ints


class Order:
    """The order of a dataset's samples, or with a `recipe` of several datasets', in every epoch.

    `lanes` takes back the `.lanes` of a saved state: a source must keep its number of lanes once it has
    been read, whatever its weight becomes. A 0 stands for a source that has never had weight. With a
    `change`, the order goes on from where other mixtures have left the sources, and has no earlier positions.
    `costs` says for each source how many lanes one of its open blocks counts as.

    >>> order = Order([Layout(np.array([3, 2]))], shuffle=False, seed=0, shuffle_blocks=256)
    >>> order.locate(0, np.arange(5)).block.tolist()
    [0, 0, 0, 1, 1]
    """

    def __init__(
        self,
        layouts: Sequence[Layout],
        recipe: Recipe | None = None,
        *,
        shuffle: bool,
        seed: int,
        shuffle_blocks: int,
        lanes: Sequence[int] | None = None,
        change: Change | None = None,
        costs: Sequence[int] = (),
    ) -> None:
        self.layouts, self.recipe, self.shuffle, self._seed = list(layouts), recipe, shuffle, seed
        self.length = layouts[0].length if recipe is None else recipe.length
        self.timeline = Timeline(recipe or Recipe([self.length]), shuffle, change)
        most = min(shuffle_blocks, MAX_LANES)
        self.costs = list(costs) or [1] * len(layouts)
        caps = (max(1, cap // cost) for cap, cost in zip(_lanes(recipe, max(most, _USUAL_LANES)), self.costs))
        self.lanes = list(map(min, _lanes(recipe, most), caps))
        if lanes is not None:
            self.lanes = [saved or new for saved, new in zip(_check_lanes(lanes, len(layouts)), self.lanes)]
        #: For each source: the sample of each of its draws.
        self.passes = [
            passes_of(layout, count if shuffle else 0, seed, number)
            for number, layout, count in zip(self.timeline.numbers, layouts, self.lanes)
        ]
        # A source has no more lanes than samples.
        self.lanes_in_use = np.array([passes.count for passes in self.passes])

    def locate(self, epoch: int, positions: Ints) -> Located:
        """Return the samples at some positions of an epoch."""
        found = Located(*(np.empty_like(positions) for _ in Located._fields))
        for source, rows, draws in self._draws(epoch, positions):
            passes = self.passes[source]
            lanes = passes.lanes_of(draws)
            found.source[rows], found.lane[rows] = source, lanes
            found.index[rows], found.block[rows] = passes.locate(draws, lanes)
        return found

    def indices_of(self, source: int, draws: Ints) -> Ints:
        """Return the samples of some of a source's draws."""
        passes = self.passes[source]
        return passes.locate(draws, passes.lanes_of(draws))[0]

    def bearings(self, epoch: int, positions: Ints) -> NDArray[np.uint16]:
        """Return a random point within each sample's lane, on an axis over which every source spreads its
        lanes.

        Sorting a step by these points gives each node the samples of neighbouring lanes.
        """
        key, points = derive("bearings", self._seed, epoch), np.empty(len(positions), np.uint16)
        for source, rows, draws in self._draws(epoch, positions):
            passes = self.passes[source]
            within = (subkeys(key, positions[rows]) >> np.uint64(48)).view(np.int64)
            points[rows] = ((passes.lanes_of(draws) << 16) + within) // passes.count
        return points

    def forecast(self, epoch: int, positions: ArrayLike) -> tuple[Floats, Floats]:
        """Return when the visit to each position's block ends, and about when the block is next visited.

        Both are on the clock `epoch * length + position`, and are only hints for a cache.
        """
        wanted = np.asarray(positions, np.int64)
        now = wanted + float(epoch * self.length)
        until, again = np.empty_like(now), np.empty_like(now)
        for source, rows, draws in self._draws(epoch, wanted):
            ends, returns = self.passes[source].forecast(draws)
            positions_per_draw = self._positions_per_draw(source, epoch, int(wanted[rows][0]))
            until[rows], again[rows] = (
                now[rows] + ends * positions_per_draw,
                now[rows] + returns * positions_per_draw,
            )
            if not self.shuffle:  # every epoch starts the source anew
                restart = float((epoch + 1) * self.length)
                first = (draws % self.layouts[source].length + returns) - self.layouts[source].length
                until[rows] = np.minimum(until[rows], restart)
                again[rows] = np.where(
                    again[rows] < restart, again[rows], restart + first * positions_per_draw
                )
        return until, np.maximum(until, again)

    def describe_mismatch(
        self, saved: Mapping[str, Any] | None, epoch: int, position: int, trained: int | None = None
    ) -> str | None:
        """Return why a state saved with that `Recipe.describe()` cannot go on in this order, if it cannot.

        Weights may differ from the saved position on, and so may the epoch size in the first epoch.
        `trained` is the samples since the start of training, if epochs have had other lengths.
        """
        if self.recipe is not None and saved is not None:
            return self.recipe.describe_mismatch(saved, epoch, position, trained)
        if self.recipe is None and saved is None:
            return None
        kinds = ("one dataset", "a mixture") if saved is None else ("a mixture", "one dataset")
        return "The state was saved from {}, but this loader reads {}.".format(*kinds)

    def _positions_per_draw(self, source: int, epoch: int, position: int) -> float:
        """Return how many positions go by, on average, between two draws of a source that is being read."""
        if self.recipe is None:
            return 1.0
        return float(1 / self.timeline.shares(epoch, position)[source])

    def _draws(self, epoch: int, positions: Ints) -> Iterator[tuple[int, slice | Ints, Ints]]:
        """Yield (source, rows, draws) for some positions, in parts that fit the processor's cache."""
        if not len(positions):
            return
        shuffled_epoch = epoch if self.shuffle else 0  # without a shuffle, all epochs are the same
        if not 0 <= shuffled_epoch < MAX_POSITION // self.length:
            raise OptionError(
                f"Epoch {epoch} is not allowed. With {self.length} samples in an epoch, give one from 0 to "
                f"{MAX_POSITION // self.length - 1}."
            )
        stride = STRIDE * len(self.layouts)
        for start in range(0, len(positions), stride):
            part = slice(start, start + stride)
            if self.recipe is None:
                yield 0, part, positions[part] + shuffled_epoch * self.length
                continue
            for source, rows, draws in self.timeline.draws(epoch, positions[part]):
                for first in range(0, len(rows), STRIDE):
                    yield source, rows[first : first + STRIDE] + start, draws[first : first + STRIDE]


def passes_of(layout: Layout, lanes: int, seed: int, number: int) -> ShuffledPasses | StoredPasses:
    """Return the passes of the source with this number. Without lanes they are in stored order."""
    if lanes and layout.length:
        return ShuffledPasses(layout, lanes, derive("source", seed, number))
    return StoredPasses(layout)


def _lanes(recipe: Recipe | None, most: int) -> list[int]:
    """Return each source's number of lanes, out of about `most` in all."""
    return [most] if recipe is None else [_lanes_for(share, most) for share in recipe.largest_shares()]


def _lanes_for(share: Fraction, most: int) -> int:
    """Return the power of two that is nearest by ratio to a source's share of the lanes.

    Powers of two make the lanes of different sources line up.
    """
    if not share:
        return 0
    lanes = _MIN_LANES
    while 2 * lanes**2 < (share * most) ** 2:
        lanes *= 2
    return min(lanes, most)


def _check_lanes(lanes: Sequence[int], sources: int) -> Sequence[int]:
    listed = isinstance(lanes, list | tuple) and len(lanes) == sources
    if not listed or not all(type(count) is int and 0 <= count <= MAX_LANES for count in lanes):
        raise StateError(
            f"The state has lanes={lanes!r}, which is not a number of lanes for each of {sources} sources. "
            "Load the state as state_dict() returned it."
        )
    return lanes
