"""Opens the blocks of a remote dataset through the cache: whole, by column, or by byte range."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from streamfmt.errors import NotFoundError
from streamfmt.format import frames
from streamfmt.format.blocks import Segment
from streamfmt.format.contents import Contents, chunk_path
from streamfmt.format.frames import START, STORED, Data
from streamfmt.reading import catalog, downloads
from streamfmt.reading.blocks import OpenBlock, Table
from streamfmt.reading.source import Pending, Request, Source, T
from streamfmt.storage.cache import Cache, Clock, Held, Wanted
from streamfmt.storage.store import Store

# Neighbouring blocks share a request up to this size.
_REQUEST_BYTES = 8 << 20
_REQUEST_BLOCKS = 64

# Columns are downloaded apart only if that saves half of the bytes.
_WHOLE_SHARE = 0.5

# More ranges than this, smaller than this, cost more than the segment that they lie in.
_MANY_RANGES = 32
_TINY_RANGE_BYTES = 2048

# A block that fits nowhere is read again and again, so there requests matter more than bytes.
_SPILLED_GAP_BYTES = 128 << 10

# In random access, this many reads in a row from one block look like a scan.
_SCAN_READS = 4


class _Range(NamedTuple):
    """Bytes of a chunk, and their check."""

    chunk: str
    start: int
    size: int
    check: Callable[[Any], object]
    times: tuple[float, ...] = ()

    @property
    def wanted(self) -> Wanted:
        # A chunk's name is its content's hash, so an overwritten dataset cannot meet stale entries.
        return Wanted(f"{self.chunk}-{self.start:x}-{self.size:x}", self.size, *self.times)


class RemoteSource(Source):
    """Downloads what a read needs, on many threads."""

    def __init__(self, store: Store, contents: Contents, cache: Cache) -> None:
        super().__init__(store, contents)
        self.cache = cache
        self._streak = (-1, 0)  # the block of the latest random reads, and their number

    def counts(self) -> dict[str, float]:
        store = self.store
        counts = {"bytes_downloaded": store.bytes_read, "download_seconds": store.read_seconds}
        return {**counts, "retries": store.retries, **self._open.counts}

    def read_dictionary(self, name: str) -> bytes:
        [held] = self.cache.fetch(
            [Wanted(name, self.contents.dictionaries[name])],
            lambda _: [catalog.read_dictionary(self.store, name)],
            check=lambda _, data: catalog.check_dictionary(name, data.data),
        )
        return held.data.tobytes()

    def visit(self, request: Request, work: Callable[[int, OpenBlock], T]) -> Pending[list[T]]:
        home, selective = self._homes(request), self._is_selective(request)
        blocks = self._already_open(request)
        ready, whole, tasks = [], [], []
        for place, block in enumerate(blocks):
            if block and all(key in block.stored or key not in block.segments for key in request.keys):
                ready.append((place, block))
            elif home[place] and not selective and not (block and block.spilled):
                whole.append(place)
            else:
                tasks.append(
                    ([place], functools.partial(self._open_part, request, place, block, home[place]))
                )
        tasks += [
            (run, functools.partial(self._open_whole, request, run)) for run in self._runs(request, whole)
        ]

        def serve(place: int, block: OpenBlock) -> tuple[int, T]:
            result = work(place, block)
            if block.spilled:
                block.release()
            self._remember(block, request, self.cache.limit // (1 if self._fits else 8))
            if request.outlook is not None and (times := self._times(request, place)):
                request.outlook.holds[block] = max(times[0], request.outlook.holds.get(block, 0.0))
            return place, result

        def run(places: list[int], open_blocks: Callable[[], list[OpenBlock]]) -> list[tuple[int, T]]:
            return list(map(serve, places, open_blocks()))

        sizes, cancelled = (
            self.contents.blocks["size"],
            request.outlook.cancelled if request.outlook else None,
        )
        futures = [
            downloads.submit(
                functools.partial(run, *task), sum(int(sizes[request.blocks[p]]) for p in task[0]), cancelled
            )
            for task in tasks
        ]
        return lambda: _in_order(itertools.starmap(serve, ready), futures)

    def fetch_frames(self, block: OpenBlock, segment: Segment, table: Table) -> Sequence[Data]:
        order = np.argsort(table[:, START], kind="stable")
        order = order[table[order, STORED] > 0]
        starts = table[order, START].astype(np.int64)
        gaps = starts[1:] - starts[:-1] - table[order[:-1], STORED]
        runs = np.split(order, np.flatnonzero(gaps > (_SPILLED_GAP_BYTES if block.spilled else 0)) + 1)
        if len(runs) > _MANY_RANGES and table[:, STORED].sum() < _TINY_RANGE_BYTES * len(runs):
            return block.check(self._add_segments(block, [segment], (), None, False)[0], table)
        found: list[Data] = [b""] * len(table)
        if len(order):
            parts = [self._frames_range(block, segment, table[run]) for run in runs]
            if block.spilled:
                fetched: Sequence[Any] = self._download(parts)
            else:
                fetched = [held.data for held in self._fetch(parts, None)]
            for run, data in zip(runs, fetched):
                own = table[run]
                cut = frames.slices(
                    itertools.repeat(memoryview(data)), own[:, START] - own[0, START], own[:, STORED]
                )
                for place, frame in zip(run.tolist(), cut):
                    found[place] = frame
        return found

    @property
    def _fits(self) -> bool:
        return self.contents.stored_bytes < self.cache.limit

    def _homes(self, request: Request) -> list[bool]:
        """Tell for each block whether enough of it will be read to download whole segments."""
        if request.outlook is not None:
            return list(request.outlook.home.tolist())
        block, reads = self._streak
        self._streak = block, reads = request.blocks[-1], reads + 1 if block == request.blocks[0] else 1
        return [self._fits or reads >= _SCAN_READS] * len(request.blocks)

    def _is_selective(self, request: Request) -> bool:
        columns = self.contents.columns
        wanted = sum(columns[key].stored_bytes for key in request.keys)
        return wanted < _WHOLE_SHARE * sum(column.stored_bytes for column in columns.values())

    def _runs(self, request: Request, places: list[int]) -> list[list[int]]:
        """Group blocks that lie side by side in a chunk."""
        runs: list[list[int]] = []
        end, size = None, 0
        for place in places:
            part = self._block_range(request, place)
            size += part.size
            if end != (part.chunk, part.start) or size > _REQUEST_BYTES or len(runs[-1]) == _REQUEST_BLOCKS:
                runs.append([])
                size = part.size
            runs[-1].append(place)
            end = (part.chunk, part.start + part.size)
        return runs

    def _open_whole(self, request: Request, places: list[int]) -> list[OpenBlock]:
        numbers = [request.blocks[place] for place in places]
        parts = [self._block_range(request, place) for place in places]
        # Each worker checks the frames that it uses. If each checked whole blocks, all would hash everything.
        on_disk = None if request.afresh else lambda place, data: self.check_header(numbers[place], data)
        blocks = []
        for number, held in zip(numbers, self._fetch(parts, _clock(request), on_disk)):
            # A copy, so that the block does not keep its neighbours in memory.
            data = held.data.data if held.cached or len(places) == 1 else memoryview(held.data.tobytes())
            blocks.append(block := OpenBlock(self, number, data))
            block.spilled = not held.cached and not downloads.keep_in_memory(block, block.size)
        return blocks

    def _open_part(
        self, request: Request, place: int, block: OpenBlock | None, home: bool
    ) -> list[OpenBlock]:
        number, whole, clock = request.blocks[place], self._block_range(request, place), _clock(request)
        check = functools.partial(self.check_block if request.afresh else self.check_header, number)
        if held := self.cache.peek(whole.wanted, clock, lambda _, data: check(data)):
            self._count([held])
            return [OpenBlock(self, number, held.data.data)]
        if block is None:
            size = int(self.contents.blocks["header_size"][number])
            header = whole._replace(size=size, check=functools.partial(self.check_header, number))
            block = OpenBlock(self, number, memoryview(self._fetch([header], clock)[0].data.tobytes()))
        if home and not block.spilled:
            lacking = [
                s for key, s in block.segments.items() if key in request.keys and key not in block.stored
            ]
            self._add_segments(block, lacking, whole.times, clock, request.afresh)
        return [block]

    def _add_segments(
        self,
        block: OpenBlock,
        segments: list[Segment],
        times: tuple[float, ...],
        clock: Clock | None,
        afresh: bool,
    ) -> list[memoryview]:
        """Fetch whole segments, and let the block keep them if there is room."""
        parts = [
            self._frames_range(block, segment, segment.frames)._replace(times=times) for segment in segments
        ]
        fetched = self._fetch(parts, clock, None if afresh else lambda place, data: None)
        for segment, held in zip(segments, fetched):
            if held.cached or downloads.keep_in_memory(block, segment.size):
                block.keep([segment], held.data.data, segment.start)
            else:
                block.spilled = True
        return [held.data.data for held in fetched]

    def _block_range(self, request: Request, place: int) -> _Range:
        number = request.blocks[place]
        chunk, start = self.contents.place_of(number)
        size, check = int(self.contents.blocks["size"][number]), functools.partial(self.check_block, number)
        return _Range(self.contents.chunk_name(chunk), start, size, check, self._times(request, place))

    def _frames_range(self, block: OpenBlock, segment: Segment, table: Table) -> _Range:
        """Return the range from the first of these frames to the last."""
        chunk, start = self.contents.place_of(block.number)
        first, end = (
            (int(table[0, START]), int(table[-1, START] + table[-1, STORED])) if len(table) else (0, 0)
        )
        check = functools.partial(block.check, table=table, start=first)
        return _Range(self.contents.chunk_name(chunk), start + segment.start + first, end - first, check)

    def _times(self, request: Request, place: int) -> tuple[float, ...]:
        times = request.outlook.times if request.outlook else None
        return () if times is None else tuple(times[place].tolist())

    def _fetch(
        self, parts: list[_Range], clock: Clock | None, on_disk: Callable[[int, Any], object] | None = None
    ) -> list[Held]:
        """Return the ranges through the cache. `on_disk` replaces their checks for what is already there."""

        def check(place: int, data: Any) -> None:
            parts[place].check(data) if on_disk is None else on_disk(place, data)

        wanted = [part.wanted for part in parts]
        held = self.cache.fetch(
            wanted, lambda places: self._download([parts[p] for p in places]), clock, check
        )
        self._count(held)
        return held

    def _download(self, parts: list[_Range]) -> list[memoryview]:
        """Return ranges of one chunk, checked. Those that touch share a request."""
        runs: list[list[_Range]] = []
        for part in parts:
            if not runs or runs[-1][-1].start + runs[-1][-1].size != part.start:
                runs.append([])
            runs[-1].append(part)
        return [data for run in runs for data in self._request(run)]

    def _request(self, run: list[_Range]) -> list[memoryview]:
        name, start = chunk_path(run[0].chunk), run[0].start

        def split(data: bytes) -> list[memoryview]:
            return [memoryview(data)[part.start - start :][: part.size] for part in run]

        def check(data: bytes) -> None:
            for part, own in zip(run, split(data)):
                part.check(own)

        try:
            return split(self.store.read(name, start, run[-1].start + run[-1].size, check=check))
        except NotFoundError:
            raise catalog.missing(self.store, name) from None

    def _count(self, fetched: list[Held]) -> None:
        with self._open.lock:
            self._open.counts.update("cache_hits" if held.hit else "cache_misses" for held in fetched)


def _clock(request: Request) -> Clock | None:
    return None if request.outlook is None else request.outlook.clock


def _in_order(ready: Iterator[tuple[int, T]], futures: list[Future[list[tuple[int, T]]]]) -> list[T]:
    try:
        results = dict(itertools.chain(ready, itertools.chain.from_iterable(f.result() for f in futures)))
    finally:
        for future in futures:
            future.cancel()
    return [results[place] for place in range(len(results))]
