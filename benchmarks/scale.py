"""Opens a synthetic index of a billion samples or more, and plans one batch: python -m benchmarks.scale"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time

import numpy as np

SAMPLES_A_BLOCK = 1000
BLOCKS_A_CHUNK = 32
BATCH_SIZE = 64


def write_index(url: str, blocks: int) -> None:
    """Commit an index of uneven blocks of token documents. No chunk exists: planning must need none."""
    from streamfmt.format.columns import ColumnStats
    from streamfmt.format.contents import BLOCK, CHUNK, Contents
    from streamfmt.format.types import ValueType
    from streamfmt.storage.store import Store
    from streamfmt.writing.commit import commit

    random = np.random.default_rng(0)
    surplus = random.integers(-200, 200, blocks // 2)
    table = np.zeros(blocks, BLOCK)
    table["rows"] = SAMPLES_A_BLOCK + random.permutation(np.concatenate([surplus, -surplus]))
    table["size"], table["header_size"] = 1 << 20, 8000
    chunks = np.zeros(blocks // BLOCKS_A_CHUNK, CHUNK)
    chunks["name"], chunks["blocks"] = np.frombuffer(random.bytes(16 * len(chunks)), "V16"), BLOCKS_A_CHUNK
    samples = blocks * SAMPLES_A_BLOCK
    column = ColumnStats({ValueType("array", "<u2", (None,)): samples}, None, 2000 * samples, blocks << 20)
    contents = Contents(
        chunks, table, {"tokens": column}, {"tokens": table["rows"] * 1000}, {"dict": samples}
    )
    commit(Store(url), contents, "create", {})


def plan(url: str, ranks: int, share: float) -> tuple[float, float, float]:
    """Return the seconds to open and plan, and the peak memory in MB before and after."""
    from streamfmt import StreamingDataLoader, StreamingDataset

    imported, began = _peak_megabytes(), time.perf_counter()
    loader = StreamingDataLoader(
        StreamingDataset(url), BATCH_SIZE, shuffle=True, rank=ranks - 1, world_size=ranks, ranks_per_node=8
    )
    indices = loader.indices_at(int(share * len(loader)))
    seconds = time.perf_counter() - began
    if len(set(indices)) != BATCH_SIZE:
        raise ValueError(f"the batch has {len(set(indices))} distinct samples")
    return seconds, imported, _peak_megabytes()


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e6 / 1024
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    print("| Samples | Blocks | Ranks | At | Seconds | Peak memory | Of which imports |\n" + "|---" * 7 + "|")
    # Each run has a new interpreter, so that its peak is its own.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for blocks in options.blocks:
            blocks -= blocks % BLOCKS_A_CHUNK
            with tempfile.TemporaryDirectory() as url:
                pool.apply(write_index, (url, blocks))
                for ranks, share in itertools.product([1, 1024], [0.0, 0.9]):
                    runs = [pool.apply(plan, (url, ranks, share)) for _ in range(options.runs)]
                    seconds, imported, peak = map(statistics.median, zip(*runs))
                    print(
                        f"| {blocks * SAMPLES_A_BLOCK:,} | {blocks:,} | {ranks:,} | {share:.0%} "
                        f"| {seconds:.2f} | {peak:.0f} MB | {imported:.0f} MB |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
