"""Real processes and threads that share a cache, and are stopped, killed and forked."""

import collections
import fcntl
import multiprocessing
import os
import random
import resource
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from streamfmt.cache import Cache, Use
from streamfmt.cache import cache as cache_module
from streamfmt.cache import space as space_module
from testbed.disk import disk_used, watch_disk
from tests.support.caches import content, entry, fetch, kept
from tests.support.loading import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

forking = multiprocessing.get_context("fork")


@pytest.fixture
def start():
    """Start functions in processes of their own, which end with the test."""
    processes = []

    def start(function, *arguments):
        processes.append(forking.Process(target=function, args=arguments))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.join()


def finish(*processes):
    for process in processes:
        process.join()
        assert process.exitcode == 0


def start_stuck_download(start, cache, wanted):
    downloading = forking.Event()
    process = start(fetch, cache, wanted, None, lambda _: (downloading.set(), signal.pause()))
    downloading.wait()
    return process


def read_at_random(cache, job, calls):
    rng = random.Random(job)
    for now in range(calls):
        pins = [
            fetch(cache, entry(n), Use(job, now, now + n)) for n in rng.sample(range(150), rng.randint(1, 6))
        ]
        del pins


def test_each_entry_is_downloaded_once_for_all_processes_and_threads(tmp_path, start):
    cache, log = Cache(tmp_path, "10MB"), tmp_path / "downloads"
    ready = forking.Barrier(4)

    def record(wanted):
        with open(log, "a") as file:
            file.write(f"{wanted.key}\n")
        time.sleep(0.005)

    def read(seed):
        for n in random.Random(seed).sample(range(200), 200):
            assert fetch(cache, entry(n), before_download=record)

    def work(worker):
        ready.wait()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(read, range(4 * worker, 4 * worker + 4)))

    finish(*[start(work, worker) for worker in range(4)])
    assert collections.Counter(log.read_text().split()) == {entry(n).key: 1 for n in range(200)}


def test_a_waiter_takes_over_from_a_killed_downloader(tmp_path, start):
    cache, alive = Cache(tmp_path, 100_000), []
    victim = start_stuck_download(start, cache, entry(1))
    killed = threading.Event()
    threading.Timer(0.2, lambda: (killed.set(), victim.kill())).start()
    assert fetch(cache, entry(1), before_download=lambda _: alive.append(not killed.is_set()))
    assert alive == [False]


def test_a_waiter_sleeps_in_the_lock_and_does_not_poll_it(tmp_path, start, monkeypatch):
    cache, calls, flock = Cache(tmp_path, 100_000), [], fcntl.flock
    victim = start_stuck_download(start, cache, entry(1))
    monkeypatch.setattr(fcntl, "flock", lambda *given: calls.append(given) or flock(*given))
    threading.Timer(1, victim.kill).start()
    assert fetch(cache, entry(1))
    assert len(calls) < 10


def test_a_killed_downloaders_space_comes_back(tmp_path, start, monkeypatch):
    monkeypatch.setattr(cache_module, "ROOM_TIMEOUT", 0)
    cache = Cache(tmp_path, "1MB")
    victim = start_stuck_download(start, cache, entry(1, 900_000))
    assert cache.clear().files == 0
    assert not fetch(cache, entry(3, 800_000))
    victim.kill()
    victim.join()
    assert fetch(cache, entry(3, 800_000))
    assert kept(cache) == {3}


def test_a_stalled_downloader_is_waited_for_only_once(tmp_path, start, monkeypatch):
    cache, waits = Cache(tmp_path, "1MB"), []
    start_stuck_download(start, cache, entry(1))
    monkeypatch.setattr(cache_module, "LOCK_TIMEOUT", 0.3)
    assert not fetch(cache, entry(1))
    time.sleep(0.3)
    monkeypatch.setattr(threading.Thread, "start", waits.append)
    assert not fetch(cache, entry(1))
    assert waits == []


def test_a_process_stopped_with_the_folders_lock_is_waited_for_only_once(tmp_path, monkeypatch):
    cache = Cache(tmp_path, "1MB")
    fetch(cache, entry(1))
    with open(Path(cache.folder, "lock")) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for timeout in (0.05, 10**6):
            monkeypatch.setattr(space_module, "LOCK_TIMEOUT", timeout)
            assert [bool(fetch(cache, entry(n))) for n in (1, 2)] == [True, False]
    assert "stopped process" in cache.warning
    wait_until(lambda: fetch(cache, entry(2)))


def test_a_child_does_not_keep_its_dead_parents_claim(tmp_path, start):
    cache, children = Cache(tmp_path, "1MB"), forking.SimpleQueue()

    def fork_while_downloading():
        downloading = threading.Event()
        stall = lambda _: (downloading.set(), time.sleep(600))  # noqa: E731
        threading.Thread(target=fetch, args=(cache, entry(1), None, stall)).start()
        downloading.wait()
        if os.fork() == 0:
            children.put(os.getpid())
        time.sleep(600)

    parent = start(fork_while_downloading)
    child = children.get()
    try:
        parent.kill()
        assert fetch(cache, entry(1))
    finally:
        os.kill(child, signal.SIGKILL)


def test_an_inherited_map_is_valid_and_pinned_until_the_child_drops_it(tmp_path, start):
    cache = Cache(tmp_path, "1MB")
    held = [fetch(cache, entry(1))]
    ours, theirs = forking.Pipe()

    def child():
        theirs.recv()
        theirs.send(held.pop()[:])
        signal.pause()

    start(child)
    held.clear()
    assert cache.clear().files == 0
    ours.send("drop it")
    assert ours.recv() == content(entry(1))
    assert cache.clear().files == 1


def test_forking_amid_busy_threads_is_safe(tmp_path, start):
    cache = Cache(tmp_path, 500_000)
    with ThreadPoolExecutor(4) as pool:
        readers = [pool.submit(read_at_random, cache, job, 80) for job in range(4)]
        children = [start(read_at_random, cache, job, 10) for job in range(6)]
        finish(*children)
        for reader in readers:
            reader.result()
    assert disk_used(cache.folder) <= cache.limit


def test_jobs_killed_at_random_never_pass_the_limit_and_leak_nothing(tmp_path, start):
    cache, rng = Cache(tmp_path, 400_000), random.Random(0)
    with watch_disk(cache.folder) as sizes:
        survivor = start(read_at_random, cache, 99, 400)
        for job in range(25):
            victims = [start(read_at_random, cache, job + other, 10**6) for other in (0, 50)]
            time.sleep(rng.uniform(0.01, 0.06))
            for victim in victims:
                victim.kill()
                victim.join()
                assert victim.exitcode == -signal.SIGKILL
        finish(survivor)
    assert cache.limit / 2 < max(sizes) <= cache.limit
    assert all([fetch(cache, entry(n)) for n in range(1000, 1028)])  # noqa: C419 - all are pinned at once


def test_readers_outlive_the_cache_being_deleted_again_and_again(tmp_path, start):
    cache = Cache(tmp_path, 400_000)
    readers = [start(read_at_random, cache, job, 200) for job in range(3)]
    while any(reader.is_alive() for reader in readers):
        shutil.rmtree(cache.folder, ignore_errors=True)
        time.sleep(0.02)
    finish(*readers)
    assert all(fetch(cache, entry(n)) for n in range(200))
    assert disk_used(cache.folder) <= cache.limit


def test_large_entries_reshuffled_for_ten_epochs_stay_within_the_limit(tmp_path, start):
    size = 2_000_000
    cache = Cache(tmp_path, 4 * size + 200_000)

    def work(worker):
        for epoch in range(10):
            order = random.Random(epoch).sample(range(20), 20)
            for at in range(worker, 20, 4):
                now = 20 * epoch + at
                data = bytes([order[at]]) * size
                held = cache.fetch(entry(order[at], size), lambda data=data: data, Use(1, now, now + 20))
                assert held[:] == data
                del held

    with watch_disk(cache.folder) as sizes:
        finish(*[start(work, worker) for worker in range(4)])
    assert size < max(sizes) <= cache.limit


def test_many_threads_fetch_thousands_of_entries_with_few_descriptors(tmp_path, start):
    cache = Cache(tmp_path, "50MB")

    def work():
        most = psutil.Process().num_fds() + 2 * 32 + 16
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        with ThreadPoolExecutor(32) as pool:
            pins = list(pool.map(lambda n: fetch(cache, entry(n, 100)), range(32 * 60)))
        assert all(pins)

    finish(start(work))
    assert len(kept(cache)) == 32 * 60
