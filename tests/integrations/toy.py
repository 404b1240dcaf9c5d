"""The data and the model that the trainers' jobs share, and how a job hands its findings to its tests."""

import os

import numpy as np
import torch

import streamfmt as sf

SAMPLES = 101
GROUPINGS = {"groups": {"group_by": "size"}, "budget": {"length": "input_ids", "max_batch_length": 24}}


def write(path):
    random = np.random.default_rng(0)
    tokens = random.integers(1, 32, (SAMPLES, 6))
    with sf.Writer(path, chunk_size=16) as writer:
        columns = {"id": np.arange(SAMPLES), "input_ids": tokens, "labels": tokens[:, 0] % 2}
        writer.write_batch({**columns, "name": [f"sample {n}" for n in range(SAMPLES)]})
    return sf.StreamingDataset(path)


def write_grouped(path):
    """Groups of 47, 31, 15, 7 and 1 samples. A group's samples have its number of tokens, `size`."""
    random = np.random.default_rng(0)
    with sf.Writer(path, chunk_size=16) as writer:
        for n, size in enumerate(random.permutation(np.repeat([2, 3, 4, 6, 8], [47, 31, 15, 7, 1])).tolist()):
            tokens = random.integers(1, 32, size)
            sample = {"id": n, "input_ids": tokens, "labels": int(tokens[0] % 2), "name": f"sample {n}"}
            writer.write(sample | {"size": size})
    return sf.StreamingDataset(path)


def scramble(sample):
    """A random transform, which a resumed run must repeat."""
    sample["input_ids"][np.random.randint(1, 6)] = torch.randint(1, 32, ()).item()
    return sample


def training_loader(folder, **options):
    """13 steps an epoch on 2 ranks, the last of them short and with one repeat."""
    dataset = sf.StreamingDataset(folder / "data", transform=scramble)
    return sf.StreamingDataLoader(dataset, 4, shuffle=True, seed=3, **options)


def network(seed=0):
    torch.manual_seed(seed)
    return torch.nn.EmbeddingBag(32, 2)


def loss_of(model, batch):
    return torch.nn.functional.cross_entropy(model(batch["input_ids"]), batch["labels"])


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def report(folder, findings):
    torch.save(findings, folder / f"findings-{os.environ['RANK']}.pt")
