"""Opens any URL as a table: a dataset of our own, or else whichever other format lies there."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from streamfmt.cache import Cache
from streamfmt.errors import (
    AccessError,
    ColumnError,
    CorruptDataError,
    NotFoundError,
    OptionError,
    StreamfmtError,
    StreamfmtWarning,
)
from streamfmt.format.rows import Key
from streamfmt.options import check_choice, check_int
from streamfmt.reading import StoredTable
from streamfmt.storage.retry import DEFAULT_RETRY_SECONDS
from streamfmt.storage.store import Store

if TYPE_CHECKING:
    from streamfmt.foreign.table import ForeignTable

Url = str | os.PathLike[str]

FORMATS = ("streamfmt", "parquet", "mds", "litdata", "megatron")


def open_table(
    url: Url | Store | Sequence[Url],
    columns: Iterable[Key] | None = None,
    format: str | None = None,
    version: int | None = None,
    cache: Cache | None = None,
    storage_options: Mapping[str, Any] | None = None,
    retry_seconds: float = DEFAULT_RETRY_SECONDS,
) -> StoredTable | ForeignTable:
    """Return the table at a URL, or of a list of files. Ours is tried first, so it costs no more."""
    if format is not None:
        check_choice("format", format, FORMATS)
    if version is not None:
        check_int("version", version, 1)
    is_list = isinstance(url, list | tuple) and format != "streamfmt"
    urls: list[Any] = list(url) if is_list else [url]  # type: ignore[arg-type]
    if not urls:
        raise OptionError("The list of files is empty. Give one or more paths or URLs.")
    stores = [own if isinstance(own, Store) else Store(own, storage_options, retry_seconds) for own in urls]
    refusal: StreamfmtError | None = None
    if not is_list and format in (None, "streamfmt"):
        try:
            return StoredTable(stores[0], version, cache, columns)
        except (NotFoundError, AccessError, CorruptDataError, OptionError) as error:
            if format or isinstance(error, ColumnError):
                raise
            refusal = error

    from streamfmt.foreign.finding import find_shards  # the readers of raw input are slow to import
    from streamfmt.foreign.table import ForeignTable

    cache = cache or Cache()
    name, shards, notes = find_shards(stores, format, refusal, cache)
    if version not in (None, ForeignTable.version):
        raise OptionError(f"{name} holds {shards.format} data, which has no versions. Leave version out.")
    table = ForeignTable(name, shards, cache, columns)
    for note in [*notes, *(note for key, note in shards.notes if key in table.schema.columns)]:
        warnings.warn(note, StreamfmtWarning, stacklevel=4)
    return table
