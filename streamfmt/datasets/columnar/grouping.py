"""Sorts the samples of a dataset or a mixture into groups, by the value of a column or by length."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from streamfmt.datasets.columnar import categories, columns
from streamfmt.datasets.mixture import Mixture
from streamfmt.datasets.view import View
from streamfmt.errors import ColumnError, OptionError
from streamfmt.format.rows import Key
from streamfmt.order.groups import LENGTH_CLASSES, Groups, length_classes

#: Each group adds two numbers to a state, and up to one batch to a reader's memory.
MOST_GROUPS = 4096

_ROWS_AT_A_TIME = 1 << 18

Codes = NDArray[np.integer]


class Grouping(NamedTuple):
    """A loader's groups."""

    groups: Groups
    #: What messages call each group.
    labels: list[str]
    group_by: Key
    length: Key
    #: Tells these groups from others of the same samples.
    fingerprint: str


def describe_options(group_by: Key, length: Key) -> str:
    """Return the options that make some groups, as the user writes them."""
    named = {"group_by": group_by, "length": length}
    return ", ".join(f"{name}={key!r}" for name, key in named.items() if key is not None) or "no groups"


def check_grouping(group_by: Any, length: Any, max_batch_length: Any, *, has_batch_size: bool) -> None:
    """Refuse options that do not go together."""
    for name, key in (("group_by", group_by), ("length", length)):
        if key is not None and type(key) not in (str, int):
            raise OptionError(
                f"{name}={key!r:.60} is not allowed. Give the name of a column. To work a value out for each "
                "sample, store it with compute and zip it."
            )
    if (length is None) != (max_batch_length is None):
        raise OptionError(
            'length and max_batch_length go together, as in length="tokens", max_batch_length=16384.'
        )
    if length is None:
        return
    is_number = isinstance(max_batch_length, numbers.Real) and not isinstance(max_batch_length, bool)
    if not is_number or not 0 < max_batch_length < math.inf:
        raise OptionError(
            f"max_batch_length={max_batch_length!r} is not allowed. Give a number above 0: the most that a "
            "batch's rows times its longest row may come to."
        )
    if has_batch_size:
        raise OptionError("max_batch_length decides the size of each batch. Leave batch_size out.")


def find_groups(
    mixture: Mixture, group_by: Key, length: Key, batch_size: int, max_batch_length: float | None
) -> Grouping:
    """Return the groups of `group_by`, each cut further by `length`. Either may be None."""
    by_source = group_by is not None and group_by == mixture.source_key
    codes: list[Codes]
    if group_by is None:
        codes, labels = [np.broadcast_to(np.uint8(0), len(view)) for view in mixture.views], [""]
    elif by_source:
        codes = [np.broadcast_to(np.uint16(source), len(view)) for source, view in enumerate(mixture.views)]
        labels = [repr(mixture.label(source)) for source in range(len(codes))]
    else:
        codes, labels = _by_value(mixture, group_by)
    batch_sizes = [batch_size] * len(labels)
    if max_batch_length is not None:
        codes, parents, longest = _by_length(mixture, length, codes, len(labels))
        labels = [f"{labels[parent]} up to {limit:g}".lstrip() for parent, limit in zip(parents, longest)]
        batch_sizes = _within(max_batch_length, longest)
    keys = [key for key in (group_by, length) if key not in (None, mixture.source_key)]
    marks = [columns.order_marks(view, key) for view in mixture.views for key in keys]
    return Grouping(
        Groups(codes, np.array(batch_sizes, np.int64), are_sources=by_source),
        labels,
        group_by,
        length,
        xxhash.xxh3_128_hexdigest(repr([marks, len(labels)]).encode()),
    )


def _by_value(mixture: Mixture, key: Key) -> tuple[list[Codes], list[str]]:
    """Return each source's codes into the distinct values of all the sources, and those values' labels."""
    found = [categories.groups(view, key, MOST_GROUPS) for view in mixture.views]
    values = categories.in_order({value for part in found for value in part.values})
    _check_count(len(values), f"The sources have {len(values):,} distinct values of {key!r}")
    number = {value: code for code, value in enumerate(values)}
    dtype = np.min_scalar_type(len(values))
    codes = [
        _recoded(part.codes, np.array([number[value] for value in part.values], dtype)) for part in found
    ]
    return codes, [f"{value!r:.40}" for value in values]


def _by_length(
    mixture: Mixture, key: Key, parents: list[Codes], count: int
) -> tuple[list[Codes], list[int], list[float]]:
    """Cut `count` groups by length. Return the new codes, and each new group's parent and longest sample."""
    lengths = [_lengths(view, key) for view in mixture.views]

    def pairs(source: int, rows: slice) -> NDArray[np.int64]:
        return parents[source][rows].astype(np.int64) * LENGTH_CLASSES + length_classes(lengths[source][rows])

    seen = np.zeros(0, np.int64)
    for source, source_lengths in enumerate(lengths):
        for rows in _parts(len(source_lengths)):
            seen = np.union1d(seen, pairs(source, rows))
    _check_count(len(seen), f"The {count:,} groups have {len(seen):,} ranges of length between them")
    codes: list[Codes] = [
        np.empty(len(source_lengths), np.min_scalar_type(len(seen))) for source_lengths in lengths
    ]
    longest = np.zeros(len(seen))
    for source, source_lengths in enumerate(lengths):
        for rows in _parts(len(source_lengths)):
            codes[source][rows] = found = seen.searchsorted(pairs(source, rows))
            np.maximum.at(longest, found, source_lengths[rows].astype(np.float64))
    return codes, (seen // LENGTH_CLASSES).tolist(), longest.tolist()


def _lengths(view: View, key: Key) -> NDArray[Any]:
    """Return a column's numbers, or else the lengths of its values."""
    alone, own_key = columns.one_column(view, key)
    kinds = alone.table.value_types(own_key)
    if not any(kind.is_numeric and not kind.is_vector and not kind.shape for kind in kinds):
        return columns.lengths(view, key)
    lengths = columns.column(view, key)
    if lengths.dtype == object:
        lengths = np.array(
            [value if isinstance(value, numbers.Real) else np.nan for value in lengths], np.float64
        )
    sound = (lengths >= 0) & (lengths < np.inf) if lengths.dtype.kind in "iuf" else np.zeros(len(view), bool)
    if not sound.all():
        raise ColumnError(
            f"{view.name_of(int(sound.argmin()))} has no length: its {key!r} is missing, or is not a number "
            "from 0 up. Leave such samples out with filter."
        )
    return lengths


def _within(budget: float, longest: list[float]) -> list[int]:
    """Return the most rows of each length that the budget holds. Empty samples count as the shortest."""
    shortest = min((length for length in longest if length), default=1)
    return [
        min(max(1, Fraction(float(budget)) // Fraction(length or shortest)), 1 << 31) for length in longest
    ]


def _recoded(codes: Codes, table: Codes) -> Codes:
    recoded = np.empty(len(codes), table.dtype)
    for rows in _parts(len(codes)):  # indexing widens its input to 64 bits
        recoded[rows] = table[codes[rows]]
    return recoded


def _parts(count: int) -> Iterator[slice]:
    return (slice(start, start + _ROWS_AT_A_TIME) for start in range(0, count, _ROWS_AT_A_TIME))


def _check_count(count: int, fault: str) -> None:
    if count > MOST_GROUPS:
        raise ColumnError(f"{fault}, and the limit is {MOST_GROUPS:,} groups. Group by a coarser column.")
