"""Documents of any length, read as sequences of one length."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt.datasets.rows import Decode
from streamfmt.errors import ColumnError, OptionError
from streamfmt.format.blocks import Segment
from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType
from streamfmt.order.lanes import Layout
from streamfmt.order.permutation import Ints
from streamfmt.reading.blocks import OpenBlock
from streamfmt.reading.cells import Values
from streamfmt.reading.cuts import Choice, ranges
from streamfmt.reading.reader import Reader, Search
from streamfmt.reading.samples import Schema
from streamfmt.reading.source import Outlook, Pending, Request

POSITIONS, MASK = "position_ids", "attention_mask"

Dtype = np.dtype[Any]
Edges = NDArray[np.uint32]


class Packing(NamedTuple):
    """The checked options of a packed view."""

    #: The stored column of each packed one. The first holds the tokens.
    keys: Mapping[str, Key]
    #: Of every column of a sequence.
    dtypes: Mapping[str, Dtype]
    seq_len: int
    drop_last: bool
    pad_value: int


class _Restarts(NamedTuple):
    """Where, in their sequences, the parts of documents that some items hold begin."""

    items: Ints
    counts: Ints  # [items]
    offsets: NDArray[np.int32]  # [parts]


class PackedRows:
    """The tokens of a run of documents in each block, joined and cut into sequences.

    A sequence belongs to the block in which it starts.
    """

    noun = "Packed sequence"

    def __init__(self, reader: Reader, firsts: Ints, sizes: NDArray[np.integer], packing: Packing) -> None:
        """Of each block, `sizes` documents from `firsts` on are packed."""
        self.reader, self.packing, seq_len = reader, packing, packing.seq_len
        self._name, self._key = next(iter(packing.keys.items()))
        dtypes = packing.dtypes
        self.schema = Schema(
            "dict", {name: ValueType("array", dtypes[name].str, (seq_len,)) for name in dtypes}
        )
        self.row_bytes = float(seq_len * sum(dtype.itemsize for dtype in dtypes.values()))

        self._check_lengths(np.flatnonzero(sizes))
        skipped, counts = self._count(firsts, sizes)
        starts = np.concatenate([[0], np.cumsum(counts)])
        self._total = int(starts[-1])
        self.count = self._total // seq_len if packing.drop_last else -(-self._total // seq_len)
        self.layout = Layout(np.diff(np.minimum(-(-starts // seq_len), self.count)))
        self._blocks = np.flatnonzero(counts)
        self._starts = np.append(starts[self._blocks], self._total)  # [blocks with tokens + 1]
        self._skipped = skipped[self._blocks]

    def locate(self, indices: Ints, outlook: Outlook | None) -> Pending[Decode]:
        begins = indices * self.packing.seq_len
        ends = np.minimum(begins + self.packing.seq_len, self._total)
        first = self._starts.searchsorted(begins, "right") - 1
        counts = self._starts.searchsorted(ends) - first
        # An item is what one block gives to one sequence: its tokens from `low` to `high`.
        places, owners = ranges(first, counts), np.repeat(np.arange(len(indices)), counts)
        origins = self._starts[places] - self._skipped[places]
        low = np.maximum(begins[owners], self._starts[places]) - origins
        high = np.minimum(ends[owners], self._starts[places + 1]) - origins
        shifts = origins - begins[owners]  # from a place in the block to one in the sequence
        if outlook is not None:
            # Fetching the next block whole, for the few tokens at its head, would double the download.
            outlook = outlook[owners]
            outlook.home[places != first[owners]] = False
        restarts: dict[int, _Restarts] = {}

        def choose(block: OpenBlock, items: Ints) -> Choice:
            segments, own_low = self._segments(block), low[items]
            edges = segments[0].element_starts
            rows, parts = _overlaps(edges, own_low, high[items])
            offsets = np.maximum(edges[rows], own_low.repeat(parts)) + shifts[items].repeat(parts)
            restarts[block.number] = _Restarts(items, parts, offsets.astype(np.int32))
            return _stretches(segments, items, own_low, high[items])

        keys = list(self.packing.keys.values())
        pending = Search(self.reader, self._blocks[places], choose, keys, outlook, whole_rows=False).begin()
        item_starts, real = np.concatenate([[0], np.cumsum(counts)]), ends - begins

        def finish() -> Decode:
            located = pending()
            items, parts, offsets = map(np.concatenate, zip(*restarts.values()))
            order = np.argsort(items)
            firsts, parts = (np.cumsum(parts) - parts)[order], parts[order]

            def decode(start: int, stop: int) -> _Sequences:
                own = slice(item_starts[start], item_starts[stop])
                sequences = (owners[own] - start).repeat(parts[own])
                positions = self._positions(offsets[ranges(firsts[own], parts[own])], sequences)
                return self._sequences(located.decode(own.start, own.stop), positions, real[start:stop])

            return decode

        return finish

    def _positions(self, offsets: NDArray[np.int32], sequences: Ints) -> NDArray[Any]:
        """Return [sequences, seq_len]: counts that restart at these offsets of these sequences."""
        seq_len, dtype = self.packing.seq_len, self.packing.dtypes[POSITIONS]
        ramp, count = np.arange(seq_len, dtype=dtype), sequences[-1] + 1
        if len(offsets) == count:
            return ramp[None].repeat(count, 0)
        edges = np.append(sequences * seq_len + offsets, count * seq_len)
        positions = offsets.astype(dtype).repeat(edges[1:] - edges[:-1]).reshape(count, seq_len)
        np.subtract(ramp, positions, out=positions)
        return positions

    def _sequences(self, decoded: Mapping[Key, Values], positions: NDArray[Any], real: Ints) -> _Sequences:
        """`real` is the number of tokens in each sequence, before its padding."""
        keys, dtypes, seq_len, drop_last, pad_value = self.packing
        flat = {name: _join(decoded[key], dtypes[name], name) for name, key in keys.items()}
        if real.min() == seq_len:
            columns = {name: data.reshape(positions.shape) for name, data in flat.items()}
            masks = {} if drop_last else {MASK: np.ones(positions.shape, dtypes[MASK])}
            return _Sequences({**columns, POSITIONS: positions, **masks})
        filled, columns = np.arange(seq_len) < real[:, None], {}
        for name, data in flat.items():
            columns[name] = np.full(filled.shape, pad_value if name == self._name else 0, data.dtype)
            columns[name][filled] = data
        return _Sequences({**columns, POSITIONS: positions * filled, MASK: filled.astype(dtypes[MASK])})

    def _count(self, firsts: Ints, sizes: NDArray[np.integer]) -> tuple[Ints, Ints]:
        """Return each block's tokens before its run of documents, and in it."""
        contents = self.reader.contents
        counts = np.where(sizes > 0, contents.elements.get(self._key, 0), 0).astype(np.int64)
        skipped = np.zeros_like(counts)
        # Only a block at the end of a slice is opened, and only its header is read.
        partial = np.flatnonzero((counts > 0) & (sizes < contents.blocks["rows"])).tolist()
        request = Request(partial, [], Outlook(np.zeros(len(partial), bool)))
        found = self.reader.source.visit(request, lambda _, block: self._segments(block)[0].element_starts)
        for block, edges in zip(partial, found()):
            skipped[block] = edges[firsts[block]]
            counts[block] = int(edges[firsts[block] + sizes[block]]) - skipped[block]
        return skipped, counts

    def _segments(self, block: OpenBlock) -> list[Segment]:
        """Return a block's packed columns, if their documents are alike in length."""
        segments: list[Segment] = []
        for name, key in self.packing.keys.items():
            segment, count = block.segments.get(key), self.reader.contents.elements[key][block.number]
            if segment is None or segment.element_starts[-1] != count:
                raise block.damaged(f"the column {key!r} is not what the index says")
            if segments and (unequal := segment.element_starts != segments[0].element_starts).any():
                index = self.reader.block_starts[block.number] + unequal.argmax() - 1
                raise self._unequal(name, f"sample {index}")
            segments.append(segment)
        return segments

    def _check_lengths(self, blocks: Ints) -> None:
        """Refuse parallel columns whose lengths the index already shows to differ."""
        elements, starts = self.reader.contents.elements, self.reader.block_starts
        for name, key in list(self.packing.keys.items())[1:] if len(blocks) else ():
            for block in blocks[elements[key][blocks] != elements[self._key][blocks]][:1]:
                raise self._unequal(name, f"one of the samples {starts[block]} to {starts[block + 1] - 1}")

    def _unequal(self, name: str, where: str) -> ColumnError:
        return ColumnError(
            f"In {where} of {self.reader.store.url}, {name!r} and {self._name!r} differ in length. "
            "Columns that are packed together need one value for each token. Give pack a list of the "
            f"columns that have it, such as column=[{self._name!r}]."
        )


class _Sequences:
    """Packed sequences: each column is [sequences, seq_len]."""

    def __init__(self, columns: Mapping[Any, NDArray[Any]]) -> None:
        self._columns = columns

    def sample(self, row: int) -> Any:
        return {name: data[row].copy() for name, data in self._columns.items()}

    def objects(self, key: Key) -> list[Any]:
        return [row.copy() for row in self._columns[key]]

    def array(self, key: Key, kind: ValueType) -> NDArray[Any]:
        return self._columns[key]


def _overlaps(edges: Edges, low: Ints, high: Ints) -> tuple[Ints, Ints]:
    """Return the intervals between `edges` that each range [low, high) reaches into, and how many."""
    first = edges.searchsorted(low.astype(np.uint32), "right") - 1
    counts = edges.searchsorted(high.astype(np.uint32)) - first
    return ranges(first, counts), counts


def _stretches(segments: Sequence[Segment], items: Ints, low: Ints, high: Ints) -> Choice:
    """Return the items' tokens as parts of rows.

    Documents of one type lie end to end, so each stretch of them is read as if its first one went on.
    Else every short document would decode anew the frame that it shares with its neighbours.
    """
    varied = [segment.tags for segment in segments if len(segment.types) > 1]
    if not varied:
        return Choice(items, np.zeros_like(items), low, high - low)
    edges = segments[0].element_starts
    filled = np.flatnonzero(np.diff(edges))
    changes = np.any([tags[filled[1:]] != tags[filled[:-1]] for tags in varied], axis=0)
    rows = filled[np.concatenate([[True], changes])]
    edges = np.append(edges[rows], edges[-1])
    reached, counts = _overlaps(edges, low, high)
    begins: Ints = np.maximum(low.repeat(counts), edges[reached])
    ends = np.minimum(high.repeat(counts), edges[reached + 1])
    return Choice(items.repeat(counts), rows[reached], begins - edges[reached], ends - begins)


def _join(values: Values, dtype: Dtype, name: str) -> NDArray[Any]:
    """Return the values' elements, one after another, as `dtype`."""
    kinds = values.types if values.tags is None else [values.types[tag] for tag in np.unique(values.tags)]
    if len({kind.dtype for kind in kinds}) == 1:
        return _cast(np.frombuffer(values.joined(), kinds[0].dtype), dtype, name)
    parts = (np.frombuffer(data, kind.dtype) for kind, data in zip(values.kinds, values.slices))
    return np.concatenate([_cast(part, dtype, name) for part in parts])


def _cast(elements: NDArray[Any], dtype: Dtype, name: str) -> NDArray[Any]:
    """Return the elements as `dtype`. No integer dtype may change one."""
    if dtype.kind not in "iu" or np.can_cast(elements.dtype, dtype):
        return elements.astype(dtype, copy=False)
    with np.errstate(invalid="ignore"):
        cast = elements.astype(dtype)
    if (changed := cast != elements).any():
        raise OptionError(
            f"The column {name!r} holds {elements[changed.argmax()]}, which does not fit {dtype}. "
            "Give pack a dtype= that holds it."
        )
    return cast
