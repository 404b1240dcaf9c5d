import json
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamfmt.errors import StateError
from streamfmt.order.recipe import Recipe
from tests.order.plans import batches, blocks, deal, examples, mixture, pairs, recipes, single, whole


def running_counts(recipe):
    """Return each source's count in every prefix of the epoch: shape (length + 1, sources)."""
    sources, _ = recipe.unshuffled(np.arange(recipe.length))
    return np.cumsum(
        np.vstack([[0] * len(recipe.lengths), np.eye(len(recipe.lengths), dtype=int)[sources]]), 0
    )


def assert_whole_passes(indices, length):
    for start in range(0, len(indices), length):
        one_pass = indices[start : start + length]
        assert len(set(one_pass)) == len(one_pass)


@examples(80)
@given(st.integers(1, 12), st.data())
def test_every_prefix_keeps_the_shares(sources, data):
    weights = st.lists(st.integers(1, 6) | st.integers(1, 500), min_size=sources, max_size=sources)
    schedule = {
        **data.draw(st.dictionaries(st.integers(1, 900), weights, max_size=30)),
        0: data.draw(weights),
    }
    recipe = Recipe([10] * sources, schedule, epoch_size=1000)
    starts = sorted(schedule)
    each = np.repeat([np.divide(schedule[s], sum(schedule[s])) for s in starts], np.diff([*starts, 1000]), 0)
    errors = running_counts(recipe)[1:] - np.cumsum(each, axis=0)
    assert abs(errors).max() < 1 + math.log2(sources)


@pytest.mark.parametrize("weights", [[0.01, 0.99], [0.2, 0.3, 0.5], [80, 7, 7, 6], [0.05] * 19 + [0, 0.05]])
def test_counts_are_exact_where_the_shares_are_whole(weights):
    recipe = Recipe([7] * len(weights), weights, epoch_size=1000)
    hundred = [round(100 * weight / sum(weights)) for weight in weights]
    assert running_counts(recipe)[::100].tolist() == [[n * count for count in hundred] for n in range(11)]
    assert recipe.counts(10**13) == [10**11 * count for count in hundred]


def test_what_one_phase_owes_is_paid_in_the_next():
    # Each phase of 3 samples is owed 1.5 of each source, or 0.75 and 2.25.
    recipe = Recipe([9, 9], {3 * n: [1, 3] if n % 2 else [1, 1] for n in range(400)})
    assert [recipe.counts(24 * n) for n in (1, 7, 50)] == [[9 * n, 15 * n] for n in (1, 7, 50)]


def test_many_sources_with_weights_far_apart_keep_their_shares_far_into_training():
    weights = np.logspace(0, -6, 200)
    recipe = Recipe([1000] * 200, weights, epoch_size=10**13)
    assert np.allclose(np.array(recipe.shares(), float), weights / weights.sum(), rtol=1e-4, atol=0)
    for position in (1, 12_345, 10**9 + 7, 10**13 - 500):
        counts = recipe.counts(position)
        assert sum(counts) == position
        assert max(abs(count - share * position) for count, share in zip(counts, recipe.shares())) < 8
    sources, _ = recipe.unshuffled(np.arange(10**13 - 500, 10**13))
    assert (np.bincount(sources, minlength=200) + counts).tolist() == recipe.counts(10**13)


@examples(60)
@given(recipes())
def test_shuffled_sources_carry_on_across_epochs(recipe):
    layouts, schedule, options = recipe
    order = mixture(layouts, schedule, **options)
    sources, indices, _, _ = np.concatenate([whole(order, epoch) for epoch in range(3)], axis=1)
    for source, sizes in enumerate(layouts):
        assert_whole_passes(indices[sources == source].tolist(), sum(sizes))
    for position in (0, 1, order.length - 1, order.length, len(sources) * 5 // 6):
        assert (
            order.recipe.counts(position) == np.bincount(sources[:position], minlength=len(layouts)).tolist()
        )


@examples(40)
@given(recipes())
def test_unshuffled_epochs_are_all_the_same_and_in_stored_order(recipe):
    layouts, schedule, options = recipe
    order = mixture(layouts, schedule, shuffle=False, **options)
    found = whole(order, 4)
    assert np.array_equal(order.recipe.unshuffled(np.arange(order.length)), (found.source, found.index))
    for source, sizes in enumerate(layouts):
        indices = found.index[found.source == source]
        assert np.array_equal(indices, np.arange(len(indices)) % sum(sizes))


def test_a_small_source_gives_its_share_of_every_batch():
    [dealt] = deal(mixture([blocks(10, 2), blocks(10_000, 2)], [0.01, 0.99]), 1, 100, "drop")
    assert [batch.count(0) for batch in batches(dealt, dealt.source)] == [1] * 100


def test_a_down_sampled_source_shows_all_its_samples_before_it_repeats():
    order = mixture([blocks(10, 2), blocks(100_000, 2)], [1, 100], epoch_size=10_100)
    sources, indices, _, _ = np.concatenate([whole(order, epoch) for epoch in range(10)], axis=1)
    assert np.array_equal(np.sort(indices[sources == 1]), np.arange(100_000))
    assert len({tuple(one_pass) for one_pass in indices[sources == 0].reshape(-1, 10)}) == 100


@pytest.mark.parametrize("run_length", [1, 5, 8, 1000])
def test_without_weights_every_epoch_has_every_sample_once(run_length):
    lengths = [80, 0, 13, 300, 1]
    order = mixture([blocks(length, 6) for length in lengths], run_length=run_length)
    for epoch in range(3):
        assert sorted(pairs(whole(order, epoch))) == [(s, i) for s, n in enumerate(lengths) for i in range(n)]


@pytest.mark.parametrize(("ranks", "per_node", "batch_size"), [(2, 1, 1), (2, 2, 1), (1, 1, 10), (10, 1, 2)])
@pytest.mark.parametrize("weights", [[1, 1], [1, 9], [3, 7], [1_000_000, 1_000_001]])
@pytest.mark.parametrize("shuffle", [True, False])
def test_no_rank_or_slot_is_tied_to_a_source(weights, shuffle, ranks, per_node, batch_size):
    order = mixture([blocks(3000, 50)] * 2, weights, shuffle=shuffle)
    for dealt in deal(order, ranks, batch_size, ranks_per_node=per_node):
        shares = dealt.source.reshape(-1, batch_size).mean(axis=0)
        assert abs(shares - weights[1] / sum(weights)).max() < 0.1


def test_a_source_without_weight_gives_nothing():
    order = mixture([[5], [], [9], [4]], {0: [0, 0, 1, 2], 20: [0, 0, 1, 0]})
    assert order.length == 13
    assert order.lanes[:2] == [0, 0]
    assert order.recipe.counts(1000)[:2] == [0, 0]
    assert set(whole(order, 2).source) == {2}


def test_with_runs_as_long_as_a_step_each_step_has_one_source():
    order = mixture([blocks(203, 9), blocks(70, 9)], {0: [1, 1], 301: [1, 3]}, run_length=12)
    for epoch in range(4):
        steps = zip(*(batches(dealt, dealt.source) for dealt in deal(order, 3, 4, "pad", epoch=epoch)))
        assert {tuple(np.unique(step)) for step in steps} == {(0,), (1,)}


def test_lanes_follow_the_largest_share():
    layouts = [[100]] * 4
    assert mixture(layouts, [0.7, 0.2, 0.099, 0.001]).lanes == [128, 64, 32, 8]
    assert mixture(layouts, {0: [1, 0, 0, 0], 9: [0, 1, 1, 0]}).lanes == [256, 128, 128, 0]
    assert mixture(layouts, shuffle_blocks=3).lanes == [3] * 4


def resume(old, layouts, weights, epoch, position, **options):
    """Return the order that goes on from a state of `old`, and why the state does not load, if so."""
    lanes, saved = json.loads(json.dumps([old.lanes, old.recipe.describe()]))
    new = mixture(layouts, weights, lanes=lanes, **options)
    return new, new.describe_mismatch(saved, epoch, position)


@pytest.mark.parametrize("before", [None, [0.5, 0.5], [1, 0]])
@pytest.mark.parametrize(("epoch", "position"), [(0, 333), (1, 0), (2, 41)])
@pytest.mark.parametrize("epoch_size", [None, "first_exhausted", "all_exhausted"])
def test_new_weights_at_a_resume_miss_and_repeat_nothing(before, epoch, position, epoch_size):
    layouts = [blocks(600, 3), blocks(500, 3)]
    old = mixture(layouts, before, epoch_size=epoch_size)
    done = epoch * old.length + position
    new, mismatch = resume(
        old, layouts, {0: before, done: [0.1, 0.9]}, epoch, position, epoch_size=epoch_size
    )
    assert mismatch is None
    seen = [pair for e in range(epoch + 1) for pair in pairs(whole(old, e))][:done]
    seen += [pair for e in range(epoch, epoch + 3) for pair in pairs(whole(new, e))][position:]
    assert sum(source for source, _ in seen[done : done + 500]) in (449, 450, 451)
    for source, length in enumerate((600, 500)):
        assert_whole_passes([index for s, index in seen if s == source], length)


def test_other_weights_before_the_saved_position_are_refused_with_the_schedule_that_works():
    layouts = [[600], [500]]
    old = mixture(layouts, [0.5, 0.5])
    _, mismatch = resume(old, layouts, [0.7, 0.3], 1, 20)
    assert "weights=[1, 1]" in mismatch
    assert "weights=[7, 3]" in mismatch
    assert "weights={0: [1, 1], 1120: [7, 3]}" in mismatch
    assert resume(old, layouts, {0: [1, 1], 1120: [7, 3]}, 1, 20)[1] is None
    assert resume(old, layouts, {0: [1, 1], 1119: [7, 3]}, 1, 20)[1] is not None
    assert resume(old, layouts, {0: [2, 2], 5: [0.5, 0.5]}, 1, 20)[1] is None


def test_the_epoch_size_may_change_only_in_the_first_epoch():
    layouts = [[600], [500]]
    old = mixture(layouts, [1, 1], epoch_size=300)
    assert resume(old, layouts, [1, 1], 0, 200, epoch_size=900)[1] is None
    for epoch, size in ((1, 900), (0, 150)):
        _, mismatch = resume(old, layouts, [1, 1], epoch, 200, epoch_size=size)
        assert f"have {size}. Give epoch_size=300" in mismatch


def test_other_kinds_of_state_are_refused():
    layouts = [[60], [50]]
    old = mixture(layouts, run_length=4)
    assert (
        "run_length=4, but this mixture has run_length=2" in resume(old, layouts, None, 0, 9, run_length=2)[1]
    )
    assert "saved without weights" in resume(old, layouts, [6, 5], 0, 9, run_length=4)[1]
    assert "saved from one dataset" in old.describe_mismatch(None, 0, 9)
    assert "does not describe a mixture" in old.describe_mismatch({"weights": 3}, 0, 9)
    assert "saved from a mixture" in single([110]).describe_mismatch(old.recipe.describe(), 0, 9)
    assert single([110]).describe_mismatch(None, 0, 9) is None


@pytest.mark.parametrize("lanes", [[8], [8, -1], [8, "8"], [8, 2**40], 8])
def test_damaged_lanes_are_refused(lanes):
    with pytest.raises(StateError, match="lanes="):
        mixture([[60], [50]], lanes=lanes)


def test_shares_follow_the_schedule():
    recipe = Recipe([10, 10], {0: [1, 3], 50: [1, 0]})
    assert recipe.shares(49) == [Fraction(1, 4), Fraction(3, 4)]
    assert recipe.shares(50) == [1, 0]
