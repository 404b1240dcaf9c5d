"""A plain loop and accelerate, on 2 ranks under torchrun and in one process."""

import pickle

import pytest
import torch
from accelerate import Accelerator

import streamfmt as sf
from streamfmt.errors import OptionError
from streamfmt.integrations.accelerate import prepare_loader
from tests.integrations import toy
from tests.integrations.loops_job import STOPS

EVERY_SAMPLE = list(range(toy.SAMPLES))

JOB = "loops_job.py"


@pytest.fixture
def accelerator():
    return Accelerator(cpu=True)


@pytest.fixture
def loader(tmp_path):
    return sf.StreamingDataLoader(toy.write(tmp_path / "data"), 10)


@pytest.mark.parametrize("loop", ["plain", "accelerated"])
@pytest.mark.parametrize("stop", STOPS)
def test_a_resumed_run_ends_with_the_weights_of_the_unbroken_one(ranks, loop, stop):
    unbroken = ranks[0][loop, None]["weights"]
    assert unbroken != toy.weights_of(toy.network())
    assert [rank[loop, stop]["weights"] for rank in ranks] == [unbroken, unbroken]


def test_passing_the_loader_to_prepare_loses_nothing(ranks):
    first, second = (rank["passed through"] for rank in ranks)
    assert len(first) == len(second) == 51
    assert sorted(first + second[:-1]) == EVERY_SAMPLE


@pytest.mark.parametrize(
    ("case", "expected", "padding"),
    [
        ("short", EVERY_SAMPLE, [0, 1]),
        ("padded", EVERY_SAMPLE, [0, 3]),
        ("one rank short of samples", EVERY_SAMPLE, [0, 1]),
        ("one rank all padding", EVERY_SAMPLE, [7, 12]),
        ("resumed", EVERY_SAMPLE[7:], [0, 2]),
        ("dropped", EVERY_SAMPLE[:96], [0, 0]),
    ],
)
def test_gather_for_metrics_gives_each_sample_once_and_in_order(ranks, case, expected, padding):
    assert [rank[case]["padding"] for rank in ranks] == padding
    for rank in ranks:
        assert rank[case]["tensors"] == rank[case]["nested"] == expected
        assert rank[case]["objects"] == [f"sample {n}" for n in expected]


def test_gather_for_metrics_is_exact_when_shuffled(ranks):
    gathered = ranks[0]["shuffled"]["tensors"]
    assert gathered != sorted(gathered) == EVERY_SAMPLE


def test_gradient_accumulation_syncs_on_the_last_batch_of_each_epoch(ranks):
    assert ranks[0]["accelerated", None]["syncs"] == [3, 6, 9, 12, 13] * 3
    assert ranks[0]["accelerated", "mid-epoch"]["syncs"] == [9, 12, 13, 3, 6, 9, 12, 13]
    assert ranks[0]["accelerated", "mid-epoch"]["scheduled"] == 15


def test_batches_go_to_the_device_unless_placement_is_off(accelerator, loader):
    accelerator.state.device = torch.device("meta")
    batch = next(iter(prepare_loader(accelerator, loader)))
    assert batch["input_ids"].is_meta
    assert batch["name"][0] == "sample 0"
    accelerator.device_placement = False
    assert next(iter(prepare_loader(accelerator, loader)))["input_ids"].is_cpu


def test_an_evaluation_inside_a_pass_and_a_pass_left_early_leave_no_trace(accelerator, loader):
    outer = prepare_loader(accelerator, loader)
    inner = prepare_loader(accelerator, sf.StreamingDataLoader(loader.dataset[:3], 2), checkpoint=False)
    for _ in outer:
        assert [accelerator.gradient_state.end_of_dataloader for _ in inner] == [False, True]
        assert accelerator.gradient_state.in_dataloader
        assert not accelerator.gradient_state.end_of_dataloader
        break
    assert not accelerator.gradient_state.in_dataloader


def test_only_a_loader_that_asks_for_it_is_restored_and_only_once(accelerator, loader, tmp_path):
    train = prepare_loader(accelerator, prepare_loader(accelerator, loader))
    other = prepare_loader(accelerator, sf.StreamingDataLoader(loader.dataset, 10), checkpoint=False)
    accelerator.save_state(tmp_path / "checkpoint")
    assert len(list((tmp_path / "checkpoint").glob("custom_checkpoint_*"))) == 1
    train.set_epoch(5)
    other.set_epoch(5)
    accelerator.load_state(tmp_path / "checkpoint")
    assert (train.state_dict()["epoch"], other.state_dict()["epoch"]) == (0, 5)


def test_the_prepared_loader_keeps_the_interface_of_the_loader(accelerator, loader):
    prepared = pickle.loads(pickle.dumps(prepare_loader(accelerator, loader, checkpoint=False)))
    assert (len(prepared), prepared.batch_size, len(prepared.dataset)) == (11, 10, 101)
    assert prepared.indices_at(-1) == [100]


def test_a_loader_that_shards_otherwise_than_the_accelerator_is_refused(accelerator, loader, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(OptionError, match=r"over 2 ranks.*has 1 data-parallel.*cpu=True"):
        prepare_loader(accelerator, loader)
    assert len(prepare_loader(accelerator, sf.StreamingDataLoader(loader.dataset, 10, world_size=1))) == 11


def test_another_kind_of_loader_is_refused(accelerator):
    with pytest.raises(OptionError, match=r"DataLoader.*accelerator\.prepare with any other"):
        prepare_loader(accelerator, torch.utils.data.DataLoader(range(3)))


@pytest.mark.parametrize("grouping", toy.GROUPINGS)
def test_the_repeats_of_each_groups_last_step_are_left_out(ranks, grouping):
    assert ranks[1][grouping]["padding"] >= 5
    for found in (rank[grouping] for rank in ranks):
        assert sorted(found["tensors"]) == list(range(toy.SAMPLES))
        assert found["objects"] == [f"sample {n}" for n in found["nested"]]
        assert found["ends"] == [False] * (len(found["ends"]) - 1) + [True]
