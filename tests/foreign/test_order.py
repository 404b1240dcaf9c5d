"""What a saved state depends on never changes: fingerprints, blocks and lanes."""

import numpy as np
import pytest

import streamfmt as sf
from streamfmt.foreign.table import lane_cost
from streamfmt.order.lanes import Layout
from streamfmt.order.order import Order
from streamfmt.order.recipe import Recipe
from tests.converting.made import make
from tests.sources.mds import make_shards

MIB = 1 << 20


@pytest.mark.parametrize(
    ("folder", "fingerprint"),
    [
        (make_shards.FOLDER / "zstd", "bf940598fcd6456a312b95d373947ca9"),
        (make.FOLDER / "arrow", "7f116e486b656f9a85f393c1052afadc"),
        (make.FOLDER / "megatron", "2ae423648ee2b83a34f60f398245f570"),
        (make.FOLDER / "parquet", "51c3985f397d651636ec20bbdc814465"),
    ],
)
def test_a_fingerprint_stays_as_it_is(folder, fingerprint):
    assert sf.StreamingDataset(folder).fingerprint == fingerprint


@pytest.mark.parametrize(
    ("sizes", "cost"),
    [([], 1), ([22], 1), ([23], 2), ([64, 64, 1], 4), ([500, *[1] * 100], 32), ([4096], 256)],
)
def test_a_large_block_counts_as_several(sizes, cost):
    assert lane_cost(np.array(sizes, np.int64) * MIB) == cost


@pytest.mark.parametrize(
    ("costs", "shuffle_blocks", "lanes"),
    [([4], 256, [64]), ([4], 16, [16]), ([32], 2048, [64]), ([512], 256, [1]), ([1, 32], 256, [128, 4])],
)
def test_large_blocks_get_fewer_lanes(costs, shuffle_blocks, lanes):
    layouts, recipe = (
        [Layout(np.full(100, 100))] * len(costs),
        Recipe([10_000] * 2) if len(costs) > 1 else None,
    )
    assert (
        Order(layouts, recipe, shuffle=True, seed=0, shuffle_blocks=shuffle_blocks, costs=costs).lanes
        == lanes
    )
