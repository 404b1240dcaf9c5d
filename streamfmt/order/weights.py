"""Turns the weights that users give into whole numbers."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence, Set
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from streamfmt.errors import OptionError
from streamfmt.options import check_int

Weights = tuple[int, ...]
Schedule = list[tuple[int, Weights]]

MAX_POSITION = 2**61
MAX_TOTAL = 2**40
# Wide enough that 1 - 0.999 is 1/1000.
_TOLERANCE = Fraction(1, 2**40)


def parse_schedule(weights: Any, lengths: Sequence[int], labels: Sequence[str]) -> Schedule:
    """Return each phase's first position with its weights in lowest terms. No phase repeats the last."""
    if not isinstance(weights, Mapping):
        return [(0, _parse_phase(weights, lengths, labels, ""))]
    phases = {parse_count("weight schedule key", key, 0): given for key, given in weights.items()}
    if 0 not in phases:
        raise OptionError(
            f"The weight schedule has the keys {sorted(phases)} and so no weights for the start. "
            "Add the key 0, with None to weigh the sources by their lengths."
        )
    schedule: Schedule = []
    for start in sorted(phases):
        parsed = _parse_phase(phases[start], lengths, labels, f" from sample {start}")
        if not schedule or parsed != schedule[-1][1]:
            schedule.append((start, parsed))
    return schedule


def lowest_terms(weights: Sequence[int]) -> Weights:
    """Return the weights without their common factor."""
    factor = math.gcd(*weights) or 1
    return tuple(weight // factor for weight in weights)


def parse_count(name: str, value: object, minimum: int) -> int:
    """Return a number of samples, which may be written as 5e6."""
    whole = isinstance(value, float) and value.is_integer()
    return check_int(name, int(value) if whole else value, minimum, MAX_POSITION)  # type: ignore[call-overload]


def _parse_phase(given: Any, lengths: Sequence[int], labels: Sequence[str], when: str) -> Weights:
    if given is None:
        return lowest_terms(lengths)
    unordered = isinstance(given, str | bytes | Mapping | Set)
    if unordered or not isinstance(given, Iterable) or getattr(given, "ndim", 1) != 1:
        raise OptionError(
            f"weights={given!r}{when} is not allowed. Give a list with a number for each source, or a "
            "schedule of such lists, such as {0: [1, 1], 5000: [1, 3]}."
        )
    # A tensor's elements are tensors, but NumPy's keep the precision that `_rational` goes by.
    values = list(np.asarray(given) if hasattr(given, "__array__") else given)
    if len(values) != len(lengths):
        raise OptionError(
            f"weights={given!r}{when} has {len(values)} numbers for {len(lengths)} sources. Give one each."
        )
    ratios = []
    for value, length, label in zip(values, lengths, labels):
        ratio = _rational(value)
        if ratio is None:
            raise OptionError(
                f"The weight {value!r} of {label}{when} is not allowed. Give a finite number of 0 or more."
            )
        if ratio and not length:
            raise OptionError(
                f"The weight of {label}{when} is {value!r}, but it has no samples. "
                "Give it the weight 0, or leave it out."
            )
        ratios.append(ratio)
    if not any(ratios):
        raise OptionError(f"weights={given!r}{when} are all 0. Give some source a weight above 0.")
    return _as_integers(ratios)


def _rational(value: Any) -> Fraction | None:
    """Return the fraction that a weight stands for, or None if it is no weight."""
    if isinstance(value, Decimal):
        return Fraction(value) if value.is_finite() and value >= 0 else None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not value >= 0:  # type: ignore[operator]
        return None
    if isinstance(value, numbers.Rational):
        return Fraction(int(value.numerator), int(value.denominator))
    if math.isinf(value):
        return None
    exact = Fraction(float(value))
    if exact.denominator == 1:
        return exact
    tolerance = _TOLERANCE
    if isinstance(value, np.floating):
        tolerance = max(tolerance, Fraction(float(np.finfo(value.dtype).eps)))
    return _simplest(exact * (1 - tolerance), exact * (1 + tolerance))


def _simplest(low: Fraction, high: Fraction) -> Fraction:
    """Return the fraction in [low, high] with the smallest denominator, by continued fractions."""
    (a, b), (c, d) = low.as_integer_ratio(), high.as_integer_ratio()
    top, bottom, last_top, last_bottom = 1, 0, 0, 1
    while (term := -(-a // b)) * d > c:
        term -= 1
        top, bottom, last_top, last_bottom = term * top + last_top, term * bottom + last_bottom, top, bottom
        a, b, c, d = d, c - term * d, b, a - term * b
    return Fraction(term * top + last_top, term * bottom + last_bottom)


def _as_integers(ratios: Sequence[Fraction]) -> Weights:
    scale = math.lcm(*(ratio.denominator for ratio in ratios))
    weights = lowest_terms([ratio.numerator * (scale // ratio.denominator) for ratio in ratios])
    total = sum(weights)
    if total <= MAX_TOTAL:
        return weights
    rounded = [max(weight * MAX_TOTAL // total, 1) if weight else 0 for weight in weights]
    rounded[weights.index(max(weights))] += MAX_TOTAL - sum(rounded)
    return lowest_terms(rounded)
