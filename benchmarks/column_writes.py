"""Narrow number columns written by column and row by row: `python -m benchmarks.column_writes`.

A row has an int64 id, an int64 label, a float32 score and a bool. `write` gets dicts of Python numbers, its
fastest input, which are made beforehand. The ways take turns, with the default compression, to a local disk.
"""

from __future__ import annotations

import functools
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import streamfmt as sf
from benchmarks.markdown import table, times
from benchmarks.trials import medians
from streamfmt.converting.convert import convert
from streamfmt.sources.options import ReadOptions


def write_rows(rows: list[dict[str, Any]], url: str) -> None:
    with sf.Writer(url) as writer:
        for row in rows:
            writer.write(row)


def write_batches(columns: Mapping[str, Any], size: int, url: str) -> None:
    with sf.Writer(url) as writer:
        for start in range(0, len(columns["id"]), size):
            writer.write_batch({key: column[start : start + size] for key, column in columns.items()})


def convert_file(source: Path, url: str) -> None:
    convert([str(source)], url, ReadOptions(), note=print, workers=0, progress=False)


def rate(way: Callable[[str], None], rows: int) -> float:
    with tempfile.TemporaryDirectory() as url:
        began = time.perf_counter()
        way(url)
        return rows / (time.perf_counter() - began)


@click.command(help=__doc__)
@click.option("--rows", type=click.IntRange(1), default=1_000_000, show_default=True)
@click.option("--runs", type=click.IntRange(1), default=5, show_default=True)
def main(rows: int, runs: int) -> None:
    random = np.random.default_rng(0)
    arrays: dict[str, Any] = {
        "id": np.arange(rows),
        "label": random.integers(0, 1000, rows),
        "score": random.random(rows, np.float32),
        "kept": random.random(rows) < 0.5,
    }
    lists = {key: column.tolist() for key, column in arrays.items()}
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table(arrays), parquet := Path(folder, "table.parquet"))
        ways: dict[str, Callable[[str], None]] = {
            "write": functools.partial(write_rows, [dict(zip(lists, row)) for row in zip(*lists.values())]),
            "write_batch, arrays of 16,384": functools.partial(write_batches, arrays, 16_384),
            "write_batch, arrays of 1,024": functools.partial(write_batches, arrays, 1024),
            "write_batch, lists of 16,384": functools.partial(write_batches, lists, 16_384),
            "convert from Parquet, no workers": functools.partial(convert_file, parquet),
        }
        rates = medians({name: functools.partial(rate, way, rows) for name, way in ways.items()}, runs)
    lines = [[name, f"{own:,.0f}", times(own / rates["write"])] for name, own in rates.items()]
    print(table(["", "Rows a second", "Times `write`"], lines))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.column_writes")
