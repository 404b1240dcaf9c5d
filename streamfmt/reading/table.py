"""The `Table` protocol, through which datasets and the loader see all stored data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO, Protocol

import numpy as np
from numpy.typing import NDArray

from streamfmt.cache import Cache
from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType
from streamfmt.order.permutation import Ints
from streamfmt.reading.column import Column
from streamfmt.reading.forecast import Forecast
from streamfmt.reading.plan import DownloadBytes
from streamfmt.reading.samples import Schema


class Fetched(Protocol):
    """Some rows whose bytes are at hand, but still compressed."""

    #: [rows]: the bytes that gathering each row takes.
    sizes: Ints

    def gather(self, start: int, stop: int) -> dict[Key, Column]:
        """Return the columns of some of the rows. It downloads nothing, and any thread may call it."""


class Table(Protocol):
    """Rows that lie in blocks. Threads can share it, and it survives a fork and pickling."""

    url: str
    version: int
    metadata: Mapping[str, Any]
    fingerprint: str
    schema: Schema
    #: What messages call a row.
    noun: str
    #: None if the data is read in place.
    cache: Cache | None
    #: Keeps what a pass over a column yields, also for data that is read in place.
    derived_cache: Cache
    stored_bytes: int
    #: Whether `gather` spends most of its time without the GIL: in zstd, or in reading large values.
    gains_from_threads: bool
    #: How many of a shuffle's lanes one open block counts as: more than 1 for another format's large shards.
    lane_cost: int

    @property
    def block_rows(self) -> NDArray[np.integer]:
        """The number of rows in each block."""

    def with_columns(self, columns: Iterable[Key] | None) -> Table:
        """Return the same rows with these columns, which need not be among the present ones, or with all."""

    def column_id(self, key: Key) -> str:
        """Return a name for a column's values, row by row: its dataset's fingerprint and its stored name."""

    def value_types(self, key: Key) -> list[ValueType]:
        """Return the types that a column's values may have, with MISSING if some rows lack it.

        An array's shape tells only its rank. The list is empty if only the values can tell.
        """

    def lengths(self, key: Key, blocks: Ints) -> Ints:
        """Return the length of each row's value in these blocks, one block after another, from headers alone.

        That is an array's first dimension, the items of a list of ints, the bytes of a text or a file, and 0
        for None or no value. It is -1 for any other value, such as a list of floats.
        """

    def row_bytes(self, blocks: Ints, *, copied: bool) -> Ints:
        """Return about how much memory a fetched row of each of these blocks takes, from the index alone.

        It takes more if it is `copied` out of its block.
        """

    def download_bytes(self, blocks: Ints) -> DownloadBytes:
        """Return about what reading these blocks downloads, from the index alone."""

    def fetch(self, rows: Ints, forecast: Forecast | None = None) -> Fetched:
        """Return these rows, downloading what they need. Random access has no forecast."""

    def open(self, row: int, key: Key) -> BinaryIO | None:
        """Return the file that a value holds, read-only and seekable, or None if there is no value.

        Where the table can, a read fetches only what it touches. A value that is no file raises InputError.
        """

    def preload(self, blocks: Ints, forecast: Forecast, share: float) -> None:
        """Begin to download blocks that are needed soon, in order, into this share of the spare cache."""

    def counts(self) -> dict[str, float]:
        """Return this process's counts of downloads, retries, and cache hits and misses."""
