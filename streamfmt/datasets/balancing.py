"""Splits a view into its classes, and weighs them."""

from __future__ import annotations

import numbers

import numpy as np

from streamfmt.datasets.columnar.categories import groups
from streamfmt.datasets.view import View
from streamfmt.errors import OptionError
from streamfmt.format.rows import Key

#: Each class is a source of a mixture, with its own lanes and its own entry in the loader's state.
MOST_CLASSES = 10_000


def weighted_classes(view: View, key: Key, power: float) -> tuple[dict[str, View], list[float]]:
    """Return the samples of each class by its name, and the classes' weights."""
    if isinstance(power, bool) or not isinstance(power, numbers.Real) or not abs(power) <= 8:
        raise OptionError(
            f"power={power!r} is not allowed. Give a number from -8 to 8: 0 weighs all classes alike, and 1 "
            "by their sizes."
        )
    if not len(view):
        raise OptionError("balance needs samples, and this dataset has none.")
    codes, values = groups(view, key, MOST_CLASSES)
    counts = np.bincount(codes)
    members = np.split(codes.argsort(kind="stable"), counts.cumsum()[:-1])
    names = [str(value) for value in values]
    if len(set(names)) < len(names):  # such as 1 and "1"
        names = [repr(value) for value in values]
    # Machines may differ in the last digit of a power, and all ranks need the same weights.
    weights = [float(f"{count ** float(power):.12g}") for count in counts.tolist()]
    return dict(zip(names, map(view.picked, members))), weights
