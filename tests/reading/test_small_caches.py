"""Reading through a cache that is tight, too small, or cannot be written."""

import contextlib
import multiprocessing
import os
import resource
import shutil
import signal
import tracemalloc
import warnings

import numpy as np
import pytest
import torch

import streamfmt as sf
from streamfmt.cache import cache
from streamfmt.datasets.pipeline import job, prefetch
from streamfmt.reading import remote as remote_source
from testbed.disk import watch_disk
from testbed.remote import Remote, caught_warnings
from testbed.servers import Place

LANES = 16
SHUFFLED = {"shuffle": True, "shuffle_blocks": LANES}


@pytest.fixture(scope="module")
def remote(s3_server):
    """Each lane has 5 equal blocks, so that all lanes move on at the same time."""
    return Remote.write(s3_server.place(), 5 * LANES * 32, 4000, 32)


def folder_in(cache_dir):
    return cache_dir / f"streamfmt-blocks-{os.geteuid()}"


def limit_memory(monkeypatch, size, span_bytes):
    """Scale a process's budgets down to these datasets."""
    monkeypatch.setattr(remote_source, "MEMORY_BYTES", size)
    monkeypatch.setattr(job, "MEMORY_BYTES", size)
    monkeypatch.setattr(prefetch, "BUDGET_BYTES", 4 * span_bytes)


@pytest.mark.parametrize(("workers", "batch_size"), [(0, 4), (0, 24), (3, 4)])
def test_read_ahead_does_not_overflow_a_cache_that_holds_the_open_blocks(
    remote, proxy, fresh_cache, monkeypatch, workers, batch_size
):
    monkeypatch.setattr(cache, "ROOM_TIMEOUT", 60)  # a loaded machine may hold a worker up
    limit = int(1.3 * LANES * remote.block_bytes)
    dataset = remote.open(proxy, max_cache_size=limit)
    loader = sf.StreamingDataLoader(
        dataset, batch_size, num_workers=workers, persistent_workers=True, **SHUFFLED
    )
    with caught_warnings() as warned, watch_disk(folder_in(fresh_cache)) as sizes, contextlib.closing(loader):
        remote.assert_epoch(loader)
        remote.assert_epoch(loader)
    assert warned == []
    assert limit / 2 < max(sizes) <= limit
    # Persistent workers have begun on the third epoch.
    assert proxy.bytes_served < (2.25 if workers else 2.02) * remote.size


def test_a_sparse_view_reads_ahead_by_its_blocks_and_not_by_its_rows(remote, proxy):
    view = remote.open(proxy, max_cache_size=12 * remote.block_bytes)[::16]
    with caught_warnings() as warned:
        ids = remote.read(sf.StreamingDataLoader(view, 2, shuffle=True, shuffle_blocks=2))
    assert sorted(ids) == list(remote.ids[::16])
    assert warned == []


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("blocks", [0, 0.5, LANES / 2])
def test_a_cache_below_the_open_blocks_warns_once_and_each_reader_downloads_once(
    remote, proxy, blocks, workers
):
    dataset = remote.open(proxy, max_cache_size=int(blocks * remote.block_bytes))
    with caught_warnings() as warned:
        remote.assert_epoch(sf.StreamingDataLoader(dataset, 16, num_workers=workers, **SHUFFLED))
    assert len(warned) == bool(blocks)  # a limit of 0 asks for no cache
    assert all("max_cache_size" in message and "shuffle_blocks" in message for message in warned)
    assert proxy.bytes_served < 1.05 * max(1, workers) * remote.size


def fill_the_disk(_):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


@pytest.mark.parametrize("disk", ["full", "unwritable"])
def test_a_cache_that_cannot_be_written_warns_once(remote, proxy, tmp_path, disk):
    (tmp_path / "file").touch()  # unlike a read-only folder, it stops the superuser too
    dataset = remote.open(proxy, cache_dir=tmp_path / ("cache" if disk == "full" else "file"))
    init = fill_the_disk if disk == "full" else None
    with caught_warnings() as warned:
        remote.assert_epoch(
            sf.StreamingDataLoader(dataset, 16, num_workers=2, worker_init_fn=init, **SHUFFLED)
        )
    assert len(warned) == 1 and "cannot be written" in warned[0]
    assert proxy.bytes_served < 2.1 * remote.size


def test_of_a_stock_loaders_workers_only_one_warns(remote, proxy, tmp_path):
    def count_warnings(_):
        return len(caught)

    (tmp_path / "file").touch()
    dataset = remote.open(proxy, cache_dir=tmp_path / "file")[:32]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", sf.StreamfmtWarning)
        options = {"num_workers": 2, "collate_fn": count_warnings, "multiprocessing_context": "fork"}
        assert list(torch.utils.data.DataLoader(dataset, 8, **options)) == [1, 0, 1, 0]


def test_a_cache_that_is_deleted_in_mid_epoch_is_made_again(remote, proxy, fresh_cache):
    dataset = remote.open(proxy, max_cache_size=remote.size // 2)
    ids = []
    with caught_warnings() as warned:
        for step, batch in enumerate(
            sf.StreamingDataLoader(dataset, 32, True, shuffle_blocks=4, num_workers=2)
        ):
            ids += remote.read([batch])
            if step in (10, 30):
                shutil.rmtree(fresh_cache, ignore_errors=True)
    assert sorted(ids) == list(remote.ids)
    assert len(warned) <= 1
    assert len(os.listdir(folder_in(fresh_cache))) > 10


def test_blocks_that_fit_nowhere_take_bounded_memory_and_downloads(http_server, monkeypatch):
    limit_memory(monkeypatch, 1_000_000, 1_000_000)
    wide = Remote.write(Place(str(http_server.root / "set")), 3200, 8000, 100)  # 32 blocks, all open
    loader = sf.StreamingDataLoader(sf.StreamingDataset(f"{http_server.url}/set", max_cache_size=0), 16, True)
    tracemalloc.start()
    try:
        wide.assert_epoch(loader)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < wide.size / 2
    assert 1.5 * wide.size < loader.stats()["bytes_downloaded"] < 8 * wide.size


def test_narrow_columns_are_downloaded_once_even_if_they_fit_nowhere(s3, proxy, monkeypatch):
    limit_memory(monkeypatch, 0, 20_000)
    values = np.random.default_rng(0).permutation(40_000)
    with sf.Writer(s3.url, storage_options=s3.options, block_bytes=16_000, compression=None) as writer:
        writer.write_batch({"value": values})
    dataset = sf.StreamingDataset(s3.url, max_cache_size=0, storage_options=proxy.options)
    read = torch.cat(
        [batch["value"] for batch in sf.StreamingDataLoader(dataset, 250, True, shuffle_blocks=4)]
    )
    assert sorted(read.tolist()) == list(range(40_000))
    assert proxy.bytes_served < 1.2 * values.nbytes


@pytest.mark.parametrize(
    ("cache_blocks", "memory", "most"), [(12, 1 << 30, 1.3), (0, 1 << 30, 1.3), (0, 0, 5)], ids=str
)
def test_a_packed_dataset_has_no_cliff(s3, proxy, monkeypatch, cache_blocks, memory, most):
    limit_memory(monkeypatch, memory, 2_000_000)
    tokens = np.random.default_rng(0).permutation(1_000_000).astype(np.uint32)
    with sf.Writer(s3.url, storage_options=s3.options, block_bytes=100_000, compression=None) as writer:
        for document in np.array_split(tokens, 2999):
            writer.write({"tokens": document})
    dataset = sf.StreamingDataset(
        s3.url, max_cache_size=cache_blocks * 110_000, storage_options=proxy.options
    )
    batches = sf.StreamingDataLoader(dataset.pack(500), 8, shuffle=True, shuffle_blocks=8)
    read = torch.cat([batch["tokens"] for batch in batches]).numpy()
    assert sorted(read.tolist()) == sorted(tokens.reshape(-1, 500).tolist())
    assert proxy.bytes_served < most * tokens.nbytes


def read_with_few_descriptors(url):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    loader = sf.StreamingDataLoader(sf.StreamingDataset(url), 100, shuffle=True, shuffle_blocks=1024)
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(10_000))


def test_thousands_of_open_chunks_need_few_descriptors(http_server, tiny_chunks):
    shutil.copytree(tiny_chunks, http_server.root / "set", copy_function=os.link)
    # Not a fork, which would begin with this process's descriptors.
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=read_with_few_descriptors, args=(f"{http_server.url}/set",))
    process.start()
    process.join()
    assert process.exitcode == 0
