"""How fast a zip reads, beside the same columns stored together: `python -m benchmarks.zip_rates`.

The second dataset ends its blocks where the first does, as one from `compute`, or has blocks of its own.
Each run is a shuffled epoch with no workers. From S3 it starts with an empty cache.
"""

from __future__ import annotations

import contextlib
import functools
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np

import streamfmt as sf
from benchmarks.markdown import table
from benchmarks.s3 import Server
from benchmarks.trials import medians
from streamfmt.options import parse_size

# The bytes of a sample in the first dataset, those of the array beside it (or a number), and the batch size.
_WORKLOADS = {
    "files and a score": (60_000, 0, 64),
    "files and latents": (60_000, 8192, 64),
    "small arrays and a score": (784, 0, 256),
}
_LAYOUTS = {"Together, samples a second": None, "Same block ends": "aligned", "Own blocks": "apart"}


def _samples(count: int, first: int, second: int) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    random = np.random.default_rng(0)
    for number in range(count):
        data = random.bytes(first) if first > 10_000 else random.integers(0, 16, first, np.uint8)
        extra = random.normal(size=second // 2).astype(np.float16) if second else random.random()
        yield {"id": number, "data": data}, {"extra": extra}


def _write(folder: Path, count: int, first: int, second: int) -> None:
    with contextlib.ExitStack() as stack:
        together, own, apart = (
            stack.enter_context(sf.Writer(folder / name)) for name in ("together", "first", "apart")
        )
        for sample, extra in _samples(count, first, second):
            together.write(sample | extra)
            own.write(sample)
            apart.write(extra)
    both = sf.StreamingDataset(folder / "first").zip(sf.StreamingDataset(folder / "apart"))
    both.compute(
        lambda batch: {"extra": batch["extra"].numpy()}, folder / "aligned", ["extra"], progress=False
    )


def _rate(base: str, options: dict[str, Any], second: str | None, batch_size: int) -> float:
    """Return the samples a second of the joined dataset, or of a zip with `second`, from opening it on."""

    def open_one(name: str) -> sf.StreamingDataset:
        return sf.StreamingDataset(f"{base}/{name}", **options)

    with tempfile.TemporaryDirectory() as cache:
        options = options | {"cache_dir": cache}
        began = time.perf_counter()
        data = open_one("together") if second is None else open_one("first").zip(open_one(second))
        count = sum(len(batch["extra"]) for batch in sf.StreamingDataLoader(data, batch_size, shuffle=True))
        return count / (time.perf_counter() - began)


@click.command(help=__doc__)
@click.option("--size", default="600MB", show_default=True, help="Of each workload's first dataset.")
@click.option("--runs", default=5, show_default=True)
def main(size: str, runs: int) -> None:
    lines = []
    with tempfile.TemporaryDirectory() as name, Server(Path(name) / "minio") as server:
        folder = Path(name) / "data"
        stores = {"local": (str(folder), {}), "S3": (server.url("zip"), {"storage_options": server.options})}
        for workload, (first, second, batch_size) in _WORKLOADS.items():
            _write(folder, parse_size("--size", size) // max(first, 2000), first, second)
            server.upload(folder, "zip")
            for store, (base, options) in stores.items():
                ways = {
                    layout: functools.partial(_rate, base, options, dataset, batch_size)
                    for layout, dataset in _LAYOUTS.items()
                }
                together, *zipped = medians(ways, runs).values()
                lines.append([workload, store, f"{together:,.0f}", *(f"{r / together:.0%}" for r in zipped)])
            shutil.rmtree(folder)
    print(table(["", "Store", *_LAYOUTS], lines))


if __name__ == "__main__":
    main()
