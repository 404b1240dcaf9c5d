"""Bad options are refused at once, by name and value."""

import math
import re

import numpy as np
import pytest
import torch

import streamfmt as sf
from streamfmt.errors import OptionError
from tests.support.loading import flat, numbers, store

BAD = {
    "batch_size": [0, -1, 2.5, "8", None, True],
    "shuffle": ["false", 2],
    "seed": [None, 1.5, "1"],
    "drop_last": ["yes"],
    "pad_last": ["no"],
    "shuffle_blocks": [0, None],
    "ranks_per_node": [0, "8"],
    "on_error": ["ignore", None],
    "num_workers": [-1, 1.0, None],
    "collate_fn": ["default"],
    "pin_memory": ["cuda"],
    "prefetch_factor": [0],
    "persistent_workers": ["true"],
    "multiprocessing_context": ["thread", 1],
    "worker_init_fn": [3],
    "timeout": [-1, math.nan, "10", True],
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return numbers(tmp_path_factory.mktemp("options"), 10)


@pytest.mark.parametrize(("name", "value"), [(name, value) for name in BAD for value in BAD[name]])
def test_a_bad_value_is_named_with_what_to_give(dataset, name, value):
    with pytest.raises(OptionError, match=re.escape(f"{name}={value!r}") + ".* Give "):
        sf.StreamingDataLoader(dataset, **{name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop_last": True, "pad_last": True}, "exclude each other"),
        ({"rank": 0}, "world_size=None.*Give both"),
        ({"world_size": 2}, "rank=None.*Give both"),
        ({"rank": 2, "world_size": 2}, "rank=2.*from 0 to 1"),
        ({"rank": -1, "world_size": 2}, "rank=-1"),
        ({"rank": 0, "world_size": 0}, "world_size=0"),
    ],
)
def test_options_that_do_not_go_together_are_refused(dataset, options, message):
    with pytest.raises(OptionError, match=message):
        sf.StreamingDataLoader(dataset, **options)


@pytest.mark.parametrize(
    ("keyword", "words"),
    [("sampler", "shards by itself"), ("generator", "Give seed"), ("workers", "Did you mean 'num_workers'")],
)
def test_an_unknown_keyword_names_the_way_that_works(dataset, keyword, words):
    with pytest.raises(OptionError, match=f"no option '{keyword}'.*{words}"):
        sf.StreamingDataLoader(dataset, **{keyword: None})


@pytest.mark.parametrize("name", ["collate_fn", "drop_last", "batch_size"])
def test_an_option_cannot_be_set_afterwards(dataset, name):
    with pytest.raises(OptionError, match=f"{name} cannot be changed"):
        setattr(sf.StreamingDataLoader(dataset), name, 1)


def test_another_kind_of_dataset_is_refused(dataset):
    for other in ([1, 2], "s3://bucket/data", torch.utils.data.Subset(dataset, [0])):
        with pytest.raises(OptionError, match=f"a {type(other).__name__}. Give a StreamingDataset"):
            sf.StreamingDataLoader(other)


def test_a_subclass_with_another_length_is_refused(tmp_path):
    class Shorter(sf.StreamingDataset):
        def __len__(self):
            return 3

    store(tmp_path, range(10))
    with pytest.raises(OptionError, match=r"Shorter has its own __len__ \(3, not 10\).*ds\[:n\]"):
        sf.StreamingDataLoader(Shorter(tmp_path))


def test_a_bad_epoch_or_step_is_refused(dataset):
    loader = sf.StreamingDataLoader(dataset)
    for call, message in [
        (lambda: loader.set_epoch(-1), "epoch=-1"),
        (lambda: loader.set_epoch(1.5), "epoch=1.5"),
        (lambda: loader.batch_at("0"), "step='0'"),
        (lambda: loader.indices_at(0, epoch=-1), "epoch=-1"),
    ]:
        with pytest.raises(OptionError, match=message):
            call()


@pytest.mark.parametrize(("rank", "message"), [("4", "RANK=4 and WORLD_SIZE=4"), ("main", "RANK='main'")])
def test_a_bad_environment_is_named_unless_the_arguments_replace_it(dataset, monkeypatch, rank, message):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(OptionError, match=message):
        len(sf.StreamingDataLoader(dataset))
    assert flat(sf.StreamingDataLoader(dataset, world_size=1)) == list(range(10))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": np.int64(3), "seed": np.uint8(1), "shuffle": np.True_},
        {"seed": -(2**70), "shuffle": True, "shuffle_blocks": 2**40},
        {"batch_size": 2**40},
        {"timeout": math.inf},
        {"timeout": None, "shuffle": None},
        {"persistent_workers": True, "prefetch_factor": 4, "multiprocessing_context": "spawn"},
        {"ranks_per_node": 8, "shuffle": True},
    ],
)
def test_unusual_but_clear_values_are_taken(dataset, options):
    loader = sf.StreamingDataLoader(dataset, **options)
    loader.load_state_dict(loader.state_dict())
    assert sorted(flat(loader)) == list(range(10))
