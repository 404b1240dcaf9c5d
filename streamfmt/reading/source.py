"""What local and remote datasets share: one version's blocks, opened on demand."""

from __future__ import annotations

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from streamfmt import catalog
from streamfmt.cache.cache import Clock
from streamfmt.errors import CorruptDataError
from streamfmt.format import frames
from streamfmt.format.blocks import Coding, Segment
from streamfmt.format.contents import Contents, chunk_path
from streamfmt.format.frames import Data
from streamfmt.format.rows import Key
from streamfmt.reading.blocks import OpenBlock, Table
from streamfmt.storage.files import OpenFile
from streamfmt.storage.store import Store

T = TypeVar("T")

#: Work that has begun. Calling it waits for the result.
Pending = Callable[[], T]

_RECENT_BLOCKS = 1024
_RECENT_BYTES = 256 << 20


class Holds:
    """Keeps the blocks of a plan open until their time is up."""

    def __init__(self) -> None:
        self._until: dict[Source, dict[OpenBlock, float]] = {}

    def keep(self, block: OpenBlock, until: float, now: float | None) -> None:
        """Hold a block up to that time at least. One whose time is up `now` is let go."""
        own = self._until.setdefault(block.source, {})
        own[block] = until = max(until, own.get(block, until))
        if now is not None and until <= now:
            self._drop(own, block)

    def expire(self, now: float, source: Source | None = None) -> None:
        """Let go of the blocks whose time is up, or only of one source's."""
        for own in self._until.copy().values() if source is None else [self._until.get(source, {})]:
            for block in [block for block, until in own.copy().items() if until <= now]:
                self._drop(own, block)

    def clear(self) -> None:
        """Hold nothing."""
        self._until.clear()

    @staticmethod
    def _drop(own: dict[OpenBlock, float], block: OpenBlock) -> None:
        own.pop(block, None)
        if block.fleeting:
            block.release()


@dataclass(frozen=True)
class Outlook:
    """What a reader that follows a plan knows of its rows' future. It changes no result."""

    #: [rows]: whether this machine reads enough of the row's block to download it whole.
    home: NDArray[np.bool_]
    #: [rows, 2]: when, on `clock`, the row's block is done with, and when it is needed again.
    times: NDArray[np.float64] | None = None
    clock: Clock | None = None
    #: When the last of the rows is read, if the cache has no room for old and new blocks at once. Rows are
    #: then copied out, so that a block that is done with by then can give way.
    end: float | None = None
    #: Whether the open blocks should fit, so that a cache that is full will soon have room.
    hopeful: bool = False
    holds: Holds = field(default_factory=Holds)
    cancelled: threading.Event | None = None
    #: Set once someone waits for the rows.
    due: threading.Event | None = None

    def __getitem__(self, rows: Any) -> Outlook:
        return replace(self, home=self.home[rows], times=None if self.times is None else self.times[rows])


class Request(NamedTuple):
    """Some blocks to open, in rising order. The outlook has a row for each; it is None in random access."""

    blocks: list[int]
    keys: Sequence[Key]
    outlook: Outlook | None
    #: Damage was seen: use no block that is open, and check what the cache holds.
    afresh: bool = False


class _Open:
    """What one process has open."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.loading = threading.Lock()
        self.blocks: weakref.WeakValueDictionary[int, OpenBlock] = weakref.WeakValueDictionary()
        self.files: weakref.WeakValueDictionary[int, OpenFile] = weakref.WeakValueDictionary()  # by chunk
        self.recent: OrderedDict[OpenBlock, None] = OrderedDict()
        self.recent_bytes = 0
        self.counts: Counter[str] = Counter()


class Source(ABC):
    """Opens the blocks of one version. Threads can share it, and it survives fork and pickling."""

    def __init__(self, store: Store, contents: Contents) -> None:
        self.__setstate__({"store": store, "contents": contents})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_open", "_decoders")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open = _Open()
        self._decoders: dict[Coding, frames.Decoder | None] = {None: None, "": frames.PLAIN}
        _SOURCES.add(self)

    store: Store
    contents: Contents
    #: Whether values are read from their file, which frees the GIL, and not from a map.
    by_position = False

    @abstractmethod
    def visit(self, request: Request, work: Callable[[int, OpenBlock], T]) -> Pending[list[T]]:
        """Begin to call `work(place, block)` for each block, on any thread, and give the results in order."""

    def fetch_frames(self, block: OpenBlock, segment: Segment, table: Table) -> Sequence[Data]:
        """Return checked frames of a segment that the block does not have at hand."""
        raise NotImplementedError("only a remote block can lack a segment")

    def read_dictionary(self, name: str) -> bytes:
        """Return a dictionary that the index lists."""
        return catalog.read_dictionary(self.store, name)

    def counts(self) -> dict[str, float]:
        """Return what this process has downloaded, and what the cache has spared it."""
        return {}

    def decoder(self, block: int, coding: Coding) -> frames.Decoder | None:
        """Return what decodes a segment of that block, or None if it is raw."""
        if coding is not None and coding not in self._decoders:
            if coding not in self.contents.dictionaries:
                raise self.damaged(block, "it names a dictionary that the index does not")
            with self._open.loading:
                if coding not in self._decoders:
                    self._decoders[coding] = frames.Decoder(self.read_dictionary(coding))
        return self._decoders[coding]

    def check_header(self, block: int, data: Any) -> None:
        """Refuse a block, or the header of one, whose header is damaged."""
        _, _, size, _, checksum = self.contents.blocks.item(block)
        if frames.checksum(data[:size]) != checksum:
            raise self.damaged(block, "checksum mismatch")

    def check_block(self, block: int, data: Any) -> None:
        """Refuse a whole block if any byte of it is damaged."""
        if frames.checksums([data])[0] != self.contents.blocks["checksum"][block]:
            raise self.damaged(block, "checksum mismatch")

    def damaged(self, block: int, fault: object) -> CorruptDataError:
        """Return the error that names a block and its file."""
        chunk, _ = self.contents.place_of(block)
        name = chunk_path(self.contents.chunk_name(chunk))
        return catalog.damaged(
            self.store, name, f"block {block - self.contents.chunk_starts[chunk]}: {fault}"
        )

    def _already_open(self, request: Request) -> list[OpenBlock | None]:
        with self._open.lock:
            return [None if request.afresh else self._open.blocks.get(block) for block in request.blocks]

    def _remember(self, block: OpenBlock, request: Request, room: int = _RECENT_BYTES) -> None:
        """Let later reads find the block. After random access, keep the latest blocks open for them."""
        state = self._open
        with state.lock:
            state.blocks[block.number] = block
            if request.outlook is None:
                state.recent_bytes += 0 if block in state.recent else block.size
                state.recent[block] = None
                state.recent.move_to_end(block)
                room = min(room, _RECENT_BYTES)
                while len(state.recent) > 1 and (
                    state.recent_bytes > room or len(state.recent) > _RECENT_BLOCKS
                ):
                    state.recent_bytes -= state.recent.popitem(last=False)[0].size


_SOURCES: weakref.WeakSet[Source] = weakref.WeakSet()


def _close_inherited() -> None:
    """Drop the parent's locks, and its pins on the cache."""
    for source in list(_SOURCES):
        source._open = _Open()


os.register_at_fork(after_in_child=_close_inherited)
