"""What the index at any URL says, as plain data."""

from __future__ import annotations

from typing import Any

from streamfmt.foreign.opening import open_table
from streamfmt.reading import StoredTable, summarise_dataset
from streamfmt.storage.store import Store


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
        "columns": [
            {
                "name": key,
                # Such an index does not count the values of each type.
                "types": dict.fromkeys(
                    own.label for own in (table.shards.columns[key].types or [kind]) if own
                ),
                "shape": kind and list(kind.shape),
                "elements": None,
            }
            for key, kind in table.schema.columns.items()
        ],
        "metadata": dict(table.metadata),
    }
