"""Decodes each shard into pages once for a machine, and finds them in the cache from then on."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import functools
import os
import threading
from collections.abc import Generator, Iterator, Mapping

from streamfmt.cache import Cache, Use, find_made, make_once
from streamfmt.cache.locks import Handle
from streamfmt.errors import InputError, StorageError
from streamfmt.foreign.pages import LAYOUT_VERSION, Page, pack_page
from streamfmt.foreign.shards import Shards, digest, identity
from streamfmt.format.raw import RawBlock, join_blocks
from streamfmt.format.rows import Key
from streamfmt.storage.executors import raise_if_cancelled

_PAGE_BYTES = 16 << 20

# What a page spends on a value besides its bytes, at most.
_VALUE_BYTES = 12

# Another process that has not decoded a shard in this time is taken to be stopped.
_PATIENCE_SECONDS, _SLOWEST_BYTES_A_SECOND = 30, 1 << 20


class ShardDecoder:
    """Gives the pages of a dataset's shards, with some of its columns."""

    def __init__(self, shards: Shards, cache: Cache, keys: list[Key]) -> None:
        self._shards, self._cache = shards, cache
        # A shard that must be downloaded whole is kept whole, for whichever columns are wanted next.
        self._keys = [key for key in shards.columns if key in keys or not shards.by_column]
        self._name = digest([LAYOUT_VERSION, shards.format, shards.decoding_rules, self._keys])
        self.hits = self.misses = 0

    def is_cached(self, number: int, use: Use | None) -> bool:
        """Tell whether the cache has a shard's first page."""
        return find_made(self._cache, f"{self._name_of(number)} 0", use) is not None

    def pages(
        self, number: int, stop: int, use: Use | None, held: Mapping[int, Page]
    ) -> Generator[Page, None, None]:
        """Yield a shard's pages up to the row `stop`. If it must be decoded for that, the rest follow.

        `held` has the pages that the caller has already, by their first row.
        """
        name = self._name_of(number)
        first = yield from self._found(name, 0, stop, use, held)
        if first >= stop:
            return
        with alone(self._cache, name, int(self._shards.records["stored"][number])):
            first = yield from self._found(name, first, stop, use, held)
            if first >= stop:
                return
            self.misses += 1
            with contextlib.closing(self._decode(number)) as blocks:
                for start, block in blocks:
                    if start + block.rows > first:
                        yield self._keep(f"{name} {start}", start, block, use)
                    del block

    def _keep(self, name: str, first: int, block: RawBlock, use: Use | None) -> Page:
        """Return a page from the cache, or in memory if that has no room."""
        content = make_once(self._cache, name, functools.partial(pack_page, first, block), use)
        if isinstance(content, bytes):  # or the cache has just dropped a damaged copy
            return Page(make_once(self._cache, name, functools.partial(bytes, content), use))
        return Page(content)

    def _name_of(self, number: int) -> str:
        """Name a shard by its file too: two datasets may differ in nothing that their indexes show."""
        place = self._shards.records["place"][number]
        return f"page of {self._name} {identity([self._shards.file_of(number)])} {place}"

    def _found(
        self, name: str, first: int, stop: int, use: Use | None, held: Mapping[int, Page]
    ) -> Generator[Page, None, int]:
        """Yield the pages from the row `first` on that are there, and return the row that follows them."""
        while first < stop:
            if (page := held.get(first)) is None:
                if (content := find_made(self._cache, f"{name} {first}", use)) is None:
                    break
                page, self.hits = Page(content), self.hits + 1
            yield page
            first = page.stop
        return first

    def _decode(self, number: int) -> Generator[tuple[int, RawBlock], None, None]:
        """Yield a page's worth of rows at a time, each after its first row."""
        access, file = self._shards.access, self._shards.file_of(number)
        rows, first, size = int(self._shards.records["rows"][number]), 0, 0
        blocks: list[RawBlock] = []
        with _decoders.running(), access.reading(file):
            for block in self._shards.decode(number, self._keys):
                _decoders.raise_if_stopped()
                if size >= _PAGE_BYTES:
                    access.check_unchanged(file)
                    yield first, join_blocks(blocks)
                    first, blocks, size = first + sum(own.rows for own in blocks), [], 0
                blocks.append(block)
                size += block.size + _VALUE_BYTES * block.rows * len(block.segments)
            if (found := first + sum(own.rows for own in blocks)) != rows:
                raise InputError(f"a {self._shards.noun} has {found:,} rows, and the index says {rows:,}.")
            access.check_unchanged(file)
        yield first, join_blocks(blocks)


@contextlib.contextmanager
def alone(cache: Cache, name: str, size: int) -> Iterator[None]:
    """Wait while another process of this machine works on the `size` bytes of this name, if it is seen to."""
    path = os.path.join(cache.folder, f"{digest([name])}-0")
    with contextlib.ExitStack() as stack:
        try:
            if cache.limit:
                os.makedirs(cache.folder, 0o700, exist_ok=True)
                lock = stack.enter_context(Handle(path, os.O_RDWR | os.O_CREAT))
                if lock.lock(fcntl.LOCK_EX, _PATIENCE_SECONDS + size / _SLOWEST_BYTES_A_SECOND):
                    # Whoever comes later finds the work done, or at worst does it again.
                    stack.callback(_remove, path)
        except OSError:
            raise_if_cancelled()
        yield


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


class _Decoders:
    """Counts the threads that decode. One that is inside Arrow when Python exits would abort the process."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._stop)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._changed:
            self.raise_if_stopped()
            self._count += 1
        try:
            yield
        finally:
            with self._changed:
                self._count -= 1
                self._changed.notify_all()

    def raise_if_stopped(self) -> None:
        raise_if_cancelled()
        if self._stopped and threading.current_thread().daemon:
            raise StorageError("Python is exiting.")

    def _reset(self) -> None:
        self._changed, self._count, self._stopped = threading.Condition(), 0, False

    def _stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.wait_for(lambda: not self._count, timeout=5)


_decoders = _Decoders()
