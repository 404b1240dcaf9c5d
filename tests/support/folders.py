"""Datasets to run the tools on: writing and reading them, their files, and the command."""

import os
import random
import time
from dataclasses import replace
from pathlib import Path

from click.testing import CliRunner

import streamfmt as sf
from cli.main import main
from streamfmt.datasets.mixture import Mixture
from streamfmt.datasets.pipeline.scanning import scan
from streamfmt.datasets.view import View
from streamfmt.format.index import seal
from streamfmt.reading import StoredTable
from streamfmt.storage.store import Store
from testbed.servers import Place

DAY = 86400

_FOLDERS = ("", "chunks", "dictionaries", "runs", "tables", "versions")
_WORDS = [f"{stem}{number}" for stem in ("stream", "format", "block") for number in range(40)]


def store_of(place):
    """Return the store of a Place, a path or a URL."""
    return Store(place.url, place.options) if isinstance(place, Place) else Store(place)


def beside(place, name):
    """Return another Place on the same storage."""
    return Place(f"{place.url}-{name}", place.options)


def numbered(start, stop):
    return [{"id": n, "text": f"sample {n}"} for n in range(start, stop)]


def prose(count, seed=0):
    """Return samples whose text is worth a dictionary."""
    generator = random.Random(seed)
    return [{"id": n, "text": " ".join(generator.choices(_WORDS, k=30))} for n in range(count)]


def writer_at(place, mode="create", **options):
    store = store_of(place)
    return sf.Writer(store.url, mode, storage_options=store.storage_options, **options)


def write(place, samples, mode="create", **options):
    """Write a version, and return `place`."""
    with writer_at(place, mode, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return place


def read(place, version=None):
    """Return the samples, with image files left encoded."""
    view = replace(View.of(StoredTable(store_of(place), version)), open_images=False)
    return list(scan(Mixture([view])))


def files(place, folder=None):
    """Return the names of a dataset's files, or of those in one of its folders."""
    store = store_of(place)
    return [entry.name for listed in ([folder] if folder else _FOLDERS) for entry in store.list(listed)]


def flip(place, name, position=None):
    """Change one bit of a file, by default in its middle."""
    store = store_of(place)
    data = bytearray(store.read(name))
    data[len(data) // 2 if position is None else position] ^= 1
    store.write(name, data)


def reseal(place, name, old, new):
    """Change a root's text, and keep its checksum right."""
    store = store_of(place)
    rest = store.read(name).partition(b"\n")[2]
    assert old in rest
    store.write(name, seal(rest.replace(old, new)))


def age(folder, days):
    """Make every file under a local folder that old."""
    then = time.time() - days * DAY
    for path in Path(folder).rglob("*"):
        os.utime(path, (then, then))


def run(*arguments, status=0):
    """Run the command in this process. A Place stands for its URL and options."""
    words = [str(word.url if isinstance(word, Place) else word) for word in arguments]
    for place in arguments:
        for key, value in ((isinstance(place, Place) and place.options) or {}).items():
            words += ["--storage-option", f"{key}={value}"]
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result
