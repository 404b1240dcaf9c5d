"""transformers' Trainer and StreamingTrainer on 2 ranks under torchrun, against one process."""

import numpy as np
import pytest
import torch
from transformers import Trainer

import streamfmt as sf
from tests.integrations import toy, trainer_job
from tests.integrations.toy_trainers import arguments, as_text, classifier, language_model
from tests.integrations.trainer_job import SHAPES, STOPS

JOB = "trainer_job.py"


@pytest.fixture
def dataset(ranks, folder):
    return sf.StreamingDataset(folder / "data")


def check_predictions(found, dataset):
    """Compare with the bare model on all the samples at once, and return its loss."""
    batch = torch.utils.data.default_collate(list(dataset))
    with torch.no_grad():
        expected = classifier().eval()(batch["input_ids"], labels=batch["labels"])
    assert found["eval_count"] == len(dataset)
    assert found["labels"].tolist() == batch["labels"].tolist()
    np.testing.assert_allclose(found["logits"], expected.logits, atol=1e-5, strict=True)
    return expected.loss.item()


def test_the_stock_trainer_predicts_each_sample_once_and_in_order(ranks, dataset):
    for rank in ranks:
        check_predictions(rank["stock"], dataset)
        assert np.isfinite(rank["stock"]["eval_loss"])


def test_the_stock_trainer_trains(ranks):
    assert ranks[0]["stock training"] == ranks[1]["stock training"]
    assert ranks[0]["stock training"]["steps"] == 13
    assert ranks[0]["stock training"]["weights"] != toy.weights_of(classifier())


@pytest.mark.parametrize("case", ["streaming", "drop_last", "split", "shared", *SHAPES], ids=str)
def test_predictions_and_loss_are_those_of_one_process(ranks, dataset, case):
    for rank in ranks:
        loss = check_predictions(rank[case], dataset[: case[0]] if case in SHAPES else dataset)
        assert rank[case]["eval_loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("grouping", toy.GROUPINGS)
def test_grouped_evaluation_is_exact_and_in_the_datasets_order(ranks, folder, grouping):
    samples, model = list(sf.StreamingDataset(folder / "grouped")), classifier().eval()
    with torch.no_grad():
        logits = torch.cat([model(torch.tensor(sample["input_ids"])[None]).logits for sample in samples])
    labels = [sample["labels"] for sample in samples]
    for found in (rank[grouping] for rank in ranks):
        assert found["labels"].tolist() == found["test_scored"] == labels
        np.testing.assert_allclose(found["logits"], logits, atol=1e-5, strict=True)
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).item()
        assert found["test_loss"] == pytest.approx(loss, rel=1e-5)


def test_a_loss_by_token_is_that_of_one_process(ranks, dataset, tmp_path):
    expected = Trainer(language_model(), arguments(tmp_path)).evaluate(dataset.map(as_text))["eval_loss"]
    assert ranks[0]["tokens"]["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_gathering_as_objects_is_exact_too(ranks, dataset):
    gathered = [int(label) for step in ranks[0]["objects"] for label in step]
    assert gathered == [sample["labels"] for sample in dataset]


def test_the_mixin_makes_generation_exact(ranks, dataset, tmp_path):
    alone = trainer_job.translate(tmp_path, dataset)
    assert alone["labels"][:, :6].tolist() == [sample["input_ids"].tolist() for sample in dataset[:21]]
    for name, expected in alone.items():
        assert ranks[0]["translate"][name].tolist() == expected.tolist()


def test_each_epoch_trains_on_every_sample_in_a_new_order(ranks):
    first, second = (rank["train", None]["trained"] for rank in ranks)
    epochs = [[n for step in steps for n in first[step] + second[step]] for steps in (range(7), range(7, 14))]
    assert epochs[0] != epochs[1]
    for epoch in epochs:
        assert sorted(epoch[:-1]) == list(range(toy.SAMPLES))


@pytest.mark.parametrize("stop", STOPS)
def test_a_resumed_run_ends_with_the_weights_of_the_unbroken_one(ranks, stop):
    for rank in ranks:
        unbroken, resumed = rank["train", None], rank["train", stop]
        assert resumed["trained"] == {step: unbroken["trained"][step] for step in range(STOPS[stop], 14)}
        assert resumed["weights"] == unbroken["weights"]


@pytest.mark.filterwarnings("error::streamfmt.StreamfmtWarning")
@pytest.mark.parametrize(("step", "batch_size", "accumulation"), [(4, 8, 2), (6, 16, 1), (7, 4, 4)])
def test_a_mixture_resumes_on_one_rank_with_the_same_steps(
    ranks, folder, dataset, step, batch_size, accumulation
):
    shape = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
    alone = trainer_job.train(folder / "mixture", trainer_job.mixture(dataset), step, **shape)
    first, second = (rank["mixture"]["trained"] for rank in ranks)
    expected = {n: sorted(first[n] + second[n]) for n in range(step, 12)}
    assert {n: sorted(ids) for n, ids in alone["trained"].items()} == expected
    assert all(sum(n < 11 for n in ids) == 4 for ids in expected.values())
