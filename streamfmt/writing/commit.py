"""Makes stored chunks a new version of a dataset, in one atomic step."""

from __future__ import annotations

import datetime as dt
import secrets
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from streamfmt import catalog
from streamfmt.errors import (
    AccessError,
    ExistsError,
    FormatVersionError,
    NotFoundError,
    StorageError,
    StreamfmtWarning,
    naming,
    options_named,
)
from streamfmt.format.contents import Contents, join
from streamfmt.format.index import NEWEST_PATH, ForeignIndexError, Root, pack_index, parse_root, version_path
from streamfmt.storage.store import Store
from streamfmt.writing.metadata import appended


def check_destination(store: Store, mode: str, metadata: Mapping[str, Any] | None = None) -> Root | None:
    """Return the newest root at the destination, if `mode` may write there, and with this `metadata`."""
    try:
        root = catalog.find_newest(store)
    except ForeignIndexError:
        raise ExistsError(
            f"{store.show(NEWEST_PATH)} exists and is not a streamfmt index. Write to another folder."
        ) from None
    if root is not None and mode == "create":
        message = (
            f"{store.url} already holds a dataset of {root.samples:,} samples. "
            'Use mode "append" to add to it or mode "overwrite" to replace it, or write elsewhere.'
        )
        raise naming(ExistsError(message), 'mode "append"', 'mode "overwrite"')
    if root is not None and mode == "append" and root.optional_features:
        raise FormatVersionError(
            f"{store.url} uses the features {list(root.optional_features)}, which an append by this "
            "release would lose. Upgrade streamfmt."
        )
    if root is not None and mode == "append" and metadata:
        appended(store.url, root.metadata, metadata)
    return root


def commit(
    store: Store,
    contents: Contents,
    mode: str,
    metadata: Mapping[str, Any],
    token: str | None = None,
    settled: Collection[str] = (),
) -> Root:
    """Publish `contents`, whose chunks and dictionaries are stored, and return the new root.

    `token` becomes the root's `commit`, by which a caller that was interrupted can recognise it.
    On an append, the `settled` keys of `metadata` replace the dataset's whatever they say.
    """
    token = token or secrets.token_hex(16)
    taken_version = 0
    while True:
        base = check_destination(store, mode)
        version = base.version + 1 if base else 1
        if version <= taken_version:
            raise StorageError(
                f"{store.show(version_path(taken_version))} exists but cannot be read, so no version can "
                "follow it. Check the permissions."
            )
        all_contents, all_metadata = contents, metadata
        if base is not None and mode == "append":
            all_contents = join([catalog.read_contents(store, base), contents])
            all_metadata = appended(store.url, base.metadata, metadata, settled)
        created = dt.datetime.now(dt.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        data, table = pack_index(all_contents, version, all_metadata, created, token)
        root = parse_root(data)
        store.write(root.table_path, table)
        if store.create(version_path(version), data) or _is_ours(store, root):
            _update_newest(store, data)
            return root
        taken_version = version


def _is_ours(store: Store, root: Root) -> bool:
    """Tell whether the version that a commit collided with is its own.

    A store may keep a file and still answer with an error, and any layer below may then have tried again.
    """
    try:
        return catalog.read_root(store, version_path(root.version)).commit == root.commit
    except (NotFoundError, AccessError):
        return False


def _update_newest(store: Store, data: bytes) -> None:
    """Copy the new root to index.json. The version is already committed, so a failure only warns."""
    try:
        store.write(NEWEST_PATH, data)
    except StorageError as error:
        # An error would invite the caller to append the same samples again.
        message = f"The new version is committed, but {NEWEST_PATH} lags until the next write: {error}"
        warnings.warn(naming(StreamfmtWarning(message), *options_named(error)), stacklevel=2)
