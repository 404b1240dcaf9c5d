"""How fast a zip reads, beside the same columns stored together: `python -m benchmarks.zip_rates`.

The second dataset ends its blocks where the first does, as one from `compute`, or has blocks of its own.
Each run is a shuffled epoch with no workers. From S3 it starts with an empty cache.
"""

from __future__ import annotations

import contextlib
import functools
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np

import streamfmt as sf
from benchmarks.s3 import Server
from streamfmt.options import parse_size
from testbed.servers import KEY, SECRET

# The bytes of a sample in the first dataset, those of the array beside it (or a number), and the batch size.
_WORKLOADS = {
    "files and a score": (60_000, 0, 64),
    "files and latents": (60_000, 8192, 64),
    "small arrays and a score": (784, 0, 256),
}
_LAYOUTS = {"same block ends": "aligned", "own blocks": "apart"}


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


def _rate(open_one: Callable[[str], sf.StreamingDataset], second: str | None, batch_size: int) -> float:
    began = time.perf_counter()
    data = open_one("together") if second is None else open_one("first").zip(open_one(second))
    count = sum(len(batch["extra"]) for batch in sf.StreamingDataLoader(data, batch_size, shuffle=True))
    return count / (time.perf_counter() - began)


def _open(base: str, options: dict[str, Any], name: str) -> sf.StreamingDataset:
    return sf.StreamingDataset(f"{base}/{name}", **options)


@click.command(help=__doc__)
@click.option("--size", default="600MB", show_default=True, help="Of each workload's first dataset.")
@click.option("--runs", default=5, show_default=True)
def main(size: str, runs: int) -> None:
    click.echo(f"| workload | store | together, samples/s | {' | '.join(_LAYOUTS)} |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name, Server(Path(name) / "minio") as server:
        folder, cache = Path(name) / "data", Path(name) / "cache"
        credentials = {"key": KEY, "secret": SECRET, "endpoint_url": server.endpoint("")}
        stores = {
            "local": functools.partial(_open, str(folder), {}),
            "S3": functools.partial(
                _open, server.url("zip"), {"storage_options": credentials, "cache_dir": cache}
            ),
        }
        for workload, (first, second, batch_size) in _WORKLOADS.items():
            _write(folder, parse_size("--size", size) // max(first, 2000), first, second)
            server.upload(folder, "zip")
            for store, open_one in stores.items():
                rates: dict[str | None, list[float]] = {own: [] for own in (None, *_LAYOUTS.values())}
                for _ in range(runs):
                    for own, found in rates.items():
                        found.append(_rate(open_one, own, batch_size))
                        shutil.rmtree(cache, ignore_errors=True)
                together, *zipped = map(statistics.median, rates.values())
                shares = " | ".join(f"{rate / together:.0%}" for rate in zipped)
                click.echo(f"| {workload} | {store} | {together:,.0f} | {shares} |")
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
