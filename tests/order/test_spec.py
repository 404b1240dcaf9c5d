"""The code, the specification and the committed vectors agree."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamfmt.order.order import ORDER_VERSION
from streamfmt.order.permutation import derive, permute, subkeys
from streamfmt.order.turns import take_turns
from tests.order import reference
from tests.order.plans import (
    LANES,
    LAYOUTS,
    SEEDS,
    batches,
    deal,
    examples,
    mixture,
    pairs,
    recipes,
    single,
    whole,
)

VECTORS = json.loads((Path(__file__).parents[2] / "spec/vectors/orders.json").read_text())


def build(case):
    options = {name: case[name] for name in ("shuffle", "seed", "shuffle_blocks")}
    if case["mixture"] is None:
        return single(case["blocks"][0], **options)
    options |= case["mixture"]
    if isinstance(options.get("weights"), dict):
        options["weights"] = {int(start): weights for start, weights in options["weights"].items()}
    return mixture(case["blocks"], **options)


def test_the_vectors_are_of_this_version():
    assert VECTORS["version"] == ORDER_VERSION


def test_keys_and_permutations_match_the_vectors():
    for case in VECTORS["derive"]:
        assert derive(*case["parts"]) == reference.derive(*case["parts"]) == int(case["result"], 16)
    for case in VECTORS["subkey"]:
        key, n = int(case["key"], 16), case["n"]
        assert int(subkeys(key, n)[0]) == reference.subkey(key, n) == int(case["result"], 16)
    for case in VECTORS["permute"]:
        key, size, first = int(case["key"], 16), case["size"], range(len(case["result"]))
        assert permute(np.array(first), size, key).tolist() == case["result"]
        assert [reference.permute(i, size, key) for i in first] == case["result"]
    for case in VECTORS["turns"]:
        key, count = int(case["key"], 16), case["count"]
        assert take_turns(np.array([key], np.uint64), count)[0].tolist() == case["result"]
        assert reference.turns(key, count) == case["result"]


@pytest.mark.parametrize("name", VECTORS["orders"])
def test_orders_match_the_vectors(name):
    case = VECTORS["orders"][name]
    order = build(case)
    found = order.locate(case["epoch"], case["first"] + np.arange(len(case["indices"])))
    assert (order.length, order.lanes) == (case["length"], case["lanes"])
    assert (found.source.tolist(), found.index.tolist()) == (case["sources"], case["indices"])


@pytest.mark.parametrize("case", VECTORS["steps"], ids=lambda case: case["order"])
def test_steps_match_the_vectors(case):
    source = VECTORS["orders"][case["order"]]
    shape = case["ranks"], case["batch_size"], case["remainder"]
    cluster = deal(build(source), *shape, ranks_per_node=case["ranks_per_node"], epoch=source["epoch"])
    assert [batches(dealt, dealt.position)[-2:] for dealt in cluster] == case["positions"]


@examples(60)
@given(st.integers(1, 2**62) | st.integers(1, 70), st.integers(0, 2**64 - 1), st.data())
def test_a_permutation_follows_the_specification(size, key, data):
    index = data.draw(st.integers(0, size - 1))
    assert permute(index, size, key) == reference.permute(index, size, key)


@examples(80)
@given(LAYOUTS, LANES, SEEDS)
def test_one_dataset_follows_the_specification(sizes, lanes, seed):
    order = single(sizes, seed=seed, shuffle_blocks=lanes)
    expected = reference.shuffled_samples([sizes], [0] * 2 * order.length, [lanes], seed)
    assert pairs(whole(order, 0)) + pairs(whole(order, 1)) == [sample[:2] for sample in expected]


@examples(80)
@given(recipes(), LANES, SEEDS, st.integers(1, 7), st.integers(1, 4), st.integers(1, 9))
def test_a_mixture_and_its_steps_follow_the_specification(recipe, most, seed, ranks, per_node, batch_size):
    layouts, schedule, options = recipe
    lengths = [sum(sizes) for sizes in layouts]
    order = mixture(layouts, schedule, seed=seed, shuffle_blocks=most, **options)
    lanes = reference.mixed_lanes(lengths, schedule, most)
    sources = reference.mixed_sources(lengths, schedule, order.length, options["run_length"], 3)
    expected = reference.shuffled_samples(layouts, sources, lanes, seed)
    assert order.lanes == lanes
    found = {epoch: pairs(whole(order, epoch)) for epoch in (2, 0, 1)}
    assert found[0] + found[1] + found[2] == [sample[:2] for sample in expected]

    bearings = [
        reference.bearing(lane, min(lanes[source], lengths[source]), seed, 2, position)
        for position, (source, _, lane) in enumerate(expected[2 * order.length :])
    ]
    cluster = deal(order, ranks, batch_size, ranks_per_node=per_node, epoch=2)
    for step, seated in enumerate(zip(*(batches(dealt, dealt.position) for dealt in cluster))):
        positions = range(order.length)[step * ranks * batch_size :][: ranks * batch_size]
        assert list(seated) == reference.seat(
            positions, bearings, ranks, per_node, -(-len(positions) // ranks)
        )
