"""One version of a stored dataset, as a table."""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Iterable, Sequence
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from streamfmt import catalog
from streamfmt.cache import Cache
from streamfmt.errors import ColumnError
from streamfmt.format.blocks import Segment
from streamfmt.format.compress import NARROW_BYTES
from streamfmt.format.raw import RawSegment
from streamfmt.format.rows import Key
from streamfmt.format.types import MISSING, ValueType
from streamfmt.lazy import cached_property
from streamfmt.order.permutation import Ints
from streamfmt.reading import plan
from streamfmt.reading.blocks import LARGE_FRAME_BYTES, Projection
from streamfmt.reading.bundles import BundleDownloader
from streamfmt.reading.downloads import Downloader
from streamfmt.reading.fetch import fetch
from streamfmt.reading.forecast import Forecast
from streamfmt.reading.gather import FetchedRows
from streamfmt.reading.local import LocalSource
from streamfmt.reading.remote import RemoteSource
from streamfmt.reading.samples import Schema
from streamfmt.reading.source import BlockSource
from streamfmt.reading.value_files import open_stored
from streamfmt.storage import retry
from streamfmt.storage.store import Store

# What a fetch keeps of each value besides its bytes: its place, its length, its type.
_VALUE_BYTES = 48

# A column's share of the stored bytes varies from block to block, so no less than this is assumed.
_SMALLEST_SHARE = 1 / 16

# A value that waits in a map or a file counts as this share of its size, if its block has many rows and so is
# open anyway.
_MAPPED_SHARE = 1 / 16

_HEADERS_AT_A_TIME = 256

# For these kinds, a value's length is the number of its stored bytes.
_BYTE_STRING_KINDS = ("str", "bytes", "bytearray", "image", "none", "missing")


class StoredTable:
    """The samples as they were written, or some columns of them. It is a `Table`."""

    noun = "Sample"
    lane_cost = 1

    def __init__(
        self,
        store: Store,
        version: int | None = None,
        cache: Cache | None = None,
        columns: Iterable[Key] | None = None,
    ) -> None:
        self.store, self.url = store, store.url
        self.root, self.contents = catalog.open_version(store, version)
        self.version, self.metadata = self.root.version, self.root.metadata
        self.fingerprint = f"{self.root.fingerprint:032x}"
        self.stored_bytes = self.contents.stored_bytes
        self.derived_cache = cache or Cache()
        self.cache = None if store.local_root else self.derived_cache
        self._downloader = self.cache and Downloader(store, self.contents, self.cache)
        self.schema = Schema.of(self.root, columns, self.url)
        self._project(Projection.of(self.contents, self.schema.keys))

    @property
    def block_rows(self) -> NDArray[np.integer]:
        return self.contents.blocks["rows"].view("<i4")

    @cached_property
    def block_starts(self) -> Ints:
        """[blocks + 1]: the index of each block's first sample."""
        starts = np.zeros(self.root.blocks + 1, np.int64)
        np.cumsum(self.contents.blocks["rows"], out=starts[1:])
        return starts

    def with_columns(self, columns: Iterable[Key] | None) -> StoredTable:
        """Return the same rows with other columns."""
        table = copy.copy(self)
        table.schema = Schema.of(self.root, columns, self.url)
        table._project(Projection.of(self.contents, table.schema.keys))
        return table

    def in_bundles(self, bundle_bytes: int) -> StoredTable:
        """Return the same table, whose blocks are downloaded with their neighbours if they are tiny."""
        table = copy.copy(self)
        table._downloader = self._downloader and BundleDownloader(self._downloader, bundle_bytes)
        table._project(self._source.projection)
        return table

    def column_id(self, key: Key) -> str:
        return f"{self.fingerprint}/{key!r}"

    def value_types(self, key: Key) -> list[ValueType]:
        column = self.root.columns.get(key)
        if column is None:
            return [MISSING]
        return [*column.types, *([MISSING] if column.count < self.root.samples else [])]

    def lengths(self, key: Key, blocks: Ints) -> Ints:
        kind = self.root.columns[key].stacked(self.root.samples) if key in self.root.columns else None
        if kind is not None:
            return np.full(self.block_rows[blocks].sum(), kind.shape[0] if kind.shape else -1)
        source, lengths = self.with_documents([key])._source, [np.zeros(0, np.int64)]
        for first in range(0, len(blocks), _HEADERS_AT_A_TIME):
            for block in source.headers(blocks[first : first + _HEADERS_AT_A_TIME].tolist()):
                segment = block.segments.get(key)
                lengths.append(np.zeros(block.rows, np.int64) if segment is None else value_lengths(segment))
        return np.concatenate(lengths)

    def with_documents(self, keys: Sequence[Key]) -> StoredTable:
        """Return the table for `fetch_elements` of some columns, whose values are runs of numbers."""
        table = copy.copy(self)
        table._project(
            Projection(list(keys), [], list(keys)) if self.root.samples else Projection([], [], [])
        )
        return table

    def row_bytes(self, blocks: Ints, *, copied: bool) -> Ints:
        projection = self._source.projection
        fixed = sum(group.width * len(group.types) for group in projection.fixed)
        sizes: Ints = self.block_bytes(blocks, copied=copied) // self.contents.blocks["rows"][blocks]
        return sizes + fixed + _VALUE_BYTES * (1 + len(projection.variable))

    def block_bytes(self, blocks: Ints, *, copied: bool) -> Ints:
        """Return what `row_bytes` counts for the stored values of all the rows of each block."""
        keys = self._source.projection.variable
        share = max(_SMALLEST_SHARE, plan.stored_share(self.contents, keys)) if keys else 0.0
        sizes = self.contents.blocks["size"][blocks] * share
        if not copied:
            sizes *= np.where(self.contents.blocks["rows"][blocks] * _MAPPED_SHARE > 1, _MAPPED_SHARE, 1)
        counted: Ints = sizes.astype(np.int64)
        return counted

    def download_bytes(self, blocks: Ints, *, rows: bool = True) -> plan.DownloadBytes:
        return plan.download_bytes(self.contents, self._source.projection, blocks, rows=rows)

    def fetch(self, rows: Ints, forecast: Forecast | None = None) -> FetchedRows:
        blocks = self.block_starts.searchsorted(rows, "right") - 1
        return self._fetch(blocks, rows - self.block_starts[blocks], forecast)

    def open(self, row: int, key: Key) -> BinaryIO | None:
        block = int(self.block_starts.searchsorted(row, "right")) - 1
        return open_stored(self._source, block, row - int(self.block_starts[block]), key)

    def fetch_elements(self, rows: Ints, starts: Ints, stops: Ints, forecast: Forecast | None) -> FetchedRows:
        """Return the elements [start, stop) of each row. A run may go on into the block's next rows."""
        blocks = self.block_starts.searchsorted(rows, "right") - 1
        wanted = np.stack([rows - self.block_starts[blocks], starts, stops], axis=1)
        try:
            return self._fetch(blocks, wanted, forecast)
        except plan.UnequalLengthsError as error:
            raise self.unequal_lengths(*error.args) from None

    def unequal_lengths(self, key: Key, where: str) -> ColumnError:
        """Return the error for a column that does not have an element for each of the first column's."""
        first = self._source.projection.keys[0]
        return ColumnError(
            f"In {where} of {self.url}, {key!r} and {first!r} differ in length. Columns that are packed "
            "together need one value for each token. Give pack a list of the columns that have it, such as "
            f"column=[{first!r}]."
        )

    def preload(self, blocks: Ints, forecast: Forecast, share: float) -> None:
        self._source.preload(blocks, forecast, share)

    def counts(self) -> dict[str, float]:
        return self._downloader.counts() if self._downloader else {}

    def _project(self, projection: Projection) -> None:
        """Set the columns that are read, and make the source that opens their blocks."""
        columns = [self.contents.columns[key] for key in projection.keys]
        self.gains_from_threads = any(
            column.stored_bytes < 0.95 * column.raw_bytes
            or column.raw_bytes > LARGE_FRAME_BYTES * column.count
            for column in columns
            if column.raw_bytes >= NARROW_BYTES * column.count
        )
        self._source: BlockSource
        if self._downloader:
            self._source = RemoteSource(self._downloader, projection)
        else:
            self._source = LocalSource(self.store, self.contents, self.derived_cache, projection)

    def _fetch(self, blocks: Ints, wanted: Ints, forecast: Forecast | None) -> FetchedRows:
        requests, ended = plan.by_block(blocks, wanted, forecast), threading.Event()
        try:
            with retry.cancel_on(ended):
                return fetch(self._source, requests, len(blocks), forecast)
        finally:
            if forecast is None:  # a reader with a forecast leaves downloads running for its next fetch
                ended.set()


def value_lengths(segment: Segment | RawSegment) -> Ints:
    """Return what `Table.lengths` gives for one column of some rows."""
    lengths = np.empty(len(segment.lengths), np.int64)
    for tag, kind in enumerate(segment.types):
        rows = segment.tags == tag if len(segment.types) > 1 else slice(None)
        shape = (None,) if kind.kind == "ints" else kind.shape
        if kind.kind in _BYTE_STRING_KINDS:
            lengths[rows] = segment.lengths[rows]
        elif kind.dtype is None or not shape:
            lengths[rows] = -1
        elif shape[0] is None:
            item_bytes = kind.dtype.itemsize * math.prod(size or 1 for size in shape[1:])
            lengths[rows] = segment.lengths[rows].astype(np.int64) // item_bytes
        else:
            lengths[rows] = shape[0]
    return lengths
