import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamfmt.errors import OutOfRangeError
from streamfmt.order.steps import Cluster, Steps
from testbed.locality import blocks_per_batch, downloads, shuffled
from tests.order.plans import LAYOUTS, batches, blocks, deal, examples, mixture, pairs, single, whole


@examples(120)
@given(
    st.lists(LAYOUTS, min_size=1, max_size=3),
    st.booleans(),
    st.tuples(st.integers(1, 7), st.integers(1, 8), st.integers(1, 12)),
    st.sampled_from(["drop", "short", "pad"]),
    st.just(0.0) | st.floats(0, 1),
)
def test_each_step_holds_its_positions_on_any_cluster(layouts, shuffle, shape, remainder, done):
    ranks, per_node, batch_size = shape
    order = mixture(layouts, shuffle=shuffle) if layouts[1:] else single(layouts[0], shuffle=shuffle)
    start, width, samples = int(done * order.length), ranks * batch_size, pairs(whole(order, 1))
    cluster = deal(order, ranks, batch_size, remainder, ranks_per_node=per_node, epoch=1, start=start)
    full, rest = divmod(order.length - start, width)
    last = {"drop": [], "short": [-(-rest // ranks)], "pad": [batch_size]}[remainder] if rest else []
    for dealt in cluster:
        assert dealt.sizes.tolist() == [batch_size] * full + last
        assert pairs(dealt) == [samples[position] for position in dealt.position]
    for step, seated in enumerate(zip(*(batches(dealt, dealt.position) for dealt in cluster))):
        expected = list(range(order.length)[start + step * width :][:width])
        joined = [position for batch in seated for position in batch]
        real = joined[: len(expected)]
        assert (sorted(real) if shuffle else real) == expected
        assert set(joined) == set(expected)
        repeats = [
            row >= len(batch) - d.padding[step]
            for d, batch in zip(cluster, seated)
            for row in range(len(batch))
        ]
        assert repeats == [seat >= len(expected) for seat in range(len(joined))]


def test_the_last_batch_is_short():
    [dealt] = deal(single(blocks(1003, 50)), 1, 10)
    assert dealt.sizes.tolist() == [10] * 100 + [3]
    assert not dealt.padding.any()


def test_ranks_past_the_end_get_only_repeats():
    cluster = deal(single([5], shuffle=False), 4, 2)
    assert [dealt.index.tolist() for dealt in cluster] == [[0, 1], [2, 3], [4, 0], [1, 2]]
    assert [dealt.padding.tolist() for dealt in cluster] == [[0], [0], [1], [2]]


@pytest.mark.parametrize("order", [single([]), single([0, 0]), mixture([[], [0]])])
def test_no_samples_make_no_steps(order):
    for dealt in deal(order, 4, 2, "pad"):
        assert len(dealt.sizes) == len(dealt.index) == len(dealt.home) == 0


def test_steps_are_the_same_taken_together_or_one_by_one():
    steps = Steps(single(blocks(300_000, 100)), Cluster(7, 12, 3), 1000, "short")
    together = steps.take(2, 77, 0, steps.count(77))
    apart = [steps.take(2, 77, step, 1) for step in range(steps.count(77))]
    assert np.array_equal(together.index, np.concatenate([dealt.index for dealt in apart]))


def test_the_position_stops_at_the_end():
    steps = Steps(single([100]), Cluster(0, 2), 8, "short")
    assert [steps.position(10, count) for count in (0, 1, steps.count(10))] == [10, 26, 100]
    assert steps.count(100) == 0


@pytest.mark.parametrize(("first", "count"), [(-1, 1), (6, 1), (5, 2)])
def test_a_step_outside_the_pass_is_refused(first, count):
    with pytest.raises(OutOfRangeError, match="pass of 6 steps"):
        Steps(single([100]), Cluster(0, 2), 8, "drop").take(0, 0, first, count)


@pytest.mark.parametrize("order", [single(blocks(960, 7)), mixture([blocks(700, 7), blocks(260, 9)], [2, 1])])
def test_a_resume_on_another_cluster_has_the_same_steps(order):
    def contents(cluster):
        return [
            sorted(np.concatenate(step))
            for step in zip(*(batches(d, d.source * 1000 + d.index) for d in cluster))
        ]

    resumed = contents(deal(order, 3, 8, start=240))
    assert len(resumed) == 30
    assert resumed == contents(deal(order, 4, 6))[10:]


@pytest.mark.parametrize("nodes", [2, 3, 4, 8])
def test_each_node_downloads_its_share_and_keeps_it(nodes):
    first, second = downloads(shuffled(1, 2000, 16, 256), nodes, 16)
    assert 1 <= first <= 1.1
    assert second < 0.05
    assert 1 <= downloads(shuffled(10, 2000, 16, 256), nodes, 16, epochs=1)[0] <= 1.3


def test_a_batch_draws_on_all_the_lanes_of_its_node():
    order = shuffled(1, 2000, 8, 256)
    assert Steps(order, Cluster(0, 64, 8), 64, "drop").lanes_per_node == 32
    assert blocks_per_batch(order, 8, 8, 64).min() >= 24


def test_one_node_is_at_home_everywhere_and_unshuffled_nodes_nowhere():
    sizes = blocks(5000, 10)
    assert all(dealt.home.all() for dealt in deal(single(sizes), 3, 5, ranks_per_node=3))
    assert all(dealt.home.all() for dealt in deal(single(sizes, shuffle=False), 3, 5, ranks_per_node=8))
    assert not any(dealt.home.any() for dealt in deal(single(sizes, shuffle=False), 3, 5))


@pytest.mark.parametrize(("block_size", "at_home"), [(20, False), (2000, True)])
def test_nodes_that_share_a_lane_fetch_whole_only_blocks_of_many_samples(block_size, at_home):
    for dealt in deal(single([block_size] * 20, shuffle_blocks=2), 8, 4):
        assert (dealt.home == at_home).all()
