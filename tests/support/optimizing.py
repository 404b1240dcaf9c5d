"""What the tests of `optimize` share. Workers import this module, so it loads nothing heavy."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import streamfmt as sf
from streamfmt import catalog
from streamfmt.storage.store import Store

ROOT = Path(__file__).parents[2]


def square(n):
    return {"n": n, "square": n * n}


def uneven(n):
    """Yield no, one or several samples, with a text that is worth a dictionary."""
    for k in range(n % 4):
        yield {"n": n, "k": k, "text": f"sample {k} of input {n} has {n * n} words. " * (4 + n % 5)}


def run(fn, inputs, place, num_workers=0, **options):
    """Call optimize quietly, on a path or a `Place`."""
    store = store_of(place)
    options = {"progress": False, "storage_options": store.storage_options or None, **options}
    return sf.optimize(fn, inputs, store.url, num_workers, **options)


def store_of(place):
    return Store(place.url, place.options) if hasattr(place, "url") else Store(place)


def read(place):
    store = store_of(place)
    return list(sf.StreamingDataset(store.url, storage_options=store.storage_options or None))


def contents_of(place):
    store = store_of(place)
    return catalog.read_contents(store, catalog.open_root(store))


def chunk_rows(place):
    contents = contents_of(place)
    starts = contents.chunk_starts
    return [int(contents.blocks["rows"][a:b].sum()) for a, b in itertools.pairwise(starts)]


def layout(place):
    """Return all that must not depend on how a run went."""
    contents = contents_of(place)
    return contents.fingerprint, contents.blocks["rows"].tolist(), chunk_rows(place)


def journal_files(place):
    return [entry.name for entry in store_of(place).list("runs")]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("The condition never came true.")
        time.sleep(0.02)
    return result


class Calls:
    """Notes, across processes, which process ran which input."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def note(self, n):
        with self.path.open("a") as file:
            file.write(f"{n} {os.getpid()}\n")

    @property
    def inputs(self):
        return list(map(int, self.path.read_text().split()[0::2]))

    @property
    def processes(self):
        return set(map(int, self.path.read_text().split()[1::2]))


@contextlib.contextmanager
def script(code, place, **options):
    """Run code in a new interpreter, which has this module's names, and `place` as `url` and `options`."""
    store = store_of(place)
    head = (
        "import json, sys; from tests.support.optimizing import *; url, options = json.loads(sys.argv[1])\n"
        "options = {'storage_options': options or None, 'progress': False}\n"
    )
    command = [sys.executable, "-c", head + code, json.dumps([store.url, store.storage_options])]
    with subprocess.Popen(command, cwd=ROOT, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()
