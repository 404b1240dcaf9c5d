"""The loader's saved state: its epoch and position, and everything that fixes its order."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from streamfmt.datasets.columnar.grouping import Grouping
from streamfmt.datasets.mixture import Mixture
from streamfmt.datasets.pipeline.job import ShuffleOptions
from streamfmt.datasets.states.resuming import check_groups, resume
from streamfmt.datasets.states.saved import GROUPED_ORDER_VERSION, SavedState, describe_mixture
from streamfmt.errors import StateError
from streamfmt.order.order import ORDER_VERSION, Order
from streamfmt.order.steps import Place


def save(
    mixture: Mixture, options: ShuffleOptions, grouping: Grouping | None, order: Order, place: Place
) -> dict[str, Any]:
    """Return the state. It names no URL, so that it is the same on every rank and holds no secret."""
    state = {
        "order_version": GROUPED_ORDER_VERSION if place.queues else ORDER_VERSION,
        "epoch": place.epoch,
        "position": place.position,
        **options._asdict(),
        "sources": [
            {
                "fingerprint": view.fingerprint,
                "version": view.table.version,
                "samples": len(view),
                "lanes": lanes,
            }
            for view, lanes in zip(mixture.views, order.lanes)
        ],
        "mixture": describe_mixture(mixture, order),
    }
    if grouping is not None:
        # One flat list, which torch.distributed.checkpoint stores whole, whatever its length.
        numbers = itertools.chain.from_iterable(place.queues)
        state["groups"] = [grouping.group_by, grouping.length, grouping.fingerprint, *numbers]
    return state


def restore(
    mixture: Mixture, options: ShuffleOptions, grouping: Grouping | None, state: Any, *, strict: bool
) -> tuple[Order, Place, Sequence[str]]:
    """Return the order and the place at which this loader goes on from a state, and what to warn of.

    The groups need not match if the state was saved between epochs, or by a loader without groups.
    """
    saved = SavedState(state)
    for name, before, current in zip(ShuffleOptions._fields, saved.shuffling, options):
        if before != current:
            raise StateError(
                f"The state was saved with {name}={before!r}, but this loader has {name}={current!r}. "
                f"Give it {name}={before!r}, or start anew without the state."
            )
    order, position, notes = resume(mixture, saved, strict=strict)
    if not saved.queues:
        return order, Place(saved.epoch, position), notes
    check_groups(grouping, saved, order)
    return order, Place(saved.epoch, saved.delivered, saved.queues), notes
