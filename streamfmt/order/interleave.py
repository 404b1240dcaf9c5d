"""Which source fills each slot of an endless sequence, so that every prefix keeps the sources' shares.

The sources are the leaves of a balanced binary tree, and each fork deals its slots between its two sides.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt.order.permutation import Ints, derive, subkeys
from streamfmt.order.weights import Schedule, Weights


class Share(NamedTuple):
    """One source's part of some slots."""

    source: int
    rows: Ints  # which of the slots it fills
    draws: Ints  # for each, how many slots it has filled before


class Interleaving:
    """The slots of a schedule of weights, whose keys count slots."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._starts = [start for start, _ in schedule]
        self._phases: dict[int, _Phase] = {}

    def weights_at(self, slot: int) -> Weights:
        """Return the weights that hold at a slot."""
        return self._schedule[bisect.bisect_right(self._starts, slot) - 1][1]

    def counts(self, slots: Ints) -> Ints:
        """Return how many slots each source fills before each of `slots`: shape (sources, slots)."""
        counts = np.empty((len(self._schedule[0][1]), len(slots)), np.int64)
        for phase, rows in self._by_phase(slots):
            counts[:, rows] = phase.counts(slots[rows])
        return counts

    def shares(self, slots: Ints) -> Iterator[Share]:
        """Yield the sources that fill `slots`; one may come once for each phase."""
        for phase, rows in self._by_phase(slots):
            yield from phase.shares(slots[rows], rows)

    def _by_phase(self, slots: Ints) -> Iterator[tuple[_Phase, Ints]]:
        if not len(slots):
            return
        first, last = (bisect.bisect_right(self._starts, slot) - 1 for slot in (slots.min(), slots.max()))
        if first == last:
            yield self._phase(first), np.arange(len(slots))
            return
        numbers = np.searchsorted(self._starts, slots, "right") - 1
        for number in np.unique(numbers).tolist():
            yield self._phase(number), np.flatnonzero(numbers == number)

    def _phase(self, number: int) -> _Phase:
        for new in range(len(self._phases), number + 1):
            self._phases[new] = _Phase(*self._schedule[new], self._phases.get(new - 1))
        return self._phases[number]


class _Phase:
    """The tree for one set of weights. It first makes up for any draws that earlier phases still owe."""

    def __init__(self, start: int, weights: Weights, previous: _Phase | None) -> None:
        self._start, self._weights = start, weights
        self._sums = [0, *itertools.accumulate(weights)]
        self._filled: Ints = np.zeros(len(weights), np.int64)
        self._due = [Fraction(0)] * len(weights)
        if previous is not None:
            self._filled = previous.counts(np.array([start]))[:, 0]
            each = Fraction(start - previous._start, previous._sums[-1])
            self._due = [due + each * weight for due, weight in zip(previous._due, previous._weights)]
        debts = (due - filled for due, filled in zip(self._due, self._filled.tolist()))
        self._root = self._build_tree(0, len(weights), [Fraction(0), *itertools.accumulate(debts)])

    def counts(self, slots: Ints) -> Ints:
        counts = np.repeat(self._filled[:, None], len(slots), axis=1)
        pending = [(self._root, slots - self._start)]
        while pending:
            node, before = pending.pop()
            if isinstance(node, int):
                counts[node] += before
            else:
                _, light = node.split(before)
                pending += [(node.light, light), (node.heavy, before - light)]
        return counts

    def shares(self, slots: Ints, rows: Ints) -> Iterator[Share]:
        pending = [(self._root, slots - self._start, rows)]
        while pending:
            node, before, rows = pending.pop()
            if isinstance(node, int):
                yield Share(node, rows, before + self._filled[node])
                continue
            is_light, light = node.split(before)
            for side, taken, earlier in (
                (node.light, np.flatnonzero(is_light), light),
                (node.heavy, np.flatnonzero(~is_light), before - light),
            ):
                if len(taken):
                    pending.append((side, earlier[taken], rows[taken]))

    def _build_tree(self, low: int, high: int, debts: list[Fraction]) -> _Fork | int:
        """Return the tree of sources `low` to `high`. `debts` are running sums, like `_sums`."""
        if high - low == 1:
            return low
        middle = (low + high) // 2
        sums = self._sums
        light, heavy = sorted([(low, middle), (middle, high)], key=lambda side: sums[side[1]] - sums[side[0]])
        weight = sums[light[1]] - sums[light[0]]
        if not weight:
            return self._build_tree(*heavy, debts)
        share = Fraction(weight, sums[high] - sums[low])
        debt = debts[light[1]] - debts[light[0]] - share * (debts[high] - debts[low])
        return _Fork(
            self._build_tree(*light, debts),
            self._build_tree(*heavy, debts),
            share.numerator,
            share.denominator,
            math.floor(debt * share.denominator),
            derive("fork", self._start, low, high),
        )


class _Fork(NamedTuple):
    """A node of the tree, which gives its lighter side `weight` of every `total` slots.

    It cuts the slots into equal stretches, and picks one at random from each.
    """

    light: _Fork | int
    heavy: _Fork | int
    weight: int
    total: int
    debt: int  # what the light side is owed at the start, in units of 1 / total
    key: int

    def split(self, slots: Ints) -> tuple[NDArray[np.bool_], Ints]:
        """Return whether the light side fills each slot, and how many it fills before each."""
        first, last = int(slots.min()), int(slots.max())
        if last - first > 4 * len(slots):
            stretches = np.clip(_scale(slots, self.weight, self.debt, self.total), 0, slots)
            here, beyond = self._picks(stretches + np.arange(3)[:, None])
            return (here == slots) | (beyond == slots), stretches + (here < slots)
        # Slots that lie close together are served faster from a table of all the picks among them.
        low, high = (min(max((n * self.weight + self.debt) // self.total, 0), n) for n in (first, last))
        picks = self._picks(np.arange(low, high + 3)) - first
        begin, end = np.searchsorted(picks, [0, last - first + 1])
        table = np.zeros(last - first + 1, bool)
        table[picks[begin:end]] = True
        offsets = slots - first
        is_light = table[offsets]
        return is_light, np.cumsum(table)[offsets] - is_light + (low + begin)

    def _picks(self, stretches: Ints) -> Ints:
        """Return the slot picked in each stretch but the last. Stretches count up by 1 along axis 0."""
        noise = (subkeys(self.key, stretches) >> np.uint64(1)).view(np.int64)
        choices = noise // self.weight
        # A slot that straddles two stretches joins one of them by chance, in proportion.
        edges = _scale(stretches, self.total, noise - choices * self.weight - self.debt, self.weight)
        picks = edges[:-1] + choices[:-1] % (edges[1:] - edges[:-1])
        return np.maximum(picks, stretches[:-1])  # what is overdue takes the first slots


def _scale(values: Ints, times: int, plus: Ints | int, over: int) -> Ints:
    """Return (values * times + plus) // over exactly, even where the product passes 64 bits."""
    if int(values.max()) * times < 2**62:
        return (values * times + plus) // over
    # Both products wrap around, but their difference is small and so comes out right.
    guess: Ints = (values * (times / over)).astype(np.int64)
    guess += (values * times - guess * over + plus) // over
    return guess
