"""Opens the blocks of a remote dataset: whole or by byte range, and all those of a fetch side by side."""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from typing import Any, cast

from streamfmt import catalog
from streamfmt.cache import Entry, Use
from streamfmt.errors import CorruptDataError
from streamfmt.format.frames import Data
from streamfmt.order.permutation import Ints
from streamfmt.reading import downloads, plan
from streamfmt.reading.blocks import Block, BlockBytes, FrameTable, MemoryBudget, Projection, header_is_intact
from streamfmt.reading.downloads import BlockRange, Downloader
from streamfmt.reading.fetch_modes import RandomAccess, is_behind, wants_few_rows
from streamfmt.reading.forecast import Forecast, TableState
from streamfmt.reading.plan import BlockRequest
from streamfmt.reading.source import BlockSource, OpenedBlock
from streamfmt.storage.executors import wait_for_any

#: The most bytes of blocks that a process keeps in memory when the cache has no room for them.
MEMORY_BYTES = 256 << 20

# Blocks that are downloaded before their time, or kept open by random access, take this part of a cache.
_SPARE_CACHE_SHARE = 1 / 8

# A block that fits nowhere is read again and again, so there requests matter more than bytes.
_UNCACHED_GAP_BYTES = 128 << 10

_memory = MemoryBudget()


class RemoteSource(BlockSource):
    """Gets each block through the cache, into memory if the cache has no room, or else by byte range."""

    def __init__(self, downloader: Downloader, projection: Projection) -> None:
        super().__init__(downloader.store, downloader.contents, downloader.cache, projection)
        self._downloader = downloader
        self._selective = plan.is_selective(self.contents, projection.keys)
        self._random_access = RandomAccess(self.contents, self.cache)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteSource, (self._downloader, self.projection)

    def open(
        self, requests: list[BlockRequest], forecast: Forecast | None
    ) -> Generator[OpenedBlock, None, None]:
        room = 0.0
        if forecast is None:
            fits = self._random_access.fits(MEMORY_BYTES)
            whole = self._random_access.is_scan(requests) or fits
            requests = [request._replace(whole=whole) for request in requests]
            room = max(self.cache.limit * (1 if fits else _SPARE_CACHE_SHARE), 1)
        for opened in self._open(requests, forecast):
            self._keep(opened.block, opened.request, forecast, room)
            yield opened
            del opened  # it may be the last pin on a block that the next download needs the room of

    def headers(self, numbers: list[int]) -> list[Block]:
        started = [
            self._downloader.cached_or_downloaded(self._downloader.header(number), None, 1)
            for number in numbers
        ]
        return [self._parse_header(number, _result(future)) for number, future in zip(numbers, started)]

    def read_frames(self, block: Block, table: FrameTable) -> list[Data]:
        downloader, whole = self._downloader, self._downloader.block(block.number)
        if (content := downloader.cached(whole, None)) is not None:
            try:
                return BlockBytes([content], [0]).checked_frames(table)
            except CorruptDataError:
                downloader.discard(whole)
        parts = [BlockRange(block.number, *byte_range) for byte_range in plan.frame_ranges(table)]
        started = [downloader.cached_or_downloaded(part, None, 1) for part in parts]
        return [frame for part, future in zip(parts, started) for frame in self._frames_in(part, future)]

    def preload(self, blocks: Ints, forecast: Forecast, share: float) -> None:
        if self._selective:
            return
        state, room = self._state(forecast), self.cache.limit * _SPARE_CACHE_SHARE * share
        earlier, state.preloads = state.preloads, {}
        for number, next_use in zip(blocks.tolist(), forecast.again.tolist()):
            if number not in state.blocks and number not in state.downloads:
                part, use = self._downloader.block(number), Use(forecast.job, forecast.now, next_use)
                room -= part.size
                if room < 0:
                    break
                started = earlier.pop(number, None)
                state.preloads[number] = started or self._downloader.preload(part, use, forecast.readers)
        state.preloads.update({number: future for number, future in earlier.items() if not future.done()})

    def discard(self, opened: OpenedBlock, forecast: Forecast | None) -> bool:
        super().discard(opened, forecast)
        for buffer, origin in zip(opened.data.buffers, opened.data.origins):
            self._downloader.discard(BlockRange(opened.block.number, origin, len(buffer)))
        return True

    def read_dictionary(self, name: str) -> bytes:
        download = functools.partial(catalog.read_dictionary, self.store, name)
        if content := self.cache.fetch(
            Entry(name, self.contents.dictionaries[name]), download, optional=True
        ):
            try:
                return catalog.check_dictionary(name, content[:])
            except CorruptDataError:
                self.cache.discard(name)
        return download()

    def _with_projection(self, projection: Projection) -> RemoteSource:
        return RemoteSource(self._downloader, projection)

    def _frames_in(self, part: BlockRange, future: Future[Any]) -> list[Data]:
        """Return the frames of a range. If the cache's copy of it is damaged, it is downloaded again."""
        content, table = _result(future), cast(FrameTable, part.frames)
        try:
            return BlockBytes([content], [part.start]).checked_frames(table)
        except CorruptDataError:
            self._downloader.discard(part)
        content = _result(self._downloader.into_memory(part, 1))
        return BlockBytes([content], [part.start]).checked_frames(table)

    def _open(self, requests: list[BlockRequest], forecast: Forecast | None) -> Iterator[OpenedBlock]:
        # Threads that read by index share the open blocks, but each cancels its own downloads.
        state = TableState(self._recent.blocks) if forecast is None else self._state(forecast)
        for number in [number for number, future in state.downloads.items() if future.done()]:
            state.arrived += self._downloader.block(number).size
            del state.downloads[number]  # it came too late for an earlier fetch, and is in the cache now
        # Blocks that are open or cached come first, since closing them makes room for the new ones.
        missing = []
        for request in requests:
            if opened := self._open_if_cached(request, state, forecast):
                yield opened
            else:
                missing.append(request)
            del opened
        if forecast is not None:
            state.expire(forecast.end, {request.number for request in missing})
        missing.sort(key=lambda request: request.items[0])
        whole = [request for request in missing if request.whole and not self._selective]
        partial = [request for request in missing if self._selective or not request.whole]
        self._begin_whole(whole, state, forecast)
        yield from self._by_range(partial, state, forecast)
        late, uncached = yield from self._collect_whole(whole, state, forecast)
        yield from self._by_range([request._replace(whole=False) for request in late], state, forecast)
        yield from self._by_range(uncached, state, forecast, _UNCACHED_GAP_BYTES)

    def _open_if_cached(
        self, request: BlockRequest, state: TableState, forecast: Forecast | None
    ) -> OpenedBlock | None:
        """Return a request with its block if that is open or in the cache, and else None."""
        block = state.blocks.get(request.number)
        if block is not None and block.data is not None:
            return OpenedBlock(request, block, block.data)
        if request.number in state.downloads:
            return None
        use = _use(request, forecast) if request.whole else None
        return self._open_whole(
            request, state, self._downloader.cached(self._downloader.block(request.number), use)
        )

    def _open_whole(self, request: BlockRequest, state: TableState, content: Any) -> OpenedBlock | None:
        """Return a request with its whole block, or None if `content` is None or its header is damaged."""
        if content is None:
            return None
        if not header_is_intact(self.contents, request.number, content):
            self._downloader.discard(self._downloader.block(request.number))
            return None
        header = content[: self._downloader.header(request.number).size]
        block = state.blocks.get(request.number) or self._parse(request.number, header)
        data = BlockBytes([content], [0], whole=True)
        # A block from which only a few rows are read is not worth keeping open.
        if request.whole and self._may_keep(data):
            block.data = data
        return OpenedBlock(request, block, data)

    def _begin_whole(
        self, requests: list[BlockRequest], state: TableState, forecast: Forecast | None
    ) -> None:
        if not state.downloads:
            state.busy_since, state.arrived = time.monotonic(), 0
        for request in requests:
            if preload := state.preloads.pop(request.number, None):
                preload.cancel()
            if request.number not in state.downloads:
                part, use = self._downloader.block(request.number), _use(request, forecast)
                state.downloads[request.number] = self._downloader.into_cache(part, use, _readers(forecast))

    def _collect_whole(
        self, requests: list[BlockRequest], state: TableState, forecast: Forecast | None
    ) -> Generator[OpenedBlock, None, tuple[list[BlockRequest], list[BlockRequest]]]:
        """Yield whole blocks as they arrive.

        Return two lists of requests that must be fetched by range instead: those whose blocks are late, and
        those whose blocks fit neither in the cache nor in memory.
        """
        waiting = {state.downloads[request.number]: request for request in requests}
        late, uncached, in_memory = [], [], 0
        while waiting:
            if is_behind(self.contents, state, forecast):
                for future, pending in list(waiting.items()):
                    if not future.done() and wants_few_rows(self.contents, pending):
                        late.append(waiting.pop(future))
            arrived = wait_for_any(waiting) if waiting else set()
            while arrived:
                future = arrived.pop()
                request = waiting.pop(future)
                part = self._downloader.block(request.number)
                del state.downloads[part.number]
                if opened := self._open_whole(request, state, future.result()):
                    state.arrived += part.size
                    yield opened
                elif _memory.has_room(in_memory + part.size, MEMORY_BYTES):
                    in_memory += part.size
                    state.downloads[part.number] = self._downloader.into_memory(part, _readers(forecast))
                    waiting[state.downloads[part.number]] = request
                else:
                    uncached.append(request._replace(whole=False))
                del opened, future
        return late, uncached

    def _by_range(
        self, requests: list[BlockRequest], state: TableState, forecast: Forecast | None, gap: int = 0
    ) -> Iterator[OpenedBlock]:
        """Yield requests with just the frames that they need. All headers are asked for, then all ranges.

        A request for a whole block gets all the frames of its columns.
        """
        known = {request.number: state.blocks.get(request.number) for request in requests}
        headers = {
            request.number: self._get(self._downloader.header(request.number), request, forecast)
            for request in requests
            if known[request.number] is None
        }
        started: deque[tuple[BlockRequest, Block, list[BlockRange], list[Future[Any]]]] = deque()
        in_flight = 0
        for request in requests:
            block = known[request.number] or self._parse_header(
                request.number, _result(headers[request.number])
            )
            if request.whole:
                ranges = plan.byte_ranges(block.all_frames())
            else:
                values = plan.values_of(self.contents, block, request, self.projection.keys)
                ranges = plan.byte_ranges(plan.wanted_frames(block, values), gap, blocking=forecast is None)
            parts = [BlockRange(block.number, *byte_range) for byte_range in ranges]
            started.append((request, block, parts, [self._get(part, request, forecast) for part in parts]))
            in_flight += sum(part.size for part in parts)
            while started and (in_flight > downloads.IN_FLIGHT_BYTES or request is requests[-1]):
                in_flight -= sum(part.size for part in started[0][2])
                yield self._open_ranges(*started.popleft())

    def _get(self, part: BlockRange, request: BlockRequest, forecast: Forecast | None) -> Future[Any]:
        return self._downloader.cached_or_downloaded(part, _use(request, forecast), _readers(forecast))

    def _parse_header(self, number: int, content: Any) -> Block:
        """Return the block that a header describes. A damaged copy from the cache is downloaded again."""
        if not header_is_intact(self.contents, number, content):
            part = self._downloader.header(number)
            self._downloader.discard(part)
            content = _result(self._downloader.into_memory(part, 1))
        return self._parse(number, content[:])

    def _open_ranges(
        self, request: BlockRequest, block: Block, parts: list[BlockRange], futures: list[Future[Any]]
    ) -> OpenedBlock:
        data = BlockBytes(list(map(_result, futures)), [part.start for part in parts])
        if request.whole and self._may_keep(data):
            block.data = data
        return OpenedBlock(request, block, data)

    def _may_keep(self, data: BlockBytes) -> bool:
        """Tell whether bytes may stay open. Those outside the cache are charged to the memory budget."""
        size = sum(len(buffer) for buffer in data.buffers if isinstance(buffer, bytes))
        return not size or _memory.take(data, size, MEMORY_BYTES)


def _use(request: BlockRequest, forecast: Forecast | None) -> Use | None:
    return None if forecast is None else Use(forecast.job, forecast.now, request.again)


def _readers(forecast: Forecast | None) -> int:
    return 1 if forecast is None else forecast.readers


def _result(future: Future[Any]) -> Any:
    while not wait_for_any([future]):
        pass
    return future.result()
