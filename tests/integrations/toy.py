"""The data and the model that the trainers' jobs share, and how a job hands its findings to its tests."""

import os

import numpy as np
import torch

import streamfmt as sf

SAMPLES = 101


def write(path):
    random = np.random.default_rng(0)
    tokens = random.integers(1, 32, (SAMPLES, 6))
    with sf.Writer(path, chunk_size=16) as writer:
        columns = {"id": np.arange(SAMPLES), "input_ids": tokens, "labels": tokens[:, 0] % 2}
        writer.write_batch({**columns, "name": [f"sample {n}" for n in range(SAMPLES)]})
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
