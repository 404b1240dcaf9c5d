"""Rows as one batch of the form that the loader gives, for `compute` and a batched `filter`."""

from __future__ import annotations

from typing import Any

from torch.utils.data import default_collate

from streamfmt.datasets.mixture import Window
from streamfmt.datasets.pipeline.batch import BatchColumns
from streamfmt.datasets.pipeline.collation import odd_one
from streamfmt.errors import blame


def batch_of(rows: Window) -> Any:
    """Return some rows as one batch."""
    if not rows.mixture.transformed:
        return BatchColumns.of(rows, rows.mixture.schema, [len(rows)], plain=False).batches()[0]
    samples = list(map(rows.sample, range(len(rows))))
    try:
        return default_collate(samples)
    except Exception as error:
        row, how = odd_one(samples) or (0, "it starts a batch on which default_collate failed")
        raise blame(error, f"{rows.name_of(row)}: {how}") from error
