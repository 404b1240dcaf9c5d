# mypy: disable-error-code="no-untyped-call"
"""Parquet at its extremes, read in place: `python -m benchmarks.in_place_limits`.

It opens 1,000 files on MinIO behind 30 ms a request, twice; reads a shuffled epoch of row groups of 500 MB,
watching the process and the cache; and trains on class-sorted data in few large row groups.
"""

from __future__ import annotations

import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import streamfmt as sf
from benchmarks import shuffle_quality
from benchmarks.environments import OFFLINE
from benchmarks.markdown import table
from benchmarks.s3 import CREDENTIALS, Server
from benchmarks.trials import in_new_process, resident_bytes
from benchmarks.workspace import SETTINGS, scale_option, work_option
from streamfmt.cache import Cache
from streamfmt.foreign.table import lane_cost
from streamfmt.order.lanes import Layout
from streamfmt.order.order import Order

FILES, GROUPS, GROUP_BYTES, ROW_BYTES = 1000, 3, 500_000_000, 10_000
FASHION = Path("/usr/share/datasets/fashion-mnist")


def time_opening(url: str, endpoint: str, cache: Path) -> tuple[float, int]:
    """Return the seconds that opening takes, with all imports but torch's, and the samples."""
    opener, start = sf.StreamingDataset, time.perf_counter()
    dataset = opener(url, cache_dir=cache, storage_options={"endpoint_url": endpoint})
    return time.perf_counter() - start, len(dataset)


def many_files(folder: Path, server: Server, count: int) -> Iterator[list[str]]:
    (folder / "many").mkdir()
    for number in range(count):
        ids = range(100 * number, 100 * number + 100)
        rows = pa.table({"id": ids, "text": [f"text {n}" for n in ids], "score": [n / 7 for n in ids]})
        pq.write_table(rows, folder / "many" / f"part-{number:05}.parquet", row_group_size=25)
    server.upload(folder / "many", "many")
    for which in ("first", "next"):
        seconds, samples = in_new_process(
            time_opening, server.url("many"), server.endpoint("delayed"), folder / "cache"
        )
        if samples != 100 * count:
            raise SystemExit(f"{samples} samples were found.")
        yield [f"Opening {count:,} files at 30 ms a request, the {which} time", f"{seconds:.2f} s", "", ""]


def write_large(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    with pq.ParquetWriter(path, pa.schema({"id": pa.int64(), "blob": pa.large_binary()})) as writer:
        for group in range(GROUPS):
            buffers = [
                None,
                pa.py_buffer(np.arange(rows + 1) * ROW_BYTES),
                pa.py_buffer(random.bytes(rows * ROW_BYTES)),
            ]
            blobs = pa.Array.from_buffers(pa.large_binary(), rows, buffers)
            writer.write_table(pa.table({"id": np.arange(rows) + group * rows, "blob": blobs}), rows)


def watch_epoch(url: str, options: Any, cache: Path, limit: int, shuffle_blocks: int) -> list[str]:
    warnings.simplefilter("ignore", sf.StreamfmtWarning)
    start, ids, largest = time.perf_counter(), [], 0
    dataset = sf.StreamingDataset(url, cache_dir=cache, max_cache_size=limit, storage_options=options)
    for step, batch in enumerate(
        sf.StreamingDataLoader(dataset, 64, shuffle=True, shuffle_blocks=shuffle_blocks)
    ):
        ids += batch["id"].tolist()
        largest = max(largest, 0 if step % 16 else Cache(cache).info().bytes)
    if sorted(ids) != list(range(len(dataset))):
        raise ValueError("The epoch did not give each sample once.")
    seconds, peak = time.perf_counter() - start, resident_bytes(peak=True)
    return [f"{seconds:.1f} s", f"{peak / 1e9:.2f} GB", f"{largest / 1e9:.2f} of {limit / 1e9:.2f} GB"]


def large_groups(folder: Path, server: Server, size: int) -> Iterator[list[str]]:
    (folder / "large").mkdir()
    in_new_process(write_large, folder / "large" / "a.parquet", size // ROW_BYTES)
    server.upload(folder / "large", "large")
    remote = server.url("large"), {"endpoint_url": server.endpoint()}
    for name, place, groups, lanes in (
        ("local, with room for all", (str(folder / "large"), None), GROUPS + 1, 256),
        ("MinIO, with room for all", remote, GROUPS + 1, 256),
        ("MinIO, with room for half, shuffle_blocks=1", remote, GROUPS / 2, 1),
    ):
        with tempfile.TemporaryDirectory(dir=folder) as cache:
            figures = in_new_process(watch_epoch, *place, Path(cache), int(groups * size), lanes)
        yield [f"{GROUPS} row groups of {size / 1e6:.0f} MB, {name}", *figures]


def weak_shuffles(seeds: int) -> None:
    """Each row group holds a hundredth of the data, and counts as one of the given size does."""
    (images, labels), (test_images, test_labels) = (
        shuffle_quality.load(FASHION, part) for part in ("train", "t10k")
    )
    print("\n| Class-sorted data in | Open at a time | Mean test accuracy | Lowest |\n|---|---|---|---|")
    cases = [("2,000 blocks of ours", 2000, 1)]
    cases += [
        (f"100 row groups of {size} MB", 100, lane_cost(np.array([size * 10**6])))
        for size in (64, 128, 500, 1000)
    ]
    for name, blocks, cost in cases:
        layout, scores = Layout(np.diff(np.arange(blocks + 1) * len(labels) // blocks)), []
        for seed in range(seeds):
            order = Order([layout], shuffle=True, seed=seed, shuffle_blocks=256, costs=[cost])
            weights, biases = shuffle_quality.train(
                images, labels, order.locate(0, np.arange(len(labels))).index
            )
            scores.append(np.mean((test_images @ (weights / 255) + biases).argmax(axis=1) == test_labels))
        print(f"| {name} | {order.lanes[0]} | {np.mean(scores):.2%} | {min(scores):.2%} |", flush=True)


@click.command(help=__doc__, context_settings=SETTINGS)
@work_option
@scale_option
@click.option("--seeds", type=click.IntRange(0), default=3, help="Trainings behind each accuracy.")
def main(work: Path, scale: float, seeds: int) -> None:
    os.environ.update(OFFLINE | CREDENTIALS)
    work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work) as scratch, Server(Path(scratch, "minio")) as server:
        lines = list(many_files(Path(scratch), server, round(FILES * scale)))
        lines += large_groups(Path(scratch), server, round(GROUP_BYTES * scale))
    print(table(["", "Time", "Peak resident memory", "Cache"], lines), flush=True)
    if seeds:
        weak_shuffles(seeds)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.in_place_limits")
