"""Finds a dataset's versions in a store, and reads their indexes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from streamfmt.errors import AccessError, CorruptDataError, FormatVersionError, NotFoundError, OptionError
from streamfmt.format import limits
from streamfmt.format.contents import Contents, chunk_path, dictionary_path
from streamfmt.format.frames import Data, content_name
from streamfmt.format.index import NEWEST_PATH, ForeignIndexError, Root, parse_root, parse_table, version_path
from streamfmt.options import check_int
from streamfmt.storage.executors import Executor
from streamfmt.storage.store import Store

T = TypeVar("T")

_VERSION_FILE = re.compile(r"versions/(\d{8,18})\.json")

# Without a listing, this many absent versions in a row end the search.
_LONGEST_GAP = 8


def damaged(store: Store, name: str, fault: object) -> CorruptDataError:
    """Return the error for a damaged file."""
    return CorruptDataError(
        f'{store.show(name)} is damaged: {fault}. Run "streamfmt verify {store.url}", and restore the file.'
    )


def damaged_block(store: Store, contents: Contents, number: int, fault: object) -> CorruptDataError:
    """Return the error that names a damaged block and its file."""
    chunk = contents.chunk_of(number)
    name = chunk_path(contents.chunk_name(chunk))
    return damaged(store, name, f"block {number - contents.chunk_starts[chunk]}: {fault}")


def open_root(store: Store, version: int | None = None) -> Root:
    """Return the root of one version, by default the newest."""
    if version is not None and (root := _find_version(store, check_int("version", version, 1))):
        return root
    newest = find_newest(store)
    if newest is None:
        raise NotFoundError(
            f"There is no dataset at {store.url}: it has no {NEWEST_PATH}. Check the path, or make the "
            f'dataset with "streamfmt convert" or streamfmt.Writer. It appears when its writer has closed.'
        )
    if version not in (None, newest.version):
        raise NotFoundError(
            f"{store.url} has no version {version}; its newest is {newest.version}. "
            f'"streamfmt info {store.url}" lists the versions.'
        )
    return newest


def open_version(store: Store, version: int | None = None) -> tuple[Root, Contents]:
    """Return the root and the contents of one version, by default the newest."""
    if version is None and not store.local_root:
        with contextlib.suppress(NotFoundError):  # `open_root` has other ways, and says what is wrong
            root = read_root(store, NEWEST_PATH)
            # That is nearly always the newest, so its table is read during the search for a later one.
            contents = Executor(1, "streamfmt-open").submit(functools.partial(read_contents, store, root))
            if (newest := _latest_since(store, root)) is root:
                return root, contents.result()
            return newest, read_contents(store, newest)
    root = open_root(store, version)
    return root, read_contents(store, root)


def find_newest(store: Store) -> Root | None:
    """Return the newest root, or None if there is no dataset."""
    if store.local_root and store.local_root.is_file():
        raise OptionError(
            f'{store.url} is a file, not a folder. To make a dataset from it, run "streamfmt convert".'
        )
    root = None
    try:
        root = read_root(store, NEWEST_PATH)
    except NotFoundError:
        # The first writer may have died between its commit and the copy.
        if versions := list_versions(store):
            root = _find_version(store, versions[-1])
    return root and _latest_since(store, root)


def list_versions(store: Store) -> list[int]:
    """Return the numbers of the versions that the store lists, in order."""
    matches = (_VERSION_FILE.fullmatch(entry.name) for entry in store.list("versions"))
    return sorted(int(match[1]) for match in matches if match)


def kept_versions(store: Store, known: int) -> list[int]:
    """Return the versions that have a root. A store that cannot list is searched outwards from `known`."""
    with contextlib.suppress(AccessError):
        if listed := list_versions(store):
            return listed
    return sorted([*_probe(store, range(known, 0, -1)), *_probe(store, itertools.count(known + 1))])


def read_root(store: Store, name: str) -> Root:
    """Return the root in one file."""
    try:
        return _read(store, name, limits.MAX_ROOT_BYTES, parse_root)
    except FormatVersionError as error:
        raise FormatVersionError(f"Cannot read {store.show(name)}: {error}. Upgrade streamfmt.") from None


def read_contents(store: Store, root: Root) -> Contents:
    """Return the description of all of a version's blocks."""
    return _read_part(store, root.table_path, root.table_size, lambda data: parse_table(root, data))


def read_dictionary(store: Store, name: str) -> bytes:
    """Return a zstd dictionary."""
    check = functools.partial(check_dictionary, name)
    return _read_part(store, dictionary_path(name), limits.MAX_DICTIONARY_BYTES, check)


def check_dictionary(name: str, data: Data) -> bytes:
    """Return the bytes, if they are the dictionary of that name."""
    if content_name(data) != name:
        raise CorruptDataError("checksum mismatch")
    return bytes(data)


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


def missing(store: Store, name: str) -> NotFoundError:
    """Return the error for a file that an index names, and that is not there."""
    return NotFoundError(
        f"{store.show(name)} is missing. If the dataset was replaced or pruned, open it again; "
        f'else run "streamfmt verify {store.url}", and restore the file.'
    )


def _latest_since(store: Store, root: Root) -> Root:
    """Return the newest root, since the copy of it in index.json lags after a race or a crash."""
    while later := _find_version(store, root.version + 1):
        root = later
    return root


def _probe(store: Store, versions: Iterable[int]) -> Iterator[int]:
    gap = 0
    for version in versions:
        try:
            read_root(store, version_path(version))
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


def _find_version(store: Store, version: int) -> Root | None:
    name = version_path(version)
    try:
        root = read_root(store, name)
    except (NotFoundError, AccessError):  # S3 answers 403 for a missing key to those who may not list
        return None
    if root.version != version:
        raise damaged(store, name, f"it holds version {root.version}")
    return root


def _read_part(store: Store, name: str, limit: int, parse: Callable[[bytes], T]) -> T:
    try:
        return _read(store, name, limit, parse)
    except NotFoundError:
        raise missing(store, name) from None


def _read(store: Store, name: str, limit: int, parse: Callable[[bytes], T]) -> T:
    parsed: list[Any] = []

    def check(data: bytes) -> None:
        try:
            parsed.append(parse(data))
        except ForeignIndexError as error:
            parsed.append(error)  # sound JSON did not come to harm on the way, so it is not asked for again
        except CorruptDataError as error:
            raise damaged(store, name, error) from None
        except FormatVersionError:
            # One flipped bit makes a 1 a 3, so believe only what arrives twice.
            if store.local_root or data in parsed:
                raise
            parsed.append(data)
            raise damaged(store, name, "it changes from read to read") from None

    store.read(name, check=check, limit=limit)
    if isinstance(parsed[-1], ForeignIndexError):
        raise ForeignIndexError(
            f"{store.show(name)} is not a streamfmt index. If it belongs to a dataset of another format, "
            'bring that over to a new folder with "streamfmt convert" or streamfmt.optimize.'
        )
    result: T = parsed[-1]
    return result
