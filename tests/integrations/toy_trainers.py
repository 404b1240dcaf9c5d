"""Tiny transformers models, and Trainers that tell which samples they trained on."""

import numpy as np
import transformers
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    TrainingArguments,
)

import streamfmt as sf
from streamfmt.integrations.transformers import StreamingTrainer


def classifier(seed=0, dropout=0.0):
    transformers.set_seed(int(seed))
    size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    noise = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.5}
    return BertForSequenceClassification(
        BertConfig(vocab_size=32, max_position_embeddings=8, **size, **noise)
    )


def language_model():
    transformers.set_seed(0)
    config = GPT2Config(vocab_size=32, n_positions=16, n_embd=16, n_layer=1, n_head=1, initializer_range=0.2)
    return GPT2LMHeadModel(config)


def llama(**options):
    transformers.set_seed(0)
    size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=270, initializer_range=0.5, **size, **options))


def write_documents(path):
    """Documents as `convert --chat` stores them, of which every other has a prompt of 2 tokens."""
    random = np.random.default_rng(0)
    with sf.Writer(path) as writer:
        for n, length in enumerate(random.integers(3, 12, 16)):
            tokens = random.integers(1, 20, length, np.uint16)
            labels = np.where(np.arange(length) < n % 2 * 2, -100, tokens.astype(np.int32))
            writer.write({"tokens": tokens, "labels": labels, "id": n})
    return sf.StreamingDataset(path)


def as_text(sample):
    return {"input_ids": sample["input_ids"], "labels": sample["input_ids"]}


def arguments(folder, kind=TrainingArguments, **options):
    defaults = {
        "use_cpu": True,
        "disable_tqdm": True,
        "save_strategy": "no",
        "logging_strategy": "no",
        "dataloader_pin_memory": False,
        "num_train_epochs": 2,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
    }
    return kind(str(folder), **defaults | options)


class Recorder(StreamingTrainer):
    """Keeps the ids of each global step's samples on this rank."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.trained = {}

    def _set_signature_columns_if_needed(self):
        self._signature_columns = ["id", "input_ids", "labels"]

    def training_step(self, model, inputs, *args):
        self.trained.setdefault(self.state.global_step, []).extend(inputs.pop("id").tolist())
        return super().training_step(model, inputs, *args)

    def prediction_step(self, model, inputs, *args, **kwargs):
        del inputs["id"]
        return super().prediction_step(model, inputs, *args, **kwargs)

    @property
    def ids(self):
        return [n for step in self.trained.values() for n in step]
