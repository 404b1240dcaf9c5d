"""One source's samples as an endless chain of passes, each read through lanes or in stored order.

A draw is a place in that chain: draw d is sample d % length of pass d // length.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from streamfmt.lazy import cached_property
from streamfmt.order.intervals import Intervals
from streamfmt.order.permutation import Ints, derive, permute, subkeys
from streamfmt.order.routes import Line, Routes
from streamfmt.order.turns import take_turns

MAX_LANES = 2**16
# With no more blocks a lane than this, a fixed line would put the same samples early in every pass.
FEW_BLOCKS_A_LANE = 4
_FEW_SAMPLES = 256
# No cache holds a useful part of more blocks than this, so their later visits are not worth a table.
_MAX_FORECAST_BLOCKS = 2**18
_TURNS_AT_A_TIME = 2**20


class Layout:
    """How the samples of a dataset or a view lie in blocks.

    `sizes` holds each block's number of samples, which may be 0. With an `arrangement`, the k-th sample in
    block order has the index `arrangement[k]`.
    """

    def __init__(self, sizes: NDArray[np.integer], arrangement: NDArray[np.integer] | None = None) -> None:
        # An index's own table of int32 is not copied, which spares a large dataset 8 bytes a block.
        narrow = np.asarray(sizes).dtype == np.int32
        self.sizes: NDArray[np.integer] = np.asarray(sizes, None if narrow else np.int64)
        self.arrangement = None if arrangement is None else np.asarray(arrangement, np.int64)
        self.length = int(self.sizes.sum())

    @cached_property
    def starts(self) -> Ints:
        """Each block's first place in block order, and then the length."""
        starts = np.zeros(len(self.sizes) + 1, np.int64)
        starts[1:] = self.sizes
        np.cumsum(starts, out=starts)
        return starts

    def indices_at(self, places: Ints) -> Ints:
        """Return the index of the sample at each place in block order."""
        return places if self.arrangement is None else self.arrangement[places]

    def blocks_of(self, indices: Ints) -> Ints:
        """Return the block that holds each sample."""
        places = indices if self.arrangement is None else self._places[indices]
        return np.searchsorted(self.starts, places, "right") - 1

    def spans(self, blocks: Ints) -> tuple[Ints, Ints]:
        """Return each block's lowest index, and one more than its highest."""
        if self.arrangement is None:
            return self.starts[blocks], self.starts[blocks + 1]
        # Within a block, the arrangement rises.
        return self.arrangement[self.starts[blocks]], self.arrangement[self.starts[blocks + 1] - 1] + 1

    @cached_property
    def _places(self) -> Ints:
        places = np.empty(self.length, np.int64)
        places[self.arrangement] = np.arange(self.length)
        return places


class StoredPasses:
    """Passes that each read a source in the order of its indices, as if through one lane."""

    count = 1

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def lanes_of(self, draws: Ints) -> Ints:
        """Return the lane that makes each draw."""
        return np.zeros_like(draws)

    def locate(self, draws: Ints, lanes: Ints) -> tuple[Ints, Ints]:
        """Return the index and the block of each draw's sample."""
        indices = draws % self.layout.length
        return indices, self.layout.blocks_of(indices)

    def forecast(self, draws: Ints) -> tuple[Ints, Ints]:
        """Return in how many draws the visit to each draw's block ends, and in how many the next begins."""
        indices, blocks = self.locate(draws, self.lanes_of(draws))
        first, stop = self.layout.spans(blocks)
        return stop - indices, first + self.layout.length - indices

    def rest(self, draw: int) -> Intervals:
        """Return the indices of a draw and of the later ones in its pass."""
        return Intervals(np.array([draw % self.layout.length]), np.array([self.layout.length]))


class ShuffledPasses:
    """Passes that each read a source in a new random order, with `count` blocks open at a time."""

    def __init__(self, layout: Layout, lanes: int, key: int) -> None:
        self.layout, self._key = layout, key
        self.count = min(lanes, layout.length)
        whole, rest = divmod(layout.length, self.count)
        numbers = np.arange(self.count + 1)
        self._bounds = numbers * whole + numbers * rest // self.count
        self._rounds = whole + 1 if rest else whole
        self._long = np.diff(self._bounds) == self._rounds  # the lanes that take part in the last round
        blocks = int(np.count_nonzero(layout.sizes))
        self._fixed_line = blocks > FEW_BLOCKS_A_LANE * self.count
        # A tiny source is shuffled as one block. All its blocks are open at once anyway, and that saves
        # planning routes for each of its many short passes.
        self._as_one_block = blocks == 1 or (blocks <= self.count and layout.length <= _FEW_SAMPLES)
        self._recent: dict[int, Routes] = {}

    def lanes_of(self, draws: Ints) -> Ints:
        """Return the lane that makes each draw."""
        passes, rounds, turns = self._split(draws)
        rounds += passes * self._rounds
        first, last = int(rounds.min()), int(rounds.max())
        if (last - first) * self.count <= 8 * len(draws):
            table = self._turns(np.arange(first, last + 1))
            return np.asarray(table[(rounds - first) * self.count + turns], np.int64)
        distinct, rows = np.unique(rounds, return_inverse=True)
        lanes, most = np.empty_like(draws), _TURNS_AT_A_TIME // self.count
        for row in range(0, len(distinct), most):
            where = (rows >= row) & (rows < row + most)
            table = self._turns(distinct[row : row + most])
            lanes[where] = table[(rows[where] - row) * self.count + turns[where]]
        return lanes

    def locate(self, draws: Ints, lanes: Ints) -> tuple[Ints, Ints]:
        """Return the index and the block of each draw's sample, given the draw's lane."""
        layout = self.layout
        passes, rounds, _ = self._split(draws)
        if self._as_one_block:
            keys = subkeys(derive(self._key, "samples"), passes)
            places = permute(self._bounds[lanes] + rounds, layout.length, keys)
            indices = layout.indices_at(places)
            return indices, layout.blocks_of(indices)
        blocks, places = np.empty_like(draws), np.empty_like(draws)
        for number, rows in _by_pass(passes):
            blocks[rows], offsets = self._routes(number).locate(lanes[rows], rounds[rows])
            places[rows] = self._places(number, blocks[rows], offsets)
        return layout.indices_at(places), blocks

    def forecast(self, draws: Ints) -> tuple[Ints, Ints]:
        """Return in how many draws the visit to each draw's block ends, and in how many the next begins."""
        length = self.layout.length
        passes, rounds, _ = self._split(draws)
        done = draws - passes * length
        if self._as_one_block:
            return length - done, length - done
        lanes = self.lanes_of(draws)
        until, again = np.empty_like(draws), np.empty_like(draws)
        for number, rows in _by_pass(passes):
            routes = self._routes(number)
            ends = routes.visit_ends(lanes[rows], rounds[rows])
            until[rows] = np.minimum(ends * self.count, length)
            if len(routes.blocks) > _MAX_FORECAST_BLOCKS:
                again[rows] = until[rows] + length
                continue
            blocks, _ = routes.locate(lanes[rows], rounds[rows])
            soon = routes.next_visits(blocks, ends)
            late = self._routes(number + 1).next_visits(blocks, np.zeros_like(ends))
            again[rows] = np.where(soon >= 0, soon * self.count, length + late * self.count)
        return until - done, again - done

    def rest(self, draw: int) -> Intervals:
        """Return the indices of a draw and of the later ones in its pass. Only open blocks are listed."""
        layout = self.layout
        number, done = divmod(draw, layout.length)
        if self._as_one_block:
            draws = np.arange(draw, draw - done + layout.length)
            return Intervals.of(self.locate(draws, self.lanes_of(draws))[0])
        rounds = np.full(self.count, done // self.count)
        if turns := done % self.count:
            rounds[self.lanes_of(np.arange(draw - turns, draw))] += 1
        routes = self._routes(number)
        pieces = routes.rest(rounds)
        sizes = pieces.stops - pieces.starts
        whole = np.bincount(routes.blocks, sizes, len(layout.sizes)) == layout.sizes
        begun = ~whole[routes.blocks]
        blocks = np.repeat(routes.blocks[begun], sizes[begun]).astype(np.int64)
        offsets = Intervals(pieces.starts[begun], pieces.stops[begun]).indices()
        places = Intervals.union(
            Intervals(layout.starts[:-1][whole], layout.starts[1:][whole]),
            Intervals.of(self._places(number, blocks, offsets)),
        )
        return places if layout.arrangement is None else Intervals.of(layout.indices_at(places.indices()))

    def _places(self, number: int, blocks: Ints, offsets: Ints) -> Ints:
        """Return the place in block order of the sample that a pass has at an offset of each block."""
        keys = subkeys(subkeys(derive(self._key, "samples"), number), blocks)
        return self.layout.starts[blocks] + permute(offsets, self.layout.sizes[blocks], keys)

    def _split(self, draws: Ints) -> tuple[Ints, Ints, Ints]:
        """Return each draw's pass, round and turn. NumPy's // is several times faster than its divmod."""
        passes = draws // self.layout.length
        turns = draws - passes * self.layout.length
        rounds = turns // self.count
        turns -= rounds * self.count
        return passes, rounds, turns

    def _turns(self, rounds: Ints) -> NDArray[np.uint16]:
        """Return the lanes, turn by turn, of rounds that are counted over all passes: `count` for each."""
        table = take_turns(subkeys(derive(self._key, "turns"), rounds), self.count)
        last = np.flatnonzero((rounds + 1) % self._rounds == 0)
        if len(last):
            rows = table[last]
            table[last, : np.count_nonzero(self._long)] = rows[self._long[rows]].reshape(len(last), -1)
        return table.ravel()

    @cached_property
    def _line(self) -> Line:
        return Line(self.layout.sizes, self._bounds, derive(self._key, "line"))

    def _routes(self, number: int) -> Routes:
        """Return the routes of one pass. Those of its neighbours stay cached."""
        routes = self._recent.get(number)
        if routes is None:
            # Read-ahead crosses into the next pass while this one is still read. The table is replaced and
            # never changed, so that threads may share it.
            kept = {other: cached for other, cached in self._recent.items() if abs(other - number) == 1}
            self._recent = kept
            if self._fixed_line:
                line = self._line
            else:
                line = Line(self.layout.sizes, self._bounds, derive(self._key, "line", number))
            routes = Routes(line, derive(self._key, "routes", number))
            self._recent = {**kept, number: routes}
        return routes


def _by_pass(passes: Ints) -> Iterator[tuple[int, slice | Ints]]:
    """Yield each pass's number, with its rows."""
    if passes.min() == passes.max():
        yield int(passes[0]), slice(None)
        return
    order = np.argsort(passes, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(passes[order])) + 1):
        yield int(passes[rows[0]]), rows
