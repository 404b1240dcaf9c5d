"""accelerate, with gradient accumulation, checkpoints and an exact evaluation.

    torchrun --nproc-per-node 2 examples/train_accelerate.py /tmp/run

Run again, it goes on from its checkpoint.
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn
from toy_data import open_splits

import streamfmt as sf
from streamfmt.integrations.accelerate import prepare_loader

EPOCHS = 3


def main(folder):
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
    train, validation = open_splits(folder)
    loader = prepare_loader(accelerator, sf.StreamingDataLoader(train, 12, shuffle=True, num_workers=2))

    torch.manual_seed(0)
    model = nn.EmbeddingBag(100, 2)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.2))
    if (folder / "checkpoint").exists():
        accelerator.load_state(folder / "checkpoint")

    for _ in range(loader.state_dict()["epoch"], EPOCHS):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.cross_entropy(model(batch["input_ids"]), batch["labels"]))
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients and loader.remaining % 25 == 0:
                accelerator.save_state(folder / "checkpoint")

    loader, right = prepare_loader(accelerator, sf.StreamingDataLoader(validation, 24), checkpoint=False), []
    with torch.no_grad():
        for batch in loader:
            right += accelerator.gather_for_metrics(model(batch["input_ids"]).argmax(1) == batch["labels"])
    accelerator.print(f"accuracy {sum(right) / len(right):.3f} on {len(right)} samples")
    accelerator.end_training()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
