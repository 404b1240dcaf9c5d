"""Steps that each take their samples from one group's queue, as in section 8 of spec/order.md."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import StateError
from streamfmt.order.order import Order
from streamfmt.order.permutation import Ints, ranges
from streamfmt.order.steps import Cluster, Place, RankBatches, Remainder, Steps

# The order is scanned in parts that grow between these sizes, so that the first step comes quickly.
_MIN_POSITIONS, _MAX_POSITIONS = 1 << 12, 1 << 17

# Each doubling of length has five classes, about 15% apart. These are exact in binary.
_EDGES = np.array([37, 42, 48, 56]) / 64
_LOWEST_EXPONENT, _HIGHEST_EXPONENT = -1073, 1024
#: `length_classes` gives numbers below this.
LENGTH_CLASSES = 1 + 5 * (_HIGHEST_EXPONENT - _LOWEST_EXPONENT + 1)


def length_classes(lengths: NDArray[Any]) -> Ints:
    """Return the class of each length. Classes rise with length, and 0 has the first to itself."""
    fractions, exponents = np.frexp(lengths.astype(np.float64))
    return np.where(
        lengths > 0, 1 + 5 * (exponents - _LOWEST_EXPONENT) + _EDGES.searchsorted(fractions, "right"), 0
    )


class Groups:
    """The group of each sample of each source, and the size of each group's batches."""

    def __init__(
        self, codes: Sequence[NDArray[np.integer]], batch_sizes: Ints, *, are_sources: bool = False
    ) -> None:
        """`are_sources` says that each group holds samples of only one source."""
        self.codes, self.batch_sizes, self.are_sources = codes, batch_sizes, are_sources
        #: [sources, groups]: the number of samples.
        self.sizes = np.array([self._count(source_codes) for source_codes in codes])
        self._totals: dict[tuple[Order, int], Ints] = {}

    def at(self, order: Order, epoch: int, positions: Ints) -> NDArray[np.uint16]:
        """Return the group of the sample at each position."""
        found, groups = order.locate(epoch, positions), np.empty(len(positions), np.uint16)
        if len(self.codes) == 1:
            groups[:] = self.codes[0][found.index]
            return groups
        by_source = np.argsort(found.source, kind="stable")
        for source, rows in enumerate(np.split(by_source, np.bincount(found.source).cumsum()[:-1])):
            groups[rows] = self.codes[source][found.index[rows]]
        return groups

    def before(self, order: Order, epoch: int, position: int) -> Ints:
        """Return how many samples of each group stand before a position, since the epoch's start.

        If a mixture was changed in the epoch, they are counted from there.
        """
        counts = np.zeros(len(self.batch_sizes), np.int64)
        draws = (order.timeline.counts(epoch, bound) for bound in (order.timeline.start(epoch), position))
        for source, (first, stop) in enumerate(zip(*draws)):
            if stop > first:
                counts += self._drawn(order, source, stop) - self._drawn(order, source, first)
        return counts

    def totals(self, order: Order, epoch: int) -> Ints:
        """Return each group's number of samples in an epoch."""
        if (totals := self._totals.get((order, epoch))) is None:
            totals = self.before(order, epoch, order.length)
            # Reading ahead reaches the next epoch while this one is delivered.
            kept = {
                key: counts
                for key, counts in self._totals.items()
                if key[0] is order and abs(key[1] - epoch) < 2
            }
            self._totals = {**kept, (order, epoch): totals}
        return totals

    def alike(self, source: int, index: int, most: int) -> Ints:
        """Return up to `most` other samples of a sample's source and group, from near it to further away."""
        codes, reach = self.codes[source], _MAX_POSITIONS
        while True:
            start = max(0, index - reach)
            found = start + np.flatnonzero(codes[start : index + reach] == codes[index])
            if len(found) > most or reach >= len(codes):
                break
            reach *= 4
        found = found[np.argsort(abs(found - index), kind="stable")][1:]
        if len(found) <= most:
            return found
        # Bad samples often lie together, so the later ones are ever further apart.
        return found[np.unique(np.geomspace(1, len(found), most).round().astype(np.int64) - 1)]

    def waiting(self, order: Order, place: Place) -> Iterator[Ints]:
        """Yield the undelivered positions before the furthest one that was delivered, a part at a time."""
        if not place.queues:
            return
        next_positions = np.array([position for _, position in place.queues])
        first, stop = (
            max(int(next_positions.min()), order.timeline.start(place.epoch)),
            int(next_positions.max()),
        )
        for start in range(first, stop, _MAX_POSITIONS):
            positions = np.arange(start, min(start + _MAX_POSITIONS, stop))
            yield positions[positions >= next_positions[self.at(order, place.epoch, positions)]]

    def _drawn(self, order: Order, source: int, draws: int) -> Ints:
        """Return how many of a source's first draws fall in each group.

        It starts from the nearest whole number of passes, so at most half a pass is looked at.
        """
        length = len(self.codes[source])
        passes = (draws + length // 2) // length
        counts: Ints = passes * self.sizes[source]
        low, high = sorted((draws, passes * length))
        for start in range(low, high, _MAX_POSITIONS):
            indices = order.indices_of(source, np.arange(start, min(start + _MAX_POSITIONS, high)))
            counts += self._count(self.codes[source][indices]) * (1 if draws == high else -1)
        return counts

    def _count(self, codes: NDArray[np.integer]) -> Ints:
        counts = np.zeros(len(self.batch_sizes), np.int64)
        for start in range(0, len(codes), _MAX_POSITIONS):  # bincount widens its input to 64 bits
            counts += np.bincount(codes[start : start + _MAX_POSITIONS], minlength=len(counts))
        return counts


class GlobalSteps(NamedTuple):
    """Some consecutive steps, before they are dealt to the ranks."""

    # One entry a step:
    groups: Ints
    sizes: Ints
    #: The steps' positions, joined. They rise within a step.
    positions: Ints

    @property
    def ends(self) -> Ints:
        """One more than each step's last position."""
        ends: Ints = self.positions[self.sizes.cumsum() - 1] + 1
        return ends


class GroupedSteps:
    """One rank's view of an order whose steps each hold one group. It serves a loader as `Steps` does."""

    def __init__(self, order: Order, cluster: Cluster, groups: Groups, remainder: Remainder) -> None:
        self.order, self.cluster, self.groups, self.remainder = order, cluster, groups, remainder
        self._widths = groups.batch_sizes * cluster.world_size
        sizes = groups.sizes.sum(axis=0)
        mean = sizes.sum() / max(1, (sizes / groups.batch_sizes).sum())
        #: The same order in steps of the mean size, which says how blocks are opened and shared.
        self.ungrouped = Steps(order, cluster, max(1, round(mean)), remainder)

    def left(self, place: Place) -> int:
        """Return the number of steps from a place to the end of its epoch."""
        return int((-(-self.undelivered(place) // self._widths)).sum())

    @property
    def lanes_per_node(self) -> int:
        """How many lanes, and so how many open blocks, a full node's batches draw on."""
        return self.ungrouped.lanes_per_node

    def after(self, place: Place, count: int) -> Place:
        """Return the place after the next `count` steps, which must lie in the epoch."""
        if count and count == self.left(place):
            return Place(place.epoch, self.order.length)
        walk = self.walk(place)
        while count:
            steps = next(walk)
            taken = min(count, len(steps.sizes))
            place = self._advanced(place, steps.groups[:taken], steps.sizes[:taken], steps.ends[:taken])
            count -= taken
        return place

    def find(self, place: Place, position: int) -> Place | None:
        """Return the place at which `position` samples are delivered, or None if no step starts there."""
        delivered, count = place.position, 0
        for steps in self.walk(place):
            starts = delivered + steps.sizes.cumsum() - steps.sizes
            if starts[-1] >= position:
                found = np.flatnonzero(starts == position)
                return self.after(place, count + int(found[0])) if len(found) else None
            delivered, count = delivered + int(steps.sizes.sum()), count + len(starts)
        return None

    def places(self, place: Place, groups: Ints, sizes: Ints, ends: Ints) -> list[Place]:
        """Return the place after each of the next steps, given their groups, sizes and ends."""
        queues, position, places = list(self.queues(place)), place.position, []
        for group, size, end in zip(groups.tolist(), sizes.tolist(), ends.tolist()):
            queues[group] = queues[group][0] + size, end
            position += size
            places.append(Place(place.epoch, position, tuple(queues)))
        return places

    def queues(self, place: Place) -> tuple[tuple[int, int], ...]:
        """Return each group's delivered samples and the position from which its queue goes on."""
        if place.queues:
            return place.queues
        if place.position == self.order.length:
            counts = self.groups.totals(self.order, place.epoch)
        else:
            counts = self.groups.before(self.order, place.epoch, place.position)
        return tuple((count, place.position) for count in counts.tolist())

    def never_full(self, epoch: int) -> dict[int, int]:
        """Return the groups that have samples in an epoch, but too few for one step, with their samples."""
        totals = self.groups.totals(self.order, epoch)
        unfilled = np.flatnonzero((totals > 0) & (totals < self._widths))
        return dict(zip(unfilled.tolist(), totals[unfilled].tolist()))

    def walk(self, place: Place) -> Iterator[GlobalSteps]:
        """Yield the steps from a place to the end of its epoch, one or more at a time."""
        left, widths = self.undelivered(place), self._widths
        next_positions = np.array([position for _, position in self.queues(place)], np.int64)
        start, size = int(next_positions[left > 0].min(initial=self.order.length)), _MIN_POSITIONS
        # The samples that wait for their step:
        positions, groups = np.zeros(0, np.int64), np.zeros(0, np.uint16)
        while left.any():
            if start >= self.order.length:
                raise StateError("The state's groups do not fit this dataset. Load it as it was saved.")
            more = np.arange(start, min(start + size, self.order.length))
            start, size = start + size, min(4 * size, _MAX_POSITIONS)
            new_groups = self.groups.at(self.order, place.epoch, more)
            undelivered = more >= next_positions[new_groups]
            groups = np.concatenate([groups, new_groups[undelivered]])
            by_group = np.argsort(groups, kind="stable")
            positions, groups = np.concatenate([positions, more[undelivered]])[by_group], groups[by_group]
            waiting = np.bincount(groups, minlength=len(left))
            firsts = waiting.cumsum() - waiting
            taken = np.where(waiting >= left, left, waiting - waiting % widths)
            if taken.any():
                yield _cut_into_steps(positions, firsts, taken, widths)
            left = left - taken
            rest = ranges(firsts + taken, np.minimum(waiting - taken, left))
            positions, groups = positions[rest], groups[rest]

    def deal(self, epoch: int, steps: GlobalSteps) -> RankBatches:
        """Return this rank's batches of some steps."""
        rank, node = self.cluster.rank, self.cluster.node_ranks
        if self.remainder == "pad":
            sizes = self.groups.batch_sizes[steps.groups]
        else:
            sizes = -(-steps.sizes // self.cluster.world_size)
        firsts = steps.sizes.cumsum() - steps.sizes
        # A seat is a place in a step, counted through the batches of all the ranks.
        seated = steps.positions
        if self.order.shuffle and len(node) < self.cluster.world_size:
            step = np.repeat(np.arange(len(sizes)), steps.sizes)
            by_bearing = np.argsort(step << 16 | self.order.bearings(epoch, seated), kind="stable")
            seat_ranks = (np.arange(len(step)) - firsts[step]) // sizes[step]  # the rank of each seat
            on_node = np.flatnonzero((seat_ranks >= node.start) & (seat_ranks < node.stop))
            by_bearing[on_node] = np.sort(by_bearing[on_node])
            seated = seated[by_bearing]
        seats, real = ranges(rank * sizes, sizes), steps.sizes.repeat(sizes)
        rows = firsts.repeat(sizes) + seats % real
        positions = np.where(seats < real, seated[rows], steps.positions[rows])
        found = self.order.locate(epoch, positions)
        padding = np.clip((rank + 1) * sizes - steps.sizes, 0, sizes)
        home = self.ungrouped.at_home(found)
        return RankBatches(found.source, found.index, positions, found.block, home, sizes, padding)

    def undelivered(self, place: Place) -> Ints:
        """Return the samples that each group has yet to deliver in the epoch."""
        counts = np.array([count for count, _ in self.queues(place)], np.int64)
        left: Ints = self.groups.totals(self.order, place.epoch) - counts
        return left - left % self._widths if self.remainder == "drop" else left

    def _advanced(self, place: Place, groups: Ints, sizes: Ints, ends: Ints) -> Place:
        counts, next_positions = np.array(self.queues(place), np.int64).T
        np.add.at(counts, groups, sizes)
        np.maximum.at(next_positions, groups, ends)
        queues = tuple(zip(counts.tolist(), next_positions.tolist()))
        return Place(place.epoch, place.position + int(sizes.sum()), queues)


def _cut_into_steps(positions: Ints, firsts: Ints, taken: Ints, widths: Ints) -> GlobalSteps:
    """Return the steps of `taken` positions from `firsts` of each group, in the order of their last ones."""
    counts = -(-taken // widths)
    groups = np.repeat(np.arange(len(counts)), counts)
    offsets = ranges(np.zeros_like(counts), counts) * widths[groups]
    starts, sizes = firsts[groups] + offsets, np.minimum(widths[groups], taken[groups] - offsets)
    in_order = np.argsort(positions[starts + sizes - 1])
    return GlobalSteps(
        groups[in_order], sizes[in_order], positions[ranges(starts[in_order], sizes[in_order])]
    )
