"""The part of a state that says how far each group has come."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from streamfmt.datasets.blend import Blend
from streamfmt.datasets.grouping import Grouping, describe_options
from streamfmt.datasets.job import Shuffling
from streamfmt.datasets.saved import malformed
from streamfmt.errors import StateError
from streamfmt.loader import state
from streamfmt.order.order import Order
from streamfmt.order.steps import Place


def save(grouping: Grouping, place: Place) -> list[str | int | None]:
    """Return one flat list, which torch.distributed.checkpoint stores whole, whatever its length."""
    numbers = itertools.chain.from_iterable(place.queues)
    return [grouping.group_by, grouping.length, grouping.fingerprint, *numbers]


def restore(
    blend: Blend, shuffling: Shuffling, grouping: Grouping | None, saved: Any, *, strict: bool
) -> tuple[Order, Place, Sequence[str]]:
    """Return what `state.restore` does, for a state and a loader that may have groups.

    Between epochs, and from a loader without groups, a state suits any groups.
    """
    groups = saved.get("groups") if isinstance(saved, Mapping) else None
    if groups is None or (isinstance(groups, list) and len(groups) == 3):
        return state.restore(blend, shuffling, saved, strict=strict)
    numbers = [saved.get("position"), *groups[3:]] if isinstance(groups, list) and len(groups) % 2 else []
    if len(numbers) < 3 or not all(type(number) is int and number >= 0 for number in numbers):
        raise malformed("groups")
    delivered, counts, nexts = numbers[0], numbers[1::2], numbers[2::2]
    # Samples up to the furthest position have been delivered, so nothing before it may change.
    order, furthest, notes = state.restore(blend, shuffling, {**saved, "position": max(nexts)})
    _check_same_groups(grouping, *groups[:3])
    if grouping is None or len(counts) != len(grouping.labels) or delivered > furthest.position:
        raise malformed("groups")
    if (grouping.groups.totals(order, furthest.epoch) < counts).any():
        raise malformed("groups")
    return order, Place(furthest.epoch, delivered, tuple(zip(counts, nexts))), notes


def _check_same_groups(grouping: Grouping | None, group_by: Any, length: Any, fingerprint: Any) -> None:
    saved = f"The state was saved inside an epoch with {describe_options(group_by, length)}"
    way = "Groups can change between epochs: resume as before, and save a state at the epoch's end."
    own = (None, None) if grouping is None else (grouping.group_by, grouping.length)
    if grouping is None or own != (group_by, length):
        raise StateError(f"{saved}, but this loader has {describe_options(*own)}. {way}")
    if grouping.fingerprint != fingerprint:
        raise StateError(
            f"{saved}, but here that is another stored column. Zip and rename the same data as then. {way}"
        )
