"""What the cache gives to workers and jobs that share it, and what it leaves alone."""

import multiprocessing
import os

import pytest

import streamfmt as sf
from testbed.disk import watch_disk
from testbed.proxy import Fault
from testbed.remote import Remote, entries
from testbed.servers import Place
from tests.support.loading import wait_until


@pytest.fixture(scope="module")
def remote(s3_server):
    return Remote.write(s3_server.place(), 800)


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_block_is_downloaded_once_for_all_workers(remote, proxy, shuffle):
    loader = sf.StreamingDataLoader(remote.open(proxy), 4, shuffle, shuffle_blocks=8, num_workers=3)
    proxy.reset()
    remote.assert_epoch(loader)
    remote.assert_epoch(loader)
    assert proxy.requests == len({request.path for request in proxy.log}) == 40
    assert loader.stats()["bytes_downloaded"] == proxy.bytes_served


def run_job(remote, server, seed, limit):
    dataset = remote.open(Place(remote.url, server), max_cache_size=limit)
    remote.assert_epoch(sf.StreamingDataLoader(dataset, 8, True, seed=seed, shuffle_blocks=4))


def test_jobs_share_a_small_cache_and_one_is_killed_in_mid_download(remote, s3_server, proxy, fresh_cache):
    limit, context = 12 * remote.block_bytes, multiprocessing.get_context("fork")

    def start(options, seed):
        job = context.Process(target=run_job, args=(remote, options, seed, limit), daemon=True)
        job.start()
        return job

    with watch_disk(fresh_cache / f"streamfmt-blocks-{os.geteuid()}") as sizes:
        proxy.fault = lambda request: Fault.STALL_BODY if request.number > 12 else None
        victim = start(proxy.options, 1)
        wait_until(lambda: any(request.fault for request in proxy.log))
        other = start(s3_server.options, 2)
        victim.kill()
        victim.join()
        jobs = [other, start(s3_server.options, 1)]
        for job in jobs:
            job.join()
    assert [job.exitcode for job in jobs] == [0, 0]
    assert limit / 2 < max(sizes) <= limit


def test_a_dataset_that_is_overwritten_with_as_many_bytes_is_read_anew(s3):
    old = Remote.write(s3, 60, first=1000, compression=None)
    assert old.checked(old.open(s3)) == list(old.ids)
    new = Remote.write(s3, 60, first=2000, compression=None, mode="overwrite")
    assert new.checked(new.open(s3)) == list(new.ids)


def test_a_local_source_and_the_users_own_files_are_not_touched(remote, s3_server, tmp_path):
    def users_files():
        paths = [
            path for path in tmp_path.rglob("*") if "streamfmt-blocks" not in str(path) and path.is_file()
        ]
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}

    local = Remote.write(Place(str(tmp_path / "local")), 200, first=800)
    (tmp_path / "0123abcd").write_bytes(bytes(1_000_000))
    before = users_files()
    options = {"cache_dir": tmp_path, "max_cache_size": 15 * remote.block_bytes}
    mixture = sf.CombinedStreamingDataset(
        [remote.open(s3_server, **options), sf.StreamingDataset(local.url, **options)]
    )
    assert sorted(remote.read(sf.StreamingDataLoader(mixture, 8, True, shuffle_blocks=4))) == list(
        range(1000)
    )
    assert users_files() == before
    cached = {path.name.split("-")[0] for path in tmp_path.glob("streamfmt-blocks-*/*-*")}
    assert cached and not cached & set(os.listdir(tmp_path / "local" / "chunks"))


def text(number):
    return " ".join(f"word{(number * place) % 211} and so on" for place in range(40))


def batches_of(dataset, **options):
    return [value for batch in sf.StreamingDataLoader(dataset, **options) for value in batch["text"]]


READS = {
    "blocks": ({}, lambda dataset: batches_of(dataset, shuffle=True, num_workers=2)),
    "blocks in a tight cache": (
        {"max_cache_size": "1MB"},
        lambda dataset: batches_of(dataset[:1200], shuffle=True),
    ),
    "segments": ({"columns": ["text"]}, batches_of),
    "ranges": ({"max_cache_size": "1MB"}, lambda dataset: [dataset[index] for index in range(0, 3000, 401)]),
    "many tiny ranges": ({}, lambda dataset: batches_of(dataset, batch_size=1, rank=1, world_size=2)),
}


@pytest.fixture(scope="module")
def texts(s3_server):
    """A dataset with a dictionary."""
    place = s3_server.place()
    with sf.Writer(place.url, storage_options=place.options, block_bytes="512KiB") as writer:
        for number in range(3000):
            writer.write({"text": text(number), "noise": os.urandom(600)})
    return place.url


@pytest.mark.filterwarnings("ignore:The cache in")
@pytest.mark.parametrize("spot", [0.0, 0.5], ids=["start", "middle"])
@pytest.mark.parametrize("kind", READS)
def test_whatever_is_damaged_in_the_cache_is_fetched_again(texts, s3_server, fresh_cache, kind, spot):
    options, read = READS[kind]

    def read_anew():
        return read(sf.StreamingDataset(texts, storage_options=s3_server.options, **options))

    expected = read_anew()
    assert [path for path in entries(fresh_cache) if "-" not in path.name], "no dictionary is cached"
    for path in entries(fresh_cache):
        with open(path, "r+b") as file:
            start = int(spot * path.stat().st_size)
            file.seek(start)
            file.write(os.urandom(min(5000, path.stat().st_size - start)))
    assert read_anew() == expected
