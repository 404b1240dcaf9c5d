"""TRL's SFTTrainer and DPOTrainer with the mixin."""

import runpy

import datasets
import pytest
import trl

import streamfmt as sf
from streamfmt.errors import ColumnError, OptionError
from streamfmt.integrations.transformers import StreamingTrainerMixin, causal_lm_collate
from tests.integrations import toy
from tests.integrations.toy_trainers import arguments, llama, write_documents
from tests.support.chats import save_tokenizer, turns
from tests.support.launch import ROOT

pytestmark = pytest.mark.filterwarnings("error::streamfmt.StreamfmtWarning")

WORDS = [f"word {number}" * (1 + number % 3) for number in range(10)]
PAIRS = [
    {"prompt": turns(word), "chosen": turns("", word)[1:], "rejected": turns("", "no")[1:]} for word in WORDS
]
RAW = {
    "messages": [{"messages": turns(word, "yes")} for word in WORDS],
    "completions": [{"prompt": word, "completion": " yes"} for word in WORDS],
    "texts": [{"text": word} for word in WORDS],
    "pairs": PAIRS,
}


class Sft(StreamingTrainerMixin, trl.SFTTrainer):
    pass


class Dpo(StreamingTrainerMixin, trl.DPOTrainer):
    pass


@pytest.fixture
def build(tmp_path):
    tokenizer = save_tokenizer(tmp_path / "tokenizer")

    def build(kind, dataset, collator=None, **options):
        is_dpo = issubclass(kind, trl.DPOTrainer)
        options = {"bf16": False, "gradient_checkpointing": False, "pad_to_multiple_of": None} | options
        args = arguments(tmp_path, trl.DPOConfig if is_dpo else trl.SFTConfig, **options)
        return kind(llama(), *[llama()] * is_dpo, args, collator, dataset, dataset, tokenizer)

    return build


def stored(folder, records):
    with sf.Writer(folder / "data") as writer:
        for record in records:
            writer.write(record)
    return sf.StreamingDataset(folder / "data")


def batches(loader):
    return [{name: value.tolist() for name, value in batch.items()} for batch in loader]


@pytest.mark.parametrize("layout", RAW)
def test_text_is_prepared_as_trl_prepares_it(tmp_path, build, layout):
    ours, theirs = (Dpo, trl.DPOTrainer) if layout == "pairs" else (Sft, trl.SFTTrainer)
    expected = batches(
        build(theirs, datasets.Dataset.from_list(RAW[layout]), max_length=45).get_eval_dataloader()
    )
    workers = 2 if layout == "messages" else 0
    trainer = build(ours, stored(tmp_path, RAW[layout]), max_length=45, dataloader_num_workers=workers)
    assert batches(trainer.get_eval_dataloader()) == expected


@pytest.mark.parametrize("case", ["tokens", "mixture", "pairs"])
def test_a_run_resumes_with_the_weights_of_the_unbroken_one(tmp_path, build, case):
    dataset = stored(tmp_path, PAIRS) if case == "pairs" else write_documents(tmp_path / "data")
    if case == "mixture":
        dataset = sf.CombinedStreamingDataset([dataset.pack(24, whole=True), dataset.pack(24)], [2, 1])
    kind, options = Dpo if case == "pairs" else Sft, {"max_steps": 5, "per_device_train_batch_size": 3}
    unbroken, resumed = (
        build(kind, dataset, save_strategy="steps", save_steps=2, **options),
        build(kind, dataset, **options),
    )
    before = unbroken.evaluate(dataset)["eval_loss"]
    unbroken.train()
    assert unbroken.evaluate({"again": dataset})["eval_again_loss"] < before
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert toy.weights_of(resumed.model) == toy.weights_of(unbroken.model)


def test_packed_documents_stay_apart_and_whole_with_any_collator(tmp_path, build):
    documents = write_documents(tmp_path / "data")
    packed, options = documents.pack(24, whole=True), {"per_device_eval_batch_size": 32}
    trainers = [
        build(Sft, packed, max_length=8, **options),
        build(Sft, packed, max_length=None, padding_free=True, **options),
        build(Sft, packed, causal_lm_collate, **options),
        build(Sft, packed, dataset_kwargs={"skip_prepare_dataset": True}, **options),
    ]
    alone = build(Sft, documents, **options).evaluate()["eval_loss"]
    assert [trainer.evaluate()["eval_loss"] for trainer in trainers] == pytest.approx([alone] * 4, rel=1e-5)


def test_max_length_cuts_plain_samples_and_drops_none(tmp_path, build):
    documents = write_documents(tmp_path / "data")
    found = batches(build(Sft, documents, max_length=2).get_eval_dataloader())
    assert [row for batch in found for row in batch["input_ids"]] == [
        one["tokens"][:2].tolist() for one in documents
    ]


def test_options_that_rewrite_a_dataset_are_refused_with_the_way_on(tmp_path, build):
    pairs = stored(tmp_path, PAIRS)
    with pytest.raises(OptionError, match=r"dataset.pack\(1024, whole=True\)"):
        build(Sft, pairs, packing=True)
    with pytest.raises(OptionError, match="precompute_ref_log_probs=False"):
        build(Dpo, pairs, precompute_ref_log_probs=True)


def test_the_other_trainer_s_data_is_refused_before_training(tmp_path, build):
    with pytest.raises(ColumnError, match=r"'chosen' and 'rejected'.*without --tokenize"):
        build(Dpo, write_documents(tmp_path / "tokens"))
    with pytest.raises(ColumnError, match="'completion' beside a 'prompt'"):
        build(Sft, stored(tmp_path, PAIRS))


def test_the_example_goes_from_chats_to_a_resumed_run(tmp_path, capsys):
    runpy.run_path(ROOT / "examples/fine_tune.py")["main"](tmp_path)
    output = capsys.readouterr().out
    assert "final weights: identical" in output
    assert "the opposite of hot: cold" in output
