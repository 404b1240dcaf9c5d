"""A dataset of another format, as a table whose blocks are its shards."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np

from streamfmt.cache import Cache
from streamfmt.errors import CorruptDataError
from streamfmt.foreign.fetching import Fetcher
from streamfmt.foreign.gathering import CopiedRows
from streamfmt.foreign.pages import UNREADABLE
from streamfmt.foreign.shards import Shards, any_length, identity
from streamfmt.format.rows import Key
from streamfmt.format.types import NONE, ValueType
from streamfmt.order.permutation import Ints
from streamfmt.reading import (
    DownloadBytes,
    Forecast,
    Schema,
    by_block,
    check_columns,
    open_gathered,
    value_lengths,
)
from streamfmt.storage.executors import in_parallel

# A shard counts as one open block for each so many bytes, so that 256 lanes open about 4 GiB.
_LANE_BYTES = 16 << 20

# What a fetch keeps of each value besides its bytes.
_VALUE_BYTES = 64

# Where the index leaves a column's type or shape open, so many values are looked at.
_SEEN_ROWS, _SEEN_BYTES = 1024, 4 << 20


def lane_cost(sizes: Ints) -> int:
    """Return how many lanes an open shard counts as: the power of two nearest to its size over 16 MiB.

    That size is the mean over the bytes, so that many small shards do not hide large ones.
    """
    total, squares = sum(sizes.tolist()), sum(size * size for size in sizes.tolist())
    cost = 1
    while 2 * (cost * _LANE_BYTES * total) ** 2 < squares**2:
        cost *= 2
    return cost


class ForeignTable:
    """The samples that `convert --arrays` would make, or some columns of them. It is a `Table`."""

    noun = "Sample"
    version = 1
    gains_from_threads = False
    schema: Schema
    #: How many times larger the latest rows were than the index suggests.
    _growth: float

    def __init__(self, url: str, shards: Shards, cache: Cache, columns: Iterable[Key] | None = None) -> None:
        self.url, self.shards, self.derived_cache = url, shards, cache
        self.fingerprint = shards.fingerprint
        self.is_local = all(file.local for file in shards.files)
        self.cache = None if self.is_local and shards.has_offsets else cache
        self.block_rows = np.ascontiguousarray(shards.records["rows"])
        self.block_starts = np.append(0, self.block_rows.cumsum())
        self.stored_bytes = sum(file.size for file in shards.files)
        self.lane_cost = lane_cost(shards.records["raw"])
        self._identity = identity(shards.files)
        # These are shared with the tables of other columns.
        self._seen: dict[tuple[int, Key], set[tuple[ValueType, int]]] = {}
        self._fetchers: dict[tuple[Key, ...], Fetcher] = {}
        self._choose(columns)
        self.metadata: Mapping[str, Any] = shards.metadata(self._keys)

    def with_columns(self, columns: Iterable[Key] | None) -> ForeignTable:
        table = copy.copy(self)
        table._choose(columns)
        return table

    def column_id(self, key: Key) -> str:
        # Two datasets may differ in nothing that their indexes show.
        return f"{self.fingerprint} {self._identity}/{key!r}"

    def value_types(self, key: Key) -> list[ValueType]:
        if types := self.shards.columns[key].types:
            return list(types)
        # Runs of numbers are cast as they are packed, so for them the first values are a safe guide.
        seen = {kind for kind, _ in self._shapes_in(0, key)} if len(self.block_rows) else set()
        runs = {kind for kind in seen if kind.is_vector}
        return sorted(seen) if runs and seen <= {*runs, NONE} else []

    def lengths(self, key: Key, blocks: Ints) -> Ints:
        """Return the lengths of a column's values. Where the format stores none, the column is read."""
        stacked = self.shards.columns[key].stacked
        if stacked is not None:
            return np.full(self.block_rows[blocks].sum(), stacked.shape[0] if stacked.shape else -1)
        fetcher, largest = self._fetcher_of([key]), int(self.shards.records["raw"][blocks].max(initial=1))
        lengths = in_parallel(lambda number: self._lengths(fetcher, key, number), blocks.tolist(), largest)
        return np.concatenate([np.zeros(0, np.int64), *lengths])

    def row_bytes(self, blocks: Ints, *, copied: bool) -> Ints:
        share = min(1, sum(self.shards.columns[key].raw_share for key in self._keys))
        sizes = self.shards.records["raw"][blocks] * share / self.block_rows[blocks]
        counted: Ints = ((sizes + _VALUE_BYTES * (1 + len(self._keys))) * self._growth).astype(np.int64)
        return counted

    def download_bytes(self, blocks: Ints, *, rows: bool = True) -> DownloadBytes:
        share = min(1, sum(self.shards.columns[key].stored_share for key in self._keys))
        whole = self.shards.records["stored"][blocks] * float(share if self.shards.by_column else 1)
        first = np.minimum(4.0 * self.block_rows[blocks], whole) if self.shards.has_offsets else whole
        decoded = min(1, sum(self.shards.columns[key].raw_share for key in self._keys))
        kept = self.shards.records["raw"][blocks] * float(decoded if self.shards.by_column else 1)
        return DownloadBytes(first, whole - first, whole, kept)

    def fetch(self, rows: Ints, forecast: Forecast | None = None) -> CopiedRows:
        blocks = self.block_starts.searchsorted(rows, "right") - 1
        fetched = self._fetch(self._fetcher_of(self._keys), rows, blocks, forecast)
        for key, column in fetched.columns.items():
            if UNREADABLE in column.types:
                item = 0 if column.tags is None else (column.tags == column.types.index(UNREADABLE)).argmax()
                file, reason = self.shards.file_of(blocks[item]), bytes(column.data[item]).decode()
                raise CorruptDataError(
                    f"Sample {rows[item]} of {self.url} cannot be read from {file}: in the column {key!r}, "
                    f"{reason}. Leave out that column with columns=, or that sample with select."
                )
            stacked = self.schema.columns[key]
            if stacked and column.tags is None and any_length(stacked) != column.types[0]:
                # Tags keep values of another type, though of equal size, from being taken for a tensor.
                fetched.columns[key] = column._replace(tags=np.zeros_like(rows))
        # An index does not show how far compression and dictionaries have shrunk the values.
        expected = self.row_bytes(blocks, copied=True).sum() / self._growth
        self._growth = max(1, self._growth / 2, float(fetched.sizes.sum() / expected))
        return fetched

    def open(self, row: int, key: Key) -> BinaryIO | None:
        return open_gathered(self.with_columns([key]) if key not in self._keys else self, row, key)

    def preload(self, blocks: Ints, forecast: Forecast, share: float) -> None:
        self._fetcher_of(self._keys).preload(blocks, forecast, share)

    def counts(self) -> dict[str, float]:
        decoders = [fetcher.decoder for fetcher in self._fetchers.copy().values()]
        hits, misses = sum(own.hits for own in decoders), sum(own.misses for own in decoders)
        return {**self.shards.access.counts(), "cache_hits": hits, "cache_misses": misses}

    def _choose(self, columns: Iterable[Key] | None) -> None:
        known = list(self.shards.columns)
        if columns is not None:
            known = check_columns(columns, [key for key in known if key is not None], self.url)
        self._keys, self._growth = known, 1.0
        self.schema = Schema(self.shards.form, {key: self._stacked(key) for key in known})

    def _stacked(self, key: Key) -> ValueType | None:
        """Return a column's type and shape if all its values have them, as the index and some values show."""
        facts = self.shards.columns[key]
        if facts.stacked is not None or not facts.may_stack or not len(self.block_rows):
            return facts.stacked
        shapes = self._shapes_in(0, key)
        # Parquet counts each row group's values. Elsewhere the last row is the likeliest to be short.
        if len(shapes) == 1 and not self.shards.by_column:
            shapes = shapes | self._shapes_in(len(self.block_rows) - 1, key)
        (kind, size), *others = shapes
        if others or not kind.is_numeric or kind.kind == "ints":
            return None
        return kind._replace(shape=kind.shape_for(size))

    def _shapes_in(self, block: int, key: Key) -> set[tuple[ValueType, int]]:
        """Return the type and the bytes of some values: the first block's first, or another's last."""
        if (block, key) not in self._seen:
            _, _, rows, _, raw = self.shards.records.item(block)
            count = min(rows, _SEEN_ROWS, 2 + rows * _SEEN_BYTES // max(raw, 1))
            wanted = self.block_starts[block] + np.arange(count) + (rows - count if block else 0)
            fetcher = Fetcher(self.shards, self.derived_cache, [key])  # which takes its pins with it
            column = self._fetch(fetcher, wanted, np.full(count, block), None).columns[key]
            self._seen[block, key] = set(zip(map(column.type_of, range(count)), column.lengths.tolist()))
        return self._seen[block, key]

    def _fetch(self, fetcher: Fetcher, rows: Ints, blocks: Ints, forecast: Forecast | None) -> CopiedRows:
        requests = by_block(blocks, rows - self.block_starts[blocks], forecast)
        return CopiedRows(fetcher.fetch(requests, forecast), fetcher.keys)

    def _fetcher_of(self, keys: list[Key]) -> Fetcher:
        return self._fetchers.get(tuple(keys)) or self._fetchers.setdefault(
            tuple(keys), Fetcher(self.shards, self.derived_cache, keys)
        )

    def _lengths(self, fetcher: Fetcher, key: Key, number: int) -> Ints:
        with self.shards.access.reading(self.shards.file_of(number)):
            if (stored := self.shards.lengths(number, key)) is not None:
                return stored
            if self.cache is None:
                blocks = self.shards.decode(number, [key])
                return np.concatenate([value_lengths(block.segments[key]) for block in blocks])
        pages = fetcher.decoder.pages(number, int(self.block_rows[number]), None, {})
        return np.concatenate([value_lengths(page.describe(key)) for page in pages])
