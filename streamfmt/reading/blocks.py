"""An open block: its parsed header, and whichever of its bytes are at hand."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import CorruptDataError
from streamfmt.format import frames
from streamfmt.format.blocks import Coding, Segment, parse_header
from streamfmt.format.columns import width_of
from streamfmt.format.compress import NARROW_BYTES
from streamfmt.format.contents import Contents
from streamfmt.format.frames import CHECKSUM, START, STORED, Data
from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType
from streamfmt.reading.buffers import Buffer
from streamfmt.storage.files import OpenFile

#: [frames, 4], as `Segment.frames`.
FrameTable = NDArray[np.uint32]

#: From this size on, a frame is best read from its file, straight into its own `bytes`.
LARGE_FRAME_BYTES = 8 << 10


class FixedColumns(NamedTuple):
    """Narrow columns whose values all have one width, and which are copied together as one array."""

    types: Mapping[Key, ValueType]
    width: int


class Projection(NamedTuple):
    """The columns that are read, by the way in which they are copied."""

    keys: list[Key]
    fixed: list[FixedColumns]
    variable: list[Key]

    @classmethod
    def of(cls, contents: Contents, keys: list[Key]) -> Projection:
        """Return the projection that reads whole rows of these columns."""
        narrow: dict[int, dict[Key, ValueType]] = {}
        variable = []
        for key in keys:
            column = contents.columns[key]
            kind = column.stacked(contents.samples)
            if kind and width_of(kind) < NARROW_BYTES:
                narrow.setdefault(width_of(kind), {})[key] = kind
            else:
                variable.append(key)
        return cls(keys, [FixedColumns(types, width) for width, types in narrow.items()], variable)


class FrameRun(NamedTuple):
    """Frames that are decoded together, and whose contents are joined."""

    table: FrameTable
    codings: list[Coding]  # [frames]


class NarrowContent(NamedTuple):
    """A block's narrow columns, decompressed and joined."""

    data: Any  # bytes, or a map
    #: Where each group of fixed columns starts, by its width.
    starts: dict[int, int]
    #: The narrow columns whose values vary in width.
    segments: Sequence[Segment] = ()
    #: [segments, rows + 1]: where each of their values starts.
    edges: NDArray[np.uint32] = np.zeros((0, 1), np.uint32)


class BlockBytes:
    """Bytes of a block, in one or more buffers whose slices are `bytes`: maps, files or downloads."""

    def __init__(self, buffers: Sequence[Any], origins: Sequence[int], *, whole: bool = False) -> None:
        """`origins` say where each buffer starts, in rising order, counted from the block's first byte."""
        self.buffers, self.origins = buffers, origins
        #: Whether one buffer in memory holds all of the block.
        self.whole = whole
        #: The first buffer and its origin.
        self.first = (Buffer.of(buffers[0]), origins[0]) if buffers else (Buffer.of(b""), 0)
        self.in_file = isinstance(self.first[0].owner, OpenFile)
        #: Whether the block's own checksum has been found right, so that its frames need no check.
        self.verified = False
        #: The bytes that can still be checked frame by frame before it pays to check the whole block.
        self.bytes_until_block_check: float = len(buffers[0]) / 8 if whole else float("inf")

    def slices(self, starts: NDArray[Any], sizes: NDArray[Any]) -> list[Data]:
        """Return some runs of bytes, each of which lies in one buffer."""
        if len(self.buffers) == 1:
            return frames.slices(itertools.repeat(self.buffers[0]), starts - np.int64(self.origins[0]), sizes)
        if not self.buffers:
            return [b""] * len(starts)
        origins = np.array(self.origins)
        buffer_numbers = origins.searchsorted(starts, "right") - 1
        return frames.slices(
            map(self.buffers.__getitem__, buffer_numbers.tolist()), starts - origins[buffer_numbers], sizes
        )

    def view(self, start: int, size: int) -> memoryview:
        """Return a run of a whole block's bytes, with no copy."""
        offset = start - self.origins[0]
        return memoryview(self.buffers[0])[offset : offset + size]

    def checked_frames(self, table: FrameTable) -> list[Data]:
        """Return the bytes of some frames. A wrong checksum raises CorruptDataError."""
        if len(table) == len(self.buffers) == 1:  # as in most narrow columns, where arrays would take longest
            [(start, size, _, checksum)] = table.tolist()
            found = [self.buffers[0][start - self.origins[0] : start - self.origins[0] + size]]
            intact = self.verified or frames.checksum(found[0]) & 0xFFFFFFFF == checksum
        else:
            found = self.slices(table[:, START], table[:, STORED])
            intact = self.verified or frames.checksums(found).tobytes() == table[:, CHECKSUM].tobytes()
        if not intact:
            raise CorruptDataError("checksum mismatch")
        return found


class Block:
    """What a reader keeps of a block while it has rows of it to fetch."""

    def __init__(self, contents: Contents, number: int, header: Data, projection: Projection) -> None:
        """`header` has been checked against its checksum."""
        self.number = number
        self.rows, self.size, _, _, _ = contents.blocks.item(number)
        segments = parse_header(header, self.rows, self.size)
        for key, segment in segments.items():
            column = contents.columns.get(key)
            for kind in segment.types:
                if column is None or kind.kind not in column.kinds:
                    raise index_mismatch(key)
        #: The frames of each group of fixed columns, by its width. A `Segment` for each column would cost too
        #: much in a table with many columns.
        self.fixed_frames: dict[int, FrameRun] = {}
        self.segments = {key: segments[key] for key in projection.variable if key in segments}
        for group in projection.fixed:
            checked = [
                self._check_fixed(segments.get(key), key, kind, group.width)
                for key, kind in group.types.items()
            ]
            self.fixed_frames[group.width] = frames_of(checked)
        #: The bytes of all that is read of the block, if they are kept.
        self.data: BlockBytes | None = None
        #: Its narrow columns, if they have been decoded and there was room to keep them.
        self.decoded: NarrowContent | None = None
        #: The time, as in `Forecast`, at which its reader closes it.
        self.until = 0.0

    def all_frames(self) -> FrameTable:
        """Return the frames of all the columns that are read."""
        tables = [run.table for run in self.fixed_frames.values()]
        tables += [segment.frames for segment in self.segments.values()]
        return np.concatenate([np.zeros((0, 4), np.uint32), *tables])

    def _check_fixed(self, segment: Segment | None, key: Key, kind: ValueType, width: int) -> Segment:
        if segment is None or segment.raw_size != width * self.rows or segment.types[0][:2] != kind[:2]:
            raise index_mismatch(key)
        return segment


def header_is_intact(contents: Contents, number: int, data: Any) -> bool:
    """Tell whether `data`, a block or just its header, starts with a header that has the index's checksum."""
    _, _, size, _, checksum = contents.blocks.item(number)
    return bool(frames.checksum(data[:size]) == checksum)


def block_is_intact(contents: Contents, number: int, data: Any) -> bool:
    """Tell whether a whole block has the checksum that the index gives it."""
    return bool(frames.checksum(data) & 0xFFFFFFFF == contents.blocks["checksum"][number])


def frames_of(segments: Sequence[Segment]) -> FrameRun:
    """Return all the frames of some segments."""
    if all(len(segment.checksums) == 4 for segment in segments):  # far quicker than a table for each
        rows = [(s.start, s.size, s.raw_size, int.from_bytes(s.checksums, "little")) for s in segments]
        return FrameRun(np.array(rows, np.uint32), [segment.coding for segment in segments])
    codings = [coding for segment in segments for coding in [segment.coding] * len(segment.frames)]
    return FrameRun(np.concatenate([segment.frames for segment in segments]), codings)


def join_runs(runs: Sequence[FrameRun]) -> FrameRun:
    """Return the frames of one or more runs, one after another."""
    if len(runs) == 1:
        return runs[0]
    codings = [coding for run in runs for coding in run.codings]
    return FrameRun(np.concatenate([run.table for run in runs]), codings)


def index_mismatch(key: Key) -> CorruptDataError:
    """Return the error for a segment that contradicts what the index says of its column."""
    return CorruptDataError(f"the column {key!r} is not what the index says")


class MemoryBudget:
    """Counts the memory that a process's open blocks hold in total, to keep it under a limit."""

    def __init__(self) -> None:
        self._used = 0
        # Finalizers add to this and take no lock: they also run in a forked child, before it has a new one.
        self._freed: list[int] = []
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def has_room(self, size: int, limit: float) -> bool:
        """Tell whether `size` more bytes stay within `limit`."""
        with self._lock:
            while self._freed:
                self._used -= self._freed.pop()
            return self._used + size <= limit

    def take(self, owner: object, size: int, limit: float) -> bool:
        """Count `size` more bytes until `owner` is collected, if there is room. Tell whether there was."""
        with self._lock:
            if not self.has_room(size, limit):
                return False
            self._used += size
        weakref.finalize(owner, self._freed.append, size).atexit = False
        return True

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()
