"""Tells when another format's shards are so large that they make a weak shuffle."""

from __future__ import annotations

import numpy as np

from streamfmt.order.order import Order
from streamfmt.order.steps import FEWEST_LANES_A_NODE


def large_shards(order: Order, nodes: int) -> str | None:
    """Return a warning if each node draws on only a few large shards at a time."""
    cost = max(own for own, lanes in zip([1, *order.costs], [1, *order.lanes]) if lanes)
    if not order.shuffle or cost == 1:
        return None
    blocks = [int(np.count_nonzero(layout.sizes)) for layout in order.layouts]
    open_blocks = -(-sum(map(min, order.lanes, blocks)) // nodes)
    if open_blocks >= min(FEWEST_LANES_A_NODE, sum(blocks)):  # with all of them open, it draws on every row
        return None
    more = FEWEST_LANES_A_NODE * nodes
    ways = 'Convert the data with "streamfmt convert --arrays", or write it with smaller row groups or shards'
    if sum(blocks) >= more:
        ways += (
            f"; or give shuffle_blocks={more * cost}, with a cache that holds {FEWEST_LANES_A_NODE} of them"
        )
    reader = "each node" if nodes > 1 else "the loader"
    return (
        f"The data's row groups or shards are large, so {reader} draws on only {open_blocks} of them at a "
        f"time, which is a weak shuffle unless the rows lie in random order. {ways}."
    )
