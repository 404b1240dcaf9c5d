"""Formats that store each sample as one item of bytes: the sizes of its leaves, and then the leaves."""

from __future__ import annotations

import abc
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamfmt.errors import InputError
from streamfmt.foreign.access import damaged
from streamfmt.foreign.pages import unreadable
from streamfmt.foreign.shards import BATCH_BYTES, BATCH_ROWS, ColumnFacts, Shards, any_length
from streamfmt.format import values
from streamfmt.format.raw import RawBlock, RawSegment, join_blocks
from streamfmt.format.rows import Key
from streamfmt.format.types import MISSING, ValueType
from streamfmt.order.permutation import Ints
from streamfmt.sources.formats.serialized import MALFORMED

# A shard that has offsets is downloaded in parts of this size, so that a huge one needs no more memory.
_READ_BYTES = 32 << 20


class Field(NamedTuple):
    """How one column of a sample is made of its item's leaves."""

    leaves: range
    #: Takes the bytes of each of those leaves.
    decode: Callable[..., Any]
    #: The type whose bytes its one leaf already has, with the full shape if that is fixed.
    kind: ValueType | None = None
    #: Whether its values are numbers or arrays.
    is_numeric: bool = False


_ABSENT = Field(range(0), bytes, MISSING)


class ItemLayout(NamedTuple):
    """What the items of a shard hold."""

    #: Each leaf's bytes, or None if an item starts by telling them. None if an item is just one leaf.
    sizes: Sequence[int | None] | None
    fields: Mapping[Key, Field]


class ItemShards(Shards):
    """Shards whose rows are items."""

    #: [files]: the number of the file's description.
    described_by: Ints
    #: What `layout` needs to know of each kind of file.
    descriptions: Sequence[Any]

    @staticmethod
    @abc.abstractmethod
    def layout(description: Any) -> ItemLayout:
        """Return the layout of a kind of file. It is made when needed, since decoders cannot be pickled."""

    def decode(self, number: int, keys: Sequence[Key]) -> Iterator[RawBlock]:
        if (offsets := self.offsets(number)) is None:
            yield from self.decode_whole(number, keys)
            return
        for start, stop in _runs(np.diff(offsets), _READ_BYTES, len(offsets)):
            items = self.access.read_rows(self.file_of(number), offsets[start:stop], offsets[1:][start:stop])
            yield from self.decode_items(number, items, keys)

    def decode_whole(self, number: int, keys: Sequence[Key]) -> Iterator[RawBlock]:
        """Do what `decode` does, for a shard that has no `offsets`."""
        raise NotImplementedError

    def decode_items(self, number: int, items: Sequence[bytes], keys: Sequence[Key]) -> Iterator[RawBlock]:
        """Yield the columns of some items of one shard, a batch at a time."""
        sizes = np.fromiter(map(len, items), np.int64, len(items))
        for start, stop in _runs(sizes, BATCH_BYTES, BATCH_ROWS):
            yield self.decode_rows(np.full(stop - start, number), items[start:stop], keys)

    def decode_rows(self, numbers: Ints, rows: Sequence[bytes], keys: Sequence[Key]) -> RawBlock:
        kinds = self.described_by[self.records["file"][numbers]]
        ends = (np.flatnonzero(np.diff(kinds)) + 1).tolist()
        blocks = []
        for start, stop in itertools.pairwise([0, *ends, len(rows)]):
            layout, items = self.layout(self.descriptions[kinds[start]]), rows[start:stop]
            edges = _edges(layout, items)
            if (wrong := edges[:, -1] != np.fromiter(map(len, items), np.int64, len(items))).any():
                file = self.file_of(numbers[start + wrong.argmax()])
                raise damaged(file, "the sizes in one of its samples do not add up to that sample's")
            blocks.append(
                RawBlock(len(items), {k: _column(layout.fields.get(k, _ABSENT), items, edges) for k in keys})
            )
        if len(blocks) == 1:
            return blocks[0]
        joined = join_blocks(blocks).segments
        return RawBlock(len(rows), {key: joined.get(key) or _column(_ABSENT, rows, numbers) for key in keys})

    def describe(self, descriptions: Sequence[Hashable], item_bytes: Ints | None) -> None:
        """Work out the columns, from each file's description and the bytes of each shard's items."""
        numbers = {description: number for number, description in enumerate(dict.fromkeys(descriptions))}
        self.descriptions = list(numbers)
        self.described_by = np.array([numbers[description] for description in descriptions], np.int64)
        self.decoding_rules = self.descriptions
        layouts = list(map(self.layout, self.descriptions))
        rows = self.records["rows"]
        uneven = item_bytes is not None and (item_bytes != rows * (item_bytes // rows)[:1]).any()
        varying = [key for key, field in layouts[0].fields.items() if not _is_fixed(field.kind)]
        self.columns = {}
        for key in dict.fromkeys(key for layout in layouts for key in layout.fields):
            fields = [layout.fields.get(key, _ABSENT) for layout in layouts]
            kinds = [field.kind for field in fields]
            if other := next((place for place, kind in enumerate(kinds) if kind != kinds[0]), None):
                self.note_difference(key, self.files[0], self.files[(self.described_by == other).argmax()])
            self.columns[key] = ColumnFacts(
                [] if None in kinds else [any_length(kind) for kind in dict.fromkeys(kinds) if kind],
                kinds[0] if not other and _is_fixed(kinds[0]) else None,
                not other and all(field.is_numeric for field in fields) and not (uneven and varying == [key]),
            )


def _is_fixed(kind: ValueType | None) -> bool:
    return kind is not None and kind.is_numeric and None not in kind.shape


def checked_offsets(offsets: Ints, least: int, size: int) -> Ints:
    """Return a table of offsets, if they rise from at least `least` to the end of a file of `size` bytes."""
    if offsets[0] < least or offsets[-1] != size or (offsets[1:] < offsets[:-1]).any():
        raise InputError("its offsets are out of order, or do not end where the file does.")
    return offsets


def _runs(sizes: Ints, most_bytes: int, most_rows: int) -> Iterator[tuple[int, int]]:
    """Yield the start and the stop of runs of rows that hold about so many bytes, or so many rows."""
    before = sizes.cumsum() - sizes
    ends = np.flatnonzero(np.diff(before // most_bytes + np.arange(len(sizes)) // most_rows)) + 1
    return itertools.pairwise([0, *ends.tolist(), len(sizes)])


def _edges(layout: ItemLayout, items: Sequence[bytes]) -> Ints:
    """Return [items, leaves + 1]: where each leaf starts in its item, as the item says."""
    if layout.sizes is None:
        lengths = np.fromiter(map(len, items), np.int64, len(items))
        return np.stack([np.zeros_like(lengths), lengths], axis=1)
    told = [1 + place for place, size in enumerate(layout.sizes) if size is None]
    head = 4 * len(told)
    sizes = np.tile(np.array([head, *(size or 0 for size in layout.sizes)], np.int64), (len(items), 1))
    heads = b"".join([item[:head].ljust(head) for item in items])
    sizes[:, told] = np.frombuffer(heads, "<u4").reshape(len(items), len(told))
    return sizes.cumsum(axis=1)


def _column(field: Field, items: Sequence[bytes], edges: Ints) -> RawSegment:
    if field is _ABSENT:
        return RawSegment.of_values([MISSING] * len(items), [b""] * len(items))
    leaves = [
        [item[a:b] for item, a, b in zip(items, edges[:, leaf].tolist(), edges[:, leaf + 1].tolist())]
        for leaf in field.leaves
    ]
    if field.kind is not None:
        lengths = edges[:, field.leaves.stop] - edges[:, field.leaves.start]
        if _fits(field.kind, lengths):
            return RawSegment([any_length(field.kind)], np.zeros_like(lengths), lengths, leaves[0])
    kinds, data = [], []
    for own in zip(*leaves) if leaves else [()] * len(items):
        try:
            kind, value = values.encode(field.decode(*own))
        except (*MALFORMED, StopIteration) as error:
            kind, value = unreadable(error)
        kinds.append(kind)
        data.append(value)
    return RawSegment.of_values(kinds, data)


def _fits(kind: ValueType, lengths: Ints) -> bool:
    """Tell whether values of a type can have these lengths."""
    if kind.dtype is None:
        return True
    size = kind.dtype.itemsize * math.prod(side or 1 for side in kind.shape)
    return not (lengths % size if None in kind.shape else lengths != size).any()
