"""The length of a mixture's epoch under each `epoch_size` rule.

No rule looks at weights that start after the first epoch, so a key added at a resume moves no epoch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import OptionError
from streamfmt.options import check_choice
from streamfmt.order.permutation import Ints
from streamfmt.order.runs import Runs
from streamfmt.order.weights import MAX_POSITION, Schedule, parse_count

_PROBES = 256


def epoch_length(epoch_size: object, schedule: Schedule, lengths: Sequence[int], run_length: int) -> int:
    """Return the number of samples in an epoch."""
    if epoch_size is None:
        return _summed(schedule, lengths)
    if isinstance(epoch_size, str):
        rule = check_choice("epoch_size", epoch_size, ("first_exhausted", "all_exhausted"))
        return _exhausted(rule == "all_exhausted", schedule, lengths, run_length) if any(lengths) else 0
    length = parse_count("epoch_size", epoch_size, 1)
    if not any(lengths):
        raise OptionError(f"epoch_size={epoch_size!r} cannot be filled, because no source has any samples.")
    return length


def _summed(schedule: Schedule, lengths: Sequence[int]) -> int:
    """Return the total length of the sources that have weight at some time in the first epoch."""
    used: set[int] = set()
    total = 0
    for start, weights in schedule:
        if start and start >= total:
            break
        used.update(source for source, weight in enumerate(weights) if weight)
        total = sum(lengths[source] for source in used)
    return total


def _exhausted(wait_for_all: bool, schedule: Schedule, lengths: Sequence[int], run_length: int) -> int:
    """Return the position at which the first source, or every source, has shown all its samples.

    It is computed from the weights, and then moved if the true counts would leave a sample out, or would
    repeat one before the first source has run out.
    """
    runs = Runs(schedule, run_length, MAX_POSITION)
    starts = [-(-start // run_length) * run_length for start, _ in schedule]
    remaining = [Fraction(length) for length in lengths]  # by the shares
    for (_, weights), start, stop in zip(schedule, starts, [*starts[1:], MAX_POSITION]):
        total = sum(weights)
        used = [source for source, weight in enumerate(weights) if weight]
        sizes = np.array(lengths)[used, None]

        def reached(positions: Ints, sizes: Ints = sizes, used: list[int] = used) -> NDArray[np.bool_]:
            done = runs.counts(0, positions)[used] >= sizes
            return np.asarray(done.all(axis=0) if wait_for_all else done.any(axis=0))

        earliest = _search(reached, start, stop) if start < stop else None
        if earliest is not None:
            ends = [start + remaining[source] * total / weights[source] for source in used]
            if wait_for_all:
                return min(max(math.ceil(max(ends)), earliest), stop)
            repeat = _search(lambda positions: reached(positions, sizes + 1), earliest, stop)  # noqa: B023
            return min(max(math.floor(min(ends)), earliest), stop if repeat is None else repeat - 1)
        remaining = [
            left - Fraction((stop - start) * weight, total) for left, weight in zip(remaining, weights)
        ]
    raise OptionError(
        f"With these weights, epoch_size gives an epoch of over {MAX_POSITION} samples. "
        "Give epoch_size as a number, or raise the smallest weight."
    )


def _search(condition: Callable[[Ints], NDArray[np.bool_]], low: int, high: int) -> int | None:
    """Return the first position in [low, high] from which a condition holds, trying many at a time."""
    while True:
        probes = np.append(np.arange(low, high, (high - low) // _PROBES + 1), high)
        found = np.flatnonzero(condition(probes))
        if not len(found):
            return None
        high = int(probes[found[0]])
        if high == low:
            return high
        low = int(probes[found[0] - 1]) + 1 if found[0] else low
