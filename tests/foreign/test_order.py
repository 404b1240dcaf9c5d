"""What a saved state depends on never changes: fingerprints, blocks and lanes."""

import json

import numpy as np
import pytest

import streamfmt as sf
from spec.vectors.tools.generate import VECTORS
from streamfmt.foreign.table import lane_cost
from streamfmt.order.lanes import Layout
from streamfmt.order.order import Order
from streamfmt.order.recipe import Recipe
from tests.converting.made import make
from tests.sources.mds import make_shards

LANES = json.loads((VECTORS / "lanes.json").read_bytes())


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


@pytest.mark.parametrize("case", LANES["costs"])
def test_a_large_block_counts_as_several(case):
    assert lane_cost(np.array(case["decoded_bytes"], np.int64)) == case["cost"]


@pytest.mark.parametrize("case", LANES["lanes"])
def test_large_blocks_get_fewer_lanes(case):
    costs, weights = case["costs"], case["weights"]
    layouts = [Layout(np.full(100, 100))] * len(costs)
    recipe = weights and Recipe([10_000] * len(costs), weights)
    order = Order(layouts, recipe, shuffle=True, seed=0, shuffle_blocks=case["shuffle_blocks"], costs=costs)
    assert order.lanes == case["lanes"]
