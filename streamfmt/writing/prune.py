"""Deletes the files that no kept version needs: what dead writers left, and older versions."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from streamfmt import catalog
from streamfmt.errors import AccessError, CorruptDataError, FormatVersionError, NotFoundError
from streamfmt.format import limits
from streamfmt.format.index import NEWEST_PATH, Root, parse_root, version_path
from streamfmt.options import check_int
from streamfmt.storage.executors import in_parallel
from streamfmt.storage.store import ListedFile, Store
from streamfmt.writing.optimize import runs

_FOLDERS = ("", "chunks", "dictionaries", "runs", "tables", "versions")
_CONTENT = r"(?:chunks|dictionaries|tables)/[0-9a-f]{32}"
_JOURNAL = r"runs/[0-9a-f]{32}\.(?:json|\d+\.pulse|\w+\.record)"
_ROOT = r"index\.json|versions/\d{8,18}\.json"
_LEFTOVER = re.compile(rf"{_CONTENT}|{_JOURNAL}|(?:{_CONTENT}|{_JOURNAL}|{_ROOT})\.[0-9a-f]{{16}}\.tmp")


@dataclass(frozen=True)
class Pruned:
    """What a prune deleted or would delete, and what it spared only because it is too recent."""

    deleted: list[ListedFile]
    spared: list[ListedFile]
    dropped_versions: list[int]
    spared_versions: list[int]


def prune(store: Store, older_than: float, keep_versions: int | None = None, dry_run: bool = False) -> Pruned:
    """Delete what no kept version needs, unless it was written in the last `older_than` seconds."""
    if keep_versions is not None:
        check_int("keep_versions", keep_versions, 1)
    cutoff = time.time() - older_than
    # In this order, a run that commits meanwhile is found either among the live runs or among the versions.
    listed = {entry.name: entry for folder in _FOLDERS for entry in store.list(folder)}
    in_use = runs.files_in_use(store, cutoff)
    newest = catalog.find_newest(store)
    leftovers = [entry for name, entry in listed.items() if _LEFTOVER.fullmatch(name)]
    if newest is None:
        _check_ours(store, leftovers)
    elif not listed:
        raise AccessError(f"{store.url} cannot be listed. Prune the folder or the bucket that it publishes.")
    roots = _read_roots(store, newest)

    # A version's readers need it for a while after the next has replaced it. And a young root is spared,
    # since a writer that lost the race for its number must still find it taken.
    surplus = list(roots)[:-keep_versions] if keep_versions else []
    dropped = []
    for version, successor in zip(surplus, list(roots)[1:]):
        entry, replacement = listed.get(version_path(version)), listed.get(version_path(successor))
        if entry is None or replacement is None or max(entry.mtime, replacement.mtime) > cutoff:
            break
        dropped.append(entry)
    needed = _files_of(store, list(roots.values())[len(dropped) :])
    unneeded = [entry for entry in leftovers if entry.name not in needed]
    expired = [entry for entry in unneeded if entry.mtime <= cutoff and entry.name not in in_use]
    if not dry_run:
        if dropped:
            _refresh_newest(store, max(roots))
        for entry in dropped:  # oldest first, so that an interruption leaves no gap
            store.delete(entry.name)
        expired = _delete(store, expired, cutoff)
    spared = sorted(set(unneeded) - set(expired))
    return Pruned([*dropped, *expired], spared, surplus[: len(dropped)], surplus[len(dropped) :])


def _check_ours(store: Store, leftovers: Sequence[ListedFile]) -> None:
    """With no index to vouch for the folder, see that a file with a hash for a name has that hash."""
    hashed = [entry for entry in leftovers if re.fullmatch(_CONTENT, entry.name)]
    if not leftovers:
        catalog.open_root(store)  # it says that there is no dataset
    for entry in sorted(hashed, key=lambda entry: entry.size)[:1]:
        try:
            catalog.read_whole(store, entry.name, entry.size)
        except CorruptDataError:
            raise NotFoundError(
                f"There is no dataset at {store.url}, and streamfmt did not write {entry.name} as it is. "
                "Nothing was deleted. Check the path."
            ) from None


def _read_roots(store: Store, newest: Root | None) -> dict[int, Root]:
    """Return every root, oldest first. One that cannot be read might name any file, so it is an error."""
    versions = catalog.list_versions(store)
    found = in_parallel(lambda version: catalog.open_root(store, version), versions)
    roots = dict(zip(versions, found))
    if newest is not None and newest.version not in roots:
        raise catalog.missing(store, version_path(newest.version))
    for root in roots.values():
        if root.optional_features:
            raise FormatVersionError(
                f"Version {root.version} of {store.url} uses the features {list(root.optional_features)}, "
                "whose files this release does not know. Nothing was deleted. Upgrade streamfmt."
            )
    return roots


def _files_of(store: Store, roots: Sequence[Root]) -> set[str]:
    names = {root.table_path for root in roots}
    largest = max((root.table_size for root in roots), default=1)
    for contents in in_parallel(lambda root: catalog.read_contents(store, root), roots, 2 * largest):
        names.update(contents.files())
    return names


def _refresh_newest(store: Store, version: int) -> None:
    """Readers walk up from index.json, so it must not lag behind a version that is about to go."""
    try:
        if catalog.read_root(store, NEWEST_PATH).version >= version:
            return
    except NotFoundError:
        pass
    store.write(NEWEST_PATH, store.read(version_path(version), check=parse_root, limit=limits.MAX_ROOT_BYTES))


def _delete(store: Store, expired: Sequence[ListedFile], cutoff: float) -> list[ListedFile]:
    """Delete the files that are still old, and return them."""

    def modified(filesystem: Any, entry: ListedFile) -> float:
        with contextlib.suppress(NotImplementedError, FileNotFoundError):
            return float(filesystem.modified(store.path(entry.name)).timestamp())
        return entry.mtime

    def delete(entry: ListedFile) -> list[ListedFile]:
        # Since the listing, a live writer may have stored the same content, and so the same name, anew.
        if store.call(f"look at {store.show(entry.name)}", lambda fs: modified(fs, entry)) > cutoff:
            return []
        store.delete(entry.name)
        return [entry]

    # Records go first, so that no resumed run can trust a chunk that is gone.
    records = [entry for entry in expired if entry.name.endswith(".record")]
    others = [entry for entry in expired if not entry.name.endswith(".record")]
    return [entry for group in (records, others) for gone in in_parallel(delete, group) for entry in gone]
