"""Lengths, remainders and orders, on simulated ranks."""

import numpy as np
import pytest

import streamfmt as sf
from streamfmt.errors import OutOfRangeError
from tests.support.loading import flat, lists, numbers, padded, ranks, real, store


def test_only_the_last_batch_is_short_whatever_the_workers(tmp_path):
    loader = sf.StreamingDataLoader(numbers(tmp_path, 1003), 10, num_workers=4)
    batches = lists(loader)
    assert len(loader) == 101
    assert list(map(len, batches)) == [10] * 100 + [3]
    assert flat(batches) == list(range(1003))


@pytest.mark.parametrize(
    ("rule", "last_step"),
    [
        ({"drop_last": True}, [([0, 1, 2], 0), ([3, 4, 5], 0)]),
        ({}, [([6, 7], 0), ([8, 6], 1)]),
        ({"pad_last": True}, [([6, 7, 8], 0), ([6, 7, 8], 3)]),
    ],
)
def test_the_remainder_is_dropped_shared_or_padded(tmp_path, rule, last_step):
    assert [padded(loader)[-1] for loader in ranks(numbers(tmp_path, 9), 2, 3, **rule)] == last_step


@pytest.mark.parametrize("rule", [{}, {"pad_last": True}, {"drop_last": True}])
@pytest.mark.parametrize("workers", [0, 2])
def test_an_empty_dataset_has_no_steps(tmp_path, rule, workers):
    for loader in ranks(store(tmp_path, []), 2, 2, shuffle=True, num_workers=workers, **rule):
        assert (len(loader), list(loader), loader.remaining) == (0, [], 0)
        loader.load_state_dict(loader.state_dict())
        assert list(loader) == []


def test_ranks_of_one_data_parallel_group_get_equal_batches(tmp_path, monkeypatch):
    dataset, seen = numbers(tmp_path, 200), []
    for rank in range(8):
        launcher = {"RANK": rank, "WORLD_SIZE": 8, "LOCAL_RANK": rank % 4, "LOCAL_WORLD_SIZE": 4}
        for name, value in {**launcher, "GROUP_RANK": rank // 4}.items():
            monkeypatch.setenv(name, str(value))
        seen.append(flat(sf.StreamingDataLoader(dataset, 5, shuffle=True, rank=rank % 2, world_size=2)))
    assert seen == seen[:2] * 4
    assert sorted(seen[0] + seen[1]) == list(range(200))


def test_the_environment_is_looked_up_when_the_loader_is_used(tmp_path, monkeypatch):
    loader = sf.StreamingDataLoader(numbers(tmp_path, 8), 2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(loader) == 4
    monkeypatch.setenv("RANK", "1")
    assert (len(loader), lists(loader)) == (2, [[2, 3], [6, 7]])


@pytest.mark.parametrize("count", [4095, 4096, 4097])
def test_a_shuffle_is_a_permutation_with_no_pattern_in_its_low_bits(tmp_path, count):
    dataset = numbers(tmp_path, count, chunk_size=256)
    first, second = (sf.StreamingDataLoader(dataset, count, shuffle=True, seed=seed) for seed in (0, 1))
    first.set_epoch(1)
    orders = [next(iter(loader)).numpy() for loader in (first, second)]
    assert (orders[0] == orders[1]).mean() < 0.01
    for order in orders:
        assert np.array_equal(np.sort(order), np.arange(count))
        # Chi-square, with 63 degrees of freedom, of the low bits against the position's and the neighbour's.
        for other in (np.arange(count), np.roll(order, 1), np.roll(order, 256)):
            cells = np.bincount(order % 8 * 8 + other % 8, minlength=64)
            assert ((cells - count / 64) ** 2 / (count / 64)).sum() < 120


def test_without_shuffle_every_epoch_is_the_stored_order(tmp_path):
    loaders = ranks(numbers(tmp_path, 50), 3, 4)
    for _ in range(2):
        assert [number for step in zip(*map(padded, loaders)) for number in real(step)] == list(range(50))


def test_looking_at_a_step_gives_its_batch_and_changes_nothing(tmp_path):
    loader = sf.StreamingDataLoader(numbers(tmp_path, 23, 100), 4, shuffle=True, rank=1, world_size=2)
    before = loader.state_dict(), loader.stats()
    looks = [[loader.batch_at(step, epoch=epoch).tolist() for step in range(3)] for epoch in range(2)]
    assert [100 + index for index in loader.indices_at(-1)] == looks[0][2]
    assert (loader.state_dict(), loader.stats()) == before
    for epoch in range(2):
        for step, batch in enumerate(loader):
            assert batch.tolist() == looks[epoch][step] == loader.batch_at(step).tolist()
    for step in (3, -4):
        with pytest.raises(OutOfRangeError, match=f"Step {step} is outside an epoch of 3 steps"):
            loader.batch_at(step)


def test_a_mixtures_indices_name_the_source_and_lead_to_the_sample(tmp_path):
    mixture = sf.CombinedStreamingDataset({"a": numbers(tmp_path, 20), "b": numbers(tmp_path, 20, 100)})
    loader = sf.StreamingDataLoader(mixture, 8, shuffle=True)
    pairs = loader.indices_at(2)
    assert {name for name, _ in pairs} == {"a", "b"}
    assert [mixture[pair] for pair in pairs] == lists(loader)[2]


def test_too_few_blocks_for_the_nodes_is_warned_of_once(tmp_path):
    loader = sf.StreamingDataLoader(
        numbers(tmp_path, 64), 4, shuffle=True, shuffle_blocks=16, rank=0, world_size=4
    )
    with pytest.warns(sf.StreamfmtWarning, match="shuffle_blocks=64") as caught:
        list(loader), list(loader)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_schedule_that_no_unshuffled_epoch_reaches_is_warned_of(tmp_path):
    mixture = sf.CombinedStreamingDataset([numbers(tmp_path, 5)] * 2, {0: [1, 1], 10: [1, 3]})
    with pytest.warns(sf.StreamfmtWarning, match="shuffle=True"):
        list(sf.StreamingDataLoader(mixture))
