"""Times batches by group and by length, and counts their padding: python -m benchmarks.groups"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
import tracemalloc
from typing import Any

import numpy as np

import streamfmt as sf

GROUPS = 30
BATCH_SIZE = 64
BY_GROUP = {"batch_size": BATCH_SIZE, "group_by": "group"}
BY_LENGTH = {"length": "tokens", "max_batch_length": 16384}


def write_groups(url: str, samples: int) -> None:
    """Store narrow samples whose groups range from common to rare."""
    random, shares = np.random.default_rng(0), 1 / np.arange(1, GROUPS + 1) ** 2
    with sf.Writer(url) as writer:
        for start in range(0, samples, 100_000):
            count = min(100_000, samples - start)
            groups = random.choice(GROUPS, count, p=shares / shares.sum())
            writer.write_batch({"group": groups, "x": random.random((count, 4), np.float32)})


def write_tokens(url: str, samples: int) -> None:
    """Store token rows of log-normal lengths, each in one of the groups."""
    random = np.random.default_rng(0)
    with sf.Writer(url) as writer:
        for length in random.lognormal(5.5, 1, samples).astype(int) + 1:
            tokens = (random.zipf(1.2, length) % 50_000).astype(np.uint16)
            writer.write({"group": int(random.integers(GROUPS)), "tokens": tokens})


def first_batch(url: str, state: Any, options: dict[str, Any], trace: bool) -> float:
    """Return the seconds from opening the dataset to the first batch, or with `trace` the peak bytes."""
    loader_class, dataset_class = sf.StreamingDataLoader, sf.StreamingDataset  # imported off the clock
    if trace:
        tracemalloc.start()
    began = time.perf_counter()
    loader = loader_class(dataset_class(url), shuffle=True, **options)
    if state:
        loader.load_state_dict(state)
    next(iter(loader))
    return tracemalloc.get_traced_memory()[1] if trace else time.perf_counter() - began


def rate(dataset: sf.StreamingDataset, options: dict[str, Any]) -> float:
    """Return the samples a second of one shuffled epoch."""
    loader, began = sf.StreamingDataLoader(dataset, shuffle=True, **options), time.perf_counter()
    for _ in loader:
        pass
    return len(dataset) / (time.perf_counter() - began)


def real_share(dataset: sf.StreamingDataset, ranks: int, options: dict[str, Any]) -> float:
    """Return the share of the padded tokens that are real."""
    padded = 0
    for rank in range(ranks):
        loader = sf.StreamingDataLoader(dataset, shuffle=True, rank=rank, world_size=ranks, **options)
        padded += sum(len(batch["tokens"]) * max(map(len, batch["tokens"])) for batch in loader)
    return int(dataset.lengths("tokens").sum()) / padded


def report_start(url: str, samples: int, runs: int) -> None:
    # Each run has a new interpreter, so that only the machine's cache is warm.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        cold = pool.apply(first_batch, (url, None, BY_GROUP, False))
        print(f"First batch, the first time on a machine: {cold:.2f} s")
        loader = sf.StreamingDataLoader(sf.StreamingDataset(url), shuffle=True, **BY_GROUP)
        loader.skip(int(0.9 * len(loader)))
        plain = pool.apply(first_batch, (url, None, {"batch_size": BATCH_SIZE}, True))
        for name, state in (("the start", None), ("90%", loader.state_dict())):
            seconds = [pool.apply(first_batch, (url, state, BY_GROUP, False)) for _ in range(runs)]
            extra = (pool.apply(first_batch, (url, state, BY_GROUP, True)) - plain) / samples
            print(f"First batch at {name}: {statistics.median(seconds):.2f} s, +{extra:.1f} bytes a sample")


def report_rates(name: str, dataset: sf.StreamingDataset, options: dict[str, Any], runs: int) -> None:
    pairs = [(rate(dataset, {"batch_size": BATCH_SIZE}), rate(dataset, options)) for _ in range(runs)]
    plain, grouped = map(statistics.median, zip(*pairs))
    print(f"{name}: {grouped:,.0f} samples a second, {grouped / plain:.0%} of plain reading's {plain:,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10_000_000)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STREAMFMT_CACHE_DIR"] = f"{folder}/cache"
        write_groups(f"{folder}/groups", options.samples)
        write_tokens(f"{folder}/tokens", options.samples // 50)
        report_start(f"{folder}/groups", options.samples, options.runs)
        narrow, tokens = sf.StreamingDataset(f"{folder}/groups"), sf.StreamingDataset(f"{folder}/tokens")
        report_rates("Narrow rows by group", narrow[: options.samples // 5], BY_GROUP, options.runs)
        report_rates("Token rows by group", tokens, BY_GROUP, options.runs)
        report_rates("Token rows by length", tokens, BY_LENGTH, options.runs)
        for ranks, own in itertools.product([1, 8], [{"batch_size": BATCH_SIZE}, BY_LENGTH]):
            print(f"Real tokens on {ranks} ranks with {own}: {real_share(tokens, ranks, own):.1%}")


if __name__ == "__main__":
    main()
