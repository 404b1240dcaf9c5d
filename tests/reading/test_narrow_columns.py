"""Readers that cannot each keep a table's decoded columns share them through the cache."""

import multiprocessing

import numpy as np
import pytest

import streamfmt as sf
from streamfmt.reading import narrow

ROWS, BLOCKS = 80_000, 8


@pytest.fixture
def table(place):
    with sf.Writer(place.url, storage_options=place.options, block_bytes=ROWS // BLOCKS * 32) as writer:
        ids = np.arange(ROWS)
        writer.write_batch({"id": ids, "a": ids % 7, "b": ids % 11, "c": [f"{n:08}" for n in ids % 13]})
    return place


@pytest.fixture
def decodings(monkeypatch):
    """Leaves readers no memory for decoded columns, and counts the decodings of all processes."""
    count, decode = multiprocessing.Value("i", 0), narrow._decompress

    def counted(*arguments):
        with count.get_lock():
            count.value += 1
        return decode(*arguments)

    monkeypatch.setattr(narrow, "_decompress", counted)
    monkeypatch.setattr(narrow, "DECODED_BYTES", 0)
    return count


def check_epoch(table, workers=3, **options):
    dataset = sf.StreamingDataset(table.url, storage_options=table.options, **options)
    loader = sf.StreamingDataLoader(dataset, 500, True, num_workers=workers, multiprocessing_context="fork")
    batches = list(loader)
    ids, a, b, c = (np.concatenate([batch[key] for batch in batches]) for key in ("id", "a", "b", "c"))
    assert np.array_equal(np.sort(ids), np.arange(ROWS))
    assert np.array_equal([a, b, c.astype(int)], [ids % 7, ids % 11, ids % 13])
    return loader.stats()["bytes_downloaded"]


def decoded_files(cache):
    return [path for path in cache.glob("streamfmt-blocks-*/*") if path.stat().st_size == ROWS // BLOCKS * 32]


def test_the_workers_of_a_machine_decode_each_block_once(table, decodings, fresh_cache):
    check_epoch(table)
    assert decodings.value == len(decoded_files(fresh_cache)) == BLOCKS


def test_a_table_that_fits_in_memory_leaves_nothing_decoded_in_the_cache(table, fresh_cache):
    check_epoch(table)
    assert not decoded_files(fresh_cache)


def test_damaged_decoded_columns_are_decoded_again(table, decodings, fresh_cache):
    check_epoch(table)
    for path in decoded_files(fresh_cache):
        path.write_bytes(b"\xff" + path.read_bytes()[1:-1] + b"\xff")
    check_epoch(table)
    assert decodings.value >= 2 * BLOCKS


def test_a_cache_with_no_spare_room_keeps_only_the_blocks(table, decodings, fresh_cache):
    check_epoch(table, max_cache_size=600_000)
    assert decodings.value > BLOCKS
    assert not decoded_files(fresh_cache)


@pytest.mark.filterwarnings("error::streamfmt.errors.StreamfmtWarning")
@pytest.mark.parametrize("limit", ["1MB", "2MB", "3MB"])
def test_decoded_columns_do_not_crowd_out_blocks_that_fit(table, decodings, limit):
    check_epoch(table, max_cache_size=limit)
    assert check_epoch(table, max_cache_size=limit) == 0


@pytest.mark.filterwarnings("ignore::streamfmt.errors.StreamfmtWarning")
def test_a_cache_that_cannot_be_written_changes_no_result(table, decodings, tmp_path):
    (tmp_path / "file").touch()
    check_epoch(table, cache_dir=tmp_path / "file" / "cache")
    assert decodings.value > BLOCKS
