"""Which blocks each lane visits in one pass, and in what order."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from streamfmt.lazy import cached_property
from streamfmt.order.intervals import Intervals
from streamfmt.order.permutation import STRIDE, Ints, permute, subkeys
from streamfmt.order.turns import take_turns

Blocks = NDArray[np.uint32]


class Line:
    """A dataset's blocks in a row that is cut into lanes. A block's part in one lane is a piece.

    The row is made of regions of neighbouring blocks, each about as long as a lane. So at any time about one
    block is open in each region, and data that was stored sorted is still read in its true proportions.
    `bounds` holds the sample at which each lane starts, and then the number of samples.
    """

    def __init__(self, sizes: NDArray[np.integer], bounds: Ints, key: int) -> None:
        self.sizes, self.bounds = sizes, bounds
        # This and `Routes.blocks` are most of what a plan holds, so their entries are narrow.
        blocks: Blocks = np.flatnonzero(sizes).astype(np.uint32)
        blocks = np.roll(blocks, -(key % len(blocks)))
        cuts = [0, *(np.searchsorted(_ends(sizes, blocks), bounds[1:]) + 1).tolist()]
        # In this order, neighbouring lanes, which one node reads, have regions from all over the dataset.
        regions = take_turns(subkeys(key, 0), len(bounds) - 1)[0].tolist()
        self.blocks = np.concatenate([blocks[cuts[region] : cuts[region + 1]] for region in regions])
        ends = _ends(sizes, self.blocks)
        # For each lane: the slots of its first and last blocks, and the samples of these that lie outside it.
        self.first = np.searchsorted(ends, bounds[:-1], "right")
        self.last = np.searchsorted(ends, bounds[1:], "left")
        self.before = bounds[:-1] - (ends[self.first] - sizes[self.blocks[self.first]])
        self.after = ends[self.last] - bounds[1:]


class Routes:
    """The pieces of a line in the order that one pass visits them, lane after lane.

    Piece p belongs to block `blocks[p]`, and covers the samples `edges[p]:edges[p + 1]` of the routes.
    """

    def __init__(self, line: Line, key: int) -> None:
        self._line = line
        counts = line.last - line.first + 1
        firsts = np.concatenate([[0], np.cumsum(counts)])
        total = int(firsts[-1])
        keys = subkeys(key, np.arange(len(counts)))
        self.blocks = np.empty(total, line.blocks.dtype)
        self.edges = np.zeros(total + 1, np.int64)
        heads, tails = np.empty_like(counts), np.empty_like(counts)  # where each lane's cut pieces went
        for start in range(0, total, STRIDE):
            pieces = np.arange(start, min(start + STRIDE, total))
            lanes = np.searchsorted(firsts, pieces, "right") - 1
            picks = permute(pieces - firsts[lanes], counts[lanes], keys[lanes])
            self.blocks[pieces] = blocks = line.blocks[line.first[lanes] + picks]
            self.edges[pieces + 1] = line.sizes[blocks]
            for places, cut in ((heads, picks == 0), (tails, picks == counts[lanes] - 1)):
                places[lanes[cut]] = pieces[cut]
        self.edges[heads + 1] -= line.before
        self.edges[tails + 1] -= line.after
        np.cumsum(self.edges, out=self.edges)
        self._heads = heads

    def locate(self, lanes: Ints, rounds: Ints) -> tuple[Ints, Ints]:
        """Return the block that each lane reads in each round, and the offset in it before its shuffle."""
        places = self._line.bounds[lanes] + rounds
        pieces = self._pieces(lanes, rounds, places)
        offsets = places - self.edges[pieces]
        offsets += self._line.before[lanes] * (pieces == self._heads[lanes])
        return self.blocks[pieces].astype(np.int64), offsets

    def rest(self, rounds: Ints) -> Intervals:
        """Return the offsets that each piece has left in its block, after each lane has had these rounds."""
        line, starts, sizes = self._line, self.edges[:-1], np.diff(self.edges)
        lanes = np.searchsorted(line.bounds, starts, "right") - 1
        firsts = np.zeros_like(starts)
        firsts[self._heads] = line.before
        return Intervals(
            firsts + np.clip(line.bounds[lanes] + rounds[lanes] - starts, 0, sizes), firsts + sizes
        )

    def visit_ends(self, lanes: Ints, rounds: Ints) -> Ints:
        """Return the round in which each lane has left the block that it reads in the given round."""
        starts = self._line.bounds[lanes]
        return self.edges[self._pieces(lanes, rounds, starts + rounds) + 1] - starts

    def next_visits(self, blocks: Ints, rounds: Ints) -> Ints:
        """Return the first round from `rounds` on in which each block is read, or -1 if there is none."""
        span, codes, starts = self._timetable
        found = np.minimum(np.searchsorted(codes, blocks * span + rounds, "right"), len(codes) - 1)
        later = (codes[found] // span == blocks) & (codes[found] % span > rounds)
        return np.where(later, np.maximum(starts[found], rounds), -1)

    def _pieces(self, lanes: Ints, rounds: Ints, places: Ints) -> Ints:
        low = int(rounds.min())
        span = int(rounds.max()) - low + 1
        if len(self._heads) * max(span, 32) > 8 * len(places):
            return np.searchsorted(self.edges, places, "right") - 1
        # Searching is slow, so for many samples spell out each lane's piece in every round of the span.
        starts = self._line.bounds[:-1] + low
        first = np.searchsorted(self.edges, starts, "right") - 1
        counts = np.searchsorted(self.edges, starts + span) - first
        pieces = np.arange(counts.sum()) + np.repeat(first + counts - np.cumsum(counts), counts)
        starts = np.repeat(starts, counts)
        lengths = np.minimum(self.edges[pieces + 1], starts + span) - np.maximum(self.edges[pieces], starts)
        table: Ints = np.repeat(pieces, lengths)
        return table.take(lanes * span + (rounds - low))

    @cached_property
    def _timetable(self) -> tuple[int, Ints, Ints]:
        """All visits as sorted codes, block * span + the round that ends the visit, and their starts."""
        bounds = self._line.bounds
        span = int(np.diff(bounds).max()) + 1
        origins = bounds[np.searchsorted(bounds, self.edges[:-1], "right") - 1]
        codes = self.blocks.astype(np.int64) * span + (self.edges[1:] - origins)
        order = np.argsort(codes)
        return span, codes[order], (self.edges[:-1] - origins)[order]


def _ends(sizes: NDArray[np.integer], blocks: Blocks) -> Ints:
    """Return the samples up to the end of each block in a row of blocks."""
    ends = sizes[blocks].astype(np.int64, copy=False)
    np.cumsum(ends, out=ends)
    return ends
