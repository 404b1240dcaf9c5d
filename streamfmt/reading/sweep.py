"""What the tools that go over a whole dataset share: its kept versions, and whole files read in parallel."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from streamfmt.errors import AccessError, CorruptDataError, NotFoundError
from streamfmt.format.contents import Contents, chunk_path, dictionary_path
from streamfmt.format.frames import content_name
from streamfmt.format.index import version_path
from streamfmt.reading import catalog
from streamfmt.storage import retry
from streamfmt.storage.location import Location
from streamfmt.storage.store import Store

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 16
_BYTES_IN_FLIGHT = 256 << 20

# Without a listing, this many absent versions in a row end the search.
_LONGEST_GAP = 8


def kept_versions(store: Store, known: int) -> list[int]:
    """Return the versions that have a root. A store that cannot list is searched outwards from `known`."""
    with contextlib.suppress(AccessError):
        if listed := catalog.list_versions(store):
            return listed
    return sorted([*_probe(store, range(known, 0, -1)), *_probe(store, itertools.count(known + 1))])


def _probe(store: Store, versions: Iterable[int]) -> Iterator[int]:
    gap = 0
    for version in versions:
        try:
            catalog.read_root(store, version_path(version))
        except (NotFoundError, AccessError):
            gap += 1
        except ValueError:  # damaged, or too new. A server may also answer every path with a page of its own.
            gap += 1
            yield version
        else:
            gap = 0
            yield version
        if gap == _LONGEST_GAP:
            return


def file_sizes(contents: Contents) -> dict[str, int]:
    """Return the size of each dictionary and chunk, by its path within the dataset."""
    ends = np.concatenate([[0], np.cumsum(contents.blocks["size"], dtype=np.int64)])
    chunks = np.diff(ends[contents.chunk_starts]).tolist()
    return {
        **{dictionary_path(name): size for name, size in contents.dictionaries.items()},
        **{chunk_path(contents.chunk_name(chunk)): size for chunk, size in enumerate(chunks)},
    }


def read_whole(store: Store, name: str, size: int) -> bytes:
    """Return a file that is named for its content. The message of a CorruptDataError is the fault alone."""
    fault = f"it is longer than the {size:,} bytes that it should have"

    def check(data: bytes) -> None:
        nonlocal fault
        if len(data) != size or content_name(data) != name.rpartition("/")[2]:
            short = len(data) < size
            fault = f"it is cut short, at {len(data):,} of {size:,} bytes" if short else "checksum mismatch"
            raise CorruptDataError(fault)

    try:
        return store.read(name, check=check, limit=size)
    except CorruptDataError:
        raise CorruptDataError(fault) from None


def in_parallel(work: Callable[[T], R], items: Iterable[T], item_bytes: int = 1) -> Iterator[R]:
    """Yield `work(item)` in order, from as many threads as items of that size leave memory for."""
    threads = min(_THREADS, max(1, _BYTES_IN_FLIGHT // max(1, item_bytes)))
    stopped = threading.Event()

    def run(item: T) -> R:
        with retry.cancel_on(stopped):
            return work(item)

    pool = ThreadPoolExecutor(threads, "streamfmt-sweep")
    queue: deque[Future[R]] = deque()
    try:
        for item in items:
            queue.append(pool.submit(run, item))
            if len(queue) > 2 * threads:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)


def progress_bar(label: str, total: int, unit: str = "B") -> Any:
    """Return a bar that shows only with a label, on a terminal, and if the work takes a while."""
    hidden = None if label else True
    return tqdm(desc=label, total=total, unit=unit, unit_scale=True, delay=1, leave=False, disable=hidden)


def open_stores(urls: Iterable[Any], options: Any, retry_seconds: float) -> list[Store]:
    """Return a store for each URL, with the options that are meant for it."""
    given = list(urls)
    for_web = web_options(given, options)
    return [Store(url, for_web if is_on_web(url) else options, retry_seconds) for url in given]


def web_options(urls: Iterable[Any], options: Any) -> Any:
    """Return the options for a web server. If another remote store is named, they are that one's."""
    return options if all(is_on_web(url) or Location(url, None).local_root for url in urls) else None


def is_on_web(url: Any) -> bool:
    """Tell whether a location is read over plain HTTP."""
    return Location(url, None).protocol in ("http", "https")
