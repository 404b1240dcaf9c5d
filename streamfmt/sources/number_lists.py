"""Lists of numbers as NumPy arrays, for formats that store no dtype."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from streamfmt.format.limits import MAX_NESTING


def with_arrays(value: Any, depth: int = 0) -> Any:
    """Return a value with an array for each list of numbers. Formats that store a dtype have done so."""
    if depth > MAX_NESTING:
        return value  # the writer refuses it
    if type(value) is dict:
        return {key: with_arrays(item, depth + 1) for key, item in value.items()}
    if type(value) is not list or not value:
        return value
    types = set(map(type, value))
    if not types <= {int, float}:
        return [with_arrays(item, depth + 1) for item in value]
    with contextlib.suppress(OverflowError):
        array = np.array(value, np.float64 if float in types else np.int64)
        if len(types) == 1 or not (np.abs(array) >= 2**53).any():  # or an integer might lose digits
            return array
    return value
