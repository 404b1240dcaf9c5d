"""causal_lm_collate."""

import functools

import numpy as np
import pytest
import torch

import streamfmt as sf
from streamfmt.errors import ColumnError
from streamfmt.integrations.transformers import StreamingTrainer, causal_lm_collate
from tests.integrations.toy_trainers import arguments, llama, write_documents

PLAIN = [
    {"tokens": np.array([5, 6, 7], np.uint16), "labels": np.array([-100, 6, 7]), "source": "web"},
    {"input_ids": [8, 9]},
    {"tokens": torch.tensor([3, 4]), "loss_mask": [True, False]},
    np.array([2], np.uint8),
]


def as_lists(batch):
    assert {value.dtype for value in batch.values()} == {torch.int64}
    return {name: value.tolist() for name, value in batch.items()}


def test_plain_samples_are_padded():
    assert as_lists(causal_lm_collate(PLAIN)) == {
        "input_ids": [[5, 6, 7], [8, 9, 0], [3, 4, 0], [2, 0, 0]],
        "labels": [[-100, 6, 7], [8, 9, -100], [3, -100, -100], [2, -100, -100]],
        "attention_mask": [[1, 1, 1], [1, 1, 0], [1, 1, 0], [1, 0, 0]],
    }


def test_padding_free_joins_them_and_predicts_no_first_token():
    assert as_lists(causal_lm_collate(PLAIN, padding_free=True)) == {
        "input_ids": [[5, 6, 7, 8, 9, 3, 4, 2]],
        "labels": [[-100, 6, 7, -100, 9, -100, -100, -100]],
        "position_ids": [[0, 1, 2, 0, 1, 0, 1, 0]],
    }


def test_the_padding_of_a_last_sequence_is_not_trained(tmp_path):
    with sf.Writer(tmp_path) as writer:
        writer.write_batch({"tokens": [np.array([1, 2]), np.array([3, 4])]})
    last = list(sf.StreamingDataset(tmp_path).pack(6, drop_last=False))
    batch = as_lists(causal_lm_collate(last))
    assert (batch["labels"], "attention_mask" in batch) == ([[-100, 2, -100, 4, -100, -100]], False)
    assert as_lists(causal_lm_collate(last, padding_free=True))["input_ids"] == [[1, 2, 3, 4]]


@pytest.mark.parametrize("padding_free", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_each_document_has_the_loss_that_it_has_alone(tmp_path, packed, padding_free):
    documents, model = write_documents(tmp_path), llama(use_cache=False)

    def total_loss(batch):
        with torch.no_grad():
            return model(**batch, num_items_in_batch=1).loss.item()

    alone = [
        total_loss(
            {
                "input_ids": torch.tensor(one["tokens"]).long()[None],
                "labels": torch.tensor(one["labels"]).long()[None],
            }
        )
        for one in documents
    ]
    samples = list(documents.pack(24, whole=True) if packed else documents)
    assert total_loss(causal_lm_collate(samples, padding_free)) == pytest.approx(sum(alone), rel=1e-5)


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ({"text": "a"}, "Sample 1 of the batch has no column 'tokens'"),
        ({"tokens": [1, 2], "labels": [1]}, "2 tokens and 1 labels"),
        ({"tokens": [1, 2], "labels": 1}, "flat list"),
        ({"tokens": [1.5]}, "integers"),
    ],
)
def test_a_bad_sample_is_named(sample, words):
    with pytest.raises(ColumnError, match=words):
        causal_lm_collate([{"tokens": [1]}, sample])


def test_the_trainer_gives_it_the_columns_that_the_model_does_not_name(tmp_path):
    packed = write_documents(tmp_path / "data").pack(24, whole=True)
    collator = functools.partial(causal_lm_collate, padding_free=True)
    trainer = StreamingTrainer(llama(), arguments(tmp_path), collator, packed, packed)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
