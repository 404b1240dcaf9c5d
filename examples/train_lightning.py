"""Lightning takes the loader as it is, and keeps its state in its checkpoints.

    torchrun --nproc-per-node 2 examples/train_lightning.py /tmp/run

Run again, it goes on from its newest checkpoint.
"""

import os
import sys

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torchmetrics import MeanMetric
from toy_data import open_splits

import streamfmt as sf


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.accuracy = nn.EmbeddingBag(100, 2), MeanMetric()

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch["input_ids"]), batch["labels"])

    def validation_step(self, batch):
        right = self.net(batch["input_ids"]).argmax(1) == batch["labels"]
        # Without the repeats that even out the last step.
        self.accuracy.update(right[: len(right) - self.trainer.val_dataloaders.padding])

    def on_validation_epoch_end(self):
        with self.accuracy.sync_context(distributed_available=torch.distributed.is_initialized):
            right, count = self.accuracy.mean_value, self.accuracy.weight
        self.accuracy.reset()
        self.print(f"accuracy {right / count:.3f} on {count:.0f} samples")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.2)


def main(folder):
    L.seed_everything(0)
    train, validation = open_splits(folder)
    trainer = L.Trainer(
        max_epochs=3,
        accelerator="cpu",
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
        callbacks=[ModelCheckpoint(folder, every_n_train_steps=20, save_last=True)],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(
        Classifier(),
        sf.StreamingDataLoader(train, batch_size=24, shuffle=True, num_workers=2),
        sf.StreamingDataLoader(validation, batch_size=24),
        ckpt_path="last",
    )


if __name__ == "__main__":
    main(sys.argv[1])
