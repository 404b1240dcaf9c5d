"""Random transforms repeat, and the training process's generators are left alone."""

import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import streamfmt as sf
from tests.support.loading import lists, numbers


def draw(_=None):
    return np.array([random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()])


def reset():
    random.seed(1), np.random.seed(2), torch.manual_seed(3)
    random.gauss(), np.random.randn()  # each keeps a second number in store


def draw_more():
    return [random.gauss(), np.random.randn(), *draw()]


@pytest.fixture(params=["transform", "collate_fn"])
def make(request, tmp_path):
    dataset, collate_fn = numbers(tmp_path, 24), lambda samples: np.stack(list(map(draw, samples)))
    if request.param == "transform":
        dataset, collate_fn = dataset.map(draw), None
    return lambda **options: sf.StreamingDataLoader(dataset, 2, collate_fn=collate_fn, **options)


@pytest.mark.parametrize(
    "workers", [{"num_workers": 1}, {"num_workers": 3}, {"num_workers": 2, "persistent_workers": True}]
)
def test_random_numbers_are_the_same_with_any_workers_and_after_a_resume(make, workers):
    unbroken, first, second = make(), make(**workers), make(**workers)
    wanted = [lists(unbroken), lists(unbroken)]
    head = lists(itertools.islice(first, 5))
    second.load_state_dict(first.state_dict())
    assert [head + lists(second), lists(second)] == wanted
    assert second.batch_at(7, epoch=1).tolist() == wanted[1][7]


def test_no_random_number_repeats_across_seeds_epochs_steps_ranks_or_generators(make):
    loaders = [make(seed=seed, rank=rank, world_size=2) for seed in (0, 1) for rank in (0, 1)]
    drawn = np.array([lists(loader) for loader in loaders for _ in range(2)])
    assert len(np.unique(drawn)) == drawn.size == 2 * 2 * 24 * 3


@pytest.mark.parametrize("workers", [0, 2])
def test_the_training_processs_generators_are_undisturbed(make, workers):
    reset()
    wanted = [draw_more() for _ in range(13)]
    reset()
    loader = make(num_workers=workers, shuffle=True)
    loader.batch_at(3)
    assert [*(draw_more() for _ in loader), draw_more()] == wanted


def test_loaders_on_several_threads_disturb_neither_each_other_nor_the_generators(tmp_path):
    noisy = numbers(tmp_path, 24).map(lambda _: time.sleep(0.001) or draw())

    def read(seed):
        return lists(sf.StreamingDataLoader(noisy, 2, seed=seed))

    reset()
    wanted = list(map(read, range(3))), draw_more()
    reset()
    with ThreadPoolExecutor(3) as threads:
        assert (list(threads.map(read, range(3))), draw_more()) == wanted


def test_a_failing_transform_leaves_the_generators_as_they_were(tmp_path):
    loader = sf.StreamingDataLoader(numbers(tmp_path, 4).map(lambda number: draw()[number]))
    reset()
    wanted = draw_more()
    reset()
    with pytest.raises(IndexError):
        list(loader)
    assert draw_more() == wanted
