"""A plain PyTorch loop with checkpoints and an exact evaluation.

    torchrun --nproc-per-node 2 examples/train_torchrun.py /tmp/run

Stop it at any time. Run again, on any number of ranks that divides 48, it goes on with the same batches.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from toy_data import open_splits

import streamfmt as sf

EPOCHS, GLOBAL_BATCH = 3, 48


def main(folder):
    dist.init_process_group("gloo")
    train, validation = open_splits(folder)
    batch_size = GLOBAL_BATCH // dist.get_world_size()
    loader = sf.StreamingDataLoader(train, batch_size, shuffle=True, num_workers=2)

    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.EmbeddingBag(100, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.2)
    parts, checkpoint = {"model": model, "optimizer": optimizer, "loader": loader}, folder / "checkpoint.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
        print(f"rank {dist.get_rank()} resumes with {loader.remaining} steps left in the epoch")

    for _ in range(loader.state_dict()["epoch"], EPOCHS):
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["input_ids"]), batch["labels"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            # The loader's state is the same on every rank, so one saves it.
            if loader.remaining % 20 == 10 and dist.get_rank() == 0:
                torch.save({name: part.state_dict() for name, part in parts.items()}, folder / "unfinished")
                (folder / "unfinished").replace(checkpoint)

    loader, totals = sf.StreamingDataLoader(validation, batch_size), torch.zeros(2)
    for batch in loader:
        right = model.module(batch["input_ids"]).argmax(1) == batch["labels"]
        right = right[: len(right) - loader.padding]  # without the repeats that even out the last step
        totals += torch.tensor([right.sum(), len(right)])
    dist.all_reduce(totals)
    if dist.get_rank() == 0:
        print(f"accuracy {totals[0] / totals[1]:.3f} on {totals[1]:.0f} samples")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
