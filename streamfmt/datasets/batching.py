"""Reads a view in order, in batches of the form that the loader gives."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterable
from typing import Any

from torch.utils.data import default_collate

from streamfmt.datasets.batch import Columns
from streamfmt.datasets.blend import Blend, Window
from streamfmt.datasets.choosing import only_columns
from streamfmt.datasets.collation import odd_one
from streamfmt.datasets.scanning import scan_windows
from streamfmt.datasets.view import View
from streamfmt.errors import blame
from streamfmt.format.rows import Key


def batches(
    view: View, batch_size: int | None, columns: Iterable[Key] | None = None
) -> Generator[tuple[int, Any], None, None]:
    """Yield each batch after its number of rows. `columns` is as for `only_columns`.

    Without a `batch_size`, a batch is as many rows as are read together, which is bounded in bytes.
    """
    blend = Blend([only_columns(view, columns)])
    with contextlib.closing(scan_windows(blend, batch_size=batch_size or 1)) as windows:
        for window in windows:
            size = batch_size or len(window)
            for start in range(0, len(window), size):
                rows = window if size >= len(window) else window.part(start, start + size)
                yield len(rows), batch_of(rows)
            del window, rows


def batch_of(rows: Window) -> Any:
    """Return some rows as one batch."""
    if not rows.blend.transformed:
        return Columns.of(rows, rows.blend.schema, [len(rows)], plain=False).batches()[0]
    samples = list(map(rows.sample, range(len(rows))))
    try:
        return default_collate(samples)
    except Exception as error:
        row, how = odd_one(samples) or (0, "it starts a batch on which default_collate failed")
        raise blame(error, f"{rows.name_of(row)}: {how}") from error
