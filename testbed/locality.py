"""How much a cluster downloads in an epoch, simulated from the plan: `python -m testbed.locality`.

All samples count as equally large. A node fetches a block whole, once, where the plan says that it is at
home there, and otherwise only the sample, every time that it needs it.
"""

from __future__ import annotations

import click
import numpy as np

from streamfmt.order.lanes import Layout
from streamfmt.order.order import Order
from streamfmt.order.recipe import Recipe
from streamfmt.order.steps import Cluster, Steps

NODES = (2, 3, 4, 8, 32, 50, 128)


def shuffled(sources: int, blocks: int, block_size: int, shuffle_blocks: int) -> Order:
    """Return the order of one dataset, or of a mixture whose sources' sizes are as 1 : 2 : 3 and so on."""
    parts = np.arange(1, sources + 1)
    random = np.random.default_rng(0)
    layouts = [
        Layout(random.integers(block_size * 3 // 4, block_size * 5 // 4 + 1, count))
        for count in blocks * parts // parts.sum()
    ]
    recipe = Recipe([layout.length for layout in layouts]) if sources > 1 else None
    return Order(layouts, recipe, shuffle=True, seed=0, shuffle_blocks=shuffle_blocks)


def downloads(order: Order, nodes: int, batch_size: int, epochs: int = 2) -> list[float]:
    """Return what all nodes together fetch in each epoch, as a multiple of the data. Nothing is evicted."""
    sizes = np.concatenate([layout.sizes for layout in order.layouts])
    first_blocks = np.cumsum([0, *(len(layout.sizes) for layout in order.layouts)])
    fetched = np.zeros(epochs)
    for node in range(nodes):
        # What a node reads depends on the sum of its ranks' batches alone, so one rank stands for them.
        steps = Steps(order, Cluster(node, nodes), batch_size, "short")
        cached = np.zeros(len(sizes), bool)
        for epoch in range(epochs):
            dealt = steps.take(epoch, 0, 0, steps.count())
            blocks = first_blocks[dealt.source] + dealt.block
            strays = np.count_nonzero(~dealt.home & ~cached[blocks])
            new = np.unique(blocks[dealt.home & ~cached[blocks]])
            cached[new] = True
            fetched[epoch] += sizes[new].sum() + strays
    return (fetched / sizes.sum()).tolist()


def blocks_per_batch(order: Order, nodes: int, ranks_per_node: int, batch_size: int) -> np.ndarray:
    """Return the number of different blocks in each full batch of each rank."""
    counts = []
    for rank in range(nodes * ranks_per_node):
        steps = Steps(order, Cluster(rank, nodes * ranks_per_node, ranks_per_node), batch_size, "drop")
        dealt = steps.take(0, 0, 0, steps.count())
        batches = np.sort((dealt.block * len(order.layouts) + dealt.source).reshape(-1, batch_size))
        counts.append(1 + np.count_nonzero(np.diff(batches), axis=1))
    return np.concatenate(counts)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--blocks", default=4000, help="Blocks in all.")
@click.option("--block-size", default=32, help="Mean samples in a block.")
@click.option("--batch-size", default=64, help="Samples that a node takes in a step.")
@click.option("--shuffle-blocks", default=256)
def main(blocks: int, block_size: int, batch_size: int, shuffle_blocks: int) -> None:
    one, ten = (shuffled(sources, blocks, block_size, shuffle_blocks) for sources in (1, 10))
    print("| Nodes | One dataset, epoch 1 | Epoch 2 | Mixture of 10, epoch 1 | Epoch 2 |")
    print("|---|---|---|---|---|")
    for nodes in NODES:
        figures = [*downloads(one, nodes, batch_size), *downloads(ten, nodes, batch_size)]
        print(f"| {nodes} | {' | '.join(f'{figure:.3f}' for figure in figures)} |")
    for name, order in (("one dataset", one), ("mixture of 10", ten)):
        counts = blocks_per_batch(order, 8, 8, 64)
        print(f"\nBlocks in a batch of 64 on 8 x 8 ranks, {name}: {counts.min()} to {counts.max()}", end="")
    print()


if __name__ == "__main__":
    main()
