"""Bytes that a machine makes once."""

import multiprocessing
import os
import time

import pytest

from streamfmt.cache import Cache, find_made, make_once
from testbed.remote import entries

DATA = bytes(range(256)) * 40


def never():
    raise AssertionError("it was made again")


def make_slowly(folder):
    def make():
        (folder / f"made-{os.getpid()}").touch()
        time.sleep(0.3)
        return DATA

    assert make_once(Cache(folder), "name", make)[:] == DATA


def test_processes_wait_for_the_one_that_makes_it(tmp_path):
    processes = [
        multiprocessing.get_context("fork").Process(target=make_slowly, args=(tmp_path,)) for _ in range(3)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert len(list(tmp_path.glob("made-*"))) == 1
    assert find_made(Cache(tmp_path), "name")[:] == DATA
    assert find_made(Cache(tmp_path), "other") is None


@pytest.mark.parametrize("data", [b"", DATA * 20])
@pytest.mark.parametrize("limit", [0, 100_000])
def test_what_cannot_be_kept_is_still_given(tmp_path, limit, data):
    cache = Cache(tmp_path, limit)
    assert [make_once(cache, "name", lambda: data)[:] for _ in range(2)] == [data, data]
    assert cache.info().bytes <= limit


@pytest.mark.parametrize("file", [0, 1])
@pytest.mark.parametrize("byte", [None, 0, 5, 12])
def test_a_damaged_or_evicted_file_is_made_anew(tmp_path, file, byte):
    cache = Cache(tmp_path)
    make_once(cache, "name", lambda: DATA)
    path = sorted(entries(tmp_path))[file]
    content = bytearray(path.read_bytes())
    path.unlink()
    if byte is not None:
        content[byte] ^= 1
        path.write_bytes(content)
    assert find_made(cache, "name") is None
    assert [make_once(cache, "name", lambda: DATA)[:] for _ in range(2)] == [DATA, DATA]
    assert make_once(cache, "name", never)[:] == DATA


def test_a_failure_to_make_it_leaves_nothing_behind(tmp_path):
    with pytest.raises(AssertionError):
        make_once(Cache(tmp_path), "name", never)
    assert entries(tmp_path) == []
