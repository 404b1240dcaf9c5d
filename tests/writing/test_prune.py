"""Pruning: what goes, and above all what stays."""

import threading
import time

import pytest

import streamfmt as sf
from streamfmt import catalog
from streamfmt.errors import AccessError, CorruptDataError, FormatVersionError, NotFoundError
from streamfmt.reading import verify
from streamfmt.storage.store import Store
from streamfmt.writing.optimize import runs
from streamfmt.writing.prune import prune
from tests.support.folders import (
    DAY,
    age,
    files,
    flip,
    numbered,
    prose,
    read,
    reseal,
    store_of,
    write,
    writer_at,
)

WEEK = 7 * DAY
HASH, MARK = "0123456789abcdef" * 2, "0123456789abcdef"
LEFTOVERS = [
    *(f"{folder}/{HASH}" for folder in ("chunks", "dictionaries", "tables")),
    *(f"runs/{HASH}.{end}" for end in ("json", "1.pulse", "a_7.record")),
    *(f"{name}.{MARK}.tmp" for name in ("index.json", "versions/00000009.json", f"chunks/{HASH}")),
]
USERS_FILES = [
    "README.md",
    "notes.tmp",
    f"notes.txt.{MARK}.tmp",
    HASH,
    "chunks/mine.bin",
    f"chunks/{HASH}.bak",
    f"chunks/deeper/{HASH}",
    "runs/events.out.tfevents.1",
    "tables/results.csv",
    "versions/v1.json",
]


def names(entries):
    return sorted(entry.name for entry in entries)


def start_writing(place, samples, mode="append"):
    """Return an open writer that has stored some chunks."""
    before = files(place, "chunks")
    writer = writer_at(place, mode, chunk_size=5)
    for sample in samples:
        writer.write(sample)
    while len(files(place, "chunks")) < len(before) + 2:
        time.sleep(0.01)
    return writer


def test_it_deletes_what_writers_left_and_nothing_else(place):
    write(write(place, prose(3000)), numbered(0, 10), "overwrite")
    store = store_of(place)
    for name in USERS_FILES:
        store.write(name, b"mine")
    kept = files(place)
    for name in LEFTOVERS:
        store.write(name, b"left")
    assert names(prune(store, 0, dry_run=True).deleted) == sorted(LEFTOVERS)
    assert len(files(place)) == len(kept) + len(LEFTOVERS)
    assert names(prune(store, 0).deleted) == sorted(LEFTOVERS)
    assert files(place) == kept
    assert all(store.read(name) == b"mine" for name in USERS_FILES)
    assert read(place, 1) == prose(3000)


def test_it_spares_what_is_young(tmp_path):
    store = store_of(write(tmp_path, [1]))
    store.write(f"chunks/{HASH}", b"old")
    age(tmp_path, days=8)
    store.write(f"tables/{HASH}", b"young")
    pruned = prune(store, WEEK)
    assert (names(pruned.deleted), names(pruned.spared)) == ([f"chunks/{HASH}"], [f"tables/{HASH}"])


def test_a_live_writer_is_not_disturbed(place):
    write(place, numbered(0, 10))
    with start_writing(place, numbered(10, 100)):
        pruned = prune(store_of(place), WEEK, keep_versions=1)
    assert pruned.spared
    assert not pruned.deleted
    assert read(place) == numbered(0, 100)


def test_an_old_leftover_that_a_writer_stores_anew_meanwhile_is_spared(tmp_path):
    write(tmp_path, numbered(0, 10))
    start_writing(tmp_path, numbered(10, 100)).abort()
    age(tmp_path, days=8)

    class Overtaken(Store):
        """A writer of the same samples commits just as the first file is about to go."""

        def call(self, what, operation):
            if what.startswith("look at"):
                with lock:
                    if catalog.open_root(Store(tmp_path)).version == 1:
                        write(tmp_path, numbered(10, 100), "append", chunk_size=5)
            return super().call(what, operation)

    lock = threading.Lock()
    assert not prune(Overtaken(tmp_path), WEEK).deleted
    assert read(tmp_path) == numbered(0, 100)


def test_a_run_that_shows_life_keeps_its_old_files(tmp_path):
    store = store_of(write(tmp_path, [1]))
    store.write(runs.header_path(HASH), runs.pack_fields({"base": 1}))
    age(tmp_path, days=30)
    store.write(runs.heartbeat_path(HASH, 1), runs.pack_heartbeat())
    assert not prune(store, WEEK).deleted
    age(tmp_path, days=8)
    assert len(prune(store, WEEK).deleted) == 2


def test_a_failed_optimize_is_spared_while_young_and_then_leaves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError):
        sf.optimize(lambda n: n // (999 - n), range(1000), tmp_path, num_workers=0, chunk_size=100)
    left = files(tmp_path)
    assert files(tmp_path, "runs")
    assert names(prune(Store(tmp_path), WEEK).spared) == sorted(left)
    age(tmp_path, days=8)
    assert names(prune(Store(tmp_path), WEEK).deleted) == sorted(left)


def test_a_folder_whose_first_writer_died_is_emptied(place):
    start_writing(place, numbered(0, 100), "create").abort()
    assert prune(store_of(place), 0).deleted
    assert files(place) == []


def test_a_strangers_folder_of_hashes_is_refused(tmp_path):
    Store(tmp_path).write(f"chunks/{HASH}", b"another tool's")
    with pytest.raises(NotFoundError, match="Nothing was deleted"):
        prune(Store(tmp_path), 0)
    assert files(tmp_path) == [f"chunks/{HASH}"]


def test_keep_versions_drops_older_ones_and_the_files_that_only_they_need(place):
    write(place, prose(3000))
    write(place, numbered(0, 10), "overwrite")
    write(write(place, numbered(10, 20), "append"), numbered(20, 30), "append")
    store = store_of(place)
    store.write("index.json", store.read("versions/00000001.json"))  # as after a race
    assert prune(store, 0, keep_versions=2, dry_run=True).dropped_versions == [1, 2]
    assert len(read(place, 1)) == 3000
    assert prune(store, 0, keep_versions=2).dropped_versions == [1, 2]
    assert (read(place, 3), read(place)) == (numbered(0, 20), numbered(0, 30))
    with pytest.raises(NotFoundError, match="no version 2"):
        read(place, 2)
    found = verify(store)
    assert (found.faults, sorted(found.sizes)) == ({}, sorted(files(place)))
    assert not files(place, "dictionaries")
    assert catalog.open_root(store_of(write(place, [], "append"))).version == 5


def test_an_old_version_that_was_replaced_only_lately_is_not_dropped(tmp_path):
    age(write(write(tmp_path, [1]), [2], "overwrite"), days=8)
    write(tmp_path, [3], "overwrite")
    pruned = prune(Store(tmp_path), WEEK, keep_versions=1)
    assert (pruned.dropped_versions, pruned.spared_versions) == ([1], [2])
    assert read(tmp_path, 2) == [2]


@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda folder: flip(folder, "index.json"), CorruptDataError),
        (lambda folder: flip(folder, "versions/00000001.json"), CorruptDataError),
        (lambda folder: flip(folder, files(folder, "tables")[0]), CorruptDataError),
        (lambda folder: (folder / files(folder, "tables")[0]).unlink(), NotFoundError),
        (lambda folder: (folder / "versions/00000002.json").unlink(), NotFoundError),
        (lambda folder: add_feature(folder, b"optional"), FormatVersionError),
        (lambda folder: add_feature(folder, b"required"), FormatVersionError),
    ],
)
def test_it_refuses_if_it_cannot_know_what_a_version_needs(tmp_path, spoil, error):
    store = store_of(write(write(tmp_path, [1]), [2], "overwrite"))
    store.write(f"chunks/{HASH}", b"left")
    spoil(tmp_path)
    before = files(tmp_path)
    with pytest.raises(error):
        prune(store, 0)
    assert files(tmp_path) == before


def add_feature(folder, kind):
    reseal(folder, "versions/00000001.json", kind + b'_features": []', kind + b'_features": ["more"]')


def test_a_wrong_path_and_a_web_server_are_errors(tmp_path, http_server):
    with pytest.raises(NotFoundError, match="no dataset"):
        prune(Store(tmp_path / "absent"), 0)
    write(http_server.root, [1])
    with pytest.raises(AccessError, match="cannot be listed"):
        prune(Store(http_server.url), 0)
