"""The made-up dataset that the short examples train on."""

import contextlib
from pathlib import Path

import numpy as np

import streamfmt as sf


def open_splits(folder):
    """Return 1,800 training and 201 validation samples. A label says if its 8 tokens hold one below 8."""
    path = Path(folder, "data")
    # Every rank may try: one writer wins, and no reader sees half a dataset.
    with contextlib.suppress(FileExistsError), sf.Writer(path) as writer:
        tokens = np.random.default_rng(0).integers(0, 100, (2001, 8))
        writer.write_batch({"input_ids": tokens, "labels": (tokens.min(1) < 8).astype(np.int64)})
    dataset = sf.StreamingDataset(path)
    return dataset[:1800], dataset[1800:]
