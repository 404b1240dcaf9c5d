"""StreamingTrainer with batches by group or by length."""

import itertools

import pytest

import streamfmt as sf
from tests.integrations import toy
from tests.integrations.toy_trainers import Recorder, arguments, classifier

pytestmark = pytest.mark.filterwarnings("error::streamfmt.StreamfmtWarning")


@pytest.fixture
def dataset(tmp_path):
    return toy.write_grouped(tmp_path / "data")


def train(folder, dataset, grouping, resume=None, **options):
    args = arguments(folder, **options, **({} if resume else {"save_strategy": "steps", "save_steps": 7}))
    trainer = Recorder(classifier(seed=bool(resume)), args, train_dataset=dataset, loader_options=grouping)
    trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    return trainer


def test_a_budget_trains_each_sample_once_an_epoch_and_resumes_exactly(tmp_path, dataset):
    budget = {"length": "input_ids", "max_batch_length": 48}
    unbroken = train(tmp_path, dataset, budget)
    assert sorted(unbroken.ids) == sorted([*range(toy.SAMPLES)] * 2)
    assert max(map(len, unbroken.trained.values())) == 24
    resumed = train(tmp_path, dataset, budget, resume=7)
    assert resumed.trained == {step: ids for step, ids in unbroken.trained.items() if step >= 7}
    assert toy.weights_of(resumed.model) == toy.weights_of(unbroken.model)


def test_a_mixture_whose_epochs_differ_loses_no_step(tmp_path, dataset):
    mixture = sf.CombinedStreamingDataset([dataset[:50], dataset[50:]], [0.5, 0.5], epoch_size=16)
    loader = sf.StreamingDataLoader(mixture, 4, shuffle=True, seed=42, group_by="size")
    epochs = [[batch["id"].tolist() for batch in loader] for _ in range(6)]
    assert len(set(map(len, epochs[:4]))) > 1
    expected = list(itertools.chain(*epochs))[: 4 * len(epochs[0])]

    unbroken = train(tmp_path, mixture, {"group_by": "size"}, num_train_epochs=4)
    assert list(unbroken.trained.values()) == expected
    resumed = train(tmp_path, mixture, {"group_by": "size"}, resume=14, num_train_epochs=4)
    assert list(resumed.trained.values()) == expected[14:]
    assert toy.weights_of(resumed.model) == toy.weights_of(unbroken.model)
