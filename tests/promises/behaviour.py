"""What the programs give, in a short form that changes with any value or type."""

import hashlib
import itertools
import warnings

import numpy as np
import PIL.Image
import torch

import streamfmt as sf
from tests.promises import programs

#: The ranks, and the ranks in a node, that save a state and that resume it.
SAVING_CLUSTER = (2, 2)
RESUMING_CLUSTERS = [(1, 1), (4, 2)]


def spell(value):
    """Return text that holds every type and value, at any depth."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        content = f"{value.dtype} {list(value.shape)} {value.tolist()}"
    elif isinstance(value, PIL.Image.Image):
        content = f"{value.mode} {value.size} {value.tobytes().hex()}"
    elif isinstance(value, dict):
        content = ", ".join(f"{key!r}: {spell(item)}" for key, item in value.items())
    elif isinstance(value, list | tuple):
        content = ", ".join(map(spell, value))
    else:
        content = ascii(value)
    return f"{type(value).__name__}({content})"


def digest(value):
    return hashlib.sha256(spell(value).encode()).hexdigest()[:12]


def summarize(batch):
    """Return one line with each column's type and the digest of its values."""
    if isinstance(batch, dict):
        return "; ".join(f"{key}: {summarize(column)}" for key, column in batch.items())
    is_tensor = isinstance(batch, torch.Tensor)
    kind = f"{batch.dtype}{list(batch.shape)}" if is_tensor else f"{type(batch).__name__}[{len(batch)}]"
    return f"{kind} {digest(batch)}"


def read_dataset(folder, name):
    """Return a dataset's facts, and its samples as iteration and indexing give them."""
    dataset = programs.open_dataset(folder, name)
    facts = {"length": len(dataset)}
    if isinstance(dataset, sf.StreamingDataset):
        facts |= {fact: getattr(dataset, fact) for fact in ("version", "fingerprint", "columns", "metadata")}
    if name != "random map":
        with warnings.catch_warnings(action="ignore", category=sf.StreamfmtWarning):
            facts["samples"] = digest(list(dataset))
            facts["last sample"] = spell(dataset[len(dataset) - 1])
            facts["scattered samples"] = digest(dataset.__getitems__(list(range(len(dataset)))[::-3]))
    return facts


def save_states(folder, name):
    """Return each rank's state, two steps into the second epoch."""
    states = []
    for loader in programs.make_loaders(folder, name, *SAVING_CLUSTER):
        list(loader)
        for _ in itertools.islice(loader, 2):
            state = loader.state_dict()
        states.append(state)
    return states


def resume(folder, name, state):
    """Return what follows a state on each rank: the rest of its epoch, and the next one's first batch."""
    following = {}
    for world_size, ranks_per_node in RESUMING_CLUSTERS:
        for rank, loader in enumerate(programs.make_loaders(folder, name, world_size, ranks_per_node)):
            loader.load_state_dict(state)
            following[f"rank {rank} of {world_size}"] = {
                "steps": f"{loader.remaining} of {len(loader)}",
                "batches": [*map(summarize, loader), summarize(next(iter(loader)))],
            }
    return following
