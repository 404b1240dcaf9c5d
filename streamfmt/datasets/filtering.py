"""Finds the samples of a view that a predicate accepts."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from streamfmt.datasets.mixture import Mixture
from streamfmt.datasets.pipeline.batching import batch_of
from streamfmt.datasets.pipeline.scanning import scan, scan_windows
from streamfmt.datasets.projection import only_columns
from streamfmt.datasets.view import View
from streamfmt.errors import OptionError, blame
from streamfmt.order.permutation import Ints


def matching(view: View, predicate: Callable[[Any], object], columns: Iterable[str] | None) -> Ints:
    """Return the indices of the accepted samples."""
    if columns is not None and not view.maps and view.getitem is None:
        view = replace(view, transform=None, decoders={})
    view = only_columns(view, columns)
    judged = replace(view, maps=(*view.maps, predicate, bool))
    return np.flatnonzero(np.fromiter(scan(Mixture([judged])), bool, len(view)))


def matching_batches(view: View, predicate: Callable[[Any], object], columns: Iterable[str] | None) -> Ints:
    """Return the indices of the accepted samples, for a predicate that judges a batch at a time."""
    accepted = np.empty(len(view), bool)
    with contextlib.closing(scan_windows(Mixture([only_columns(view, columns)]))) as windows:
        for rows in windows:
            batch = batch_of(rows)
            try:
                accepted[rows.indices] = _as_mask(predicate(batch), len(rows))
            except Exception as error:
                raise blame(
                    error, f"{rows.name_of(0)} starts a batch on which the predicate failed"
                ) from error
            del rows, batch
    return np.flatnonzero(accepted)


def _as_mask(returned: Any, count: int) -> NDArray[np.bool_]:
    """Return what a batched predicate returned as a mask of `count` bools, or refuse it."""
    if isinstance(returned, torch.Tensor):
        returned = returned.numpy(force=True)
    elif isinstance(returned, Iterator):
        returned = list(returned)
    mask = np.asarray(returned)
    # Numbers are refused, because they could be indices, or scores whose comparison was forgotten.
    if mask.dtype != bool or mask.shape not in ((count,), (count, 1)):
        raise OptionError(
            f"it returned {mask.dtype} of shape {mask.shape} for a batch of {count}. "
            'With batched=True, return one bool for each row, such as batch["label"] == 3.'
        )
    return mask.reshape(count)
