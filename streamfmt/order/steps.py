"""Cuts an epoch into steps, and deals each step's samples to the ranks."""

from __future__ import annotations

import dataclasses
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import OutOfRangeError
from streamfmt.order.order import Located, Order
from streamfmt.order.permutation import Ints

#: A node that draws on fewer lanes than this shuffles weakly.
FEWEST_LANES_A_NODE = 16

# Every node must look at the whole of a step to find its share. This bounds the memory for that.
_POSITIONS_AT_A_TIME = 2**17
# This many requests for single samples take longer than one request for their whole block.
_MANY_READS = 64

Remainder = Literal["drop", "short", "pad"]


class Place(NamedTuple):
    """An epoch, and how many of its samples all the ranks together have delivered."""

    epoch: int
    position: int
    #: Inside an epoch of grouped steps: each group's delivered samples, and the position after the last.
    #: If there are none, the delivered samples are those before `position`.
    queues: tuple[tuple[int, int], ...] = ()


@dataclasses.dataclass(frozen=True)
class Cluster:
    """One rank's place among all. A node has `ranks_per_node` consecutive ranks; the last may have fewer."""

    rank: int
    world_size: int
    ranks_per_node: int = 1

    @property
    def node_ranks(self) -> range:
        """The ranks on this rank's node."""
        first = self.rank - self.rank % self.ranks_per_node
        return range(first, min(first + self.ranks_per_node, self.world_size))


@dataclasses.dataclass(frozen=True)
class RankBatches:
    """One rank's batches of some steps, joined."""

    # One entry a row:
    source: Ints
    index: Ints
    position: Ints
    block: Ints
    home: NDArray[np.bool_]  # whether this node does better to fetch the whole block than only the sample
    # One entry a step:
    sizes: Ints
    padding: Ints  # how many of its last rows are repeats

    def rows(self, rows: Ints | slice) -> RankBatches:
        """Return some of the rows. `sizes` and `padding`, which are by step, stay as they are."""
        by_row = (self.source, self.index, self.position, self.block)
        source, index, position, block = (array[rows] for array in by_row)
        return RankBatches(source, index, position, block, self.home[rows], self.sizes, self.padding)

    def split(self, steps: int) -> tuple[RankBatches, RankBatches]:
        """Return the first steps, and the others."""
        cut = int(self.sizes[:steps].sum())
        first, rest = self.rows(slice(cut)), self.rows(slice(cut, None))
        return (
            dataclasses.replace(first, sizes=self.sizes[:steps], padding=self.padding[:steps]),
            dataclasses.replace(rest, sizes=self.sizes[steps:], padding=self.padding[steps:]),
        )

    def join(self, later: RankBatches) -> RankBatches:
        """Return these steps, and then the later ones."""
        return RankBatches(*map(np.concatenate, zip(vars(self).values(), vars(later).values())))


class Steps:
    """One rank's view of an order. A pass starts at a position, `start`, and counts its steps from there."""

    def __init__(self, order: Order, cluster: Cluster, batch_size: int, remainder: Remainder) -> None:
        self.order, self.cluster, self.batch_size, self.remainder = order, cluster, batch_size, remainder
        self._width = batch_size * cluster.world_size
        self._node = cluster.node_ranks
        self._one_node = len(self._node) == cluster.world_size

    @property
    def lanes_per_node(self) -> int:
        """How many lanes, and so how many open blocks, a full node's batches draw on."""
        ranks = min(self.cluster.ranks_per_node, self.cluster.world_size)
        return sum(self.order.lanes) * ranks // self.cluster.world_size

    def count(self, start: int = 0) -> int:
        """Return the number of steps in a pass."""
        full, rest = divmod(max(self.order.length - start, 0), self._width)
        return full + 1 if rest and self.remainder != "drop" else full

    def position(self, start: int, steps: int) -> int:
        """Return the position after some steps of a pass."""
        return min(start + steps * self._width, self.order.length)

    def left(self, place: Place) -> int:
        """Return the number of steps from a place to the end of its epoch."""
        return self.count(place.position)

    def after(self, place: Place, count: int) -> Place:
        """Return the place after the next `count` steps, which must lie in the epoch."""
        ended = count == self.left(place)
        return Place(place.epoch, self.order.length if ended else self.position(place.position, count))

    def find(self, place: Place, position: int) -> Place | None:
        """Return the place at a position of the same epoch, if a step can start there."""
        return Place(place.epoch, position) if position >= 0 and self.count(position) else None

    def take(self, epoch: int, start: int, first: int, count: int) -> RankBatches:
        """Return this rank's batches of `count` steps from step `first` of a pass."""
        if first < 0 or count < 0 or first + count > self.count(start):
            raise OutOfRangeError(
                f"Steps {first} to {first + count - 1} are not all in a pass of {self.count(start)} steps."
            )
        begin, end = self.position(start, first), self.position(start, first + count)
        full, rest = divmod(end - begin, self._width)
        sizes, padding = np.full(count, self.batch_size), np.zeros(count, np.int64)
        most = _POSITIONS_AT_A_TIME // self._width + 1
        parts = [
            self._deal(
                epoch, begin + step * self._width, min(most, full - step), self._width, self.batch_size
            )
            for step in range(0, full, most)
        ]
        if rest:
            size = self.batch_size if self.remainder == "pad" else -(-rest // self.cluster.world_size)
            real = self._deal(epoch, end - rest, 1, rest, size)
            seats = np.arange(self.cluster.rank * size + len(real), (self.cluster.rank + 1) * size)
            parts += [real, end - rest + seats % rest]
            sizes[-1], padding[-1] = size, len(seats)
        positions = np.concatenate(parts) if parts else np.empty(0, np.int64)
        found = self.order.locate(epoch, positions)
        return RankBatches(
            found.source, found.index, positions, found.block, self.at_home(found), sizes, padding
        )

    def _deal(self, epoch: int, begin: int, steps: int, width: int, size: int) -> Ints:
        """Return this rank's positions, up to `size` from each of some steps of `width` positions."""
        rank, node = self.cluster.rank, self._node
        if self._one_node or not self.order.shuffle:
            offsets = np.arange(rank * size, min((rank + 1) * size, width))[None, :]
        else:
            bearings = self.order.bearings(epoch, np.arange(begin, begin + steps * width))
            by_lane = np.argsort(bearings.reshape(steps, width), axis=1, kind="stable")
            # Back in the order of positions, any run of the node's samples is spread over all its lanes.
            offsets = np.sort(by_lane[:, node.start * size : node.stop * size], axis=1)
            first = (rank - node.start) * size
            offsets = offsets[:, first : first + size]
        return (begin + width * np.arange(steps)[:, None] + offsets).ravel()

    def at_home(self, found: Located) -> NDArray[np.bool_]:
        """Tell for each sample whether this node does better to fetch its whole block."""
        if self._one_node or not self.order.shuffle:
            return np.full(len(found.index), self._one_node)
        lanes = self.order.lanes_in_use[found.source]
        low, high = (lanes * rank / self.cluster.world_size for rank in (self._node.start, self._node.stop))
        part = np.minimum(found.lane + 1, high) - np.maximum(found.lane, low)  # of the lane, on this node
        home: NDArray[np.bool_] = part > 0.5
        shared = np.flatnonzero(~home & (part > 0))
        for source in np.unique(found.source[shared]).tolist():
            rows = shared[found.source[shared] == source]
            home[rows] = part[rows] * self.order.layouts[source].sizes[found.block[rows]] >= _MANY_READS
        return home
