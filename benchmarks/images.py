# mypy: disable-error-code="import-not-found, import-untyped"
"""JPEG files on a local disk to shuffled batches of random resized crops of 224, with flips.

    python -m benchmarks.images [--scale 0.1]

It runs streamfmt with its defaults, litdata with torchvision, and DALI's CPU pipeline. All three must be in
this environment, so make one for it: pip install ".[images]" torchvision litdata pyarrow nvidia-dali-cuda120.
Each peer tries its settings once, and keeps the best. Then the libraries take turns, each run in a new
process, timed from opening the data to the last batch.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import os
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

import streamfmt as sf
from benchmarks.environments import OFFLINE
from benchmarks.markdown import table, times
from benchmarks.raw import PHOTOS
from benchmarks.trials import in_new_process, take_turns
from benchmarks.workloads import check
from streamfmt.processes.cores import usable_cpus

BATCH_SIZE = 64
CROP = 224
DISTINCT_FILES = 192

Batches = Iterator[tuple[Any, Any]]  # images and their ids


class Workload(NamedTuple):
    width: int
    height: int
    quality: int
    batches: int


WORKLOADS = (Workload(640, 480, 95, 48), Workload(1600, 1200, 90, 12))


def build(workload: Workload, count: int, folder: Path) -> None:
    """Write parts of real photos as files, and as a dataset of each library."""
    from litdata.streaming import Cache

    width, height, quality, _ = workload
    photos = [Image.open(path).convert("RGB") for path in sorted(PHOTOS.glob("*.jpg"))]
    photos = [photo for photo in photos if photo.width > width and photo.height > height]
    random, paths = np.random.default_rng(0), _paths(folder, count)
    for number, path in enumerate(paths[:DISTINCT_FILES]):
        photo = photos[number % len(photos)]
        left, top = random.integers([photo.width - width, photo.height - height]).tolist()
        photo.crop((left, top, left + width, top + height)).save(path, quality=quality)
    (folder / "litdata").mkdir()
    cache = Cache(str(folder / "litdata"), chunk_bytes="64MB")
    with sf.Writer(folder / "streamfmt") as writer:
        for number, path in enumerate(paths):
            cache[number] = sample = {"id": number, "image": path.read_bytes()}
            writer.write(sample)
    cache.done()
    cache.merge()


def _paths(folder: Path, count: int) -> list[Path]:
    return [folder / f"{number % DISTINCT_FILES}.jpg" for number in range(count)]


def ours(folder: Path, count: int) -> Batches:
    decoder = sf.DecodeImage(CROP, crop="random", flip=True)
    dataset = sf.StreamingDataset(folder / "streamfmt", decode={"image": decoder})
    for batch in sf.StreamingDataLoader(dataset, BATCH_SIZE, shuffle=True):
        yield batch["image"], batch["id"]


def with_litdata(folder: Path, count: int, *, backend: str, workers: int) -> Batches:
    import litdata
    from torchvision.io import decode_jpeg
    from torchvision.transforms import v2

    augment = v2.Compose([v2.RandomResizedCrop(CROP), v2.RandomHorizontalFlip()])

    def transform(sample: dict[str, Any]) -> dict[str, Any]:
        data = torch.frombuffer(sample["image"], dtype=torch.uint8)
        return {"id": sample["id"], "image": augment(decode_jpeg(data, mode="RGB"))}

    torch.set_num_threads(1)  # as in a worker: its threads would otherwise each start more
    dataset = litdata.StreamingDataset(str(folder / "litdata"), shuffle=True, transform=transform)
    for batch in litdata.StreamingDataLoader(
        dataset, batch_size=BATCH_SIZE, num_workers=workers, backend=backend
    ):
        yield batch["image"], batch["id"]


def with_dali(folder: Path, count: int, *, threads: int) -> Batches:
    from nvidia.dali import Pipeline, fn, types

    with Pipeline(BATCH_SIZE, threads, device_id=None) as pipeline:
        files = list(map(str, _paths(folder, count)))
        data, ids = fn.readers.file(files=files, labels=list(range(count)), shuffle_after_epoch=True)
        # It decodes only the crop.
        images = fn.decoders.image_random_crop(data, random_area=[0.08, 1], use_fast_idct=True)
        images = fn.resize(images, size=[CROP, CROP])
        images = fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), dtype=types.UINT8)
        pipeline.set_outputs(images, ids)
    for _ in range(count // BATCH_SIZE):
        images, ids = pipeline.run()
        yield images.as_array(), ids.as_array().ravel()


def settings() -> dict[str, dict[str, Callable[[Path, int], Batches]]]:
    """Return each library's settings, by name."""
    counts = (usable_cpus(), usable_cpus() + 1)
    return {
        "streamfmt": {"defaults": ours},
        "litdata": {
            f"{count} {name}": functools.partial(with_litdata, backend=backend, workers=count)
            for backend, name in (("process", "workers"), ("thread", "threads"))
            for count in counts
        },
        "DALI": {f"{count} threads": functools.partial(with_dali, threads=count) for count in counts},
    }


def _epoch(batches: Callable[[Path, int], Batches], folder: Path, count: int) -> tuple[float, float]:
    seen, arrivals, start = [], [], perf_counter()
    for images, ids in batches(folder, count):
        arrivals.append(perf_counter() - start)
        seen.append(np.array(ids.tolist()))
        if tuple(images.shape) != (len(ids), 3, CROP, CROP):
            raise ValueError(f"a batch has the shape {images.shape}")
    check(np.concatenate(seen), np.arange(count), whole=True)
    return count / arrivals[-1], arrivals[0]


# A fork has all the libraries imported.
_in_fork = functools.partial(in_new_process, start="fork")


def compare(folder: Path, count: int, runs: int) -> Iterator[list[str]]:
    """Yield a line of the table for each library, at its best setting."""
    best = {}
    for library, own in settings().items():
        trials = {name: _in_fork(_epoch, batches, folder, count)[0] for name, batches in own.items()}
        tried = ", ".join(f"{name}: {rate:,.0f}" for name, rate in trials.items())
        print(f"{library} tried {tried}", file=sys.stderr)
        name = max(trials, key=trials.__getitem__)
        best[f"{library}, {name}"] = functools.partial(_in_fork, _epoch, own[name], folder, count)
    results = take_turns(best, runs)
    our_rate = statistics.median(rate for rate, _ in results["streamfmt, defaults"])
    for name, epochs in results.items():
        rates, firsts = zip(*epochs)
        rate = statistics.median(rates)
        spread = f"{rate:,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"
        yield [name, spread, f"{statistics.median(firsts):.2f} s", times(our_rate / rate)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=float, default=1, help="the part of the full size")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    if not PHOTOS.is_dir():
        parser.error(f"{PHOTOS} does not exist. Install Debian's package mate-backgrounds.")
    os.environ.update(OFFLINE)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    # No run pays for imports.
    for module in ("litdata", "pyarrow.ipc", "torchvision", "nvidia.dali", "simplejpeg"):
        importlib.import_module(module)
    for name in sf.__all__:
        getattr(sf, name)
    lines = []
    for workload in WORKLOADS:
        count = BATCH_SIZE * max(1, round(workload.batches * args.scale))
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            _in_fork(build, workload, count, folder)
            size = statistics.mean(path.stat().st_size for path in folder.glob("*.jpg"))
            files = f"{count:,} of {workload.width}×{workload.height}, {size / 1000:.0f} kB"
            lines += [[files, *line] for line in compare(folder, count, args.runs)]
    print(table(["Files", "Library", "Images a second", "First batch", "streamfmt's ratio"], lines))


if __name__ == "__main__":
    main()
