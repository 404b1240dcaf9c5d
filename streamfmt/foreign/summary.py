"""What the index at any URL says, as plain data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from streamfmt.foreign.opening import open_table
from streamfmt.format.rows import Key
from streamfmt.reading import StoredTable, summarise_dataset
from streamfmt.storage.store import Store

if TYPE_CHECKING:
    from streamfmt.foreign.table import ForeignTable


def summarise(store: Store, version: int | None = None) -> dict[str, Any]:
    """Return a JSON-safe description of a dataset. That of another format has the key "format"."""
    table = open_table(store, version=version)
    if isinstance(table, StoredTable):
        return summarise_dataset(table)
    samples = int(table.block_rows.sum())
    return {
        "url": table.url,
        "format": table.shards.format,
        "fingerprint": table.fingerprint,
        "samples": samples,
        "forms": {table.schema.form: samples},
        "files": len(table.shards.files),
        "blocks": len(table.block_rows),
        "stored_bytes": table.stored_bytes,
        "checksums": table.shards.checksums,
        "columns": [_describe_column(table, key) for key in table.schema.keys],
        "metadata": dict(table.metadata),
    }


def _describe_column(table: ForeignTable, key: Key) -> dict[str, Any]:
    """Describe a column by the keys that one of ours has. Such an index does not count the values."""
    stacked = table.schema.columns[key]
    types = [stacked] if stacked else table.shards.columns[key].types
    labels = dict.fromkeys(kind.label for kind in types)
    return {"name": key, "types": labels, "shape": stacked and list(stacked.shape), "elements": None}
