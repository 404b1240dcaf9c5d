"""One process and its cache: hits, the limit, and a disk that misbehaves."""

import errno
import fcntl
import os
import pickle
import random
import shutil
import stat
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from streamfmt.cache.cache import Cache, Clock, Wanted
from streamfmt.errors import CorruptDataError, OptionError, StorageError
from tests.support.caches import SIZE, content, deleted_but_mapped, disk_used, entry, fetch, kept


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path, "1MB")


def flags(held):
    return [(one.cached, one.hit) for one in held]


def test_only_missing_entries_are_downloaded_and_in_one_call(cache):
    calls = []
    assert flags(fetch(cache, [entry(2)])) == [(True, False)]
    held = fetch(cache, [entry(1), entry(2), entry(3), entry(1)], before_download=calls.append)
    assert calls == [[entry(1), entry(3)]]
    assert flags(held) == [(True, False), (True, True), (True, False), (True, False)]
    assert cache.trouble is None


@pytest.mark.parametrize("size", [0, 1, 2, 4095, 4096, 4097, 300_000])
def test_an_entry_of_any_size_is_kept(cache, size):
    fetch(cache, [entry(1, size)])
    assert flags(fetch(cache, [entry(1, size)])) == [(True, True)]


def test_numpy_numbers_are_accepted(cache):
    for now in np.arange(150):
        [held] = fetch(cache, [entry(int(now), np.int64(SIZE), now + 1, now + 500)], Clock(np.int64(7), now))
        assert held.cached


def test_a_cache_touches_no_disk_until_it_has_something_to_keep(tmp_path):
    cache = pickle.loads(pickle.dumps(Cache(tmp_path / "a b?" / "c%20")))
    assert cache.peek(entry(1)) is None
    assert cache.info() == cache.clear() == (cache.folder, 0, 0)
    cache.discard(entry(1).key)
    assert cache.limit > 0
    assert list(tmp_path.iterdir()) == []
    fetch(cache, [entry(1)])
    assert pickle.loads(pickle.dumps(cache)).peek(entry(1)).data.tobytes() == content(entry(1))


def test_the_default_folder_comes_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMFMT_CACHE_DIR", str(tmp_path))
    assert Cache().folder == str(tmp_path / f"streamfmt-blocks-{os.geteuid()}")


def test_the_default_limit_is_half_of_what_is_free_or_held(cache, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=2**40))
    assert Cache(tmp_path).limit == 32 * 2**30
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=10**6))
    assert Cache(tmp_path).limit == 500_000
    fetch(cache, [entry(1, 100_000)])
    assert Cache(tmp_path).limit == pytest.approx((10**6 + disk_used(cache.folder)) / 2, abs=4096)


@pytest.mark.parametrize("key", ["", "../up", "a/b", "AB", "ledger", "a\n", "a" * 201])
def test_a_key_cannot_name_another_file(cache, key):
    for call in (lambda: fetch(cache, [Wanted(key, 1)]), lambda: cache.peek(Wanted(key, 1))):
        with pytest.raises(OptionError, match="not a cache key"):
            call()
    with pytest.raises(OptionError, match="not a cache key"):
        cache.discard(key)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("s3://bucket",), "cache_dir is a URL"), ((5,), "cache_dir is 5"), (("x", "lots"), "max_cache_size")],
)
def test_bad_options_are_named(arguments, message):
    with pytest.raises(OptionError, match=message):
        Cache(*arguments)


@pytest.mark.parametrize("limit", [30_000, 100_000, 1_000_000, 4_000_000])
def test_the_disk_never_holds_more_than_the_limit(tmp_path, limit):
    cache, rng, pins = Cache(tmp_path, limit), random.Random(limit), {}
    sizes = [rng.choice([1, 900, 4096, SIZE, SIZE, 150_000]) for _ in range(1000)]

    def measure(_=None):
        assert disk_used(cache.folder) + deleted_but_mapped(cache.folder) <= limit

    for now in range(50):
        numbers = rng.sample(range(1000), rng.choice([1, 3, 60]))
        wanted = [entry(n, sizes[n], now + rng.randrange(3), now + rng.randrange(99)) for n in numbers]
        pins[rng.randrange(3)] = fetch(cache, wanted, rng.choice([None, Clock(1, now)]), None, measure)
        measure()


@pytest.mark.parametrize(("limit", "fewest"), [(100_000, 5), (1_000_000, 75)])
def test_a_tiny_limit_is_mostly_spent_on_entries(tmp_path, limit, fewest):
    cache = Cache(tmp_path, limit)
    assert all(fetch(cache, [entry(n)])[0].cached for n in range(200))
    assert len(kept(cache)) >= fewest
    assert cache.trouble is None


@pytest.mark.parametrize("limit", [0, 1, SIZE])
def test_a_limit_below_one_entry_reads_from_memory(tmp_path, limit):
    cache = Cache(tmp_path, limit)
    assert flags(fetch(cache, [entry(1)])) == [(False, False)]
    assert "has no room for a block of 9.8 KiB" in cache.trouble
    assert list(tmp_path.iterdir()) == []


def test_an_entry_that_can_never_fit_evicts_nothing(cache):
    fetch(cache, [entry(1)])
    assert flags(fetch(cache, [entry(2, 2_000_000)])) == [(False, False)]
    assert kept(cache) == {1}


@pytest.mark.parametrize("clock", [None, Clock(1, 0)])
def test_pinned_entries_stay_until_their_last_view_goes(tmp_path, clock):
    cache = Cache(tmp_path, 300_000)
    views = [held.data[5:] for held in fetch(cache, [entry(n) for n in range(40)], clock) if held.cached]
    assert kept(cache) == set(range(len(views)))
    assert flags(fetch(cache, [entry(500)], clock)) == [(False, False)]
    assert "in use" in cache.trouble
    del views[3]
    assert flags(fetch(cache, [entry(500)], clock)) == [(True, False)]
    assert 3 not in kept(cache)


@pytest.mark.parametrize("clock", [None, Clock(1, 0)])
def test_one_free_entry_among_many_pinned_is_found_in_a_few_tries(cache, clock):
    pins = [held for held in fetch(cache, [entry(n) for n in range(100)], clock) if held.cached]
    del pins[40]
    assert any(fetch(cache, [entry(500)], clock)[0].cached for _ in range(4))
    assert 40 not in kept(cache)


def test_a_job_with_a_smaller_limit_evicts_to_it(tmp_path):
    large, small = Cache(tmp_path, "20MB"), Cache(tmp_path, 100_000)
    fetch(large, [entry(n, 10, until=50) for n in range(2000)], Clock(1, 0))
    fetch(small, [entry(0, 10, until=50)], Clock(1, 0))
    assert kept(small) == {0}
    assert fetch(small, [entry(5000)])[0].cached or fetch(small, [entry(5001)])[0].cached
    assert disk_used(small.folder) <= 100_000


def test_the_users_own_files_are_neither_touched_nor_counted(cache, tmp_path):
    mine = tmp_path / entry(1).key
    mine.write_bytes(b"x" * 2_000_000)
    mode = tmp_path.stat().st_mode
    assert all(fetch(cache, [entry(n)])[0].cached for n in range(100))
    cache.clear()
    assert mine.read_bytes() == b"x" * 2_000_000
    assert tmp_path.stat().st_mode == mode


def test_the_folder_is_private(cache):
    os.mkdir(cache.folder)
    os.chmod(cache.folder, 0o777)
    fetch(cache, [entry(1)])
    for path in (Path(cache.folder), *Path(cache.folder).iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_another_users_folder_is_neither_read_nor_written(tmp_path, monkeypatch):
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    cache = Cache(tmp_path, "1MB")
    os.mkdir(cache.folder)
    Path(cache.folder, entry(1).key).write_bytes(bytes(SIZE))
    assert flags(fetch(cache, [entry(1)])) == [(False, False)]
    assert "belongs to another user" in cache.trouble
    assert os.listdir(cache.folder) == [entry(1).key]
    with pytest.raises(StorageError, match="cannot be cleared: it belongs to another user"):
        cache.clear()


def test_a_link_in_place_of_the_folder_is_not_followed(cache, tmp_path):
    (tmp_path / "mine").mkdir()
    os.symlink(tmp_path / "mine", cache.folder)
    assert flags(fetch(cache, [entry(1)])) == [(False, False)]
    assert list((tmp_path / "mine").iterdir()) == []


@pytest.mark.parametrize(
    ("module", "call", "code"),
    [
        (os, "pwritev", errno.ENOSPC),
        (os, "ftruncate", errno.EDQUOT),
        (os, "mkdir", errno.EROFS),
        (fcntl, "flock", errno.ENOLCK),
    ],
)
def test_a_disk_that_fails_costs_only_the_caching(cache, monkeypatch, module, call, code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    descriptors = psutil.Process().num_fds()
    with monkeypatch.context() as patch:
        patch.setattr(module, call, fail)
        for n in range(0, 30, 3):
            assert flags(fetch(cache, [entry(n), entry(n + 1), entry(n + 2)])) == [(False, False)] * 3
    assert os.strerror(code) in cache.trouble
    assert cache.info().files == 0
    assert psutil.Process().num_fds() <= descriptors + 3
    while not fetch(cache, [entry(1)])[0].cached:
        pass


@pytest.mark.parametrize("reply", [StorageError("down"), KeyboardInterrupt(), [b"short", b"short"]])
def test_a_failed_download_leaves_nothing(cache, reply):
    def download(numbers):
        if isinstance(reply, BaseException):
            raise reply
        return reply

    with pytest.raises(type(reply) if isinstance(reply, BaseException) else CorruptDataError):
        cache.fetch([entry(1), entry(2)], download)
    assert kept(cache) == set()
    assert flags(fetch(cache, [entry(1), entry(2)])) == [(True, False)] * 2


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data + b"x", lambda data: data[::-1]]
)
def test_a_damaged_entry_is_fetched_again(cache, damage):
    wanted = [entry(1), entry(2)]

    def check(number, data):
        if data.tobytes() != content(wanted[number]):
            raise CorruptDataError("checksum mismatch")

    fetch(cache, wanted)
    Path(cache.folder, entry(2).key).write_bytes(damage(content(entry(2))))
    assert flags(fetch(cache, wanted, check=check)) == [(True, True), (True, False)]
    assert flags(fetch(cache, wanted, check=check)) == [(True, True)] * 2
    assert cache.info().files == 2


def test_a_discarded_entry_is_counted_while_it_is_pinned(cache):
    big = entry(1, 600_000)
    [held] = fetch(cache, [big])
    cache.discard(big.key)
    assert cache.peek(big) is None
    assert flags(fetch(cache, [big])) == [(False, False)]
    assert held.data.tobytes() == content(big)
    del held
    assert flags(fetch(cache, [big])) == [(True, False)]


def delete(pattern):
    return lambda folder: [path.unlink() for path in Path(folder).glob(pattern)]


@pytest.mark.parametrize(
    "harm",
    [
        lambda folder: shutil.rmtree(Path(folder).parent),
        shutil.rmtree,
        delete("*"),
        delete("0*"),
        delete("ledger"),
        delete("lock"),
        lambda folder: Path(folder, "ledger").write_bytes(b""),
        lambda folder: Path(folder, "ledger").write_bytes(b"junk" * 999),
    ],
)
def test_the_cache_heals_and_counts_deleted_files_that_are_still_mapped(cache, harm):
    pinned = fetch(cache, [entry(n) for n in range(40)])
    fetch(cache, [entry(40), entry(41)], before_download=lambda _: harm(cache.folder))
    for n in range(100, 200):
        assert fetch(cache, [entry(n)])[0].cached
        assert disk_used(cache.folder) + deleted_but_mapped(cache.folder) <= cache.limit
    assert pinned[0].data.tobytes() == content(entry(0))
    assert cache.trouble is None
    cache.clear()
    del pinned
    cache.clear()
    assert sum(held.cached for held in fetch(cache, [entry(n) for n in range(100)])) >= 75


def test_files_from_before_a_power_cut_are_counted_afresh(cache):
    fetch(cache, [entry(1)])
    Path(cache.folder, entry(2).key).write_bytes(bytes(900_000))
    os.utime(Path(cache.folder, "lock"), (0, 0))
    fetch(cache, [entry(3, 500_000)])
    assert disk_used(cache.folder) <= cache.limit


def test_clear_spares_what_is_pinned(cache):
    pinned = fetch(cache, [entry(n) for n in range(5)])[0]
    assert cache.info().files == 5
    cleared = cache.clear()
    assert cleared.files == 4
    assert cleared.bytes >= 4 * SIZE
    assert kept(cache) == {0}
    assert pinned.data.tobytes() == content(entry(0))


def test_many_caches_and_pins_share_three_descriptors(tmp_path):
    before = psutil.Process().num_fds()
    caches = [Cache(tmp_path, "10MB") for _ in range(100)]
    pins = [fetch(cache, [entry(n)])[0] for n, cache in enumerate(caches)]
    assert all(held.cached for held in pins)
    assert psutil.Process().num_fds() <= before + 3
    del caches
    assert psutil.Process().num_fds() <= before


def test_the_interpreters_switch_interval_is_left_as_it_was(cache):
    before = sys.getswitchinterval()
    fetch(cache, [entry(1)])
    assert sys.getswitchinterval() == before
