"""Gets rows out of their shards: from pages, or where a format has offsets, by byte range."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from streamfmt.cache import Cache, Use
from streamfmt.foreign.decoding import ShardDecoder
from streamfmt.foreign.pages import IN_FILE, Page, file_ranges
from streamfmt.foreign.shards import Shards
from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType
from streamfmt.options import format_size
from streamfmt.order.permutation import Ints
from streamfmt.reading import MEMORY_BYTES, BlockRequest, Column, Forecast, MemoryBudget
from streamfmt.storage import retry
from streamfmt.storage.executors import Executor, in_parallel, wait_for_any

# A process decodes shards of this many bytes at a time, and no more than so many: most of them only wait.
_DECODING_BYTES = 256 << 20
_MOST_DOWNLOADS, _MOST_LOCAL_DECODES = 16, 3

# A request by range is counted as this many more bytes.
_REQUEST_COST_BYTES = 4096

# While a shard of this size or more is on its way, this part of it may be read by range.
_LARGE_SHARD_BYTES, _EARLY_SHARE = 8 << 20, 1 / 16

# Shards that are decoded before their time take this part of a cache.
_SPARE = 1 / 8
_RECENT_SHARDS = 1024

_in_memory, _resident = MemoryBudget(), MemoryBudget()
_executors: dict[object, Executor] = {}
# The shards that random access opened last, for each fetcher. A forked child drops its parent's pins.
_recent: weakref.WeakKeyDictionary[Fetcher, dict[int, OpenShard]] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_executors.clear)
os.register_at_fork(after_in_child=_recent.clear)


class Piece(NamedTuple):
    """Some of the rows of a fetch: their places in it, and their columns."""

    items: Ints
    columns: dict[Key, Column]


@dataclass
class OpenShard:
    """What a reader keeps of a shard while it has rows of it to fetch."""

    until: float = 0
    #: By their first row. It is replaced and never changed, since threads that read by index share it.
    pages: dict[int, Page] = field(default_factory=dict)
    offsets: Ints | None = None
    #: What its rows have cost that were downloaded by range, in bytes.
    spent: int = 0


class Fetcher:
    """Copies rows of some columns out of a dataset's shards."""

    def __init__(self, shards: Shards, cache: Cache, keys: list[Key]) -> None:
        self._shards, self._cache, self.keys = shards, cache, keys
        self.decoder = ShardDecoder(shards, cache, keys)

    def fetch(self, requests: list[BlockRequest], forecast: Forecast | None) -> list[Piece]:
        """Return what some requests want."""
        pieces, by_range, by_page = list[Piece](), [], []
        for request in requests:
            shard = self._open(request, forecast)
            if found := self._from_held(request, shard):
                pieces += found
            elif self._goes_by_range(request, shard, forecast):
                by_range.append((request, shard))
            else:
                by_page.append((request, shard))
        if forecast is not None and forecast.open_blocks is not None:  # to make room for the new ones
            forecast.open_blocks[self].expire(forecast.end)
        ended = threading.Event()
        try:
            with retry.cancel_on(ended):
                # The processes of a machine start at different shards, or all would wait for the same one.
                turn = os.getpid() % max(1, len(by_page))
                begun = [self._begin(*own, forecast) for own in by_page[turn:] + by_page[:turn]]
                found, refused = self._by_range(by_range)
                begun += [self._begin(*own, forecast) for own in refused]
                del by_page, by_range, refused
                return [*pieces, *found, *(piece for result in _results(begun) for piece in result)]
        finally:
            ended.set()

    def preload(self, numbers: Ints, forecast: Forecast, share: float) -> None:
        """Begin to decode shards that are needed at the times `forecast.again`, into the spare cache."""
        if forecast.open_blocks is None:
            return
        state, room = forecast.open_blocks[self], self._cache.limit * _SPARE * share
        earlier, state.preloads = state.preloads, {}
        for number, at in zip(numbers.tolist(), forecast.again.tolist()):
            shard: Any = state.blocks.get(number)
            if (shard and shard.pages) or (self._shards.has_offsets and self._shards.file_of(number).local):
                continue
            room -= int(self._shards.records["raw"][number])
            if room < 0:
                break
            task = functools.partial(self._preload, number, Use(forecast.job, forecast.now, at))
            begun = earlier.pop(number, None)
            state.preloads[number] = begun or self._submit(task, number, background=True)
        state.preloads.update({number: future for number, future in earlier.items() if not future.done()})

    def _open(self, request: BlockRequest, forecast: Forecast | None) -> OpenShard:
        if forecast is not None and forecast.open_blocks is not None:
            blocks: Any = forecast.open_blocks[self].blocks
            shard: OpenShard = blocks.setdefault(request.number, OpenShard())
            shard.until = max(shard.until, request.until)
            return shard
        recent = _recent.setdefault(self, {})
        if (known := recent.pop(request.number, None)) is None:
            numbers = list(recent)[::-1]
            sizes = self._shards.records["raw"][[request.number, *numbers]].cumsum()
            fitting = min(int(sizes.searchsorted(self._cache.limit / 2 or MEMORY_BYTES)), _RECENT_SHARDS)
            for number in numbers[max(fitting - 1, 0) :]:
                recent.pop(number, None)
        return recent.setdefault(request.number, known or OpenShard())

    def _from_held(self, request: BlockRequest, shard: OpenShard) -> list[Piece]:
        """Return a request's rows if the pages at hand hold them all, and else nothing."""
        pages = list(shard.pages.values())
        if len(pages) == 1 and pages[0].stop - pages[0].first == self._shards.records["rows"][request.number]:
            return [self._piece(pages[0], request, slice(None))]
        places = [_within(page, request) for page in pages]
        if sum(map(len, places)) < len(request.items):
            return []
        return [self._piece(page, request, own) for page, own in zip(pages, places) if len(own)]

    def _piece(self, page: Page, request: BlockRequest, places: Ints | slice) -> Piece:
        columns = page.take(request.wanted[places], self.keys)
        for key, column in columns.items():
            if column.types == [IN_FILE]:
                columns[key] = self._from_file(request.number, column)
        return Piece(request.items[places], columns)

    def _from_file(self, number: int, ranges: Column) -> Column:
        """Return the bytes that a page has left in its shard's file."""
        access, file = self._shards.access, self._shards.file_of(number)
        starts, ends = file_ranges(b"".join(ranges.data))
        with access.reading(file):
            values = access.read_values(file, starts, ends)
            access.check_unchanged(file)
        return Column(values, ends - starts, [ValueType("bytes")])

    def _goes_by_range(self, request: BlockRequest, shard: OpenShard, forecast: Forecast | None) -> bool:
        """Tell whether rows are read by range. A download is, until that has cost a part of the shard."""
        if not self._shards.has_offsets or self._shards.file_of(request.number).local:
            return self._shards.has_offsets
        _, _, rows, size, _ = self._shards.records.item(request.number)
        if forecast is not None and not request.whole:
            most = float(size)
        elif forecast is None or size >= _LARGE_SHARD_BYTES:
            most = size * _EARLY_SHARE / (forecast.readers if forecast else 1)
        else:
            return False
        runs = 1 + np.count_nonzero(np.diff(np.sort(request.wanted)) > 1)
        shard.spent += len(request.items) * size // rows + runs * _REQUEST_COST_BYTES
        return bool(shard.spent <= most) and not self.decoder.is_cached(request.number, None)

    def _by_range(
        self, wanted: list[tuple[BlockRequest, OpenShard]]
    ) -> tuple[list[Piece], list[tuple[BlockRequest, OpenShard]]]:
        """Return rows, which are decoded together, and the requests whose shards prove to lack offsets."""
        remote = len(wanted) > 1 and not self._shards.file_of(wanted[0][0].number).local
        results = list((in_parallel if remote else map)(self._read_rows, wanted))
        refused = [own for own, result in zip(wanted, results) if result is None]
        if not (read := list(filter(None, results))):
            return [], refused
        numbers = np.repeat([number for number, _, _ in read], [len(rows) for _, _, rows in read])
        block = self._shards.decode_rows(numbers, [row for _, _, rows in read for row in rows], self.keys)
        columns = {
            key: Column(own.values, own.lengths, own.types, own.tags if len(own.types) > 1 else None)
            for key, own in block.segments.items()
        }
        return [Piece(np.concatenate([items for _, items, _ in read]), columns)], refused

    def _read_rows(self, wanted: tuple[BlockRequest, OpenShard]) -> tuple[int, Ints, list[bytes]] | None:
        (request, shard), access = wanted, self._shards.access
        file, order = self._shards.file_of(request.number), request.wanted.argsort()
        rows = request.wanted[order]
        with access.reading(file):
            if shard.offsets is None:
                shard.offsets = self._shards.offsets(request.number)
            if shard.offsets is None:
                return None
            found = access.read_rows(file, shard.offsets[rows], shard.offsets[rows + 1])
            access.check_unchanged(file)
        return request.number, request.items[order], found

    def _begin(self, request: BlockRequest, shard: OpenShard, forecast: Forecast | None) -> Future[Any]:
        preloads = (
            {} if forecast is None or forecast.open_blocks is None else forecast.open_blocks[self].preloads
        )
        if preload := preloads.pop(request.number, None):
            preload.cancel()
        use = None if forecast is None else Use(forecast.job, forecast.now, request.again)
        return self._submit(functools.partial(self._by_page, request, shard, use), request.number)

    def _by_page(self, request: BlockRequest, shard: OpenShard, use: Use | None) -> list[Piece]:
        """Return a request's rows as their pages pass, and keep those pages that there is room for."""
        first, stop = int(request.wanted.min()), int(request.wanted.max()) + 1
        shard.pages = {row: page for row, page in shard.pages.items() if not page.in_memory}
        pieces = []
        with contextlib.closing(self.decoder.pages(request.number, stop, use, shard.pages)) as pages:
            for page in pages:
                kept = page.first in shard.pages or self._may_keep(page, page.stop > first)
                if kept:
                    shard.pages = {**shard.pages, page.first: page}
                if len(places := _within(page, request)):
                    pieces.append(self._piece(page, request, places))
                page.release()
                # A look at a shard's first rows, as by `head`, does not wait for the others.
                if page.stop >= stop and (not kept or (not page.first and not request.whole)):
                    break
        return pieces

    def _may_keep(self, page: Page, wanted: bool) -> bool:
        if not page.in_memory:
            page.resident = _resident.take(page, page.size, MEMORY_BYTES)
            return True
        self._cache.warning = self._cache.warning or (
            f"The cache in {self._cache.folder}, limited to {format_size(self._cache.limit)}, has no room "
            f"for a decoded {self._shards.noun}."
        )
        return wanted and _in_memory.take(page, page.size, MEMORY_BYTES)

    def _preload(self, number: int, use: Use) -> None:
        if not self.decoder.is_cached(number, use):
            rows = int(self._shards.records["rows"][number])
            with contextlib.closing(self.decoder.pages(number, rows, use, {})) as pages:
                for page in pages:
                    if page.in_memory:
                        break

    def _submit(self, task: Any, number: int, *, background: bool = False) -> Future[Any]:
        file = self._shards.file_of(number)
        # Each store has threads of its own, so that one that hangs holds up no other.
        place = None if file.local else self._shards.access.store(file.root).service
        executor = _executors.get(place) or _executors.setdefault(
            place, Executor(_DECODING_BYTES, "streamfmt-decode")
        )
        least = _DECODING_BYTES / (_MOST_LOCAL_DECODES if file.local else _MOST_DOWNLOADS)
        size = max(least, int(self._shards.records["raw"][number]))
        return executor.submit(task, size, background=background)


def _within(page: Page, request: BlockRequest) -> Ints:
    return np.flatnonzero((request.wanted >= page.first) & (request.wanted < page.stop))


def _results(futures: list[Future[Any]]) -> Iterator[Any]:
    """Yield each future's result when it is there, so that a failure waits for no other."""
    waiting = set(futures)
    while waiting:
        for future in wait_for_any(waiting):
            waiting.remove(future)
            yield future.result()
