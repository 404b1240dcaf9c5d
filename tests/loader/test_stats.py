"""What `stats` counts."""

import itertools
import json
import time

import numpy as np
import pytest

import streamfmt as sf
from testbed.proxy import first
from tests.support.loading import numbers, ranks, store

SECONDS = ["wait_seconds", "download_seconds", "decode_seconds", "transform_seconds"]
COUNTS = ["batches", "samples", "skipped", "bytes_downloaded", "cache_hits", "cache_misses", "retries"]


def test_a_new_loader_has_counted_nothing(tmp_path):
    stats = sf.StreamingDataLoader(numbers(tmp_path, 4)).stats()
    assert stats == {**dict.fromkeys(SECONDS + COUNTS, 0), "samples_per_source": {0: 0}}


@pytest.mark.parametrize("workers", [0, 2])
def test_only_delivered_samples_are_counted_and_no_repeats(tmp_path, workers):
    mixture = sf.CombinedStreamingDataset({"a": numbers(tmp_path, 30), "b": numbers(tmp_path, 11)})
    loaders = ranks(mixture, 2, 4, pad_last=True, num_workers=workers, persistent_workers=True)
    for loader in loaders:
        list(loader)
    stats = [json.loads(json.dumps(loader.stats())) for loader in loaders]
    assert [(one["batches"], one["samples"]) for one in stats] == [(6, 21), (6, 20)]
    assert [sum(one["samples_per_source"][name] for one in stats) for name in "ab"] == [30, 11]
    list(itertools.islice(loaders[0], 2))
    assert loaders[0].stats()["samples"] == 29


@pytest.mark.parametrize("workers", [0, 2])
def test_the_time_in_transforms_is_summed_over_the_workers(tmp_path, workers):
    dataset = numbers(tmp_path, 20).map(lambda number: time.sleep(0.005) or number)
    loader = sf.StreamingDataLoader(dataset, 2, num_workers=workers)
    list(loader)
    stats = loader.stats()
    assert stats["transform_seconds"] >= 20 * 0.005
    assert stats["wait_seconds"] > 0
    assert stats["decode_seconds"] > 0
    assert stats["download_seconds"] == stats["bytes_downloaded"] == 0


@pytest.mark.parametrize("workers", [0, 2])
def test_downloads_retries_and_cache_hits_agree_with_the_store(s3, proxy, workers):
    samples = (np.random.default_rng(number).bytes(5000) for number in range(80))
    store(s3.url, samples, s3.options, chunk_size=10, compression=None)

    def read():
        loader = sf.StreamingDataLoader(
            sf.StreamingDataset(s3.url, storage_options=proxy.options), 4, shuffle=True, num_workers=workers
        )
        served, proxy.fault = proxy.bytes_served, first(2, "503")
        list(loader)
        proxy.fault = lambda request: None
        return loader.stats(), proxy.bytes_served - served

    cold, served = read()
    assert 80 * 5000 <= cold["bytes_downloaded"] <= served < cold["bytes_downloaded"] + 1000
    assert cold["cache_misses"] == 8
    assert cold["download_seconds"] > 0
    assert cold["retries"] == 2
    warm, served = read()
    assert warm["bytes_downloaded"] == served == warm["cache_misses"] == warm["retries"] == 0
    assert warm["cache_hits"] >= 8
