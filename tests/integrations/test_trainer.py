"""StreamingTrainer in one process: its arguments, its checkpoints, and what it leaves to the Trainer."""

import json
import multiprocessing
import os

import numpy as np
import pytest
import torch
from transformers import Trainer, TrainerCallback

import streamfmt as sf
from streamfmt.errors import ColumnError, OptionError, StateError
from streamfmt.integrations.transformers import StreamingTrainer, StreamingTrainerMixin
from tests.integrations import toy
from tests.integrations.toy_trainers import Recorder, arguments, classifier, language_model

pytestmark = pytest.mark.filterwarnings("error::streamfmt.StreamfmtWarning")


@pytest.fixture
def dataset(tmp_path):
    return toy.write(tmp_path / "data")


@pytest.fixture
def train(tmp_path, dataset):
    """Trains for 2 epochs of 4 steps, and returns the Trainer."""

    def train(resume=None, data=dataset, callbacks=None, **options):
        args = arguments(tmp_path, **{"per_device_train_batch_size": 26} | options)
        trainer = Recorder(classifier(), args, train_dataset=data, callbacks=callbacks)
        trainer.train(resume and str(tmp_path / f"checkpoint-{resume}"))
        return trainer

    return train


def saving(steps=1):
    return {"save_strategy": "steps", "save_steps": steps}


def order_of(dataset, epochs=2, **options):
    loader = sf.StreamingDataLoader(dataset, 26, **{"shuffle": True, "seed": 42} | options)
    return [n for _ in range(epochs) for batch in loader for n in batch["id"].tolist()]


def describe(samples):
    return {"columns": list(samples[0]), "process": os.getpid()}


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"seed": 5}, {"seed": 5}),
        ({"seed": 5, "data_seed": 0}, {"seed": 0}),
        ({"dataloader_drop_last": True}, {"drop_last": True}),
        ({"train_sampling_strategy": "sequential"}, {"shuffle": False}),
        ({"gradient_accumulation_steps": 3}, {}),
        ({"dataloader_num_workers": 2, "dataloader_prefetch_factor": 1, "dataloader_pin_memory": True}, {}),
    ],
    ids=str,
)
def test_training_follows_the_loaders_order_under_the_arguments(train, dataset, given, meant):
    assert train(**given).ids == order_of(dataset, **meant)


@pytest.mark.parametrize(
    ("remove", "columns"), [(True, ["input_ids", "labels"]), (False, ["id", "input_ids", "labels", "name"])]
)
def test_the_collator_runs_in_the_workers_on_the_columns_that_are_kept(tmp_path, dataset, remove, columns):
    args = arguments(tmp_path, remove_unused_columns=remove, dataloader_num_workers=2)
    trainer = StreamingTrainer(classifier(), args, describe, dataset[:16], dataset[:16])
    for loader in (trainer.get_train_dataloader(), trainer.get_eval_dataloader()):
        batches = list(loader)
        assert batches[0]["columns"] == columns
        assert len({batch["process"] for batch in batches} - {os.getpid()}) == 2


def test_persistent_workers_serve_each_evaluation_set_and_no_other(tmp_path, dataset):
    args = arguments(tmp_path, dataloader_num_workers=1, dataloader_persistent_workers=True)
    trainer = StreamingTrainer(
        classifier(), args, describe, eval_dataset={"a": dataset[:8], "b": dataset[:16]}
    )
    a, b, again = ([batch["process"] for batch in trainer.get_eval_dataloader(name)] for name in "aba")
    assert (len(a), len(b), again) == (1, 2, a)
    assert [len(trainer.get_eval_dataloader(dataset[:size])) for size in (24, 32)] == [3, 4]


def test_no_training_worker_outlives_the_run(train):
    before = set(multiprocessing.active_children())
    trainer = train(dataloader_num_workers=2, dataloader_persistent_workers=True, max_steps=2)
    assert trainer.state.global_step == 2
    assert set(multiprocessing.active_children()) <= before


def test_several_evaluation_sets_and_metrics_by_batch(tmp_path, dataset):
    calls = []

    def metrics(result, compute_result):
        calls.append((len(result.label_ids), compute_result))
        return {"calls": len(calls)}

    sets = {"stored": dataset[:19], "listed": list(dataset[:8])}
    args = arguments(tmp_path, batch_eval_metrics=True)
    found = StreamingTrainer(classifier(), args, eval_dataset=sets, compute_metrics=metrics).evaluate()
    assert calls == [(8, False), (8, False), (3, True), (8, True)]
    assert (found["eval_stored_calls"], found["eval_listed_calls"]) == (3, 4)


def test_a_random_transform_gives_the_same_evaluation_each_time(tmp_path, dataset):
    args = arguments(tmp_path, dataloader_num_workers=1, dataloader_persistent_workers=True)
    trainer = StreamingTrainer(classifier(), args, eval_dataset=dataset.map(toy.scramble))
    losses = [trainer.evaluate(data)["eval_loss"] for data in (None, None, dataset)]
    assert losses[0] == losses[1] != losses[2]


def test_a_mixture_of_packed_views_trains_a_language_model(tmp_path):
    with sf.Writer(tmp_path / "documents") as writer:
        for length in range(1, 60):
            writer.write({"tokens": np.arange(length, dtype=np.uint8) % 7})
    documents = sf.StreamingDataset(tmp_path / "documents")
    mix = sf.CombinedStreamingDataset([documents[:30].pack(16), documents[30:].pack(16)], [0.5, 0.5])
    model = language_model()
    args = arguments(tmp_path, max_steps=20, learning_rate=0.03, per_device_eval_batch_size=64)
    with pytest.raises(ColumnError, match=r"no input among the columns \['tokens', 'position_ids'\].*map"):
        StreamingTrainer(model, args, train_dataset=mix).train()
    mix = mix.map(lambda sample: {**sample, "input_ids": sample["tokens"], "labels": sample["tokens"]})
    trainer = StreamingTrainer(model, args, train_dataset=mix, eval_dataset=mix)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before / 2


def test_a_checkpoint_holds_a_state_that_a_plain_loader_takes(train, dataset, tmp_path):
    ids = train(**saving(6)).ids
    loader = sf.StreamingDataLoader(dataset, 5, shuffle=True, seed=42)
    loader.load_state_dict(json.loads((tmp_path / "checkpoint-6" / "streamfmt_loader.json").read_text()))
    assert [n for batch in loader for n in batch["id"].tolist()] == ids[101 + 52 :]


def test_a_resume_reads_nothing_that_it_skips(train, dataset):
    ids, read = train(**saving(6)).ids, []
    train(6, dataset.map(lambda sample: read.append(sample["id"]) or sample))
    assert read == ids[101 + 52 :]


@pytest.mark.parametrize(("batch_size", "accumulation"), [(7, 1), (5, 3)])
def test_another_global_batch_loses_no_sample_and_warns_of_the_schedule(train, batch_size, accumulation):
    ids = train(**saving(2), num_train_epochs=1).ids
    shape = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
    with pytest.warns(sf.StreamfmtWarning, match="same ranks x batch size"):
        assert train(2, num_train_epochs=1, **shape).ids == ids[52:]


def test_a_checkpoint_taken_before_a_fetched_step_is_trained_keeps_that_step(tmp_path, dataset, train):
    class SaveOnSignal(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 2:
                trainer._save_checkpoint(trainer.model, None)

    args = arguments(tmp_path, per_device_train_batch_size=26)
    trainer = Recorder(classifier(), args, train_dataset=dataset, callbacks=[SaveOnSignal()])
    trainer.train()
    assert train(2).ids == trainer.ids[52:]


def test_a_callback_that_peeks_at_the_loader_costs_no_batch(train, dataset):
    class Peek(TrainerCallback):
        def on_train_begin(self, args, state, control, train_dataloader, **_):
            next(iter(train_dataloader))

    assert train(callbacks=[Peek()], **saving(2)).ids == order_of(dataset)
    assert train(2, callbacks=[Peek()]).ids == order_of(dataset)[52:]


def test_a_checkpoint_that_does_not_fit_is_refused_and_names_the_way_out(train, dataset, tmp_path):
    train(**saving(6))
    with pytest.raises(StateError, match=r"seed=42.*seed=1.*ignore_data_skip"):
        train(6, data_seed=1)
    with pytest.raises(StateError, match=r"101 samples.*100 samples"):
        train(6, dataset[:100])
    file = tmp_path / "checkpoint-6" / "streamfmt_loader.json"
    file.write_text("{")
    with pytest.raises(StateError, match=r"streamfmt_loader\.json cannot be resumed"):
        train(6)
    file.unlink()
    with pytest.raises(StateError, match=r"streamfmt_loader\.json is missing.*ignore_data_skip"):
        train(6)
    assert train(6, ignore_data_skip=True).ids == order_of(dataset)[101 : 101 + 52]


def test_a_release_without_the_hooks_says_so_at_the_start_and_refuses_to_resume(train, monkeypatch):
    monkeypatch.delattr(Trainer, "get_resumed_dataloader")
    with pytest.warns(sf.StreamfmtWarning, match="cannot resume.*5.25"):
        train(**saving(), max_steps=1)
    with pytest.raises(StateError, match="release of transformers cannot resume"):
        train(1)


def test_other_datasets_train_and_resume_as_in_the_stock_trainer(tmp_path, dataset):
    samples, weights = list(dataset[:24]), []
    for kind, resume in [(Trainer, None), (StreamingTrainer, None), (StreamingTrainer, "checkpoint-8")]:
        trainer = kind(classifier(), arguments(tmp_path, **saving(8)), train_dataset=samples)
        trainer.train(resume and str(tmp_path / resume))
        weights.append((toy.weights_of(trainer.model), trainer.predict(samples).predictions.tolist()))
    assert weights[0] == weights[1] == weights[2]
    assert not list(tmp_path.glob("*/streamfmt_loader.json"))


def test_a_sampler_of_the_users_is_followed_with_a_warning(tmp_path, dataset):
    class Backwards(Recorder):
        def _get_train_sampler(self, *_):
            return range(7, -1, -1)

    trainer = Backwards(classifier(), arguments(tmp_path, num_train_epochs=1), train_dataset=dataset)
    with pytest.warns(sf.StreamfmtWarning, match="sampler of its subclass"):
        trainer.train()
    assert trainer.ids == [7, 6, 5, 4, 3, 2, 1, 0]
    args = arguments(tmp_path, train_sampling_strategy="group_by_length")
    with pytest.warns(sf.StreamfmtWarning, match="group_by_length"):
        loader = StreamingTrainer(classifier(), args, train_dataset=dataset).get_train_dataloader()
    assert isinstance(loader, torch.utils.data.DataLoader)


def test_loader_options_reach_the_loader_and_bad_ones_are_refused(tmp_path, dataset):
    broken = dataset.map(lambda sample: {**sample, "inverse": 1 / int(sample["id"])})
    args = arguments(tmp_path)
    trainer = StreamingTrainer(classifier(), args, train_dataset=broken, loader_options={"on_error": "skip"})
    loader = trainer.get_train_dataloader()
    assert (len(list(loader)), loader.stats()["skipped"]) == (26, 1)
    with pytest.raises(OptionError, match="Did you mean 'shuffle_blocks'"):
        StreamingTrainer(classifier(), args, loader_options={"shuffle_block": 8})
    with pytest.raises(OptionError, match=r"'batch_size'.*TrainingArguments"):
        StreamingTrainer(classifier(), args, loader_options={"batch_size": 8})


def test_the_mixin_must_come_first():
    with pytest.raises(OptionError, match="List the mixin first"):

        class Wrong(Trainer, StreamingTrainerMixin):
            pass
