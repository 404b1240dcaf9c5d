"""What a loader warns of when its first pass begins."""

from __future__ import annotations

from collections.abc import Iterator

from streamfmt.datasets.columnar.grouping import Grouping
from streamfmt.datasets.large_shards import large_shards
from streamfmt.order.groups import GroupedSteps
from streamfmt.order.steps import FEWEST_LANES_A_NODE, Steps

_GROUPS_NAMED = 5


def dropped_groups(steps: Steps | GroupedSteps, grouping: Grouping | None, epoch: int) -> Iterator[str]:
    """Yield a warning if `drop_last` leaves out whole groups."""
    if grouping is None or not isinstance(steps, GroupedSteps) or steps.remainder != "drop":
        return
    if unfilled := steps.never_full(epoch):
        names = ", ".join(grouping.labels[group] for group in list(unfilled)[:_GROUPS_NAMED])
        if len(unfilled) > _GROUPS_NAMED:
            names += ", ..."
        yield (
            f"With drop_last=True, {len(unfilled):,} groups never fill a step, so "
            f"their {sum(unfilled.values()):,} samples are left out: {names}. "
            "Give drop_last=False, smaller batches, or fewer groups."
        )


def order_advice(steps: Steps | GroupedSteps) -> Iterator[str]:
    """Yield a warning if the shuffle is weak, or if a schedule of weights can never take effect."""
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
    if order.shuffle or not order.recipe:
        return
    last_change = order.recipe.describe()["weights"][-1][0]
    if last_change >= max(1, order.length):
        yield (
            "Without shuffle, every epoch is the first, so the schedule's changes past one epoch of "
            f"{order.length:,} samples never happen. Give shuffle=True."
        )
