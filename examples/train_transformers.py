"""transformers' Trainer, with streamfmt's order and read-ahead.

    torchrun --nproc-per-node 2 examples/train_transformers.py /tmp/run

Run again, it goes on from its newest checkpoint.
"""

import sys

import torch
from toy_data import open_splits
from transformers import BertConfig, BertForSequenceClassification, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

from streamfmt.integrations.transformers import StreamingTrainer


def score(result):
    right = result.predictions.argmax(1) == result.label_ids
    return {"accuracy": right.mean(), "samples": len(right)}


def main(folder):
    train, validation = open_splits(folder)
    args = TrainingArguments(
        folder,
        use_cpu=not torch.cuda.is_available(),
        num_train_epochs=3,
        per_device_train_batch_size=24,
        learning_rate=5e-3,
        save_steps=50,
        dataloader_num_workers=2,
        disable_tqdm=True,
    )
    set_seed(0)
    size = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=100, pad_token_id=None, **size))
    trainer = StreamingTrainer(model, args, train_dataset=train, compute_metrics=score)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
    metrics = trainer.evaluate(validation)
    trainer.accelerator.print(f"accuracy {metrics['eval_accuracy']:.3f} on {metrics['eval_samples']} samples")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main(sys.argv[1])
