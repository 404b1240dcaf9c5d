"""Documents of any length, served as sequences of one length."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamfmt.datasets.rows import Decode
from streamfmt.errors import ColumnError, OptionError
from streamfmt.format import frames
from streamfmt.format.rows import Key
from streamfmt.format.types import MISSING, NONE, ValueType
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


class PackedRows:
    """The tokens of a run of documents in each block, joined and cut into sequences.

    A sequence belongs to the block in which it starts.
    """

    noun = "Packed sequence"

    def __init__(
        self,
        reader: Reader,
        firsts: Ints,
        sizes: Ints,
        columns: Mapping[str, Key],
        *,
        seq_len: int,
        drop_last: bool,
        dtype: Dtype,
        pad_value: int,
    ) -> None:
        """`columns` gives the stored column of each packed one. The first holds the tokens."""
        self.reader = reader
        self._columns, self._seq_len, self._pad_value = columns, seq_len, pad_value
        self._name, self._key = next(iter(columns.items()))
        dtypes = {name: _check_column(reader, key) for name, key in columns.items()}
        if dtypes[self._name].kind not in "iu" and dtype.kind in "iu":
            raise ColumnError(
                f"The column {self._name!r} holds {dtypes[self._name]}, not token ids. "
                "Name a column of integers first, or give a dtype= that holds its values."
            )
        self._check_lengths()
        whole = dtype if dtype.kind in "iu" else np.dtype(np.int64)
        counters = whole if seq_len - 1 <= np.iinfo(whole).max else np.dtype(np.int32)
        self._dtypes = {
            **dtypes,
            self._name: dtype,
            POSITIONS: counters,
            **({} if drop_last else {MASK: counters}),
        }
        kinds = {name: ValueType("array", own.str, (seq_len,)) for name, own in self._dtypes.items()}
        self.schema = Schema("dict", dict(kinds.items()))
        self.row_bytes = float(seq_len * sum(own.itemsize for own in self._dtypes.values()))

        skipped, counts = self._count(firsts, sizes)
        starts = np.concatenate([[0], np.cumsum(counts)])
        self._total = int(starts[-1])
        self.count = self._total // seq_len if drop_last else -(-self._total // seq_len)
        self.layout = Layout(np.diff(np.minimum(-(-starts // seq_len), self.count)))
        self._blocks = np.flatnonzero(counts)
        self._starts = np.append(starts[self._blocks], self._total)  # [blocks with tokens + 1]
        self._skipped = skipped[self._blocks]

    def locate(self, indices: Ints, outlook: Outlook | None) -> Pending[Decode]:
        begins = indices * self._seq_len
        ends = np.minimum(begins + self._seq_len, self._total)
        first = self._starts.searchsorted(begins, "right") - 1
        counts = self._starts.searchsorted(ends) - first
        # An item is what one block gives to one sequence: its tokens from `low` to `high`.
        places, owners = ranges(first, counts), np.repeat(np.arange(len(indices)), counts)
        origins = self._starts[places] - self._skipped[places]
        low = np.maximum(begins[owners], self._starts[places]) - origins
        high = np.minimum(ends[owners], self._starts[places + 1]) - origins
        if outlook is not None:
            # Fetching the next block whole, for the few tokens at its head, would double the download.
            outlook = outlook[owners]
            outlook.home[places != first[owners]] = False

        def choose(block: OpenBlock, items: Ints) -> Choice:
            return _documents(self._edges(block), items, low[items], high[items])

        keys = list(self._columns.values())
        pending = Search(self.reader, self._blocks[places], choose, keys, outlook, whole_rows=False).begin()
        items, real = np.concatenate([[0], np.cumsum(counts)]), ends - begins

        def finish() -> Decode:
            located = pending()
            return lambda start, stop: self._pack(located.decode(items[start], items[stop]), real[start:stop])

        return finish

    def _pack(self, decoded: Mapping[Key, Values], real: Ints) -> _Sequences:
        """Join the documents' parts. `real` is the number of tokens in each sequence."""
        flat = {name: _join(decoded[key], self._dtypes[name], name) for name, key in self._columns.items()}
        ramp = np.arange(self._seq_len, dtype=self._dtypes[POSITIONS])
        sizes = _element_counts(decoded[self._key]) * ramp.itemsize
        parts = frames.slices(itertools.repeat(ramp.data.cast("B")), np.zeros_like(sizes), sizes)
        flat[POSITIONS] = frames.join_into(parts, None, 0).view(ramp.dtype)
        if MASK in self._dtypes:
            flat[MASK] = np.ones(len(flat[POSITIONS]), self._dtypes[MASK])
        if real.min() == self._seq_len:
            return _Sequences({name: data.reshape(len(real), -1) for name, data in flat.items()})
        filled, padded = np.arange(self._seq_len) < real[:, None], {}
        for name, data in flat.items():
            padded[name] = np.full(filled.shape, self._pad_value if name == self._name else 0, data.dtype)
            padded[name][filled] = data
        return _Sequences(padded)

    def _count(self, firsts: Ints, sizes: Ints) -> tuple[Ints, Ints]:
        """Return each block's tokens before its run of documents, and in it."""
        contents = self.reader.contents
        counts = np.where(sizes > 0, contents.elements.get(self._key, 0), 0).astype(np.int64)
        skipped = np.zeros_like(counts)
        # Only a block at the end of a slice is opened.
        partial = np.flatnonzero((counts > 0) & (sizes < contents.blocks["rows"])).tolist()
        request = Request(partial, [], Outlook(np.zeros(len(partial), bool)))
        for block, edges in zip(
            partial, self.reader.source.visit(request, lambda _, own: self._edges(own))()
        ):
            skipped[block] = edges[firsts[block]]
            counts[block] = int(edges[firsts[block] + sizes[block]]) - skipped[block]
        return skipped, counts

    def _edges(self, block: OpenBlock) -> NDArray[np.uint32]:
        """Return [rows + 1]: where each of a block's documents starts, in all the packed columns alike."""
        edges = []
        for key in self._columns.values():
            segment = block.segments.get(key)
            if (
                segment is None
                or segment.element_starts[-1] != self.reader.contents.elements[key][block.number]
            ):
                raise block.damaged(f"the column {key!r} is not what the index says")
            edges.append(segment.element_starts)
        for name, own in list(zip(self._columns, edges))[1:]:
            if not np.array_equal(own, edges[0]):
                index = self.reader.block_starts[block.number] + (own != edges[0]).argmax() - 1
                raise self._unequal(name, f"sample {index}")
        return edges[0]

    def _check_lengths(self) -> None:
        elements, starts = self.reader.contents.elements, self.reader.block_starts
        for name, key in self._columns.items():
            if key in elements and len(blocks := np.flatnonzero(elements[key] != elements[self._key])):
                raise self._unequal(
                    name, f"one of the samples {starts[blocks[0]]} to {starts[blocks[0] + 1] - 1}"
                )

    def _unequal(self, name: str, where: str) -> ColumnError:
        return ColumnError(
            f"In {where} of {self.reader.store.url}, {name!r} and {self._name!r} differ in length. "
            "Columns that are packed together need one value for each token."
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


def check_dtype(dtype: Any, pad_value: int) -> Dtype:
    """Return a NumPy or torch dtype as NumPy's, if tokens can have it."""
    try:
        parsed: Dtype | None = np.dtype(str(dtype)[6:] if str(dtype).startswith("torch.") else dtype)
    except TypeError:
        parsed = None
    if parsed is None or parsed.kind not in "iuf" or not ValueType("array", parsed.str).is_numeric:
        raise OptionError(f'dtype={dtype!r} is not allowed. Give a number type, such as "int32".')
    if parsed.kind != "f" and not np.iinfo(parsed).min <= pad_value <= np.iinfo(parsed).max:
        raise OptionError(f"pad_value={pad_value} does not fit {parsed}. Give another, or a wider dtype=.")
    return parsed


def _check_column(reader: Reader, key: Key) -> Dtype:
    """Return the dtype that holds all of a column's elements, if it can be packed."""
    if not reader.root.samples:
        return np.dtype(np.int64)
    kinds = [kind for kind in reader.root.columns[key].types if kind not in (NONE, MISSING)]
    unfit = [kind for kind in kinds if not kind.is_vector or kind.name.startswith(("bfloat", "float8"))]
    if unfit or not kinds:
        what = "None" if not kinds else unfit[0].label
        what += f" of {len(unfit[0].shape)} dimensions" if unfit and unfit[0].shape else ""
        raise ColumnError(
            f"Cannot pack {'the samples' if key is None else f'the column {key!r}'} of {reader.store.url}: "
            f"it holds {what}. Store 1-D arrays, or lists of 32-bit ints; convert text with --tokenize."
        )
    # Lists of ints become int64, as they do in a collated batch.
    dtypes: Sequence[Any] = [kind.dtype for kind in kinds]
    return np.dtype(np.int64) if all(kind.kind == "ints" for kind in kinds) else np.result_type(*dtypes)


def _documents(edges: NDArray[np.uint32], items: Ints, low: Ints, high: Ints) -> Choice:
    """Return the parts of documents that hold each item's tokens."""
    first = edges.searchsorted(low.astype(np.uint32), "right") - 1
    counts = edges.searchsorted(high.astype(np.uint32)) - first
    rows = ranges(first, counts)
    begins: Ints = np.maximum(low.repeat(counts), edges[rows])
    ends = np.minimum(high.repeat(counts), edges[rows + 1])
    return Choice(items.repeat(counts), rows, begins - edges[rows], ends - begins)


def _element_counts(values: Values) -> Ints:
    itemsizes = np.array([1 if kind.dtype is None else kind.dtype.itemsize for kind in values.types])
    counts: Ints = values.lengths // itemsizes[0 if values.tags is None else values.tags]
    return counts


def _join(values: Values, dtype: Dtype, name: str) -> NDArray[Any]:
    """Return the values' elements, one after another, as `dtype`."""
    stored = {kind.dtype for kind in values.types if kind.is_vector}
    if len(stored) == 1:
        parts = [np.frombuffer(values.joined(), stored.pop())]
    else:
        parts = [
            np.frombuffer(data, kind.dtype) for kind, data in zip(values.kinds, values.slices) if len(data)
        ]
    for part in parts:
        if dtype.kind in "iu" and not np.can_cast(part.dtype, dtype):
            for extreme in (int(part.min()), int(part.max())):
                if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
                    raise OptionError(
                        f"The column {name!r} holds {extreme}, which does not fit dtype={dtype}. Widen it."
                    )
    if len(parts) == 1:
        return parts[0].astype(dtype, copy=False)
    return np.concatenate(parts, dtype=dtype, casting="unsafe")
