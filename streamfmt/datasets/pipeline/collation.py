"""Collates samples into a batch without transposing their lists, and finds the sample that does not fit."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from streamfmt.errors import OptionError


def collate(samples: Sequence[Any]) -> Any:
    """Return a batch: a dict of columns for dicts, a list of columns for tuples, and else one column.

    A column of numbers, or of arrays or tensors of one shape, is a tensor. Any other is a list with each
    sample's value as it is, where torch's `default_collate` would transpose lists and dicts. If one sample
    keeps the others from being stacked, the error names it and its key.

    >>> loader = sf.StreamingDataLoader(ds.map(augment), 32, collate_fn=sf.collate)
    """
    if isinstance(samples, str | bytes) or not isinstance(samples, Sequence) or not samples:
        raise OptionError(f"samples={samples!r:.60} is not allowed. Give a list of one or more samples.")
    first = samples[0]
    if any(isinstance(sample, Mapping) for sample in samples):
        if not all(isinstance(sample, Mapping) and sample.keys() == first.keys() for sample in samples):
            _refuse(samples, "")
        return {key: collate_column([sample[key] for sample in samples], f"[{key!r}]") for key in first}
    if any(isinstance(sample, tuple) for sample in samples):
        if not all(isinstance(sample, tuple) and len(sample) == len(first) for sample in samples):
            _refuse(samples, "")
        columns = [collate_column(values, f"[{place}]") for place, values in enumerate(zip(*samples))]
        return type(first)(*columns) if hasattr(first, "_fields") else columns
    return collate_column(samples)


def collate_column(values: Sequence[Any], path: str = "") -> Any:
    """Return one column of a batch. `path` says where it lies in a sample, such as "['image']"."""
    shapes = set(map(_numeric_shape, values))
    if shapes == {None}:
        return list(values)
    if len(shapes) > 1:
        _refuse(values, path)
    if any(isinstance(value, torch.Tensor) for value in values):
        return torch.stack([torch.as_tensor(value) for value in values])
    with contextlib.suppress(TypeError):  # torch has no dtype for an int past 64 bits
        array = np.array(values)
        if array.dtype.kind == "f" and all(type(value) is int for value in values):
            return list(values)  # NumPy has rounded them, since no dtype holds them all
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    return list(values)


def odd_one(samples: Sequence[Any], path: str = "") -> tuple[int, str] | None:
    """Return the first sample whose keys, length, shape or type differ from most others', and how.

    `path` says where in their samples these values lie.
    """
    forms = list(map(_form, samples))
    usual = Counter(forms).most_common(1)[0][0]
    for place, form in enumerate(forms):
        if form != usual:
            subject = f"sample{path}" if path else "it"
            return place, f"{subject} {form}, but a usual one in its batch {usual}"
    first = samples[0]
    if not isinstance(first, Mapping | list | tuple):
        return None
    keys = first if isinstance(first, Mapping) else range(len(first))
    found = (odd_one([sample[key] for sample in samples], f"{path}[{key!r}]") for key in keys)
    return next(filter(None, found), None)


def _form(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"has the keys {', '.join(sorted(map(repr, value)))}"
    if isinstance(value, list | tuple):
        return f"has {len(value)} items"
    if (shape := _numeric_shape(value)) is not None:
        return f"has the shape {shape}" if shape else "is a number"
    return "is None" if value is None else f"is of type {type(value).__name__}"


def _numeric_shape(value: Any) -> tuple[int, ...] | None:
    """Return the shape of a number, or of an array of numbers, and None for any other value."""
    if isinstance(value, np.ndarray | np.generic):
        return value.shape if value.dtype.kind in "biufc" else None
    if isinstance(value, torch.Tensor):
        return tuple(value.shape)
    return () if isinstance(value, int | float | complex) else None


def _refuse(values: Sequence[Any], path: str) -> NoReturn:
    place, how = odd_one(values, path) or (0, f"sample{path} is not of one type in all samples")
    raise OptionError(
        f"Sample {place} of the batch is unlike the others: {how}. Make them alike in the transform, or give "
        "a collate_fn that pads them."
    )
