"""How far a reader looks ahead, so that what it pins and what is open fit the cache together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from streamfmt.datasets.blend import Blend
from streamfmt.datasets.view import View
from streamfmt.format.compress import NARROW_BYTES
from streamfmt.reading.downloads import MEMORY_BYTES
from streamfmt.reading.remote import WHOLE_SHARE

#: Whether a cache holds old and new open blocks at once, only the open ones, or not even those.
Room = Literal["ample", "tight", "short"]

# A window should stay in the processor's cache, and still be worth a thread's while.
_WINDOW_BYTES = 2 << 20
_WINDOW_ROWS = 8192
# Large rows leave that cache anyway, so more of them share a window's fixed cost.
_FEW_ROWS, _FEW_ROWS_BYTES = 128, 8 << 20

# Finding rows costs a fixed time for each open block, which a long span shares among many rows.
_SPAN_ROWS = 1 << 16
_SPAN_BLOCKS = 512
_LOCAL_SPAN_BYTES = 1 << 30
_REMOTE_SPAN_BYTES = 64 << 20
_SPANS_IN_A_CACHE = 16
_LOCAL_DEPTH, _REMOTE_DEPTH = 2, 3

# Blocks that fit nowhere are downloaded for each span again, so there even small rows should fill its bytes.
_SPILLED_SPAN_ROWS = 1 << 19

# Blocks differ in size, and files take whole disk blocks.
_USABLE = 0.9


class Pace(NamedTuple):
    """How many rows a reader decodes at a time, how many it finds at a time, and how many spans it holds."""

    window: int
    span: int
    depth: int
    room: Room
    #: Whether rows are copied out early, so that blocks that are done with can give way to new ones.
    hurried: bool

    @classmethod
    def of(
        cls,
        blend: Blend,
        readers: int = 1,
        batch_size: int = 1,
        lanes: Sequence[float] | None = None,
        *,
        crowded: bool = False,
    ) -> Pace:
        """Return the pace of each of this many readers that share a cache.

        If they shuffle, they keep `lanes` blocks of each source open. `crowded` says that they lacked room.
        """
        row_bytes = blocks_a_row = 0.0
        demands: dict[str, _Demand] = defaultdict(_Demand)  # by cache folder
        for view, share, open_blocks in zip(
            blend.views, blend.shares, lanes or map(_open_in_order, blend.views)
        ):
            if share and len(view):
                blocks = int(np.count_nonzero(view.selection.layout.sizes))
                row_bytes += share * view.rows.row_bytes
                blocks_a_row += share * blocks / len(view)
                if cache := view.rows.reader.cache:
                    demands[cache.folder].add(view, cache.limit, share, blocks, open_blocks)
        row_bytes = max(1.0, row_bytes)
        spilling = any(demand.spills(crowded) for demand in demands.values())
        rows = min(
            _SPILLED_SPAN_ROWS if spilling and row_bytes >= NARROW_BYTES else _SPAN_ROWS,
            (_REMOTE_SPAN_BYTES if demands else _LOCAL_SPAN_BYTES) / row_bytes,
            _SPAN_BLOCKS / max(blocks_a_row, 1e-9),
            *(() if spilling else (demand.rows_ahead() / readers for demand in demands.values())),
        )
        span = max(1, int(rows))
        rooms = {demand.room(_REMOTE_DEPTH * readers * max(span, batch_size)) for demand in demands.values()}
        room: Room = "short" if crowded or "short" in rooms else "tight" if "tight" in rooms else "ample"
        fitting = max(_WINDOW_BYTES / row_bytes, min(_FEW_ROWS, _FEW_ROWS_BYTES / row_bytes))
        window = max(1, int(min(_WINDOW_ROWS, fitting, span)))
        hurried = room != "ample" and any(demand.turns_over for demand in demands.values())
        return cls(window, span, _REMOTE_DEPTH if demands else _LOCAL_DEPTH, room, hurried)


def is_scattered(view: View) -> bool:
    """Tell whether a view's order may leave a block and come back to it."""
    return view.selection.layout.arrangement is not None


def _open_in_order(view: View) -> float:
    return float("inf") if is_scattered(view) else 1


class _Demand:
    """The stored bytes that some sources ask of one cache: in all, at a time, and for each row read."""

    def __init__(self) -> None:
        self._limit = float("inf")
        self._total = self._open = self._per_row = 0.0
        self._scattered = False

    def add(self, view: View, limit: int, share: float, blocks: int, open_blocks: float) -> None:
        rows, reader = view.rows, view.rows.reader
        wanted = rows.row_bytes * rows.count
        block_bytes = min(reader.contents.stored_bytes, wanted / WHOLE_SHARE) / reader.root.blocks
        self._limit = min(self._limit, limit)
        self._scattered |= is_scattered(view)
        self._total += block_bytes * blocks
        self._open += block_bytes * min(blocks, open_blocks)
        self._per_row += share * block_bytes * blocks / len(view)

    @property
    def turns_over(self) -> bool:
        """Whether a block may wait for another's room: not if all are open at once, and can stay so."""
        return self._scattered or self._open < self._total or self._total > self._limit + MEMORY_BYTES

    def spills(self, crowded: bool) -> bool:
        """Tell whether the cache is of so little use that long spans save more than sharing it does."""
        return self._open > 2 * self._limit or (
            (crowded or self._open > self._limit) and self._open > MEMORY_BYTES
        )

    def rows_ahead(self) -> float:
        """Return how many rows one span of every reader may hold together."""
        if self._total <= _USABLE * self._limit or not self.turns_over:
            return float("inf")
        return self._limit / (_SPANS_IN_A_CACHE * max(self._per_row, 1.0))

    def room(self, rows_ahead: int) -> Room:
        # Blocks are alike in length, so most lanes move on to their next at the same time.
        if min(self._total, 2 * self._open + rows_ahead * self._per_row) <= _USABLE * self._limit:
            return "ample"
        return "tight" if self._open <= self._limit else "short"
