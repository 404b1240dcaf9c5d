"""Joins datasets by copying their files as they are, and committing one index for them all."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from streamfmt import catalog
from streamfmt.errors import (
    CorruptDataError,
    FormatVersionError,
    NotFoundError,
    OptionError,
    StreamfmtWarning,
    naming,
)
from streamfmt.format.columns import join_columns
from streamfmt.format.contents import Contents, join
from streamfmt.format.index import Root
from streamfmt.options import check_choice
from streamfmt.progress import progress_bar
from streamfmt.storage.executors import in_parallel
from streamfmt.storage.opening import open_stores
from streamfmt.storage.retry import DEFAULT_RETRY_SECONDS
from streamfmt.storage.store import Store
from streamfmt.writing.commit import check_destination, commit
from streamfmt.writing.metadata import LEGENDS, covers
from streamfmt.writing.settings import MODES, check_metadata


class _SourceDataset(NamedTuple):
    store: Store
    root: Root


def merge(
    urls: Iterable[str | os.PathLike[str]],
    url: str | os.PathLike[str],
    *,
    mode: str = "create",
    metadata: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    retry_seconds: float = DEFAULT_RETRY_SECONDS,
) -> int:
    """Join datasets, in order and without recompressing, and return the number of the new version.

    The result needs none of its sources, and appears all at once or not at all.

    >>> sf.merge(["data/january", "data/february"], "data/winter")
    1

    Args:
        urls: The datasets to join. The newest version of each is taken.
        url: The folder of the result. It may be one of the sources.
        mode: If it holds a dataset: "create" refuses, "append" adds to it and "overwrite" replaces it.
        metadata: Added to the sources' metadata. It settles the keys on which they disagree.
        storage_options: Passed to fsspec.
        retry_seconds: How long a failing store is tried again.
    """
    check_choice("mode", mode, MODES)
    given = check_metadata(metadata)
    *sources, store = open_stores([*_check_urls(urls), url], storage_options, retry_seconds)
    base = check_destination(store, mode)
    parts = list(in_parallel(_open, sources))
    all_parts = [_SourceDataset(store, base), *parts] if base is not None and mode == "append" else parts
    joined_metadata = check_metadata(_join_metadata(all_parts, given))
    contents = list(in_parallel(lambda part: catalog.read_contents(*part), parts))
    joined = join(contents)
    if mode == "append" and any(_is_same(source, store) for source in sources):
        _warn(
            f"{store.url} is both a source and the dataset that is appended to, so its samples will appear "
            'twice. To keep each once, leave it out of the sources or use mode "overwrite".',
            'mode "overwrite"',
        )
    _warn_of_lost_tensors([part.root for part in all_parts])
    _copy_files(sources, contents, store)
    return commit(store, joined, mode, joined_metadata, settled=given).version


def _check_urls(urls: Any) -> list[Any]:
    if isinstance(urls, str | bytes | os.PathLike) or not isinstance(urls, Iterable):
        raise OptionError(
            f"urls is a single {type(urls).__name__}. Give a list of datasets, and then the destination: "
            'merge(["data/a", "data/b"], "data/both").'
        )
    if isinstance(urls, set | frozenset):
        raise OptionError("urls is a set, which has no order. Give a list, such as sorted(urls).")
    if not (listed := list(urls)):
        raise OptionError("urls is empty. Give one or more datasets to merge.")
    return listed


def _open(store: Store) -> _SourceDataset:
    root = catalog.open_root(store)
    if root.optional_features:
        raise FormatVersionError(
            f"{store.url} uses the features {list(root.optional_features)}, which a merge by this "
            "release would lose. Upgrade streamfmt."
        )
    return _SourceDataset(store, root)


def _join_metadata(parts: Sequence[_SourceDataset], given: dict[str, Any]) -> dict[str, Any]:
    joined: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for store, root in parts:
        for key, value in root.metadata.items():
            if key in joined and covers(key, joined[key], value):
                continue
            if key not in joined or covers(key, value, joined[key]):
                joined[key], origins[key] = value, store.url
            elif key not in given:
                risk = (
                    " The same number would mean two things, so convert their inputs together."
                    if key in LEGENDS
                    else ""
                )
                raise OptionError(
                    f"The metadata {key!r} is {joined[key]!r:.200} in {origins[key]}, and {value!r:.200} in "
                    f"{store.url}.{risk} To merge them as they are, give the value to keep: "
                    f"metadata={{{key!r}: ...}}, or --metadata {key}=VALUE."
                )
    return joined | given


def _warn_of_lost_tensors(roots: Sequence[Root]) -> None:
    """Warn of columns that make a tensor in each source's batches, but a list in the result's."""
    samples = sum(root.samples for root in roots)
    lost = [
        key
        for key, column in join_columns(root.columns for root in roots).items()
        if not column.stacked(samples)
        and all(root.columns[key].stacked(root.samples) for root in roots if key in root.columns)
    ]
    if lost:
        _warn(
            f"The columns {lost!r:.200} differ in type or shape between the datasets, or some lack them. "
            'Batches of the result hold them as lists, not tensors. Compare them with "streamfmt info".'
        )


def _warn(message: str, *options: str) -> None:
    warnings.warn(naming(StreamfmtWarning(message), *options), stacklevel=2)


def _is_same(one: Store, other: Store) -> bool:
    if one.local_root and other.local_root:
        return one.local_root.resolve() == other.local_root.resolve()
    return one.url == other.url


def _copy_files(sources: Sequence[Store], contents: Sequence[Contents], store: Store) -> None:
    """Copy the sources' chunks and dictionaries to `store`, and check that each has the right size."""
    sizes: dict[str, int] = {}
    origins: dict[str, Store] = {}
    for source, source_contents in zip(sources, contents):
        source_sizes = catalog.file_sizes(source_contents)
        sizes |= source_sizes
        origins |= dict.fromkeys(source_sizes, store if _is_same(source, store) else source)
    present = _list_sizes(store)

    def copy(name: str) -> int:
        source = origins[name]
        try:
            # A copy within the server is not checked, so it must not replace a file that a version may need.
            if name in present or not store.copy_from(source, name):
                store.write(name, catalog.read_whole(source, name, sizes[name]))
        except CorruptDataError as error:
            raise catalog.damaged(source, name, error) from None
        except NotFoundError as error:
            if source.show(name) not in str(error):
                raise
            raise catalog.missing(source, name) from None
        return sizes[name]

    wanted = [name for name, source in origins.items() if source is not store]
    with progress_bar("Merging", sum(sizes[name] for name in wanted)) as bar:
        for size in in_parallel(copy, wanted, max(sizes.values(), default=1)):
            bar.update(size)
    present = _list_sizes(store)
    for name, size in sizes.items():
        if name not in present:
            raise catalog.missing(origins[name], name)
        if present[name] != size:
            raise catalog.damaged(origins[name], name, f"it has {present[name]:,} bytes, not {size:,}")


def _list_sizes(store: Store) -> dict[str, int]:
    return {entry.name: entry.size for folder in ("chunks", "dictionaries") for entry in store.list(folder)}
