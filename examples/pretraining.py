"""Pre-trains a tiny model in three stages, and changes the mixture, the cluster and seq_len between them.

pip install ".[tokenizers]"
torchrun --nproc-per-node 2 examples/pretraining.py /tmp/run --until 1
torchrun --nproc-per-node 4 examples/pretraining.py /tmp/run

Each start goes on from the folder's checkpoint, on any number of ranks that divides the global batch.
"""

import argparse
import os
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from language_model import SEQ_LEN, LanguageModel, read_corpora, write_corpora

import streamfmt as sf

GLOBAL_BATCH, SHORTEST_DOCUMENT = 16, 8

# The second stage adds the comments and drops the prose. The third keeps its weights, and doubles seq_len.
WEIGHTS = {1: {"code": 0.7, "prose": 0.3}, 2: {"code": 0.8, "comments": 0.2}}


def paragraphs():
    """Return three corpora of short documents."""
    code, prose = ([part for text in own for part in text.split("\n\n")] for own in read_corpora().values())
    comments = [line.strip() for part in code for line in part.splitlines() if line.lstrip().startswith("#")]
    return {"code": code[:4000], "prose": prose[:2000], "comments": comments[:2000]}


def mixture(documents, weights, seq_len):
    sources = {name: documents[name].pack(seq_len) for name in weights}
    return sf.CombinedStreamingDataset(sources, weights, source_key="source")


def data_of(stage, folder, states):
    """Return a stage's mixture. The last is made of what the second left unseen, each time from its state."""
    weights, documents = WEIGHTS[min(stage, 2)], {}
    for name in weights:
        documents[name] = sf.StreamingDataset(folder / name).filter(
            lambda document: len(document["tokens"]) >= SHORTEST_DOCUMENT
        )
    mix = mixture(documents, weights, SEQ_LEN)
    return mix if stage < 3 else mixture(mix.unseen(states[2]), weights, 2 * SEQ_LEN)


def loader_of(stage, folder, states, world_size):
    loader = sf.StreamingDataLoader(
        data_of(stage, folder, states), GLOBAL_BATCH // world_size, shuffle=True, drop_last=True
    )
    if stage in states:
        loader.load_state_dict(states[stage])
    elif stage == 2:
        loader.load_state_dict(states[1], strict=False)  # the code goes on where it stood
    return loader


def endless(loader):
    while True:
        yield from loader


def main(folder, steps, until):
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    model, path = LanguageModel(2 * SEQ_LEN), folder / "checkpoint.pt"
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    step, states = 0, {}  # the loader's latest state in each stage
    if path.exists():
        checkpoint = torch.load(path)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        step, states = checkpoint["step"], checkpoint["states"]
    elif rank == 0:
        write_corpora(folder, paragraphs())
    # The wrapper also waits for rank 0.
    forward = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model

    for stage in range(step // steps + 1, until + 1):
        loader, seen = loader_of(stage, folder, states, world_size), Counter()
        for batch in endless(loader):
            loss = forward(batch["tokens"], batch["position_ids"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen.update(batch["source"])
            step += 1
            if step % 10 == 0 or step == stage * steps:
                states[stage] = loader.state_dict()
                if rank == 0:
                    weights = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                    torch.save({**weights, "step": step, "states": states}, path.with_suffix(".new"))
                    path.with_suffix(".new").replace(path)
                    print(
                        f"stage {stage}, step {step:3}: loss {loss.item():.2f}, {world_size} x "
                        f"{tuple(batch['tokens'].shape)}, rank 0 has seen {dict(sorted(seen.items()))}"
                    )
            if step == stage * steps:
                break
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the datasets and the checkpoint are written")
    parser.add_argument("--steps", type=int, default=30, help="the steps of each stage")
    parser.add_argument("--until", type=int, choices=[1, 2, 3], default=3, help="stop after this stage")
    main(**vars(parser.parse_args()))
