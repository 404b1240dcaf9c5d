"""Hints on when a reader needs each block, and the blocks that it keeps open between fetches."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamfmt.reading.blocks import Block


@dataclass
class TableState:
    """One reader's blocks of one table."""

    blocks: dict[int, Block] = field(default_factory=dict)
    #: Whole blocks that were asked for and are not yet open: those that rows need, and those that will be.
    downloads: dict[int, Future[Any]] = field(default_factory=dict)
    preloads: dict[int, Future[Any]] = field(default_factory=dict)
    #: When the current unbroken stretch of downloading began, and the bytes that have arrived since.
    busy_since: float = 0.0
    arrived: int = 0

    def expire(self, now: float, wanted: Container[int] = ()) -> None:
        """Let go of the blocks whose time is up, unless they are still `wanted`."""
        for number, block in self.blocks.copy().items():
            if block.until <= now and number not in wanted:
                self.blocks.pop(number, None)


class OpenBlocks(defaultdict[object, TableState]):
    """The blocks that one reader keeps from one fetch to the next, by table. Dropping it unpins them."""

    def __init__(self) -> None:
        super().__init__(TableState)

    def expire(self, now: float) -> None:
        """Let go of the blocks whose time is up."""
        for state in list(self.values()):
            state.expire(now)


@dataclass(frozen=True)
class Forecast:
    """Hints for the fetch of some rows. They change what is downloaded and kept, and never a result.

    Times are positions in the job's order, counted on through the epochs.
    """

    #: [rows]: whether this machine reads enough of the row's block to download it whole.
    whole: NDArray[np.bool_]
    #: [rows]: when the row's block is done with, and when it is needed again.
    until: NDArray[np.float64]
    again: NDArray[np.float64]
    #: Names the order, for the cache.
    job: int = 0
    #: The time that all of the machine's readers have reached.
    now: float = 0
    #: The time of this reader's first row after these.
    end: float = math.inf
    #: How many processes of this machine follow the order.
    readers: int = 1
    #: The bytes a second that the machine's trainers would take if they never had to wait.
    demand: float = math.inf
    #: Whether the cache has room to keep blocks open until their rows are gathered. If not, the rows are
    #: copied out at once.
    roomy: bool = True
    open_blocks: OpenBlocks | None = None

    def __getitem__(self, rows: Any) -> Forecast:
        return replace(self, whole=self.whole[rows], until=self.until[rows], again=self.again[rows])
