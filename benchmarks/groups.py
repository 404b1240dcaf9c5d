"""Times batches by group and by length, and counts their padding: python -m benchmarks.groups"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from typing import Any

import numpy as np

import streamfmt as sf
from benchmarks.markdown import table
from benchmarks.trials import epoch_rate, in_new_process, medians

GROUPS = 30
BATCH_SIZE = 64
PLAIN = {"batch_size": BATCH_SIZE}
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
    return epoch_rate(sf.StreamingDataLoader(dataset, shuffle=True, **options), "group")


def real_share(dataset: sf.StreamingDataset, ranks: int, options: dict[str, Any]) -> float:
    """Return the share of the padded tokens that are real."""
    padded = 0
    for rank in range(ranks):
        loader = sf.StreamingDataLoader(dataset, shuffle=True, rank=rank, world_size=ranks, **options)
        padded += sum(len(batch["tokens"]) * max(map(len, batch["tokens"])) for batch in loader)
    return int(dataset.lengths("tokens").sum()) / padded


def start_lines(url: str, samples: int, runs: int) -> Iterator[list[str]]:
    # Each run has a new interpreter, so that only the machine's cache is warm.
    run = functools.partial(in_new_process, first_batch, url)
    yield ["The first time on a machine", f"{run(None, BY_GROUP, False):.2f} s", ""]
    loader = sf.StreamingDataLoader(sf.StreamingDataset(url), shuffle=True, **BY_GROUP)
    loader.skip(int(0.9 * len(loader)))
    plain = run(None, PLAIN, True)
    for name, state in (("At the start", None), ("At 90% of the epoch", loader.state_dict())):
        seconds = statistics.median(run(state, BY_GROUP, False) for _ in range(runs))
        yield [name, f"{seconds:.2f} s", f"{(run(state, BY_GROUP, True) - plain) / samples:.1f}"]


def rate_line(name: str, dataset: sf.StreamingDataset, options: dict[str, Any], runs: int) -> list[str]:
    ways = {"plain": lambda: rate(dataset, PLAIN), "grouped": lambda: rate(dataset, options)}
    plain, grouped = medians(ways, runs).values()
    return [name, f"{grouped:,.0f}", f"{grouped / plain:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10_000_000)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STREAMFMT_CACHE_DIR"] = f"{folder}/cache"
        write_groups(f"{folder}/groups", options.samples)
        write_tokens(f"{folder}/tokens", options.samples // 50)
        lines = list(start_lines(f"{folder}/groups", options.samples, options.runs))
        print(table(["By group", "First batch", "More bytes a sample"], lines), end="\n\n", flush=True)
        narrow, tokens = sf.StreamingDataset(f"{folder}/groups"), sf.StreamingDataset(f"{folder}/tokens")
        lines = [
            rate_line("Narrow rows by group", narrow[: options.samples // 5], BY_GROUP, options.runs),
            rate_line("Token rows by group", tokens, BY_GROUP, options.runs),
            rate_line("Token rows by length", tokens, BY_LENGTH, options.runs),
        ]
        print(table(["", "Samples a second", "Of plain reading's"], lines), end="\n\n", flush=True)
        lines = [
            [str(ranks), *(f"{real_share(tokens, ranks, own):.1%}" for own in (PLAIN, BY_LENGTH))]
            for ranks in (1, 8)
        ]
        print(table(["Ranks", f"Real tokens in batches of {BATCH_SIZE}", "By length"], lines))


if __name__ == "__main__":
    main()
