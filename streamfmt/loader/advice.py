"""What a loader warns of when its first pass begins."""

from __future__ import annotations

from collections.abc import Iterator

from streamfmt.datasets.columnar.grouping import Grouping
from streamfmt.datasets.large_shards import large_shards
from streamfmt.order.groups import GroupedSteps
from streamfmt.order.steps import FEWEST_LANES_A_NODE, Steps


def dropped_groups(steps: Steps | GroupedSteps, grouping: Grouping | None, epoch: int) -> Iterator[str]:
    """Yield a warning if `drop_last` leaves out whole groups."""
    if grouping is None or not isinstance(steps, GroupedSteps) or steps.remainder != "drop":
        return
    if unfilled := steps.never_full(epoch):
        names = ", ".join(grouping.labels[group] for group in list(unfilled)[:5])
        yield (
            f"With drop_last=True, {len(unfilled):,} groups never fill a step, so "
            f"their {sum(unfilled.values()):,} samples are left out: {names}{', ...' * (len(unfilled) > 5)}. "
            "Give drop_last=False, smaller batches, or fewer groups."
        )


def order_advice(steps: Steps | GroupedSteps) -> Iterator[str]:
    """Yield what is probably not as the user intends."""
    order, cluster = steps.order, steps.cluster
    nodes = -(-cluster.world_size // cluster.ranks_per_node)
    if weak := large_shards(order, nodes):
        yield weak
    elif order.shuffle and nodes > 1 and steps.lanes_per_node < FEWEST_LANES_A_NODE:
        yield (
            f"Each of {nodes} nodes draws on only {max(1, steps.lanes_per_node)} of the blocks at a time, "
            f"which is a weak shuffle. Give shuffle_blocks={FEWEST_LANES_A_NODE * nodes} or more, or "
            "ranks_per_node if ranks share machines."
        )
    if (
        not order.shuffle
        and order.recipe
        and order.recipe.describe()["weights"][-1][0] >= max(1, order.length)
    ):
        yield (
            "Without shuffle, every epoch is the first, so the schedule's changes past one epoch of "
            f"{order.length:,} samples never happen. Give shuffle=True."
        )
