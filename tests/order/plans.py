"""Short ways to build orders and to read them out."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from streamfmt.order.lanes import Layout
from streamfmt.order.order import Order
from streamfmt.order.recipe import Recipe
from streamfmt.order.steps import Cluster, Steps


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


def blocks(length, size):
    """Return the block sizes of a dataset that was cut every `size` samples."""
    return [size] * (length // size) + [length % size] * (length % size > 0)


def single(sizes, *, shuffle=True, seed=0, shuffle_blocks=256, arrangement=None):
    layout = Layout(np.array(sizes, np.int64), arrangement)
    return Order([layout], shuffle=shuffle, seed=seed, shuffle_blocks=shuffle_blocks)


def mixture(layouts, weights=None, *, shuffle=True, seed=0, shuffle_blocks=256, lanes=None, **options):
    recipe = Recipe([sum(sizes) for sizes in layouts], weights, **options)
    layouts = [Layout(np.array(sizes, np.int64)) for sizes in layouts]
    return Order(layouts, recipe, shuffle=shuffle, seed=seed, shuffle_blocks=shuffle_blocks, lanes=lanes)


def whole(order, epoch=0):
    return order.locate(epoch, np.arange(order.length))


def pairs(found):
    return list(zip(found.source.tolist(), found.index.tolist()))


def deal(order, ranks, batch_size, remainder="short", *, ranks_per_node=1, epoch=0, start=0):
    """Return what each rank gets in a pass."""
    cluster = [Steps(order, Cluster(r, ranks, ranks_per_node), batch_size, remainder) for r in range(ranks)]
    return [steps.take(epoch, start, 0, steps.count(start)) for steps in cluster]


def batches(dealt, values):
    """Cut one of a rank's arrays into its steps."""
    return [part.tolist() for part in np.split(values, np.cumsum(dealt.sizes))[:-1]]


LAYOUTS = st.one_of(
    st.lists(st.integers(0, 40), min_size=1, max_size=25).filter(any),
    st.builds(blocks, st.integers(1, 400), st.integers(1, 20)),
)
LANES = st.sampled_from([1, 2, 3, 7, 8, 20, 64, 100, 256])
SEEDS = st.integers(-(2**70), 2**70)


@st.composite
def recipes(draw):
    """Return layouts, a schedule of whole weights or None, and a mixture's other options."""
    layouts = draw(st.lists(LAYOUTS, min_size=1, max_size=5))
    weight = st.integers(0, 9) | st.integers(0, 2**36)
    weights = st.lists(weight, min_size=len(layouts), max_size=len(layouts)).filter(any)
    later = st.dictionaries(st.integers(1, 600), weights, max_size=4)
    schedule = draw(st.none() | st.builds(lambda first, rest: {0: first, **rest}, weights, later))
    options = {
        "epoch_size": draw(st.none() | st.integers(1, 300)),
        "run_length": draw(st.sampled_from([1, 1, 1, 2, 7, 50])),
    }
    return layouts, schedule, options
