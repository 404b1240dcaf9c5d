"""Downloads bytes of a dataset's chunks, checked and through the cache."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from streamfmt import catalog
from streamfmt.cache import Cache, Entry, Use
from streamfmt.errors import CorruptDataError, NotFoundError
from streamfmt.format.contents import Contents, chunk_path
from streamfmt.reading.blocks import BlockBytes, FrameTable, block_is_intact, header_is_intact
from streamfmt.storage.executors import Executor
from streamfmt.storage.store import Store

T = TypeVar("T")

#: For each store, a process has this many bytes of whole blocks in flight, and as many of ranges.
IN_FLIGHT_BYTES = 32 << 20
_MAX_REQUESTS = 32

_executors: dict[object, Executor] = {}
os.register_at_fork(after_in_child=_executors.clear)


class BlockRange(NamedTuple):
    """Bytes of a block: all of it, its header, or a range that holds some frames."""

    number: int
    start: int
    size: int
    frames: FrameTable | None = None


class Downloader:
    """Gets parts of one version's blocks. The results are buffers whose slices are `bytes`."""

    def __init__(self, store: Store, contents: Contents, cache: Cache) -> None:
        self.store, self.contents, self.cache = store, contents, cache
        self._hits = self._misses = 0

    def block(self, number: int) -> BlockRange:
        """Return the part that is a whole block."""
        return BlockRange(number, 0, int(self.contents.blocks["size"][number]))

    def header(self, number: int) -> BlockRange:
        """Return the part that is a block's header."""
        return BlockRange(number, 0, int(self.contents.blocks["header_size"][number]))

    def cached(self, part: BlockRange, use: Use | None) -> Any:
        """Return a part if the cache has it, and else None. It has yet to be checked."""
        content = self.cache.get(self._entry(part), use)
        if content is not None:
            self._hits += 1
        return content

    def into_cache(self, part: BlockRange, use: Use | None, readers: int) -> Future[Any]:
        """Begin to get a part that is to stay open. The result is None if the cache has no room for it."""
        return self._submit(functools.partial(self._through_cache, part, use, False), part, readers)

    def into_memory(self, part: BlockRange, readers: int) -> Future[Any]:
        """Begin to download a part, and leave the cache out of it."""
        return self._submit(functools.partial(self._download, part), part, readers)

    def cached_or_downloaded(self, part: BlockRange, use: Use | None, readers: int) -> Future[Any]:
        """Begin to get a part from the cache, or else to download it. The cache keeps it if it has room."""
        return self._submit(
            lambda: self._through_cache(part, use, True) or self._download(part), part, readers
        )

    def preload(self, part: BlockRange, use: Use, readers: int) -> Future[None]:
        """Have a part downloaded into the cache when nothing more urgent waits."""
        task = functools.partial(self.cache.preload, self._entry(part), lambda: self._download(part), use)
        return self._submit(task, part, readers, background=True)

    def discard(self, part: BlockRange) -> None:
        """Drop a damaged part from the cache."""
        self.cache.discard(self._entry(part).key)

    def counts(self) -> dict[str, float]:
        """Return this process's counts of downloads, retries, and cache hits and misses."""
        return {
            "bytes_downloaded": self.store.bytes_read,
            "download_seconds": self.store.read_seconds,
            "retries": self.store.retries,
            "cache_hits": self._hits,
            "cache_misses": self._misses,
        }

    def _submit(
        self, task: Callable[[], T], part: BlockRange, readers: int, background: bool = False
    ) -> Future[T]:
        # Ranges have threads of their own, so that they never queue behind blocks.
        identity = (self.store.service, part.size == self.block(part.number).size)
        executor = _executors.get(identity) or _executors.setdefault(
            identity, Executor(IN_FLIGHT_BYTES, "streamfmt-download")
        )
        # The more readers a machine has, the less each has in flight.
        weight = max(part.size, IN_FLIGHT_BYTES / _MAX_REQUESTS) * math.sqrt(readers)
        return executor.submit(task, weight, background=background)

    def _through_cache(self, part: BlockRange, use: Use | None, optional: bool) -> Any:
        downloaded = False

        def download() -> bytes:
            nonlocal downloaded
            downloaded = True
            return self._download(part)

        content = self.cache.fetch(self._entry(part), download, use, optional=optional)
        if content is not None and not downloaded:
            self._hits += 1
        return content

    def _entry(self, part: BlockRange) -> Entry:
        chunk, start = self.contents.place_of(part.number)
        # A chunk's name is its content's hash, so an overwritten dataset cannot meet stale entries.
        return Entry(f"{self.contents.chunk_name(chunk)}-{start + part.start:x}-{part.size:x}", part.size)

    def _download(self, part: BlockRange) -> bytes:
        chunk, start = self.contents.place_of(part.number)
        name, start = chunk_path(self.contents.chunk_name(chunk)), start + part.start
        try:
            data = self.store.read(name, start, start + part.size, check=functools.partial(self._check, part))
        except NotFoundError:
            raise catalog.missing(self.store, name) from None
        self._misses += 1
        return data

    def _check(self, part: BlockRange, data: bytes) -> None:
        try:
            if part.frames is not None:
                BlockBytes([memoryview(data)], [part.start]).checked_frames(part.frames)
            elif not header_is_intact(self.contents, part.number, data) or (
                part.size == self.block(part.number).size
                and not block_is_intact(self.contents, part.number, data)
            ):
                raise CorruptDataError("checksum mismatch")
        except CorruptDataError as error:
            raise catalog.damaged_block(self.store, self.contents, part.number, error) from None
