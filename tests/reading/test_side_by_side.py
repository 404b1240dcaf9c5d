"""Requests go out together, each store has its own share of them, and those that nobody wants end."""

import multiprocessing
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import streamfmt as sf
from streamfmt.cache import Cache
from streamfmt.errors import NotFoundError
from testbed.proxy import Fault, Proxy
from testbed.remote import Remote, caught_warnings
from testbed.servers import Place
from tests.support.loading import wait_until


def chunk_requests(proxy):
    return [request for request in proxy.log if "/chunks/" in request.path]


def meet(count, selects):
    """Return a `proxy.fault` that holds the selected requests until that many are there together."""
    barrier = threading.Barrier(count, timeout=20)
    return lambda request: selects(request) and barrier.wait() and None


@pytest.mark.parametrize("columns", [None, [f"c{number}" for number in range(0, 40, 2)]])
def test_a_row_of_many_narrow_columns_takes_the_header_and_one_range(s3, proxy, columns):
    table = {f"c{number}": np.arange(500) * number for number in range(40)}
    with sf.Writer(s3.url, storage_options=s3.options) as writer:
        writer.write_batch(table)
    dataset = sf.StreamingDataset(s3.url, columns, storage_options=proxy.options, max_cache_size=0)
    assert dataset[7] == {key: table[key][7] for key in columns or table}
    assert len(chunk_requests(proxy)) == 2


def test_many_rows_of_one_block_take_the_header_and_one_range(s3, proxy):
    remote = Remote.write(s3, 100, 5000, 100)
    rows = list(range(2, 100, 4))
    assert remote.checked(remote.open(proxy, max_cache_size=0).__getitems__(rows)) == rows
    assert len(chunk_requests(proxy)) == 2


def test_the_headers_of_a_read_are_sent_together_and_then_its_ranges(s3, proxy):
    remote = Remote.write(s3, 100)
    dataset, rows = remote.open(proxy, max_cache_size=0), [5, 25, 45, 65, 85]
    proxy.fault = meet(5, lambda request: True)
    assert remote.checked(dataset.__getitems__(rows)) == rows
    assert len(chunk_requests(proxy)) == 15  # for each block: the header, the ids and the value


def test_a_store_that_hangs_does_not_hold_up_another(s3_server, proxy):
    hanging, healthy = (Remote.write(s3_server.place(), 200, 100, 2, first) for first in (0, 200))
    dataset = hanging.open(proxy, retry_seconds=3600)
    recovered = threading.Event()
    proxy.fault = lambda request: recovered.wait(100) and None
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(dataset.__getitems__, range(200))
        try:
            wait_until(lambda: len(chunk_requests(proxy)) >= 32)
            healthy.assert_epoch(sf.StreamingDataLoader(healthy.open(s3_server), 16, shuffle=True))
            assert not stuck.done()
        finally:
            recovered.set()
    assert hanging.checked(stuck.result()) == list(hanging.ids)


def read_as_rank(remote, options, rank, results):
    loader = sf.StreamingDataLoader(
        remote.open(Place(remote.url, options)),
        8,
        True,
        rank=rank,
        world_size=4,
        ranks_per_node=4,
        num_workers=3,
    )
    with caught_warnings() as warned:
        ids = remote.read(loader)
    results.put((ids, warned))


def test_many_ranks_and_workers_on_one_cache_download_the_data_once(s3, proxy):
    remote, context = Remote.write(s3, 1920, 10_000, 30), multiprocessing.get_context("fork")
    results = context.Queue()
    ranks = [
        context.Process(target=read_as_rank, args=(remote, proxy.options, rank, results)) for rank in range(4)
    ]
    for rank in ranks:
        rank.start()
    ids, warned = zip(*[results.get(timeout=200) for _ in ranks])
    for rank in ranks:
        rank.join()
    assert sorted(number for own in ids for number in own) == list(remote.ids)
    assert not any(warned)
    assert proxy.bytes_served < 1.05 * remote.size


def read_through_a_full_moment(remote, options):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    dataset, usual = remote.open(Place(remote.url, options)), resource.getrlimit(resource.RLIMIT_FSIZE)
    loader = sf.StreamingDataLoader(dataset, 16, shuffle=True, shuffle_blocks=4)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]))
    with caught_warnings() as warned:
        remote.assert_epoch(loader)
    assert len(warned) == 1
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    remote.assert_epoch(loader)
    downloaded = loader.stats()["bytes_downloaded"]
    remote.assert_epoch(loader)
    assert loader.stats()["bytes_downloaded"] == downloaded
    assert Cache().info().files == 20


def test_caching_resumes_once_a_full_disk_has_room_again(s3):
    context = multiprocessing.get_context("fork")
    process = context.Process(target=read_through_a_full_moment, args=(Remote.write(s3, 400), s3.options))
    process.start()
    process.join()
    assert process.exitcode == 0


def test_datasets_open_side_by_side_each_in_two_round_trips(s3_server, proxy):
    urls = [Remote.write(s3_server.place(), 2).url for _ in range(8)]
    rounds = [
        meet(8, lambda request: "index.json" in request.path),
        meet(16, lambda request: "index.json" not in request.path),
    ]
    proxy.fault = lambda request: rounds[0](request) or rounds[1](request)
    with ThreadPoolExecutor(8) as pool:
        sources = list(pool.map(lambda url: sf.StreamingDataset(url, storage_options=proxy.options), urls))
    assert (len(sf.CombinedStreamingDataset(sources)), proxy.requests) == (16, 24)


def test_when_one_source_fails_in_random_access_the_others_downloads_end(s3_server, proxy, http_server):
    slow = Remote.write(s3_server.place(), 200, 100, 2).open(proxy, retry_seconds=3600)
    Remote.write(Place(str(http_server.root / "set")), 10)
    with Proxy(http_server.url) as web:
        failing = sf.StreamingDataset(f"{web.endpoint}/set")
        for chunk in (http_server.root / "set" / "chunks").iterdir():
            chunk.unlink()
        proxy.fault = lambda request: Fault.STALL
        web.fault = lambda request: wait_until(lambda: chunk_requests(proxy)) and None
        with pytest.raises(NotFoundError):
            sf.CombinedStreamingDataset([slow, failing]).__getitems__([*((0, n) for n in range(200)), (1, 0)])
    wait_until(lambda: not any(thread.name == "streamfmt-download" for thread in threading.enumerate()))
    assert len(chunk_requests(proxy)) <= 32


def test_the_next_blocks_are_downloaded_before_any_row_needs_them(s3, proxy):
    remote = Remote.write(s3, 2400, 100, 200)
    batches = iter(sf.StreamingDataLoader(remote.open(proxy), 4, shuffle=True, shuffle_blocks=4))
    next(batches)
    wait_until(lambda: len(chunk_requests(proxy)) >= 8)
    assert len({request.path for request in chunk_requests(proxy)}) == 8


@pytest.fixture(scope="module")
def photos(s3_server):
    return Remote.write(s3_server.place(), 64 * 32, 32_000, 32)


@pytest.mark.parametrize("mixed", [False, True])
def test_on_a_slow_link_the_first_batches_come_by_range_and_their_blocks_after_them(photos, proxy, mixed):
    remote, dataset = photos, photos.open(proxy)
    if mixed:
        dataset = sf.CombinedStreamingDataset([dataset[:1024], dataset[1024:]])
    loader = sf.StreamingDataLoader(dataset, 24, shuffle=True, shuffle_blocks=64)
    link = threading.Event()

    def hold_whole_blocks(request):
        first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
        if last - first > remote.block_bytes:
            link.wait(100)

    proxy.fault = hold_whole_blocks
    batches = iter(loader)
    ids = remote.read([next(batches)])
    assert proxy.bytes_served < 0.1 * remote.size
    link.set()
    assert sorted(ids + remote.read(batches)) == list(remote.ids)
    assert proxy.bytes_served < 1.25 * remote.size
