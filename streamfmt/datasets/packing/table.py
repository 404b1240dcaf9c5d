"""Documents of any length, read as sequences of one length."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import BinaryIO, cast

import numpy as np

from streamfmt.datasets.packing.plans import DocumentSpans, IndexPlan, JoinedPlan, PackPlan, WholePlan, sums
from streamfmt.datasets.packing.sequences import MASK, POSITIONS, SEGMENTS, FetchedSequences, Packing
from streamfmt.datasets.packing.spans import FetchedRuns, span_readers, with_documents
from streamfmt.datasets.view import View
from streamfmt.errors import ColumnError
from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType
from streamfmt.order.permutation import Ints
from streamfmt.reading import (
    DownloadBytes,
    Fetched,
    Forecast,
    Schema,
    StoredTable,
    check_columns,
    open_gathered,
    ranges,
)

__all__ = ["MASK", "POSITIONS", "SEGMENTS", "PackedTable"]


class PackedTable:
    """The sequences that a plan makes of a view's documents. It is a `Table`, in block order."""

    noun = "Packed sequence"

    def __init__(self, documents: View, packing: Packing) -> None:
        #: The view that is packed.
        self.documents = documents
        self.packing, self.seq_len = packing, packing.seq_len
        keys, filled = list(packing.keys.values()), documents.table.block_rows.any()
        self._readers = span_readers(documents, packing.keys) if filled else []
        # It stands for all the readers, where only sizes and downloads matter.
        self._table = table = with_documents(documents.table, keys) if filled else documents.table
        if len(self._readers) == 1 and not self._readers[0].sides:
            self._table = self._readers[0].table  # so that a reader finds the downloads that it began early
        self.inner = [self._table]
        self.url, self.version, self.metadata = table.url, table.version, table.metadata
        self.cache, self.derived_cache = table.cache, table.derived_cache
        self.lane_cost = table.lane_cost
        self.stored_bytes, self.gains_from_threads = table.stored_bytes, table.gains_from_threads
        self.fingerprint = documents.narrowed(
            documents.selection, *packing.fingerprint_items(documents)
        ).fingerprint
        self.schema = self._schema(packing.dtypes)
        self._plan = self._make_plan(keys[0])
        self.layout = self._plan.layout
        self.block_rows = self.layout.sizes
        # [blocks with sequences + 1]. Their documents lie from such a block up to about the next.
        self._group_starts = np.append(np.flatnonzero(self.block_rows), len(self.block_rows))

    def spans(self, rows: Ints) -> DocumentSpans:
        """Return which tokens of which documents some rows hold."""
        return self._plan.spans(self.layout.indices_at(rows))

    def with_columns(self, columns: Iterable[Key] | None) -> PackedTable:
        table, known = copy.copy(self), list(self.packing.dtypes)
        table.schema = self._schema(known if columns is None else check_columns(columns, known, "The view"))
        return table

    def column_id(self, key: Key) -> str:
        keys, dtypes, pad_values, *_, boundary_token = self.packing
        name = str(key)
        stored = self.documents.table.column_id(keys[name]) if name in keys else None
        return repr([self.fingerprint, name, stored, dtypes[name].str, pad_values.get(name), boundary_token])

    def value_types(self, key: Key) -> list[ValueType]:
        return [ValueType("array", self.packing.dtypes[str(key)].str, (None,))]

    def lengths(self, key: Key, blocks: Ints) -> Ints:
        return np.full(self.block_rows[blocks].sum(), self.seq_len)

    def open(self, row: int, key: Key) -> BinaryIO | None:
        return open_gathered(self, row, key)

    def row_bytes(self, blocks: Ints, *, copied: bool) -> Ints:
        table = self._table
        if isinstance(self._plan, IndexPlan) and isinstance(table, StoredTable):
            # Each document's length is kept too.
            stored = table.block_bytes(blocks, copied=copied) + 8 * table.block_rows[blocks].astype(np.int64)
            tokens = table.contents.elements[next(iter(self.packing.keys.values()))]
            return np.asarray(stored * self.seq_len // tokens[blocks], np.int64)
        starts = self.documents.selection.layout.starts
        documents = (starts[self._group_ends(blocks)] - starts[blocks]) / self.block_rows[blocks]
        if not all(reader.by_element for reader in self._readers):
            documents += 1  # those at its ends are read whole
        return np.ceil(table.row_bytes(blocks, copied=copied) * documents).astype(np.int64)

    def download_bytes(self, blocks: Ints) -> DownloadBytes:
        table, (counts, stored) = self._table, self._stored_blocks(blocks)
        if isinstance(table, StoredTable):
            stored_sizes = table.download_bytes(stored, rows=False)
        else:
            stored_sizes = table.download_bytes(stored)
        owners = np.arange(len(blocks)).repeat(counts)
        return DownloadBytes(
            *(np.bincount(owners, sizes, len(blocks)).astype(float) for sizes in stored_sizes)
        )

    def fetch(self, rows: Ints, forecast: Forecast | None = None) -> Fetched:
        plan, selection = self._plan, self.documents.selection
        spans = plan.runs(rows) if isinstance(plan, IndexPlan) else self.spans(rows)
        if forecast is not None:
            forecast = forecast[np.arange(len(rows)).repeat(spans.counts)]
            if self.packing.overflow is None:
                # Fetching the next block whole, for the few tokens at its head, would double the download.
                blocks = selection.layout.blocks_of(spans.documents)
                homes = blocks[spans.counts.cumsum() - spans.counts].repeat(spans.counts)
                forecast.whole[blocks != homes] = False
        stored_rows = selection.take(spans.documents)
        try:
            fetched = [reader.fetch(stored_rows, spans, forecast) for reader in self._readers]
        except ColumnError:
            if isinstance(plan, IndexPlan):
                raise
            # A block's columns differ in length, but perhaps only in documents that the view leaves out.
            readers = [reader._replace(by_element=False) for reader in self._readers]
            fetched = [reader.fetch(stored_rows, spans, forecast) for reader in readers]
        counts, lengths = spans.counts, spans.stops - spans.starts
        real = sums(lengths, counts)
        if isinstance(plan, IndexPlan):  # only the headers tell its documents
            touched, lengths = cast(FetchedRuns, fetched[0]).items.documents()
            counts = sums(touched, counts)
        return FetchedSequences(self.packing, self.schema.keys, fetched, real, counts, lengths)

    def preload(self, blocks: Ints, forecast: Forecast, share: float) -> None:
        counts, stored = self._stored_blocks(blocks)
        self._table.preload(stored, replace(forecast, again=forecast.again.repeat(counts)), share)

    def counts(self) -> dict[str, float]:
        return self._table.counts()

    def _schema(self, names: Iterable[Key]) -> Schema:
        dtypes, shape = self.packing.dtypes, (self.seq_len,)
        return Schema("dict", {name: ValueType("array", dtypes[str(name)].str, shape) for name in names})

    def _make_plan(self, key: Key) -> PackPlan:
        view, table, packing = self.documents, self.documents.table, self.packing
        if packing.overflow is not None:
            return WholePlan(view, key, packing.seq_len, packing.overflow)
        by_element = all(reader.by_element for reader in self._readers)
        if isinstance(table, StoredTable) and by_element and (firsts := view.selection.firsts()) is not None:
            return IndexPlan(view, table, firsts, key, packing.seq_len, packing.drop_last)
        return JoinedPlan(view, key, packing.seq_len, packing.drop_last)

    def _group_ends(self, blocks: Ints) -> Ints:
        return self._group_starts[self._group_starts.searchsorted(blocks, "right")]

    def _stored_blocks(self, blocks: Ints) -> tuple[Ints, Ints]:
        """Return how many blocks of documents are read whole for the sequences of each block, and which."""
        if self.packing.overflow is None:
            return np.ones_like(blocks), blocks
        counts = np.where(self.block_rows[blocks], self._group_ends(blocks) - blocks, 0)
        stored = ranges(blocks, counts)
        used = self.documents.selection.layout.sizes[stored] > 0
        return sums(used, counts), stored[used]
