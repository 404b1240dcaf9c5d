"""The order after a change, and the rest of a pass, agree with the specification and its vectors."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamfmt as sf
from streamfmt.datasets.selections import Selection
from streamfmt.datasets.states.unseen import subset
from streamfmt.order.lanes import Layout
from streamfmt.order.order import Order, passes_of
from streamfmt.order.recipe import Recipe
from streamfmt.order.timeline import Change, SourceProgress, Timeline
from tests.order import reference
from tests.order.plans import LANES, LAYOUTS, SEEDS, examples, pairs, recipes, whole
from tests.support.loading import numbers

VECTORS = json.loads((Path(__file__).parents[2] / "spec/vectors/changes.json").read_text())


def change_to(recipe, saved):
    standings = list(map(SourceProgress, saved["numbers"], saved["draws"], saved["in_epoch"]))
    return Change.to(recipe, saved["epoch"], saved["position"], saved["trained"], standings)


@pytest.mark.parametrize("name", VECTORS["changes"])
def test_changes_match_the_vectors(name):
    case = VECTORS["changes"][name]
    options, saved = dict(case["mixture"]), case["change"]
    if "weights" in options:
        options["weights"] = {int(start): weights for start, weights in options["weights"].items()}
    recipe = Recipe(list(map(sum, case["blocks"])), **options)
    order = Order(
        [Layout(np.array(sizes)) for sizes in case["blocks"]],
        recipe,
        **{name: case[name] for name in ("shuffle", "seed", "shuffle_blocks")},
        lanes=saved["lanes"],
        change=change_to(recipe, saved),
    )
    assert order.timeline.start(saved["epoch"]) == case["start"]
    positions = np.arange(case["start"], order.length)
    rest = order.locate(saved["epoch"], positions)
    until, again = order.forecast(saved["epoch"], positions)
    assert (saved["epoch"] * order.length + positions < until).all() and (until <= again).all()
    assert pairs(rest) + pairs(whole(order, saved["epoch"] + 1)) == list(
        zip(case["sources"], case["indices"])
    )


@examples(50)
@given(recipes(), st.booleans(), st.randoms(use_true_random=False))
def test_a_change_follows_the_specification(drawn, shuffle, rng):
    layouts, schedule, options = drawn
    lengths = list(map(sum, layouts))
    recipe = Recipe(lengths, schedule, **options)
    draws = [rng.choice([0, n, rng.randint(0, 3 * n)]) for n in lengths]
    saved = {
        "epoch": 3,
        "position": rng.randint(0, recipe.length + 5),
        "trained": rng.randint(0, 300),
        "numbers": range(len(lengths)),
        "draws": draws,
        "in_epoch": [rng.choice([0, count]) for count in draws],
    }
    timeline = Timeline(recipe, shuffle, change_to(recipe, saved))
    start, epochs = reference.changed_draws(
        lengths, schedule, recipe.length, recipe.run_length, shuffle, saved, 2
    )
    assert timeline.start(3) == start
    for epoch, expected in enumerate(epochs, 3):
        positions, found = np.arange(timeline.start(epoch), recipe.length), {}
        for source, rows, own in timeline.draws(epoch, positions) if len(positions) else ():
            found |= {row: (source, draw) for row, draw in zip(rows.tolist(), own.tolist())}
        assert [found[row] for row in range(len(positions))] == expected


@pytest.mark.parametrize("case", VECTORS["unseen"])
def test_the_rest_of_a_pass_matches_the_vectors(case, tmp_path):
    layout = Layout(np.array(case["blocks"]))
    rest = passes_of(layout, case["lanes"] * case["shuffle"], case["seed"], case["number"]).rest(
        case["draws"]
    )
    view = subset(
        replace(numbers(tmp_path, 1)._view, selection=Selection(layout), fingerprint="0" * 32), rest
    )
    assert view.selection.take(np.arange(len(view))).tolist() == case["indices"]
    assert view.fingerprint == case["fingerprint"]
    blocks = layout.blocks_of(np.array(case["indices"]))
    assert view.selection.layout.sizes.tolist() == np.bincount(blocks, minlength=len(layout.sizes)).tolist()


@examples(60)
@given(LAYOUTS, LANES, SEEDS, st.integers(0, 999))
def test_the_rest_of_a_pass_follows_the_specification(sizes, lanes, seed, draws):
    draws %= 2 * sum(sizes)
    rest = passes_of(Layout(np.array(sizes)), lanes, seed, 2).rest(draws)
    assert rest.indices().tolist() == reference.unseen(sizes, lanes, seed, 2, True, draws)


def test_the_rest_of_a_pass_over_a_billion_samples_spells_out_only_the_open_blocks():
    rest = passes_of(Layout(np.full(10**6, 1000, np.int32)), 256, 0, 0).rest(400_000_123)
    assert (rest.stops - rest.starts).sum() == 599_999_877
    assert len(rest.starts) < 10**6 / 2 + 2 * 256 * 1000 / 2


def test_flattened_weights_match_the_vectors(tmp_path):
    for case in VECTORS["nested"]:
        *first, last = (numbers(tmp_path, count) for count in case["lengths"])
        mixture = sf.CombinedStreamingDataset(
            [sf.CombinedStreamingDataset(first, case["inner"]), last], case["outer"]
        )
        assert sf.StreamingDataLoader(mixture).state_dict()["mixture"]["weights"] == [[0, case["weights"]]]
        assert reference.flattened(case["lengths"], case["inner"], case["outer"]) == case["weights"]
