"""An open block: its parsed header, and whichever of its bytes are at hand."""

from __future__ import annotations

import itertools
import mmap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import CorruptDataError
from streamfmt.format import frames
from streamfmt.format.blocks import Segment, parse_header
from streamfmt.format.frames import CHECKSUM, RAW, START, STORED, Data
from streamfmt.format.rows import Key
from streamfmt.storage.files import OpenFile

if TYPE_CHECKING:
    from streamfmt.reading.source import Source

Table = NDArray[np.uint32]  # [frames, 4]


class Stretch(NamedTuple):
    """Some bytes, as the bytes object, mmap or open file that they lie in and their place there."""

    owner: Any
    offset: int

    @classmethod
    def of(cls, view: Any) -> Stretch:
        """Return what lies behind a memoryview or an array. Slices of that are much cheaper to make."""
        owner = view
        while isinstance(owner, memoryview | np.ndarray):
            owner = owner.obj if isinstance(owner, memoryview) else owner.base
        if not isinstance(owner, bytes | mmap.mmap) or not len(view):
            return cls(memoryview(view), 0)
        return cls(
            owner, np.frombuffer(view, np.uint8).ctypes.data - np.frombuffer(owner, np.uint8).ctypes.data
        )

    @property
    def in_file(self) -> bool:
        """Whether the bytes must be read from a file, and cannot be viewed in memory."""
        return isinstance(self.owner, OpenFile)

    def uncopied(self) -> Any:
        """Return the owner in a form whose slices are no copies, if it has one."""
        return self.owner if self.in_file else memoryview(self.owner)


class OpenBlock:
    """One block, kept open by whoever still has rows of it to decode."""

    def __init__(self, source: Source, number: int, data: memoryview) -> None:
        """`data` is the block's header, or all of the block."""
        self.rows, self.size, header_size, _, _ = source.contents.blocks.item(number)
        self.source = source
        self.number = number
        source.check_header(number, data)
        try:
            self.segments = parse_header(data[:header_size], self.rows, self.size)
        except CorruptDataError as error:
            raise self.damaged(error) from error
        for key, segment in self.segments.items():
            # Readers decide from the index alone whether decoding can run Pillow or the user's code.
            column = source.contents.columns.get(key)
            if column is None or not column.kinds.issuperset([kind.kind for kind in segment.types]):
                raise self.damaged(f"the column {key!r} is not what the index says")
        #: Whole segments as they are stored. Their frames are checked when they are used.
        self.stored: dict[Key, Stretch] = {}
        # The cache knows a pin by the array that it handed out.
        self._held: list[Any] = []
        if len(data) == self.size:
            self.keep(self.segments.values(), data, 0)
        #: The block fits neither the cache nor memory, so each read downloads what it wants of it.
        self.spilled = False
        #: The block gives up its room before its rows are decoded.
        self.fleeting = False
        #: How many of the stored bytes lie in memory, not in a file.
        self.in_memory = 0
        #: When the cache was told that the block is needed again.
        self.again: float | None = None
        self._contents: dict[Key, Stretch] = {}

    def keep(self, segments: Iterable[Segment], data: memoryview, start: int) -> None:
        """Have these segments at hand. `data` holds them, and starts `start` bytes into the block."""
        owner, offset = Stretch.of(data)
        self._held.append(data)
        self.place(segments, owner, offset - start)

    def place(self, segments: Iterable[Segment], owner: Any, offset: int) -> None:
        """Note that these segments lie in `owner`, where the block starts at `offset`."""
        self.stored.update({s.key: Stretch(owner, offset + s.start) for s in segments})

    def release(self) -> None:
        """Let go of the stored bytes."""
        stored, self.stored, self._held, self.in_memory = self.stored, {}, [], 0
        self._contents = {
            key: own for key, own in self._contents.copy().items() if own is not stored.get(key)
        }

    def lacking(self, keys: Sequence[Key]) -> list[Segment]:
        """Return the segments of these columns that are not at hand, in their stored order."""
        absent = self.segments.keys() - self.stored.keys()
        return [s for key, s in self.segments.items() if key in absent and key in keys] if absent else []

    def lasting(self, key: Key) -> Stretch | None:
        """Return a stored segment, unless what is wanted of it must be copied out."""
        return None if self.spilled or self.fleeting else self.stored.get(key)

    def damaged(self, fault: object) -> CorruptDataError:
        """Return the error that names this block."""
        return self.source.damaged(self.number, fault)

    def checked_frames(self, segment: Segment, table: Table) -> Sequence[Data]:
        """Return some frames of a segment, downloading them if need be."""
        stored = self.stored.get(segment.key)
        if stored is None:
            return self.source.fetch_frames(self, segment, table)
        return self.check(stored.owner, table, -stored.offset)

    def check(self, data: Any, table: Table, start: int = 0) -> list[Data]:
        """Return the frames within `data`, which starts `start` bytes into their segment."""
        data = data.data if isinstance(data, np.ndarray) else data
        if len(table) == 1:  # as in every narrow column, where arrays would cost more than the check
            [(first, size, _, expected)] = table.tolist()
            found = [data[first - start : first - start + size]]
            sound = frames.checksum(found[0]) & 0xFFFFFFFF == expected
        else:
            starts = table[:, START].astype(np.int64) - start
            found, sums = frames.checked_slices(itertools.repeat(data), starts, table[:, STORED])
            sound = sums.tobytes() == table[:, CHECKSUM].tobytes()
        if not sound:
            raise self.damaged("checksum mismatch")
        return found

    def content(self, segment: Segment) -> Stretch:
        """Return all of a narrow segment, checked and uncompressed. That is done once."""
        content = self._contents.get(segment.key)
        if content is None:
            found = self.checked_frames(segment, segment.frames)
            content = self.lasting(segment.key)
            if decoder := self.source.decoder(self.number, segment.coding):
                try:
                    content = Stretch(decoder.stream(found, segment.frames[:, RAW]), 0)
                except CorruptDataError as error:
                    raise self.damaged(error) from error
            elif content is None or content.in_file:
                content = Stretch(b"".join(found), 0)
            self._contents[segment.key] = content
        return content
