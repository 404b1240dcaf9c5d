"""Sets of indices, kept as intervals so that a whole block costs no more than one sample."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from streamfmt.order.permutation import Ints, ranges


class Intervals(NamedTuple):
    """The indices from each of `starts` up to its stop. Those from `union` are sorted and do not touch."""

    starts: Ints
    stops: Ints

    @classmethod
    def of(cls, indices: Ints) -> Intervals:
        """Return the set of some indices."""
        return cls.union(cls(indices, indices + 1))

    @classmethod
    def union(cls, *parts: Intervals) -> Intervals:
        """Return all the indices of these parts, which may overlap, in the fewest intervals."""
        starts, stops = (
            np.concatenate([np.empty(0, np.int64), *(part[side] for part in parts)]) for side in (0, 1)
        )
        filled = np.flatnonzero(starts < stops)
        rising = filled[np.argsort(starts[filled], kind="stable")]
        starts, stops = starts[rising], np.maximum.accumulate(stops[rising])
        gaps = starts[1:] > stops[:-1]
        return cls(
            np.concatenate([starts[:1], starts[1:][gaps]]), np.concatenate([stops[:-1][gaps], stops[-1:]])
        )

    def indices(self) -> Ints:
        """Return the indices, interval after interval."""
        return ranges(self.starts, self.stops - self.starts)
