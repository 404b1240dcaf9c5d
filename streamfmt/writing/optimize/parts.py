"""The results of consecutive inputs: packed rows that wait for a chunk, or chunks that are stored."""

from __future__ import annotations

import functools
import itertools
import operator
import struct
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgpack
import numpy as np
from numpy.typing import NDArray

from streamfmt.format.contents import Contents
from streamfmt.format.raw import WIDE_BYTES, RawBlock, RawSegment, is_repeated, repeated
from streamfmt.format.rows import Key, Row
from streamfmt.format.types import ValueType
from streamfmt.writing.optimize.spool import SpoolBuffer

#: One input that gave samples. `digest` is the hash of all the inputs before it.
ENTRY = np.dtype([("position", "<i8"), ("rows", "<i8"), ("size", "<i8"), ("digest", "<u8")])

#: Packed rows, to be read a slice at a time.
Payload = memoryview | SpoolBuffer

_HEAD = struct.Struct("<QQQ")  # of a run of rows: their number, the bytes of their table, and of wide values


class InputFailure(NamedTuple):
    """An input that was left out `whole`, or one bad record of it."""

    position: int
    message: str
    whole: bool


@dataclass(frozen=True, eq=False)
class InputSpan:
    """The inputs from `start` to `stop`. `digest` is the hash of all the inputs before `stop`."""

    start: int
    stop: int
    digest: int
    failures: list[InputFailure]


@dataclass(frozen=True, eq=False)
class StoredSpan(InputSpan):
    """Inputs whose samples lie in chunks, and the dictionary that each wide column got, or ""."""

    contents: Contents
    codings: dict[Key, str]


@dataclass(frozen=True, eq=False)
class PackedPart(InputSpan):
    """Inputs whose samples are packed rows, from row `first` of `payload` on."""

    entries: NDArray[Any]
    #: The packed rows, or an executor's handle to them.
    payload: Any
    payload_rows: int
    first: int = 0

    def clip(self, start: int, stop: int, digest: int) -> PackedPart:
        """Return the part for some of these inputs."""
        low, high = self.entries["position"].searchsorted([start, stop])
        failures = [failure for failure in self.failures if start <= failure.position < stop]
        first = self.first + int(self.entries["rows"][:low].sum())
        entries = self.entries[low:high]
        return replace(
            self, start=start, stop=stop, digest=digest, failures=failures, entries=entries, first=first
        )


def pack_rows(rows: Sequence[Row], payload: SpoolBuffer) -> None:
    """Add rows to the end of a payload."""
    keys, own_cells, sizes = zip(*rows)
    cells: list[Any] = functools.reduce(operator.iadd, own_cells, [])
    values = cells[1::2]
    # Wide values follow the table as they are, which spares two copies of them.
    apart = values if sum(sizes) > WIDE_BYTES * len(values) else []
    layouts, kinds = _tabulate(keys, 1), _tabulate(cells[::2], len(keys[0]))
    table = msgpack.packb(
        [layouts, kinds, list(map(len, apart)) or values, sizes], unicode_errors="surrogatepass"
    )
    payload.extend([_HEAD.pack(len(rows), len(table), sum(map(len, apart))), table, *apart])


def pack_columns(batch: RawBlock, payload: SpoolBuffer) -> None:
    """Add rows that are encoded by column to the end of a payload."""
    columns = [
        [key, segment.types, _pack_numbers(segment.tags), _pack_numbers(segment.lengths), segment.size]
        for key, segment in batch.segments.items()
    ]
    fields = {"rows": batch.rows, "columns": columns, "ends_block": batch.ends_block}
    table = msgpack.packb(fields, unicode_errors="surrogatepass")
    parts = [part for segment in batch.segments.values() for part in segment.few_parts]
    payload.extend([_HEAD.pack(batch.rows, len(table), batch.size), table, *parts])


def count_rows(payload: Payload) -> int:
    """Return how many rows are packed in a payload."""
    return sum(rows for rows, *_ in _runs(payload))


def unpack_rows(payload: Payload, start: int = 0, stop: int | None = None) -> Iterator[list[Row] | RawBlock]:
    """Yield the rows from `start` to `stop`, some at a time."""
    first = 0
    for count, table_size, place in _runs(payload):
        if first + count > start and (stop is None or first < stop):
            run = payload[place]
            fields = msgpack.unpackb(run[:table_size], use_list=False, unicode_errors="surrogatepass")
            unpack = _unpack_columns if isinstance(fields, dict) else _unpack_cells
            low, high = max(0, start - first), count if stop is None else min(count, stop - first)
            if low < high:
                yield unpack(fields, run[table_size:], low, high)
        first += count


def _runs(payload: Payload) -> Iterator[tuple[int, int, slice]]:
    """Yield each run's number of rows, the bytes of its table, and where it lies."""
    end = 0
    while end < len(payload):
        start = end + _HEAD.size
        rows, table_size, wide_size = _HEAD.unpack(payload[end:start])
        end = start + table_size + wide_size
        yield rows, table_size, slice(start, end)


def _tabulate(values: Sequence[Hashable], period: int) -> tuple[Sequence[Hashable], list[int] | None]:
    """Return a table, and each value's place in it, or None if the values only repeat the table."""
    if period and values[period:] == values[:-period]:
        return values[:period], None
    numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
    return list(numbers), list(map(numbers.__getitem__, values))


def _untabulate(table: list[Any], places: Sequence[int] | None, count: int) -> list[Any]:
    if places is None:
        return (table * -(-count // len(table)))[:count]
    return list(map(table.__getitem__, places))


def _pack_numbers(numbers: NDArray[np.int64]) -> int | bytes:
    return int(numbers[0]) if is_repeated(numbers) else numbers.astype("<i8", copy=False).tobytes()


def _unpack_columns(fields: Any, data: memoryview, start: int, stop: int) -> RawBlock:
    segments, rows, offset = {}, fields["rows"], 0
    for key, types, *numbers, size in fields["columns"]:
        tags, lengths = (repeated(n, rows) if type(n) is int else np.frombuffer(n, "<i8") for n in numbers)
        kinds = [ValueType(*kind) for kind in types]
        segments[key] = RawSegment(kinds, tags, lengths, [data[offset : offset + size]]).part(start, stop)
        offset += size
    return RawBlock(stop - start, segments, fields["ends_block"] and stop == rows)


def _unpack_cells(fields: Any, wide: memoryview, start: int, stop: int) -> list[Row] | RawBlock:
    (layouts, layout_of), (kinds, kind_of), values, sizes = fields
    if len(wide):
        values = [wide[a:b] for a, b in itertools.pairwise(itertools.accumulate(values, initial=0))]
    cells: list[Any] = [None] * (2 * len(values))
    cells[::2], cells[1::2] = _untabulate([ValueType(*kind) for kind in kinds], kind_of, len(values)), values
    if layout_of is None:
        stride = 2 * len(layouts[0])
        return RawBlock.of_cells(stop - start, cells[start * stride : stop * stride], [(0, layouts[0])])
    keys = _untabulate(list(layouts), layout_of, len(sizes))
    edges = itertools.pairwise(itertools.accumulate((2 * len(own) for own in keys), initial=0))
    rows: list[Row] = list(zip(keys, (cells[a:b] for a, b in edges), sizes))
    return rows[start:stop]
