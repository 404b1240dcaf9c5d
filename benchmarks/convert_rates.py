"""How fast `streamfmt convert` is: `python -m benchmarks.convert_rates`.

`images` converts the same small JPEGs from class folders and by a manifest, and then ten times as many.
`tables` converts JSON Lines and CSV, in turns with another checkout.
"""

from __future__ import annotations

import csv
import io
import json
import os
import shutil
import statistics
import tempfile
from pathlib import Path

import click
import numpy as np
from PIL import Image

from benchmarks.convert_memory import Run, convert, write_input
from streamfmt.options import parse_size

_CLASSES = 100
_HEADING = "| input | samples | seconds | CPU seconds | peak memory of a process |\n|---|---|---|---|---|"


def write_images(folder: Path, first: int, count: int) -> None:
    """Add images to class folders, and rows for them to labels.csv. Most are hard links."""
    random = np.random.default_rng(first)
    with (folder / "labels.csv").open("a") as table:
        table.write("" if first else "filename,label\n")
        for label in range(_CLASSES):
            (folder / f"{label:03}").mkdir(exist_ok=True)
            Image.fromarray(random.integers(0, 256, (32, 32, 3), np.uint8)).save(jpeg := io.BytesIO(), "JPEG")
            names = [
                f"{label:03}/{number:08}.jpg" for number in range(first + label, first + count, _CLASSES)
            ]
            (folder / names[0]).write_bytes(jpeg.getvalue())
            for name in names[1:]:
                os.link(folder / names[0], folder / name)
            table.writelines(f"{name},{label}\n" for name in names)


def write_csv(source: Path, path: Path) -> None:
    with source.open() as lines, path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["id", "score", "text"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(map(json.loads, lines))


def take_turns(ways: dict[str, dict], scratch: Path, runs: int, workers: int) -> None:
    """Convert in each way in turn, and print the medians."""
    results: dict[str, list[Run]] = {name: [] for name in ways}
    for _ in range(runs):
        for name, arguments in ways.items():
            results[name].append(convert(destination=scratch / "dataset", workers=workers, **arguments))
            shutil.rmtree(scratch / "dataset")
    for name, own in results.items():
        seconds = statistics.median(run.seconds for run in own)
        cpu = statistics.median(run.cpu_seconds for run in own)
        peak = max(run.peak_bytes for run in own) / 1e6
        click.echo(f"| {name} | {own[0].samples:,} | {seconds:.1f} | {cpu:.1f} | {peak:.0f} MB |")


@click.command(help=__doc__)
@click.argument("what", type=click.Choice(["images", "tables"]))
@click.option("--count", default=100_000, show_default=True, help="The smaller number of images.")
@click.option("--size", default="200MB", show_default=True, help="The size of the JSON Lines.")
@click.option("--against", type=click.Path(exists=True, file_okay=False), help="The other checkout.")
@click.option("--workers", default=2, show_default=True)
@click.option("--runs", default=3, show_default=True, help="Of the smaller input. The larger is run once.")
def main(what: str, count: int, size: str, against: str | None, workers: int, runs: int) -> None:
    click.echo(_HEADING)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if what == "images":
            (folder := scratch / "images").mkdir()
            manifest = {"manifest": {"source": folder, "options": ["--files=filename"]}}
            write_images(folder, 0, count)
            take_turns({"class folders": {"source": folder}} | manifest, scratch, runs, workers)
            write_images(folder, count, 9 * count)
            take_turns(manifest, scratch, 1, workers)
            return
        write_input(scratch / "a.jsonl", parse_size("--size", size))
        write_csv(scratch / "a.jsonl", scratch / "a.csv")
        for source in (scratch / "a.jsonl", scratch / "a.csv"):
            ways = {source.suffix: {"source": source}}
            if against:
                ways[f"{source.suffix}, {against}"] = {"source": source, "checkout": Path(against)}
            take_turns(ways, scratch, runs, workers)


if __name__ == "__main__":
    main()
