"""One version of a stored dataset: finds rows in their blocks, and decodes them column by column."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from streamfmt import catalog
from streamfmt.cache.cache import Cache
from streamfmt.errors import CorruptDataError, blame
from streamfmt.format.columns import width_of
from streamfmt.format.compress import NARROW_BYTES
from streamfmt.format.rows import Key
from streamfmt.lazy import cached_property
from streamfmt.reading.blocks import OpenBlock
from streamfmt.reading.cells import Cells, FixedCells, FramedCells, Values
from streamfmt.reading.cuts import Choice, Ints, cut, take_fixed
from streamfmt.reading.local import LocalSource
from streamfmt.reading.remote import RemoteSource
from streamfmt.reading.samples import Samples, Schema
from streamfmt.reading.source import Outlook, Pending, Request, Source
from streamfmt.storage.store import Store

#: Given a block and the numbers of the items that lie in it, returns the rows that those items need.
Choose = Callable[[OpenBlock, Ints], Choice]

_SCAN_ROWS = 4096
_SCAN_BYTES = 32 << 20


class Reader:
    """Reads the samples of one version. Threads can share it, and it can be pickled."""

    def __init__(self, store: Store, version: int | None = None, cache: Cache | None = None) -> None:
        self.store = store
        self.root = catalog.open_root(store, version)
        self.contents = catalog.read_contents(store, self.root)
        self.cache = None if store.local_root else cache or Cache()
        self.source: Source = (
            RemoteSource(store, self.contents, self.cache)
            if self.cache
            else LocalSource(store, self.contents)
        )

    @cached_property
    def block_starts(self) -> Ints:
        """[blocks + 1]: the index of each block's first sample."""
        starts = np.zeros(self.root.blocks + 1, np.int64)
        np.cumsum(self.contents.blocks["rows"], out=starts[1:])
        return starts

    def row_bytes(self, keys: Sequence[Key]) -> float:
        """Return the mean uncompressed size of these columns of a sample."""
        return sum(self.root.columns[key].raw_bytes for key in keys) / max(1, self.root.samples)

    def locate(self, indices: Ints, keys: Sequence[Key], outlook: Outlook | None) -> Pending[Located]:
        """Begin to find these samples, downloading what they need."""
        blocks = self.block_starts.searchsorted(indices, "right") - 1
        rows = indices - self.block_starts[blocks]
        return Search(self, blocks, lambda _, items: Choice(items, rows[items]), keys, outlook).begin()

    def scan(self, columns: Sequence[Key] | None = None, stop: int | None = None) -> Iterator[Any]:
        """Yield the first samples, or all, with image files left encoded. Only tensors need torch."""
        schema = Schema.of(self.root, columns, self.store.url)
        count = self.root.samples if stop is None else min(stop, self.root.samples)
        step = max(1, min(_SCAN_ROWS, int(_SCAN_BYTES / max(1.0, self.row_bytes(schema.keys)))))
        for start in range(0, count, step):
            indices = np.arange(start, min(start + step, count))
            outlook = Outlook(np.full(len(indices), count > step))
            decoded = self.locate(indices, schema.keys, outlook)().decode(0, len(indices))
            samples = Samples(schema, decoded, open_images=False)
            for row in range(len(indices)):
                try:
                    yield samples.sample(row)
                except Exception as error:
                    raise blame(error, f"Sample {start + row} of {self.store.url}") from error


class Search:
    """A read of some items, each of which is one or more rows, or parts of rows, of one block."""

    def __init__(
        self,
        reader: Reader,
        blocks: Ints,
        choose: Choose,
        keys: Sequence[Key],
        outlook: Outlook | None,
        *,
        whole_rows: bool = True,
    ) -> None:
        self.reader = reader
        self._blocks = blocks
        self._choose = choose
        self._keys = keys
        self._outlook = outlook
        stacked = {key: reader.root.columns[key].stacked(reader.root.samples) for key in keys if whole_rows}
        self._fixed = {key: kind for key, kind in stacked.items() if kind and width_of(kind) < NARROW_BYTES}

    def begin(self) -> Pending[Located]:
        """Begin to locate every item."""
        pending = self.find(0, len(self._blocks), afresh=False)

        def finish() -> Located:
            try:
                return pending()
            except CorruptDataError:
                if self.reader.cache is None:
                    raise
            return self.find(0, len(self._blocks), afresh=True)()

        return finish

    def find(self, start: int, stop: int, *, afresh: bool) -> Pending[Located]:
        """Begin to locate some of the items."""
        order = np.argsort(self._blocks[start:stop]) + start
        blocks = self._blocks[order]
        firsts = np.flatnonzero(np.diff(blocks, prepend=-1))
        edges = [*firsts.tolist(), len(order)]

        def work(place: int, block: OpenBlock) -> tuple[Ints, list[Any], OpenBlock]:
            choice = self._choose(block, order[edges[place] : edges[place + 1]])
            parts = [
                take_fixed(block, key, self._fixed[key], choice.rows)
                if key in self._fixed
                else cut(block, key, choice)
                for key in self._keys
            ]
            return choice.items, parts, block

        request = Request(blocks[firsts].tolist(), self._keys, self._by_block(order, firsts), afresh)
        pending = self.reader.source.visit(request, work)
        return lambda: self._assemble(pending(), start, stop)

    def _by_block(self, order: Ints, firsts: Ints) -> Outlook | None:
        if self._outlook is None:
            return None
        outlook = self._outlook[order[firsts]]
        if self.reader.cache is not None:
            outlook.home[:] = np.logical_or.reduceat(self._outlook.home[order], firsts)
            if outlook.times is not None and self._outlook.times is not None:
                outlook.times[:, 0] = np.maximum.reduceat(self._outlook.times[order, 0], firsts)
        return outlook

    def _assemble(self, found: list[tuple[Ints, list[Any], OpenBlock]], start: int, stop: int) -> Located:
        items = np.concatenate([items for items, _, _ in found]) - start
        firsts = None
        if len(items) == stop - start:
            order = np.empty_like(items)
            order[items] = np.arange(len(items))
        else:
            order = np.argsort(items, kind="stable")
            firsts = items[order].searchsorted(np.arange(stop - start + 1))
        cells: dict[Key, Cells] = {}
        for key, parts in zip(self._keys, zip(*[parts for _, parts, _ in found])):
            cells[key] = (
                FixedCells(self._fixed[key], parts, order)
                if key in self._fixed
                else FramedCells(parts, order)
            )
        return Located(self, cells, firsts, [block for _, _, block in found])


class Located:
    """Items whose bytes are at hand. Their blocks stay open, and in the cache, as long as this lives."""

    def __init__(
        self, search: Search, cells: dict[Key, Cells], firsts: Ints | None, blocks: list[OpenBlock]
    ) -> None:
        self._search = search
        self._cells = cells
        self._firsts = firsts  # [items + 1], into the rows; None if each item is one row
        self._blocks = blocks

    def decode(self, start: int, stop: int) -> dict[Key, Values]:
        """Check and decompress some of the items. Any thread may call it."""
        try:
            return self._read(start, stop)
        except CorruptDataError:
            if self._search.reader.cache is None:
                raise
        # The damage may be the cache's alone.
        return self._search.find(start, stop, afresh=True)()._read(0, stop - start)

    def _read(self, start: int, stop: int) -> dict[Key, Values]:
        if self._firsts is not None:
            start, stop = self._firsts[[start, stop]].tolist()
        return {key: cells.read(start, stop) for key, cells in self._cells.items()}
