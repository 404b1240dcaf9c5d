"""What a dataset's indexes say of it, as plain data."""

from __future__ import annotations

from collections import Counter
from typing import Any

from streamfmt import catalog
from streamfmt.errors import CorruptDataError, FormatVersionError, NotFoundError
from streamfmt.format.columns import ColumnStats
from streamfmt.format.index import version_path
from streamfmt.format.rows import Key
from streamfmt.reading.stored import StoredTable
from streamfmt.storage.executors import in_parallel
from streamfmt.storage.store import Store


def summarise_dataset(table: StoredTable) -> dict[str, Any]:
    """Return a JSON-safe description of one version, and a list of all versions. No chunk is read."""
    store, root, contents = table.store, table.root, table.contents
    kept = sorted({root.version, *catalog.kept_versions(store, root.version)})
    return {
        "url": store.url,
        "version": root.version,
        "created": root.created,
        "fingerprint": f"{root.fingerprint:032x}",
        "samples": root.samples,
        "forms": dict(root.forms),
        "chunks": root.chunks,
        "blocks": root.blocks,
        "raw_bytes": contents.raw_bytes,
        "stored_bytes": contents.stored_bytes + sum(root.dictionaries.values()),
        "columns": [
            _describe_column(key, column, int(contents.elements[key].sum()) if column.has_vectors else None)
            | {"missing": root.samples - column.count}
            for key, column in root.columns.items()
        ],
        "metadata": dict(root.metadata),
        "versions": list(in_parallel(lambda number: _describe_version(store, number), kept)),
    }


def _describe_column(key: Key, column: ColumnStats, elements: int | None) -> dict[str, Any]:
    types: Counter[str] = Counter()
    for kind, count in column.types.items():
        types[kind.label] += count
    return {
        "name": key,
        "types": dict(types.most_common()),
        "shape": _shape(column),
        "elements": elements,
        "raw_bytes": column.raw_bytes,
        "stored_bytes": column.stored_bytes,
    }


def _shape(column: ColumnStats) -> list[int | None] | None:
    """Return the shape of the column's numbers and arrays, with None for each size if they differ."""
    if column.shape is not None:
        return list(column.shape)
    ranks = {1 if kind.kind == "ints" else len(kind.shape) for kind in column.types if kind.dtype is not None}
    return [None] * ranks.pop() if len(ranks) == 1 else None


def _describe_version(store: Store, version: int) -> dict[str, Any]:
    try:
        root = catalog.read_root(store, version_path(version))
    except (CorruptDataError, FormatVersionError, NotFoundError) as error:
        return {"version": version, "error": str(error)}
    return {"version": version, "created": root.created, "samples": root.samples}
