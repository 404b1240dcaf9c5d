"""Splits a view into disjoint random parts."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from streamfmt.datasets.view import View
from streamfmt.errors import OptionError
from streamfmt.options import check_choice, check_int
from streamfmt.order.weights import parse_schedule


def split(view: View, fractions: Any, seed: int, by: str) -> list[View]:
    """Return a view for each fraction."""
    seed, shares = check_int("seed", seed, None), _check_fractions(fractions)
    [(_, weights)] = parse_schedule(shares, [1] * len(shares), [""] * len(shares))
    counts = _apportion(weights, len(view))
    if check_choice("by", by, ("sample", "block")) == "sample":
        parts = view.selection.split_samples(counts, seed)
    else:
        blocks, nonempty = np.count_nonzero(view.selection.layout.sizes), np.count_nonzero(counts)
        if blocks < nonempty:
            raise OptionError(
                f'split(by="block") needs a block for each of {nonempty} parts, but the samples lie in '
                f"{blocks}. Split by sample, take slices, or write with a smaller block_bytes."
            )
        parts = view.selection.split_blocks(counts, seed)
    return [view.narrowed(part, "split", by, seed, counts, number) for number, part in enumerate(parts)]


def _check_fractions(fractions: Any) -> list[Any]:
    not_a_list = isinstance(fractions, str | bytes | Mapping | Set)
    if not_a_list or not isinstance(fractions, Iterable) or getattr(fractions, "ndim", 1) != 1:
        raise OptionError(f"fractions={fractions!r} is not a list. Give one such as [0.9, 0.1].")
    shares = list(np.asarray(fractions) if hasattr(fractions, "__array__") else fractions)
    for share in shares:
        if isinstance(share, bool) or not isinstance(share, numbers.Real) or share < 0 or not share <= 1:
            raise OptionError(
                f"The fraction {share!r} is not allowed. Give numbers from 0 to 1 that add up to 1."
            )
    if not math.isclose(total := math.fsum(shares), 1, abs_tol=1e-6):
        raise OptionError(
            f"The fractions {list(map(float, shares))} add up to {total:.7g}. Make them add up to 1."
        )
    return shares


def _apportion(weights: Sequence[int], total: int) -> list[int]:
    """Return whole counts in these proportions. The largest remainders get what rounding down leaves."""
    whole = sum(weights)
    counts = [total * weight // whole for weight in weights]
    by_remainder = sorted(
        range(len(weights)), key=lambda part: (-(total * weights[part] % whole), -weights[part])
    )
    for part in by_remainder[: total - sum(counts)]:
        counts[part] += 1
    return counts
