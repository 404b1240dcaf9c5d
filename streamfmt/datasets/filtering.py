"""Finds the samples of a view that a predicate accepts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from streamfmt.datasets.blend import Blend
from streamfmt.datasets.scanning import scan
from streamfmt.datasets.view import View
from streamfmt.errors import ColumnError
from streamfmt.order.permutation import Ints
from streamfmt.reading import StoredTable, check_columns


def matching(view: View, predicate: Callable[[Any], object], columns: Iterable[str] | None) -> Ints:
    """Return the indices of the accepted samples."""
    steps: tuple[Callable[[Any], Any], ...] = ()
    if columns is not None and isinstance(view.table, StoredTable) and not view.maps and not view.getitem:
        view = replace(view, table=view.table.with_columns(columns), transform=None, decoders={})
    elif columns is not None:
        # Only the samples can tell what a function makes of the columns.
        known = None if view.functions or view.schema.form == "any" else view.schema.keys
        keys = check_columns(columns, known, "The view")
        steps = (lambda sample: _only(sample, keys),)
    verdicts = replace(view, maps=(*view.maps, *steps, predicate, bool))
    return np.flatnonzero(np.fromiter(scan(Blend([verdicts])), bool, len(view)))


def _only(sample: Any, keys: list[Any]) -> dict[Any, Any]:
    if not isinstance(sample, Mapping):
        raise ColumnError(
            f"after map it is a {type(sample).__name__}, which has no columns. Leave columns out."
        )
    check_columns(keys, list(sample), "after map it")
    return {key: sample[key] for key in keys}
