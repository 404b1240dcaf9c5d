"""A stored block's header: which segments it has, and where their values and frames lie."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import CorruptDataError, UnsupportedValueError
from streamfmt.format import frames, limits, messages
from streamfmt.format.frames import CHECKSUM, RAW, START, STORED, Data
from streamfmt.format.raw import is_repeated, repeated
from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType, parse_type
from streamfmt.lazy import cached_property

#: How a segment's frames are stored: None if raw, "" for zstd alone, or else a dictionary's name.
Coding = str | None

Numbers = NDArray[np.integer[Any]]

_WIDTHS = {1: "<u1", 2: "<u2", 4: "<u4"}


@dataclass(eq=False)
class Segment:
    """One column of a block: a stream of values, cut into frames."""

    key: Key
    types: list[ValueType]
    tags: Numbers  # [rows], into `types`
    lengths: Numbers  # [rows]
    coding: Coding
    stored_sizes: Numbers  # [frames]
    raw_sizes: Numbers  # [frames]
    checksums: bytes  # four for each frame
    frame_per_value: bool
    start: int  # in the block
    size: int
    raw_size: int

    @cached_property
    def frames(self) -> NDArray[np.uint32]:
        """[frames, 4]: each frame's START, STORED, RAW and CHECKSUM."""
        table = np.empty((len(self.raw_sizes), 4), np.uint32)
        table[:, STORED], table[:, RAW] = self.stored_sizes, self.raw_sizes
        table[:1, START], table[1:, START] = self.start, self.stored_sizes[:-1]
        np.add.accumulate(table[:, START], out=table[:, START])
        table[:, CHECKSUM] = np.frombuffer(self.checksums, "<u4")
        return table

    @cached_property
    def value_starts(self) -> NDArray[np.uint32]:
        """[rows + 1]: where each value starts in the uncompressed stream."""
        return _starts(self.lengths)

    @cached_property
    def frame_starts(self) -> NDArray[np.uint32]:
        """[frames + 1]: where each frame starts in the uncompressed stream."""
        return _starts(self.raw_sizes)

    @cached_property
    def itemsizes(self) -> Numbers:
        """[rows]: the bytes of one element of each value that is a run of numbers, and else 0."""
        sizes = [
            kind.dtype.itemsize if kind.dtype is not None and kind.is_vector else 0 for kind in self.types
        ]
        return np.array(sizes, np.uint8)[self.tags]

    @cached_property
    def element_starts(self) -> NDArray[np.uint32]:
        """[rows + 1]: how many elements the runs of numbers before each row hold."""
        return _starts(np.where(self.itemsizes, self.lengths // np.maximum(self.itemsizes, 1), 0))


def pack_segment(
    key: Key,
    types: list[ValueType],
    tags: Numbers,
    lengths: Numbers,
    coding: Coding,
    raw_sizes: Numbers,
    stored: list[Data],
) -> list[Any]:
    """Return a segment's entry in the header."""
    return [
        key,
        types,
        _pack_numbers(tags),
        _pack_numbers(lengths),
        coding,
        None if np.array_equal(raw_sizes, lengths) else _pack_numbers(raw_sizes),
        None if coding is None else _pack_numbers(np.fromiter(map(len, stored), np.int64, len(stored))),
        frames.checksums(stored).astype("<u4").tobytes(),
    ]


def pack_header(entries: list[list[Any]], encoder: frames.Compressor | None) -> bytes:
    """Return a block's header: its uncompressed size, or 0 if it is not compressed, and the entries."""
    raw: bytes = msgpack.packb(entries, unicode_errors="surrogatepass")
    if len(raw) > limits.MAX_HEADER_BYTES:
        raise UnsupportedValueError(
            "A block's values have so many types that its header is past the limit of 64 MiB. "
            "Write with a smaller block_bytes."
        )
    if encoder is not None and len(packed := encoder.compress([raw])[0]) < len(raw):
        return len(raw).to_bytes(4, "little") + packed
    return bytes(4) + raw


def parse_header(header: Data, rows: int, block_size: int) -> dict[Key, Segment]:
    """Return the segments of a block of `rows` rows. They cover its bytes exactly."""
    raw_size = int.from_bytes(header[:4], "little")
    _require(raw_size <= min(limits.MAX_HEADER_BYTES, len(header) * limits.MAX_EXPANSION), "is too large")
    body = frames.PLAIN.decompress_one(header[4:], raw_size) if raw_size else header[4:]
    try:
        entries = messages.unpack(body, lists=False)
    except (ValueError, TypeError) as error:
        raise CorruptDataError(f"the block's header is malformed ({messages.fault(error)})") from error
    _require(type(entries) is tuple, "is no list")
    _require(len(entries) <= min(limits.MAX_COLUMNS, limits.MAX_BLOCK_CELLS // rows), "has too many columns")
    segments: dict[Key, Segment] = {}
    described: dict[tuple[Any, ...], Segment] = {}  # those with one frame, by how they describe their values
    start = len(header)
    for entry in entries:
        _require(type(entry) is tuple and len(entry) >= 8, "has a malformed segment")
        segment = _parse_like_earlier(described, entry, start)
        if segment is None:
            segment = _parse_segment(entry, rows, start)
            if len(segment.raw_sizes) == 1:
                described[entry[1:6]] = segment
        segments[segment.key] = segment
        start += segment.size
    _require(len(segments) == len(entries), "names a column twice")
    _require(start == block_size, "does not cover the block exactly")
    _require(sum(s.raw_size for s in segments.values()) <= limits.MAX_BLOCK_BYTES, "claims too many bytes")
    return segments


def _parse_like_earlier(described: Mapping[Any, Segment], entry: Any, start: int) -> Segment | None:
    """Return the segment of an entry that describes its values just as an earlier entry did.

    Most entries do so in a table with many columns, and they need few checks. Return None, for the full
    parser, unless the entry is well formed and has one frame.
    """
    key, checksum = entry[0], entry[7]
    if not (type(key) is str and type(checksum) is bytes and len(checksum) == 4):
        return None
    try:
        earlier = described[entry[1:6]]
    except (KeyError, TypeError):  # a malformed entry may hold a map, which has no hash
        return None
    size = earlier.raw_size if earlier.coding is None else entry[6]
    if type(size) is not int:
        return None
    if not 0 < earlier.raw_size <= size * limits.MAX_EXPANSION or size >= 1 << 32:
        return None
    return Segment(
        key,
        earlier.types,
        earlier.tags,
        earlier.lengths,
        earlier.coding,
        repeated(size, 1, "<u4"),
        earlier.raw_sizes,
        checksum,
        earlier.frame_per_value,
        start,
        size,
        earlier.raw_size,
    )


def _parse_segment(entry: Any, rows: int, start: int) -> Segment:
    key, types, tags, lengths, coding, raw_sizes, stored_sizes, checksums = entry[:8]
    _require(key is None or type(key) in (str, int), "has a malformed key")
    _require(type(types) is tuple and type(checksums) is bytes and len(checksums) % 4 == 0, "is malformed")
    _require(coding is None or type(coding) is str, "has an unknown coding")
    count = len(checksums) // 4
    tags, top_tag = _parse_numbers(tags, rows, np.maximum)
    lengths, raw_size = _parse_numbers(lengths, rows, np.add)
    raw, framed = (lengths, raw_size) if raw_sizes is None else _parse_numbers(raw_sizes, count, np.add)
    stored, size = (raw, framed) if coding is None else _parse_numbers(stored_sizes, count, np.add)
    _require(top_tag < len(types) <= rows, "has types that do not fit its values")
    _require(len(raw) == count and framed == raw_size, "has frames that do not cover the values")
    _require(raw_sizes is None or count <= raw_size, "has empty frames")
    _require(raw_size <= min(limits.MAX_BLOCK_BYTES, size * limits.MAX_EXPANSION), "claims too many bytes")
    kinds = [parse_type(kind) for kind in types]
    per_value = raw_sizes is None
    return Segment(
        key, kinds, tags, lengths, coding, stored, raw, checksums, per_value, start, size, raw_size
    )


def _pack_numbers(numbers: Numbers) -> int | bytes:
    """Return one int if all the numbers are equal, and else their bytes in the narrowest width."""
    if len(numbers) and is_repeated(numbers):
        return int(numbers[0])
    top = int(numbers.max(initial=0))
    if numbers.min(initial=top) == top:
        return top
    if top < 1 << 8:
        width = 1
    elif top < 1 << 16:
        width = 2
    else:
        width = 4
    return numbers.astype(_WIDTHS[width]).tobytes()


def _parse_numbers(stored: Any, count: int, fold: np.ufunc) -> tuple[Numbers, int]:
    """Return what `_pack_numbers` stored, and its sum or maximum."""
    if type(stored) is int and 0 <= stored < 1 << 32:
        return repeated(stored, count, "<u4"), stored * count if fold is np.add else stored
    width, rest = divmod(len(stored), count) if type(stored) is bytes and count else (0, 0)
    _require(width in _WIDTHS and not rest, "has a malformed list of numbers")
    numbers = np.frombuffer(stored, _WIDTHS[width])
    return numbers, int(fold.reduce(numbers))


def _starts(sizes: Numbers) -> NDArray[np.uint32]:
    starts = np.zeros(len(sizes) + 1, np.uint32)
    np.add.accumulate(sizes, dtype=np.uint32, out=starts[1:])
    return starts


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise CorruptDataError(f"the block's header {fault}")
