import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamfmt.errors import OptionError
from streamfmt.order.steps import Cluster, Steps
from tests.order.plans import LANES, LAYOUTS, SEEDS, blocks, examples, mixture, single, whole


def most_open_blocks(visited):
    """Return the most blocks that are at any time between their first read and their last."""
    _, first = np.unique(visited, return_index=True)
    _, last = np.unique(visited[::-1], return_index=True)
    opened, closed = (np.bincount(at, minlength=len(visited) + 1) for at in (first, len(visited) - last))
    return np.cumsum(opened - closed).max()


@examples(60)
@given(LAYOUTS, LANES, SEEDS, st.booleans(), st.booleans())
def test_an_epoch_has_each_sample_once_and_names_its_block(sizes, lanes, seed, shuffle, arranged):
    length = sum(sizes)
    arrangement = np.random.default_rng(0).permutation(length) if arranged else np.arange(length)
    options = {"shuffle": shuffle, "seed": seed, "shuffle_blocks": lanes}
    found = whole(single(sizes, arrangement=arrangement if arranged else None, **options), epoch=3)
    assert (sorted(found.index) if shuffle else found.index.tolist()) == list(range(length))
    block_of = dict(zip(arrangement, np.repeat(np.arange(len(sizes)), sizes)))
    assert found.block.tolist() == [block_of[index] for index in found.index]


@pytest.mark.parametrize("lanes", [5, 256, 10**9])
def test_a_sample_does_not_depend_on_which_others_are_asked_for(lanes):
    sizes = np.random.default_rng(0).integers(0, 60, 3000).tolist()
    for order in (
        single(sizes, shuffle_blocks=lanes),
        mixture([sizes, [40] * 9, [7]], {0: [5, 1, 1], 999: [0.3, 0.61, 0.013]}, shuffle_blocks=lanes),
    ):
        everything = np.array(whole(order, 1))
        for count in (1, 40, 9000):
            some = np.random.default_rng(count).integers(0, order.length, count)
            assert np.array_equal(order.locate(1, some), everything[:, some])


@pytest.mark.parametrize("length", [2**12 - 1, 2**12, 2**12 + 1])
@pytest.mark.parametrize("block_size", [1, 2, 64, 10_000])
def test_the_low_bits_have_no_pattern(length, block_size):
    indices = whole(single(blocks(length, block_size))).index
    for bit in range(4):
        bits = indices >> bit & 1
        others = [np.roll(bits, lag) for lag in (1, 2, 4, 128, 256)]
        others += [np.arange(length) >> place & 1 for place in range(10)]
        assert max(abs(np.mean(bits == other) - 0.5) for other in others) < 0.06


@pytest.mark.parametrize(("length", "block_size"), [(12, 1), (12, 5), (300, 1), (5000, 2), (5000, 700)])
def test_every_seed_and_epoch_has_its_own_order(length, block_size):
    sizes = blocks(length, block_size)
    orders = {tuple(whole(single(sizes, seed=seed), epoch).index) for seed in range(3) for epoch in range(6)}
    assert len(orders) == 18


@pytest.mark.parametrize(("length", "block_size"), [(40, 1), (300, 1), (700, 1), (600, 3), (600, 250)])
def test_no_sample_of_a_small_dataset_is_always_early_or_late(length, block_size):
    order = single(blocks(length, block_size))
    places = np.array([np.argsort(whole(order, epoch).index) for epoch in range(60)]) / length
    assert abs(places.mean(axis=0) - 0.5).max() < 0.17


def test_few_blocks_are_open_at_a_time():
    # Besides one block a lane, each block that a cut parts waits for its second visit.
    assert 16 <= most_open_blocks(whole(single(blocks(50_000, 37), shuffle_blocks=16)).block) < 2 * 16


def test_sorted_data_is_read_in_its_true_proportions():
    classes = whole(single(blocks(60_000, 30))).index // 6000
    shares = np.array([np.bincount(part, minlength=10) for part in classes.reshape(-1, 2000)]) / 2000
    # 256 blocks that were opened at random would be off by 0.018.
    assert shares.std() < 0.012


def test_a_billion_samples_are_planned_in_little_memory():
    tracemalloc.start()
    try:
        steps = Steps(single(np.full(10**6, 1000)), Cluster(5, 1024, 8), 64, "drop")
        dealt = steps.take(7, 0, steps.count() * 9 // 10, 1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(set(dealt.index)) == 64
    assert np.array_equal(dealt.block, dealt.index // 1000)
    assert peak < 60 * 10**6


def test_an_order_reaches_workers_by_pickle():
    order = mixture([blocks(900, 7), [5]], {0: [1, 1], 50: [2, 1]}, run_length=3)
    expected = whole(order, 1)
    assert np.array_equal(whole(pickle.loads(pickle.dumps(order)), 1), expected)


@pytest.mark.parametrize("epoch", [-1, 2**60])
def test_an_epoch_out_of_range_is_refused(epoch):
    with pytest.raises(OptionError, match=f"Epoch {epoch} is not allowed"):
        whole(single([10]), epoch)


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("mixed", [True, False])
def test_the_forecast_tells_when_a_block_is_left_and_needed_again(shuffle, mixed):
    sizes = np.random.default_rng(0).integers(20, 60, 200).tolist()
    options = {"shuffle": shuffle, "shuffle_blocks": 16}
    order = mixture([sizes, sizes[:150]], [3, 1], **options) if mixed else single(sizes, **options)
    epochs = [whole(order, epoch) for epoch in range(6)]
    source, index, block, lane = np.concatenate(epochs, axis=1)
    positions = np.arange(0, order.length, 97)
    slack = 80  # turns within a round, and a source's pace, are only estimated
    for position, until, again in zip(order.length + positions, *order.forecast(1, positions)):
        ours = np.flatnonzero(source == source[position])
        length = order.layouts[source[position]].length
        passes = np.arange(len(ours)) // length if shuffle else np.cumsum(index[ours] == 0)
        this_pass = ours[passes == passes[ours == position]]
        left = this_pass[(lane[this_pass] == lane[position]) & (block[this_pass] == block[position])][-1]
        reads = ours[block[ours] == block[position]]
        assert abs(until - left) < slack
        following = [reads[reads > until + margin][0] for margin in (-slack, 0, slack)]
        assert min(abs(again - read) for read in [*following, *reads[reads > left][:1]]) < slack
