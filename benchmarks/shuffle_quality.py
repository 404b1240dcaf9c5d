"""Whether the lane order trains as well as a full shuffle: `python -m benchmarks.shuffle_quality`.

A linear model sees class-sorted Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) once, by plain SGD, in the
order of the plan. Sorted data is the worst case for a shuffle that keeps few blocks open.
"""

from __future__ import annotations

import gzip
from pathlib import Path

import click
import numpy as np

from streamfmt.order.lanes import Layout
from streamfmt.order.order import Order

BATCH_SIZE = 64
LEARNING_RATE = 0.1
CLASSES = 10


def load(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the images, as rows of bytes, and the labels, sorted by class."""
    images, labels = (
        np.frombuffer(
            gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=skip
        )
        for name, skip in (("images-idx3", 16), ("labels-idx1", 8))
    )
    by_class = np.argsort(labels, kind="stable")
    return images.reshape(len(labels), -1)[by_class], labels[by_class]


def train(images: np.ndarray, labels: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights and biases of a softmax regression, with the rate falling linearly to 0."""
    weights, biases = np.zeros((images.shape[1], CLASSES), np.float32), np.zeros(CLASSES, np.float32)
    for start in range(0, len(indices), BATCH_SIZE):
        batch = indices[start : start + BATCH_SIZE]
        inputs = images[batch] / np.float32(255)
        logits = inputs @ weights + biases
        errors = np.exp(logits - logits.max(axis=1, keepdims=True))
        errors /= errors.sum(axis=1, keepdims=True)
        errors[np.arange(len(batch)), labels[batch]] -= 1
        errors *= LEARNING_RATE * (1 - start / len(indices)) / BATCH_SIZE
        weights -= inputs.T @ errors
        biases -= errors.sum(axis=0)
    return weights, biases


def planned(length: int, blocks: int, shuffle_blocks: int, seed: int) -> np.ndarray:
    """Return the indices of one shuffled epoch."""
    layout = Layout(np.diff(np.arange(blocks + 1) * length // blocks))
    order = Order([layout], shuffle=True, seed=seed, shuffle_blocks=shuffle_blocks)
    return order.locate(0, np.arange(length)).index


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--data",
    default="/usr/share/datasets/fashion-mnist",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Where Debian's dataset-fashion-mnist puts its files.",
)
@click.option("--blocks", default=2000)
@click.option("--seeds", default=3)
def main(data: Path, blocks: int, seeds: int) -> None:
    images, labels = load(data, "train")
    test_images, test_labels = load(data, "t10k")
    length = len(labels)
    orders = {"Full shuffle": [np.random.default_rng(seed).permutation(length) for seed in range(seeds)]}
    for lanes in (1024, 256, 64, 16, 1):
        orders[f"`shuffle_blocks={lanes}`"] = [planned(length, blocks, lanes, seed) for seed in range(seeds)]
    orders["No shuffle"] = [np.arange(length)]
    print("| Order | Mean test accuracy | Lowest | Highest |\n|---|---|---|---|")
    for name, runs in orders.items():
        scores = []
        for indices in runs:
            weights, biases = train(images, labels, indices)
            guesses = (test_images @ (weights / 255) + biases).argmax(axis=1)
            scores.append(np.mean(guesses == test_labels))
        print(f"| {name} | {np.mean(scores):.2%} | {min(scores):.2%} | {max(scores):.2%} |")


if __name__ == "__main__":
    main()
