"""Small datasets for the loader's tests, and ways to read them on simulated and on real ranks."""

import gc
import importlib
import json
import sys
import tempfile
import time
from pathlib import Path

import psutil

import streamfmt as sf
from tests.support.launch import torchrun


def store(url, samples, storage_options=None, **options):
    """Write these samples, and return their dataset."""
    with sf.Writer(url, storage_options=storage_options, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return sf.StreamingDataset(url, storage_options=storage_options)


def numbers(folder, count, first=0, chunk_size=16):
    """Return a new dataset of `count` integers, which count up from `first`."""
    return store(tempfile.mkdtemp(dir=folder), range(first, first + count), chunk_size=chunk_size)


def lists(batches):
    """Return batches of numbers as lists."""
    return [batch.tolist() for batch in batches]


def flat(batches):
    """Return the numbers of some batches as one list."""
    return [int(number) for batch in batches for number in batch]


def ranks(dataset, world_size, *arguments, **options):
    """Return the loaders of all the ranks of a cluster."""
    return [
        sf.StreamingDataLoader(dataset, *arguments, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def padded(loader):
    """Return a pass as (numbers, padding) pairs."""
    return [(batch.tolist(), loader.padding) for batch in loader]


def real(pairs):
    """Return the numbers of (numbers, padding) pairs that are not repeats."""
    return [number for batch, padding in pairs for number in batch[: len(batch) - padding]]


def wait_until(condition, seconds=60):
    """Wait until `condition()` holds, and fail if it never does."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError(f"Still not so after {seconds} s.")
        gc.collect(0)
        time.sleep(0.01)


def running(pids):
    """Return those of the processes that have not ended."""
    alive = set()
    for pid in pids:
        try:
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                alive.add(pid)
        except psutil.NoSuchProcess:
            continue
    return alive


def on_ranks(function, *arguments, **launch):
    """Call a test module's function on each rank under torchrun, and return the results in rank order.

    The function starts the process group itself. Its arguments arrive as strings; its result goes as JSON.
    """
    with tempfile.TemporaryDirectory() as folder:
        torchrun(__file__, function.__module__, function.__name__, folder, *arguments, **launch)
        paths = sorted(Path(folder).iterdir(), key=lambda path: int(path.name))
        return [json.loads(path.read_text()) for path in paths]


def _run_rank(module, name, folder, *arguments):
    import torch.distributed as dist

    result = getattr(importlib.import_module(module), name)(*arguments)
    Path(folder, str(dist.get_rank())).write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _run_rank(*sys.argv[1:])
