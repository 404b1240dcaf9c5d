"""The columns of several views side by side, under names of our choosing. Both zip and rename make one."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt.datasets.selections import Selection
from streamfmt.datasets.view import View
from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType
from streamfmt.lazy import cached_property
from streamfmt.order.lanes import Layout
from streamfmt.order.permutation import Ints
from streamfmt.reading import (
    Column,
    DownloadBytes,
    Fetched,
    Forecast,
    Schema,
    StoredTable,
    Table,
    check_columns,
    ranges,
)
from streamfmt.storage.executors import in_parallel

# A side with longer blocks than the first's would be opened again for each of those. If it is no larger than
# this, and than an eighth of its cache, a reader keeps all of it open.
_KEPT_OPEN_BYTES, _KEPT_OPEN_BLOCKS = 64 << 20, 1024


class Origin(NamedTuple):
    """Where a column comes from: the number of a side, and the column's key there."""

    side: int
    key: Key


class Side:
    """One of the zipped views, and where the zipped table's rows lie in its table."""

    def __init__(self, view: View, layout: Layout) -> None:
        """`layout` is the first view's."""
        self.view, self._layout = View(view.table, view.selection, view.fingerprint), layout
        self.is_first = view.selection.layout is layout

    def rows(self, zipped_rows: Ints) -> Ints:
        """Return the rows of this side's table."""
        return self.view.selection.take(self._layout.indices_at(zipped_rows))

    def blocks(self, zipped_rows: Ints) -> Ints:
        """Return the blocks of this side's table."""
        return self.view.selection.layout.blocks_of(self._layout.indices_at(zipped_rows))

    @cached_property
    def first_blocks(self) -> Ints:
        """[zipped blocks]: the block of this side that holds each one's first row."""
        if self.is_first or not self._layout.length:
            return np.arange(len(self._layout.sizes))
        return self.blocks(np.minimum(self._layout.starts[:-1], self._layout.length - 1))

    @cached_property
    def stays_open(self) -> bool:
        """Whether a reader keeps every block that it has opened."""
        table, blocks = self.view.table, np.count_nonzero(self.view.selection.layout.sizes)
        room = _KEPT_OPEN_BYTES if table.cache is None else min(_KEPT_OPEN_BYTES, table.cache.limit // 8)
        longer = blocks < min(int(np.count_nonzero(self._layout.sizes)), _KEPT_OPEN_BLOCKS)
        return bool(longer and table.stored_bytes <= room)

    @cached_property
    def goes_by_range(self) -> bool:
        """Whether a zipped block's rows are strewn over this side, whose blocks would evict each other."""
        table = self.view.table
        if self.is_first or table.cache is None or table.stored_bytes <= table.cache.limit:
            return False
        rows = np.linspace(1, self._layout.length - 1, 1000).astype(np.int64)
        return self._layout.length > 1 and bool((self.blocks(rows) != self.blocks(rows - 1)).mean() > 0.5)

    def forecast(self, forecast: Forecast | None) -> Forecast | None:
        """Return the forecast for this side's rows, given that for the first's."""
        if forecast is not None and self.stays_open:
            return replace(forecast, whole=np.ones_like(forecast.whole), until=forecast.until + np.inf)
        if forecast is not None and self.goes_by_range:
            return replace(forecast, whole=np.zeros_like(forecast.whole))
        return forecast


class _Read(NamedTuple):
    """What is read of one side."""

    side: Side
    #: With only the columns that are read.
    table: Table
    #: For each of the zipped table's columns that come from here, its key in `table`.
    keys: dict[Key, Key]


class ZippedTable:
    """A row for each sample of some equally long views. It is a `Table`.

    Its blocks are those of the first view, with that view's samples in block order.
    """

    def __init__(self, views: Sequence[View], origins: Mapping[Key, Origin], columns: Iterable[Key]) -> None:
        """It reads `columns`, and `with_columns` can choose any others of `origins`."""
        first, self.layout = views[0].table, views[0].selection.layout
        #: Gives each of the first view's samples its row here.
        self.selection = Selection(Layout(self.layout.sizes))
        if self.layout.arrangement is not None:
            self.selection = self.selection.pick(self.layout.arrangement.argsort())
        self.sides, self._origins = [Side(view, self.layout) for view in views], origins
        self.url, self.version, self.metadata = first.url, first.version, first.metadata
        self.fingerprint, self.derived_cache = views[0].fingerprint, first.derived_cache
        self.lane_cost = first.lane_cost
        # The rows of a part of a dataset do not have their stored numbers here.
        self.noun = first.noun if self.fingerprint == first.fingerprint else "Zipped sample"
        self._bundle_bytes = [0, *(_bundle_bytes(first) for _ in views[1:])]  # for each side
        self._choose(list(columns))

    @property
    def block_rows(self) -> NDArray[np.integer]:
        return self.layout.sizes

    def with_columns(self, columns: Iterable[Key] | None) -> ZippedTable:
        table, known = copy.copy(self), list(self._origins)
        table._choose(known if columns is None else check_columns(columns, known, self.url))
        return table

    def in_bundles(self, bundle_bytes: int) -> ZippedTable:
        """Return the same table, whose sides are as `StoredTable.in_bundles` makes them."""
        table = copy.copy(self)
        table._bundle_bytes = [bundle_bytes] * len(self.sides)
        table._choose(self.schema.keys)
        return table

    def origin_of(self, key: Key) -> tuple[Side, Key]:
        """Return the side that a column comes from, and its key there."""
        return self.sides[self._origins[key].side], self._origins[key].key

    def column_id(self, key: Key) -> str:
        side, side_key = self.origin_of(key)
        return f"{side.view.table.column_id(side_key)} in {side.view.fingerprint} beside {self.fingerprint}"

    def value_types(self, key: Key) -> list[ValueType]:
        side, side_key = self.origin_of(key)
        return side.view.table.value_types(side_key)

    def lengths(self, key: Key, blocks: Ints) -> Ints:
        side, side_key = self.origin_of(key)
        zipped_rows = ranges(self.layout.starts[blocks], self.layout.sizes[blocks].astype(np.int64))
        needed, homes = np.unique(side.blocks(zipped_rows), return_inverse=True)
        sizes = np.asarray(side.view.table.block_rows, np.int64)
        shifts = sizes.cumsum()[needed] - sizes[needed].cumsum()
        lengths: Ints = side.view.table.lengths(side_key, needed)[side.rows(zipped_rows) - shifts[homes]]
        return lengths

    def row_bytes(self, blocks: Ints, *, copied: bool) -> Ints:
        sizes = np.zeros(len(blocks), np.int64)
        for side, table, _ in self._reads:
            sizes += table.row_bytes(side.first_blocks[blocks], copied=copied and table.cache is not None)
        return sizes

    def download_bytes(self, blocks: Ints) -> DownloadBytes:
        total = np.zeros((len(DownloadBytes._fields), len(blocks)))
        for side, table, _ in self._remote or self._reads:
            side_blocks = side.first_blocks[blocks]
            share = (
                1 if side.is_first else self.block_rows[blocks] / np.maximum(table.block_rows[side_blocks], 1)
            )
            total += np.array(table.download_bytes(side_blocks)) * share
        return DownloadBytes(*total)

    def fetch(self, rows: Ints, forecast: Forecast | None = None) -> Fetched:
        def fetch_own(read: _Read) -> Fetched:
            return read.table.fetch(read.side.rows(rows), read.side.forecast(forecast))

        fetched = list((in_parallel if len(self._remote) > 1 else map)(fetch_own, self._reads))
        return _FetchedSides(len(rows), self.schema.keys, [read.keys for read in self._reads], fetched)

    def open(self, row: int, key: Key) -> BinaryIO | None:
        side, side_key = self.origin_of(key)
        return side.view.table.open(int(side.rows(np.array([row]))[0]), side_key)

    def preload(self, blocks: Ints, forecast: Forecast, share: float) -> None:
        for side, table, _ in self._remote:
            if side.goes_by_range:
                continue
            ends = side.first_blocks[blocks], side.blocks(self.layout.starts[blocks + 1] - 1)
            low = np.minimum(*ends)
            counts = np.minimum(np.maximum(*ends) - low + 1, self.block_rows[blocks])
            side_blocks = ranges(low, counts)
            firsts = np.sort(np.unique(side_blocks, return_index=True)[1])
            firsts = firsts[side.view.selection.layout.sizes[side_blocks[firsts]] > 0]
            times = replace(forecast, again=forecast.again.repeat(counts)[firsts])
            table.preload(side_blocks[firsts], times, share * table.stored_bytes / max(self.stored_bytes, 1))

    def counts(self) -> dict[str, float]:
        total: dict[str, float] = {}
        # The tables of one opened dataset have one cache, and count together.
        for table in {read.table.cache: read.table for read in self._remote}.values():
            for name, count in table.counts().items():
                total[name] = total.get(name, 0) + count
        return total

    def _choose(self, columns: list[Key]) -> None:
        self._reads, kinds = [], {}
        for number, side in enumerate(self.sides):
            if keys := {key: self._origins[key].key for key in columns if self._origins[key].side == number}:
                table = side.view.table.with_columns(None if None in keys.values() else keys.values())
                if self._bundle_bytes[number] and isinstance(table, StoredTable | ZippedTable):
                    table = table.in_bundles(self._bundle_bytes[number])
                self._reads.append(_Read(side, table, keys))
                kinds.update({key: table.schema.columns.get(side_key) for key, side_key in keys.items()})
        self.schema = Schema("dict", {key: kinds[key] for key in columns})
        self._remote = [read for read in self._reads if read.table.cache is not None]
        self.inner = [read.table for read in self._reads]
        self.cache = self._remote[0].table.cache if self._remote else None
        self.stored_bytes = sum(read.table.stored_bytes for read in self._remote or self._reads)
        self.gains_from_threads = any(read.table.gains_from_threads for read in self._reads)


def _bundle_bytes(first: Table) -> int:
    """Return how much may be downloaded for a tiny block, such as `compute` makes, beside one of `first`."""
    blocks = np.flatnonzero(first.block_rows)
    sizes = first.download_bytes(blocks[:: len(blocks) // 100 + 1]).whole
    # A power of two, so that other views of the data find the same bundles in the cache.
    return 2 ** int(np.log2(max(sizes.mean() / 16, 1))) if len(blocks) else 0


class _FetchedSides:
    """The same rows of every side that is read."""

    def __init__(
        self, count: int, columns: list[Key], keys: list[dict[Key, Key]], fetched: list[Fetched]
    ) -> None:
        self._columns, self._keys, self._fetched = columns, keys, fetched
        self.sizes: Ints = sum((part.sizes for part in fetched), np.zeros(count, np.int64))

    def gather(self, start: int, stop: int) -> dict[Key, Column]:
        columns = {}
        for keys, fetched in zip(self._keys, self._fetched):
            gathered = fetched.gather(start, stop)
            columns.update({key: gathered[side_key] for key, side_key in keys.items()})
        return {key: columns[key] for key in self._columns}
