"""Documents of any length, read as sequences of one length."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import OptionError
from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType
from streamfmt.order.permutation import Ints
from streamfmt.reading import Column, DownloadBytes, Fetched, Forecast, Schema, StoredTable, ranges

POSITIONS, MASK = "position_ids", "attention_mask"

Dtype = np.dtype[Any]


class Packing(NamedTuple):
    """The checked options of a packed view."""

    #: The stored column of each packed one. The first holds the tokens.
    keys: Mapping[str, Key]
    #: Of every column of a sequence.
    dtypes: Mapping[str, Dtype]
    seq_len: int
    drop_last: bool
    pad_value: int


class PackedTable:
    """The tokens of a run of documents in each block, joined and cut into sequences. It is a `Table`.

    A sequence belongs to the block in which it starts.
    """

    noun = "Packed sequence"

    def __init__(
        self, stored: StoredTable, firsts: Ints, sizes: NDArray[np.integer], packing: Packing
    ) -> None:
        """Of each block, `sizes` documents from `firsts` on are packed."""
        self._documents = stored = stored.with_documents(list(packing.keys.values()))
        self.url, self.version, self.metadata = stored.url, stored.version, stored.metadata
        self.fingerprint, self.cache = stored.fingerprint, stored.cache
        self.stored_bytes, self.gains_from_threads = stored.stored_bytes, stored.gains_from_threads
        self._packing, seq_len = packing, packing.seq_len
        types: dict[Key, ValueType | None] = {
            name: ValueType("array", dtype.str, (seq_len,)) for name, dtype in packing.dtypes.items()
        }
        self.schema = Schema("dict", types)

        self._check_lengths(np.flatnonzero(sizes))
        skipped, counts = self._count(firsts, sizes)
        starts = np.concatenate([[0], np.cumsum(counts)])
        self._total = int(starts[-1])
        sequences = self._total // seq_len if packing.drop_last else -(-self._total // seq_len)
        self.block_rows = np.diff(np.minimum(-(-starts // seq_len), sequences))
        self._blocks = np.flatnonzero(counts)
        self._starts = np.append(starts[self._blocks], self._total)  # [blocks with tokens + 1]
        self._skipped = skipped[self._blocks]

    def row_bytes(self, blocks: Ints, *, copied: bool) -> Ints:
        contents, key = self._documents.contents, next(iter(self._packing.keys.values()))
        # Each document's length is kept too.
        stored = self._documents.block_bytes(blocks, copied=copied) + 8 * contents.blocks["rows"][blocks]
        sizes: Ints = stored * self._packing.seq_len // contents.elements[key][blocks]
        return sizes

    def download_bytes(self, blocks: Ints) -> DownloadBytes:
        return self._documents.download_bytes(blocks, rows=False)

    def fetch(self, rows: Ints, forecast: Forecast | None = None) -> Fetched:
        begins = rows * self._packing.seq_len
        ends = np.minimum(begins + self._packing.seq_len, self._total)
        first = self._starts.searchsorted(begins, "right") - 1
        counts = self._starts.searchsorted(ends) - first
        # An item is what one block gives to one sequence: its tokens from `low` to `high`.
        places, owners = ranges(first, counts), np.repeat(np.arange(len(rows)), counts)
        origins = self._starts[places] - self._skipped[places]
        low = np.maximum(begins[owners], self._starts[places]) - origins
        high = np.minimum(ends[owners], self._starts[places + 1]) - origins
        if forecast is not None:
            # Fetching the next block whole, for the few tokens at its head, would double the download.
            forecast = forecast[owners]
            forecast.whole[places != first[owners]] = False
        heads = self._documents.block_starts[self._blocks[places]]
        items = self._documents.fetch_elements(heads, low, high, forecast)
        return _Sequences(self._packing, items, items.documents(), counts, ends - begins)

    def preload(self, blocks: Ints, forecast: Forecast, share: float) -> None:
        self._documents.preload(blocks, forecast, share)

    def counts(self) -> dict[str, float]:
        return self._documents.counts()

    def _count(self, firsts: Ints, sizes: NDArray[np.integer]) -> tuple[Ints, Ints]:
        """Return each block's tokens before its run of documents, and in it."""
        contents, key = self._documents.contents, next(iter(self._packing.keys.values()))
        counts = np.where(sizes > 0, contents.elements.get(key, 0), 0).astype(np.int64)
        skipped = np.zeros_like(counts)
        # Only a block at the end of a slice is opened, and only its header is read.
        partial = np.flatnonzero((counts > 0) & (sizes < contents.blocks["rows"]))
        for block, edges in zip(partial, self._documents.element_starts(partial)):
            skipped[block] = edges[firsts[block]]
            counts[block] = int(edges[firsts[block] + sizes[block]]) - skipped[block]
        return skipped, counts

    def _check_lengths(self, blocks: Ints) -> None:
        """Refuse parallel columns whose lengths the index already shows to differ."""
        elements, starts = self._documents.contents.elements, self._documents.block_starts
        tokens, *others = self._packing.keys.values()
        for key in others if len(blocks) else ():
            for block in blocks[elements[key][blocks] != elements[tokens][blocks]][:1]:
                where = f"one of the samples {starts[block]} to {starts[block + 1] - 1}"
                raise self._documents.unequal_lengths(key, where)


class _Sequences:
    """The fetched runs of tokens that some sequences are made of."""

    def __init__(
        self, packing: Packing, items: Fetched, documents: tuple[Ints, NDArray[Any]], counts: Ints, real: Ints
    ) -> None:
        """A sequence has `counts` items, and `real` tokens before its padding."""
        self._packing, self._items, self._real = packing, items, real
        self._first_items = np.concatenate([[0], counts.cumsum()])
        self._first_documents = np.concatenate([[0], documents[0].cumsum()])[self._first_items]
        self._lengths = documents[1]
        width = packing.seq_len * sum(dtype.itemsize for dtype in packing.dtypes.values())
        self.sizes = np.maximum(np.add.reduceat(items.sizes, self._first_items[:-1]), width)

    def gather(self, start: int, stop: int) -> dict[Key, Column]:
        keys, dtypes, seq_len, drop_last, pad_value = self._packing
        gathered = self._items.gather(self._first_items[start], self._first_items[stop])
        arrays = {name: _join(gathered[key], dtypes[name], name) for name, key in keys.items()}
        real, positions = self._real[start:stop], self._positions(start, stop)
        filled = None if drop_last else np.arange(seq_len) < real[:, None]
        if filled is not None and real.min() < seq_len:
            positions *= filled
            for number, (name, data) in enumerate(arrays.items()):
                arrays[name] = np.full(filled.shape, 0 if number else pad_value, data.dtype)
                arrays[name][filled] = data
        arrays[POSITIONS] = positions
        if filled is not None:
            arrays[MASK] = filled.astype(dtypes[MASK])
        return {name: _column(data.reshape(positions.shape)) for name, data in arrays.items()}

    def _positions(self, start: int, stop: int) -> NDArray[Any]:
        """Return [sequences, seq_len]: counts that restart with each document, and run into the padding."""
        seq_len, dtype = self._packing.seq_len, self._packing.dtypes[POSITIONS]
        firsts = self._first_documents[start : stop + 1]
        lengths = self._lengths[firsts[0] : firsts[-1]].astype(np.int64)
        lengths[firsts[1:] - firsts[0] - 1] += seq_len - self._real[start:stop]
        offsets = (lengths.cumsum() - lengths) % seq_len
        positions: NDArray[Any] = offsets.astype(dtype).repeat(lengths).reshape(-1, seq_len)
        np.subtract(np.arange(seq_len, dtype=dtype), positions, out=positions)
        return positions


def _column(array: NDArray[Any]) -> Column:
    rows = array.view(np.uint8)
    return Column(
        rows, np.full(len(rows), rows.shape[1]), [ValueType("array", array.dtype.str, array.shape[1:])]
    )


def _join(column: Column, dtype: Dtype, name: str) -> NDArray[Any]:
    """Return the values' elements, one after another, as `dtype`."""
    kinds = column.types if column.tags is None else [column.types[tag] for tag in np.unique(column.tags)]
    if len({kind.dtype for kind in kinds}) == 1:
        return _cast(np.frombuffer(column.joined(), kinds[0].dtype), dtype, name)
    parts = (np.frombuffer(data, column.type_of(row).dtype) for row, data in enumerate(column.data))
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
