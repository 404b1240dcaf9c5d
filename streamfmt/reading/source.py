"""What local and remote datasets share: one version's blocks, opened on demand."""

from __future__ import annotations

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any, NamedTuple

from streamfmt import catalog
from streamfmt.cache import Cache
from streamfmt.errors import CorruptDataError
from streamfmt.format import frames
from streamfmt.format.blocks import Coding
from streamfmt.format.contents import Contents
from streamfmt.format.frames import Data
from streamfmt.format.rows import Key
from streamfmt.order.permutation import Ints
from streamfmt.reading.blocks import Block, BlockBytes, FrameTable, Projection
from streamfmt.reading.forecast import Forecast, TableState
from streamfmt.reading.plan import BlockRequest
from streamfmt.storage.store import Store

# Random access keeps the blocks that it opened last, up to this many bytes and blocks.
_RECENT_BYTES = 256 << 20
_RECENT_BLOCKS = 1024


class OpenedBlock(NamedTuple):
    """A request, its block, and the bytes that it needs. They are valid until the next one is asked for."""

    request: BlockRequest
    block: Block
    data: BlockBytes


class BlockSource(ABC):
    """Opens the blocks of one version, for some of its columns."""

    is_local = False

    def __init__(self, store: Store, contents: Contents, cache: Cache, projection: Projection) -> None:
        self.store, self.contents, self.cache, self.projection = store, contents, cache, projection
        self._decoders: dict[Coding, frames.Decompressor | None] = {None: None, "": frames.PLAIN}
        self._columns: dict[Key, BlockSource] = {}
        self._reset()
        _SOURCES.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.store, self.contents, self.cache, self.projection)

    @abstractmethod
    def open(
        self, requests: list[BlockRequest], forecast: Forecast | None
    ) -> Generator[OpenedBlock, None, None]:
        """Yield each request with what it needs, in any order."""

    @abstractmethod
    def headers(self, numbers: list[int]) -> list[Block]:
        """Return some blocks, of which only the headers are read."""

    @abstractmethod
    def read_frames(self, block: Block, table: FrameTable) -> list[Data]:
        """Return some frames of a block, checked and still compressed. No other frame is read."""

    def of_column(self, key: Key) -> BlockSource:
        """Return the source that opens the same blocks for just one column, frame by frame."""
        if key not in self._columns:
            self._columns.setdefault(key, self._with_projection(Projection([key], [], [key])))
        return self._columns[key]

    def discard(self, opened: OpenedBlock, forecast: Forecast | None) -> bool:
        """Forget a block that was found damaged, and tell whether opening it again may help."""
        self._state(forecast).blocks.pop(opened.block.number, None)
        return False

    def preload(self, blocks: Ints, forecast: Forecast, share: float) -> None:  # noqa: B027
        """Begin to download blocks that are needed at the times `forecast.again`."""

    def read_dictionary(self, name: str) -> bytes:
        """Return a dictionary that the index lists."""
        return catalog.read_dictionary(self.store, name)

    def decoder(self, coding: Coding) -> frames.Decompressor | None:
        """Return what decodes frames of that coding, or None if they are raw."""
        if coding is not None and coding not in self._decoders:
            self._decoders.setdefault(coding, frames.Decompressor(self.read_dictionary(coding)))
        return self._decoders[coding]

    def damaged(self, number: int, fault: object) -> CorruptDataError:
        """Return the error that names a block and its file."""
        return catalog.damaged_block(self.store, self.contents, number, fault)

    def _with_projection(self, projection: Projection) -> BlockSource:
        return type(self)(self.store, self.contents, self.cache, projection)

    def _parse(self, number: int, header: Data) -> Block:
        try:
            block = Block(self.contents, number, header, self.projection)
        except CorruptDataError as error:
            raise self.damaged(number, error) from error
        codings = {segment.coding for segment in block.segments.values()}
        for coding in codings.union(*(run.codings for run in block.fixed_frames.values())):
            if coding and coding not in self.contents.dictionaries:
                raise self.damaged(number, "it names a dictionary that the index does not")
            self.decoder(coding)
        return block

    def _state(self, forecast: Forecast | None) -> TableState:
        if forecast is None or forecast.open_blocks is None:
            return self._recent
        return forecast.open_blocks[self]

    def _keep(self, block: Block, request: BlockRequest, forecast: Forecast | None, room: float) -> None:
        """Keep a block open while it is wanted. Random access keeps up to `room` bytes of blocks."""
        state = self._state(forecast)
        if forecast is None:
            # Random access has no order to tell the time by, so it uses the count of bytes opened so far.
            room = min(room, _RECENT_BYTES)
            if block.number not in state.blocks:
                self._opened += max(block.size, room / _RECENT_BLOCKS)
                state.expire(self._opened)
            block.until = self._opened + room
        elif request.whole or block.data is None:
            block.until = max(block.until, request.until if block.rows > 1 else 0)
        if forecast is None or block.until > forecast.end:
            state.blocks[block.number] = block
        else:
            state.blocks.pop(block.number, None)

    def _reset(self) -> None:
        """Start with no open block. In a forked child, that drops the pins inherited from its parent."""
        self._recent, self._opened = TableState(), 0.0


_SOURCES: weakref.WeakSet[BlockSource] = weakref.WeakSet()


def _reset_inherited() -> None:
    for source in list(_SOURCES):
        source._reset()


os.register_at_fork(after_in_child=_reset_inherited)
