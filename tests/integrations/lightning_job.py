"""Run by torchrun: Lightning's fit, unbroken and resumed from each kind of checkpoint, validate, predict."""

import sys
import warnings
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import streamfmt as sf
from tests.integrations import toy

# Files are named for the steps taken. An epoch has 13, and validates after 6 and 12.
CHECKPOINTS = {
    "first batch": "batch/14",
    "mid-epoch": "batch/17",
    "before a validation": "batch/19",
    "after a validation": "validation/19",
    "last batch": "batch/26",
    "epoch end": "epoch/13",
}


class AfterValidation(ModelCheckpoint):
    """Lightning wants a class of its own for a second checkpoint with the same schedule."""


class Recorder(L.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        self.net, self.trained, self.validated = toy.network(seed), [], []

    def training_step(self, batch):
        self.trained.append(batch["id"].tolist())
        return toy.loss_of(self.net, batch)

    def on_validation_start(self):
        self.validated.append([])

    def validation_step(self, batch):
        self.validated[-1] += real_ids(batch, self.trainer.val_dataloaders)

    def predict_step(self, batch):
        return real_ids(batch, self.trainer.predict_dataloaders)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def real_ids(batch, loader):
    return batch["id"][: len(batch["id"]) - loader.padding].tolist()


def make_trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet["enable_checkpointing"] = "callbacks" in options
    return L.Trainer(accelerator="cpu", devices=2, strategy="ddp", **quiet, **options)


def fit(folder, resume=None, **options):
    model = Recorder(seed=bool(resume))
    train = toy.training_loader(folder, num_workers=0 if resume else 2, persistent_workers=not resume)
    validation = sf.StreamingDataLoader(sf.StreamingDataset(folder / "data"), 10)
    trainer = make_trainer(**{"max_epochs": 3, "val_check_interval": 6} | options)
    trainer.fit(model, train, validation, ckpt_path=resume and folder / f"{resume}.ckpt")
    return {"weights": toy.weights_of(model), "trained": model.trained, "validated": model.validated}


def main(folder):
    warnings.filterwarnings("error", "You're resuming from a checkpoint that ended before")
    common = {"filename": "{step}", "auto_insert_metric_name": False, "save_top_k": -1}
    callbacks = [
        ModelCheckpoint(folder / "batch", every_n_train_steps=1, **common),
        AfterValidation(folder / "validation", save_on_train_epoch_end=False, **common),
        ModelCheckpoint(folder / "epoch", save_on_train_epoch_end=True, every_n_epochs=1, **common),
    ]
    findings = {None: fit(folder, callbacks=callbacks)}
    for stop, file in CHECKPOINTS.items():
        findings[stop] = fit(folder, file)
    fit(folder, max_steps=17, callbacks=[ModelCheckpoint(folder / "cut", every_n_train_steps=17, **common)])
    findings["stopped by max_steps"] = fit(folder, "cut/17", max_epochs=-1, max_steps=39)
    findings["last batch, by max_steps"] = fit(folder, "batch/26", max_epochs=-1, max_steps=39)

    dataset, model = sf.StreamingDataset(folder / "data"), Recorder()
    make_trainer().validate(model, sf.StreamingDataLoader(dataset, 10, num_workers=2), verbose=False)
    findings["validate"] = model.validated[0]
    findings["predict"] = make_trainer().predict(model, sf.StreamingDataLoader(dataset, 8, pad_last=True))
    toy.report(folder, findings)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
