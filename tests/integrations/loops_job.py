"""Run by torchrun: a plain loop and accelerate's, unbroken and resumed, and accelerate's gathering."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator

import streamfmt as sf
from streamfmt.integrations.accelerate import prepare_loader
from tests.integrations import toy

EPOCHS = 3
STOPS = {"mid-epoch": (1, 6), "last batch": (0, 13), "after the loop": (1, None)}


def epochs(loader, train_on, save):
    """Train to the end, calling `save` with the name of each stop that is passed."""
    names = {place: name for name, place in STOPS.items()}
    for epoch in range(loader.state_dict()["epoch"], EPOCHS):
        for batch in loader:
            train_on(batch)
            if name := names.get((epoch, len(loader) - loader.remaining)):
                save(name)
        if name := names.get((epoch, None)):
            save(name)


def plain(folder, resume):
    loader = toy.training_loader(folder, num_workers=0 if resume else 2)
    model = torch.nn.parallel.DistributedDataParallel(toy.network(seed=bool(resume)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    parts = [loader, model, optimizer]
    if resume:
        for part, state in zip(parts, torch.load(folder / f"plain {resume}")):
            part.load_state_dict(state)

    def train_on(batch):
        optimizer.zero_grad()
        toy.loss_of(model, batch).backward()
        optimizer.step()

    def save(name):
        if not resume and torch.distributed.get_rank() == 0:
            torch.save([part.state_dict() for part in parts], folder / f"plain {name}")

    epochs(loader, train_on, save)
    return {"weights": toy.weights_of(model)}


def accelerated(folder, resume):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3, step_scheduler_with_optimizer=False)
    loader = prepare_loader(accelerator, toy.training_loader(folder, num_workers=0 if resume else 2))
    model = toy.network(seed=bool(resume))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    if resume:
        accelerator.load_state(folder / f"accelerate {resume}")
    syncs = []

    def train_on(batch):
        with accelerator.accumulate(model):
            accelerator.backward(toy.loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            scheduler.step()
            syncs.append(len(loader) - loader.remaining)

    def save(name):
        if not resume:
            accelerator.save_state(folder / f"accelerate {name}")

    epochs(loader, train_on, save)
    return {"weights": toy.weights_of(model), "syncs": syncs, "scheduled": scheduler.scheduler.last_epoch}


def gathered(accelerator, dataset, start=0, **options):
    loader = prepare_loader(accelerator, sf.StreamingDataLoader(dataset, **options), checkpoint=False)
    if start:
        loader.load_state_dict({**loader.state_dict(), "position": start})
    found = {"tensors": [], "nested": [], "objects": [], "padding": 0, "ends": []}
    for batch in loader:
        found["tensors"] += accelerator.gather_for_metrics(batch["id"]).tolist()
        found["nested"] += accelerator.gather_for_metrics({"pair": (batch["id"],) * 2})["pair"][1].tolist()
        found["objects"] += accelerator.gather_for_metrics(batch["name"])
        found["padding"] += loader.padding
        found["ends"].append(accelerator.gradient_state.end_of_dataloader)
    return found


def main(folder):
    accelerator = Accelerator(cpu=True)
    dataset = sf.StreamingDataset(folder / "data")
    passed = accelerator.prepare(sf.StreamingDataLoader(dataset, 4))
    findings = {
        "passed through": [n for batch in passed for n in batch["id"].tolist()],
        "short": gathered(accelerator, dataset, batch_size=4),
        "padded": gathered(accelerator, dataset, batch_size=4, pad_last=True),
        "one rank short of samples": gathered(accelerator, dataset, batch_size=5),
        "one rank all padding": gathered(accelerator, dataset, batch_size=12, pad_last=True),
        "shuffled": gathered(accelerator, dataset, batch_size=4, shuffle=True, num_workers=2),
        "resumed": gathered(accelerator, dataset, start=7, batch_size=4, pad_last=True),
        "dropped": gathered(accelerator, dataset, batch_size=4, drop_last=True),
    }
    grouped = sf.StreamingDataset(folder / "grouped")
    findings["groups"] = gathered(accelerator, grouped, batch_size=4, group_by="size", pad_last=True)
    findings["budget"] = gathered(accelerator, grouped, shuffle=True, **toy.GROUPINGS["budget"])
    for loop in (plain, accelerated):
        for resume in (None, *STOPS):
            findings[loop.__name__, resume] = loop(folder, resume)
            accelerator.wait_for_everyone()
    toy.report(folder, findings)
    accelerator.end_training()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
