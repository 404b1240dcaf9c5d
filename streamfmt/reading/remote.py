"""Opens the blocks of a remote dataset through the cache: whole, by column, or by byte range."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic

import numpy as np

from streamfmt import catalog
from streamfmt.cache.cache import Cache, Check, Clock, Held, Wanted
from streamfmt.errors import CorruptDataError
from streamfmt.format import frames
from streamfmt.format.blocks import Segment
from streamfmt.format.contents import Contents
from streamfmt.format.frames import START, STORED, Data
from streamfmt.reading import downloads, extents
from streamfmt.reading.blocks import OpenBlock, Table
from streamfmt.reading.downloads import Task
from streamfmt.reading.extents import Extent
from streamfmt.reading.source import Pending, Request, Source, T
from streamfmt.storage.store import Store

# Neighbouring blocks share a request up to this size.
_REQUEST_BYTES = 8 << 20

# One request, or the blocks that a process keeps open for random access, take at most this part of a cache.
_SMALL_PART = 8

#: Columns are downloaded apart only if that saves half of the bytes.
WHOLE_SHARE = 0.5

# More ranges than this, smaller than this, cost more than the segment that they lie in.
_MANY_RANGES = 32
_TINY_RANGE_BYTES = 2048

# A block that fits nowhere is read again and again, so there requests matter more than bytes.
_SPILLED_GAP_BYTES = 128 << 10

# In random access, this many reads in a row from one block look like a scan.
_SCAN_READS = 4

# The sources that this process has read by index. They compete for their caches.
_INDEXED: weakref.WeakValueDictionary[int, RemoteSource] = weakref.WeakValueDictionary()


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
        if request.outlook is not None:
            home, room = request.outlook.home.tolist(), 0
        else:
            fits = self._fits()
            home = [self._is_scanned(request) or fits] * len(request.blocks)
            room = self.cache.limit // (1 if fits else _SMALL_PART)

        def serve(place: int, block: OpenBlock) -> T:
            result = work(place, block)
            self._remember(block, request, room)
            return result

        return _Visit(self, request, home, serve).begin(self._already_open(request))

    def fetch_frames(self, block: OpenBlock, segment: Segment, table: Table) -> Sequence[Data]:
        order = np.argsort(table[:, START], kind="stable")
        order = order[table[order, STORED] > 0]
        found: list[Data] = [b""] * len(table)
        if not len(order):
            return found
        starts = table[order, START].astype(np.int64)
        gaps = starts[1:] - starts[:-1] - table[order[:-1], STORED]
        runs = np.split(order, np.flatnonzero(gaps > (_SPILLED_GAP_BYTES if block.spilled else 0)) + 1)
        if len(runs) > _MANY_RANGES and table[:, STORED].sum() < _TINY_RANGE_BYTES * len(runs):
            [held] = self.fetch([Extent.of_frames(block, segment, segment.frames)])
            return block.check(held.data, table)
        parts = [Extent.of_frames(block, segment, table[run]) for run in runs]
        if block.spilled:
            fetched = extents.download(self.store, parts)
        else:
            fetched = [held.data.data for held in self.fetch(parts)]
        for run, data in zip(runs, fetched):
            own = table[run]
            cut = frames.slices(itertools.repeat(data), own[:, START] - own[0, START], own[:, STORED])
            for place, frame in zip(run.tolist(), cut):
                found[place] = frame
        return found

    def fetch(
        self,
        parts: Sequence[Extent],
        times: Sequence[Sequence[float]] | None = None,
        clock: Clock | None = None,
        on_disk: Check | None = None,
        *,
        insist: bool = True,
    ) -> list[Held]:
        """Return extents through the cache. `on_disk` replaces their checks for what is already there."""
        fetched = self.cache.fetch(
            list(map(Extent.wanted, parts, times or itertools.repeat(()))),
            lambda places: extents.download(self.store, [parts[place] for place in places]),
            clock,
            on_disk or (lambda place, data: parts[place].check(data)),
            insist=insist,
        )
        self.count(fetched)
        return fetched

    def count(self, fetched: Sequence[Held]) -> None:
        """Note which of these the cache had."""
        with self._open.lock:
            self._open.counts.update("cache_hits" if held.hit else "cache_misses" for held in fetched)

    def _fits(self) -> bool:
        """Tell whether all that is read by index can stay. If not, whole blocks would evict each other."""
        _INDEXED[id(self)] = self
        rivals = (reference() for reference in _INDEXED.valuerefs())  # a copy, which no thread can disturb
        sizes = {
            rival.contents.fingerprint: rival.contents.stored_bytes
            for rival in rivals
            if rival is not None and rival.cache.folder == self.cache.folder
        }
        limit = self.cache.limit
        return sum(sizes.values()) < (min(limit, downloads.MEMORY_BYTES) if self.cache.trouble else limit)

    def _is_scanned(self, request: Request) -> bool:
        block, reads = self._streak
        self._streak = block, reads = request.blocks[-1], reads + 1 if block == request.blocks[0] else 1
        return reads >= _SCAN_READS


class _Visit(Generic[T]):
    """One request: opens each of its blocks in the cheapest way, and lets it go when its time is up."""

    def __init__(
        self, source: RemoteSource, request: Request, home: list[bool], work: Callable[[int, OpenBlock], T]
    ) -> None:
        """`home` tells for each block whether enough of it will be read to download whole segments."""
        self._source, self._request, self._home, self._work = source, request, home, work
        self._outlook = outlook = request.outlook
        self._end = outlook.end if outlook else None
        times = outlook.times if outlook else None
        self._times: list[Sequence[float]] = [()] * len(home) if times is None else times.tolist()
        self._results: dict[int, T] = {}

    def begin(self, blocks: list[OpenBlock | None]) -> Pending[list[T]]:
        """`blocks` are those that are open already."""
        source, request, outlook = self._source, self._request, self._outlook
        columns, sizes = source.contents.columns, source.contents.blocks["size"]
        wanted = sum(columns[key].stored_bytes for key in request.keys)
        selective = wanted < WHOLE_SHARE * sum(column.stored_bytes for column in columns.values())
        ready, whole, tasks = [], [], []
        for place, block in enumerate(blocks):
            if block and not block.lacking(request.keys):
                ready.append((place, block))
            elif self._home[place] and not selective and not (block and block.spilled):
                whole.append(place)
            else:
                size = int(sizes[request.blocks[place]])
                tasks.append(Task(functools.partial(self._open_part, place, block), size))
        parts = [Extent.of_block(source, request.blocks[place]) for place in whole]
        limit = source.cache.limit
        most = (
            min(_REQUEST_BYTES, limit // _SMALL_PART)
            if limit and not source.cache.trouble
            else _REQUEST_BYTES
        )
        for run in extents.join(parts, most):
            size = sum(part.size for part in parts[run])
            tasks.append(Task(functools.partial(self._open_whole, whole[run], parts[run]), size))
        if not selective:
            self._foresee(ready)
        if outlook is not None and self._end is not None:
            # The blocks that are done with make room for the new ones, so they come first.
            with contextlib.suppress(
                CorruptDataError
            ):  # `finish` meets it again, where the caller expects it
                while ready:
                    self._serve(*ready[-1])
                    ready.pop()
            outlook.holds.expire(self._end, source)
        due = (
            outlook.due
            if outlook and outlook.hopeful and not (request.afresh or source.cache.trouble)
            else None
        )
        job = downloads.Job(tasks, outlook.cancelled if outlook else None, due)

        def finish() -> list[T]:
            with job:
                for place, block in ready:
                    self._serve(place, block)
                job.wait()
            return [self._results[place] for place in range(len(self._home))]

        return finish

    def _foresee(self, ready: list[tuple[int, OpenBlock]]) -> None:
        """Tell the cache of open blocks whose future has changed, as when another lane takes one over."""
        changed = [
            Extent.of_block(self._source, block.number).wanted(times)
            for place, block in ready
            if self._home[place] and (times := self._times[place]) and times[1] != block.again
        ]
        if changed and self._outlook is not None:
            self._source.cache.foresee(changed, self._outlook.clock)

    def _serve(self, place: int, block: OpenBlock) -> None:
        block.fleeting |= self._end is not None
        self._results[place] = self._work(place, block)
        if block.spilled:
            block.release()
        if self._outlook is not None and self._times[place]:
            # A block that only lends a few rows is not worth its room in the cache.
            until = self._times[place][0] if self._home[place] or not block.stored else 0.0
            block.again = self._times[place][1]
            self._outlook.holds.keep(block, until, self._end)

    def _clock(self, places: Sequence[int]) -> Clock | None:
        """Return the time at which the cache should judge what can give way to these blocks."""
        clock = self._outlook.clock if self._outlook else None
        if clock is None or self._end is None:
            return clock
        first_done = min(self._times[place][0] for place in places)
        return clock._replace(now=max(clock.now, min(self._end, first_done - 1)))

    def _check_on_disk(self, place: int, data: Any) -> None:
        # Each worker checks the frames that it uses. If each checked whole blocks, all would hash everything.
        check = self._source.check_block if self._request.afresh else self._source.check_header
        check(self._request.blocks[place], data)

    def _open_whole(self, places: list[int], parts: list[Extent], insist: bool) -> None:
        fetched = self._source.fetch(
            parts,
            [self._times[place] for place in places],
            self._clock(places),
            lambda number, data: self._check_on_disk(places[number], data),
            insist=insist,
        )
        for place, held in zip(places, fetched):
            # A copy, so that the block does not keep its neighbours in memory.
            data = held.data.data if held.cached or len(places) == 1 else memoryview(held.data.tobytes())
            block = OpenBlock(self._source, self._request.blocks[place], data)
            block.spilled = not held.cached and not downloads.keep_in_memory(block, block.size)
            self._serve(place, block)

    def _open_part(self, place: int, block: OpenBlock | None, insist: bool) -> None:
        source, number, home = self._source, self._request.blocks[place], self._home[place]
        times, clock = self._times[place], self._clock([place])
        # The times of a stray row say nothing about the block that lends it.
        whole = Extent.of_block(source, number).wanted(times)
        held = source.cache.peek(
            whole, clock if home else None, lambda _, data: self._check_on_disk(place, data)
        )
        if held:
            source.count([held])
            block = OpenBlock(source, number, held.data.data)
        elif block is None:
            [held] = source.fetch([Extent.of_header(source, number)], [times], clock, insist=insist)
            block = OpenBlock(source, number, memoryview(held.data.tobytes()))
        if home and not block.spilled and (lacking := block.lacking(self._request.keys)):
            parts = [Extent.of_frames(block, segment, segment.frames) for segment in lacking]
            on_disk: Check | None = None if self._request.afresh else lambda number, data: None
            fetched = source.fetch(parts, [times] * len(parts), clock, on_disk, insist=insist)
            for segment, held in zip(lacking, fetched):
                block.keep([segment], held.data.data, segment.start)
                block.spilled |= not held.cached and not downloads.keep_in_memory(block, segment.size)
        self._serve(place, block)
