"""One stored value as a read-only, seekable file, whose reads fetch only the frames that they touch."""

from __future__ import annotations

import bisect
import contextlib
import io
import operator
import threading
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import msgpack
import numpy as np

from streamfmt.errors import CorruptDataError
from streamfmt.format import values
from streamfmt.format.frames import RAW, Data
from streamfmt.format.rows import Key
from streamfmt.format.types import MISSING, NONE, ValueType
from streamfmt.media.seekable import as_file
from streamfmt.reading.blocks import Block
from streamfmt.reading.source import BlockSource

if TYPE_CHECKING:
    from streamfmt.reading.table import Table

# Up to this size a value is stored in one frame, so all of it is fetched anyway, and best ahead of time.
_LARGE_VALUE_BYTES = 2 << 20

# A file keeps this much of what it fetched last, and fetches up to half of it ahead of a sequential reader.
_KEPT_BYTES = 4 << 20

# What is fetched ahead is this share of what has been read in one run, so little of it is ever wasted.
_READ_AHEAD_SHARE = 1 / 4

# In a dict, the entries before "bytes" are looked for within this many bytes.
_DICT_HEAD_BYTES = 16 << 10
_MSGPACK_BIN32 = b"\xc6"


class ValueFile(io.BufferedIOBase):
    """A run of one column's bytes in a block. Every frame is checked. It survives a fork and pickling."""

    mode = "rb"

    def __init__(self, source: BlockSource, block: Block, start: int, size: int) -> None:
        """`source` and `block` are for one column, and `start` is counted in its uncompressed stream."""
        self._source, self._block, self._start, self._size = source, block, start, size
        [self._segment] = block.segments.values()
        self._edges: list[int] = self._segment.frame_starts.tolist()
        self._position = 0
        self._kept: dict[int, Data] = {}  # by frame, with the one that was used last at the end
        self._run = (0, 0)  # the latest bytes that were read with no seek between them
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"<stored file of {self._size:,} bytes>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._source, self._block.number, self._start, self._size, self.tell())

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._kept = {}
        super().close()

    def tell(self) -> int:
        if self.closed:
            raise ValueError("I/O operation on closed file.")
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        origins: dict[int, int] = {io.SEEK_SET: 0, io.SEEK_CUR: self.tell(), io.SEEK_END: self._size}
        if whence not in origins or (whence == io.SEEK_SET and offset < 0):
            raise ValueError(f"Cannot seek to {offset} with whence={whence}.")
        self._position = max(0, origins[whence] + operator.index(offset))
        return self._position

    def read(self, size: int | None = -1, /) -> bytes:
        with self._lock:
            data = self._read_at(self.tell(), self._size if size is None or size < 0 else size)
            self._position += len(data)
        return data

    read1 = read

    def peek(self, size: int = 0, /) -> bytes:
        """Return some of the next bytes, and stay in place. `readline` looks for a line's end in them."""
        with self._lock:
            return self._read_at(self.tell(), max(size, 1024))

    def part(self, start: int, size: int) -> ValueFile:
        """Return a file of some of this one's bytes, which takes over the frames that are at hand."""
        file = ValueFile(self._source, self._block, self._start + start, min(size, self._size - start))
        file._kept = self._kept
        return file

    def _read_at(self, position: int, size: int) -> bytes:
        low, end, edges = self._start + position, self._start + self._size, self._edges
        high = min(low + size, end)
        if high <= low:
            return b""
        began, ended = self._run
        began = began if began <= low <= ended else low
        self._run = began, high
        numbers = self._covering(low, high)
        if not all(number in self._kept for number in numbers):
            ahead = min(int((low - began) * _READ_AHEAD_SHARE), _KEPT_BYTES // 2)
            self._fetch([n for n in self._covering(low, min(high + ahead, end)) if n not in self._kept])
        parts = []
        for number in numbers:
            self._kept[number] = content = self._kept.pop(number)
            parts.append(memoryview(content)[max(0, low - edges[number]) : high - edges[number]])
        kept = sum(map(len, self._kept.values()))
        # The frame of this read always stays. It may be all of a value that was stored in one frame.
        while kept > _KEPT_BYTES and len(self._kept) > 1:
            kept -= len(self._kept.pop(next(iter(self._kept))))
        return b"".join(parts)

    def _covering(self, low: int, high: int) -> list[int]:
        """Return the frames that hold the bytes from `low` to `high`."""
        edges = self._edges
        touched = range(bisect.bisect_right(edges, low) - 1, bisect.bisect_left(edges, high))
        return [number for number in touched if edges[number] < edges[number + 1]]

    def _fetch(self, numbers: list[int]) -> None:
        table = self._segment.frames[numbers]
        contents = self._source.read_frames(self._block, table)
        if decoder := self._source.decoder(self._segment.coding):
            try:
                contents = list(map(decoder.decompress_one, contents, table[:, RAW].tolist()))
            except CorruptDataError as error:
                raise self._source.damaged(self._block.number, error) from error
        self._kept.update(zip(numbers, contents))


def open_stored(source: BlockSource, number: int, row: int, key: Key) -> BinaryIO | None:
    """Return what `Table.open` does, for a row of a stored block."""
    source = source.of_column(key)
    [block] = source.headers([number])
    segment = block.segments.get(key)
    if segment is None:
        return None
    kind = segment.types[segment.tags[row]]
    file = ValueFile(source, block, int(segment.value_starts[row]), int(segment.lengths[row]))
    if kind.kind in ("bytes", "bytearray", "image"):
        return cast(BinaryIO, file)
    if kind.kind == "dict" and (place := _find_bytes_entry(file.peek(_DICT_HEAD_BYTES))):
        return cast(BinaryIO, file.part(*place))
    return _in_memory(kind, file.read())


def open_gathered(table: Table, row: int, key: Key) -> BinaryIO | None:
    """Return what `Table.open` does, for a table that can only read a value whole."""
    column = table.fetch(np.array([row])).gather(0, 1)[key]
    return _in_memory(column.type_of(0), bytes(column.data[0]))


def holds_large_values(table: Table, key: Key) -> bool:
    """Tell whether most of a column's bytes lie in values that are better opened than read ahead."""
    if table.schema.form == "mixed":  # its columns cannot be read apart
        return False
    blocks = np.flatnonzero(table.block_rows)
    sizes = (table if key is None else table.with_columns([key])).row_bytes(blocks, copied=True)
    totals = sizes * table.block_rows[blocks]
    return bool(2 * totals[sizes >= _LARGE_VALUE_BYTES].sum() > totals.sum())


def _in_memory(kind: ValueType, data: bytes) -> BinaryIO | None:
    return None if kind in (MISSING, NONE) else as_file(values.decode(kind, data, open_images=False))


def _find_bytes_entry(head: bytes) -> tuple[int, int] | None:
    """Return the start and size of a large entry "bytes" in a stored dict, given its first bytes."""
    unpacker = msgpack.Unpacker()
    unpacker.feed(head)
    with contextlib.suppress(ValueError, TypeError, msgpack.OutOfData):  # decoding it whole will explain
        for _ in range(unpacker.read_map_header()):
            if unpacker.unpack() == "bytes":
                start = unpacker.tell() + 5
                marker, size = head[start - 5 : start - 4], head[start - 4 : start]
                return (start, int.from_bytes(size)) if marker == _MSGPACK_BIN32 and len(size) == 4 else None
            unpacker.skip()
    return None


def _reopen(source: BlockSource, number: int, start: int, size: int, position: int) -> ValueFile:
    file = ValueFile(source, source.headers([number])[0], start, size)
    file.seek(position)
    return file
