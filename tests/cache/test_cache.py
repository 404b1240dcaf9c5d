"""One process and its cache: hits, the limit, and a disk that misbehaves."""

import errno
import fcntl
import os
import pickle
import random
import shutil
import socket
import stat
import sys
from pathlib import Path

import psutil
import pytest

from streamfmt.cache import Cache, Entry, Use
from streamfmt.errors import OptionError, StorageError
from testbed.disk import disk_used
from tests.support.caches import SIZE, content, deleted_but_mapped, entry, fetch, kept


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path, "1MB")


@pytest.mark.parametrize("size", [1, 2, 4095, 4096, 4097, 300_000])
def test_an_entry_of_any_size_is_downloaded_once(cache, size):
    calls = []
    assert all(fetch(cache, entry(1, size), before_download=calls.append) for _ in range(2))
    assert calls == [entry(1, size)]
    assert cache.warning is None


def test_a_cache_touches_no_disk_until_it_has_something_to_keep(tmp_path):
    cache = pickle.loads(pickle.dumps(Cache(tmp_path / "a b?" / "c%20")))
    assert cache.get(entry(1)) is None
    assert cache.info() == cache.clear() == (cache.folder, 0, 0)
    cache.discard(entry(1).key)
    assert cache.limit > 0
    assert list(tmp_path.iterdir()) == []
    fetch(cache, entry(1))
    assert pickle.loads(pickle.dumps(cache)).get(entry(1))[:] == content(entry(1))


def test_the_default_folder_comes_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMFMT_CACHE_DIR", str(tmp_path))
    assert Cache().folder == str(tmp_path / f"streamfmt-blocks-{os.geteuid()}")


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME is Linux's")
def test_hosts_that_share_a_home_have_a_folder_each_and_the_first_takes_over_the_old_one(
    tmp_path, monkeypatch
):
    fetch(old := Cache(tmp_path / "streamfmt"), entry(1))
    monkeypatch.delenv("STREAMFMT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    caches = []
    for host in ("node-1", "node-2"):
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        fetch(cache := Cache(), entry(2))
        caches.append(cache)
    assert list(map(kept, caches)) == [{1, 2}, {2}]
    assert not os.path.exists(old.folder)


def test_the_default_limit_is_half_of_what_is_free_or_held(cache, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=2**40))
    assert Cache(tmp_path).limit == 32 * 2**30
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=10**6))
    assert Cache(tmp_path).limit == 500_000
    fetch(cache, entry(1, 100_000))
    assert Cache(tmp_path).limit == pytest.approx((10**6 + disk_used(cache.folder)) / 2, abs=4096)


@pytest.mark.parametrize("key", ["", "../up", "a/b", "AB", "lock", "a\n", "a" * 201])
def test_a_key_cannot_name_another_file(cache, key):
    for call in (
        lambda: fetch(cache, Entry(key, 1)),
        lambda: cache.get(Entry(key, 1)),
        lambda: cache.discard(key),
    ):
        with pytest.raises(OptionError, match="not a cache key"):
            call()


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

    for now in range(30):
        pins[slot := rng.randrange(3)] = []
        for n in rng.sample(range(1000), rng.choice([1, 3, 30])):
            use = rng.choice([None, Use(1, now, now + rng.randrange(99))])
            pins[slot].append(fetch(cache, entry(n, sizes[n]), use, measure))
        measure()


@pytest.mark.parametrize(("limit", "fewest"), [(100_000, 5), (1_000_000, 75)])
def test_a_tiny_limit_is_mostly_spent_on_entries(tmp_path, limit, fewest):
    cache = Cache(tmp_path, limit)
    assert all(fetch(cache, entry(n)) for n in range(200))
    assert len(kept(cache)) >= fewest
    assert cache.warning is None


@pytest.mark.parametrize("limit", [0, 1, SIZE])
def test_a_limit_below_one_entry_keeps_nothing(tmp_path, limit):
    cache = Cache(tmp_path, limit)
    assert not fetch(cache, entry(1), optional=True)
    assert cache.warning is None
    assert not fetch(cache, entry(1))
    assert "has no room for a block of 9.8 KiB" in cache.warning
    assert list(tmp_path.iterdir()) == []


def test_an_entry_that_can_never_fit_evicts_nothing(cache):
    fetch(cache, entry(1))
    assert not fetch(cache, entry(2, 2_000_000))
    assert kept(cache) == {1}


@pytest.mark.parametrize("use", [None, Use(1, 0, 5)])
def test_pinned_entries_stay_until_their_last_view_goes(tmp_path, use):
    cache = Cache(tmp_path, 300_000)
    views = [memoryview(pin)[5:] for n in range(40) if (pin := fetch(cache, entry(n), use))]
    assert kept(cache) == set(range(len(views)))
    assert not fetch(cache, entry(500), use)
    assert "in use" in cache.warning
    del views[3]
    assert fetch(cache, entry(500), use)
    assert 3 not in kept(cache)


def test_a_job_with_a_smaller_limit_evicts_to_it(tmp_path):
    large, small = Cache(tmp_path, "20MB"), Cache(tmp_path, 100_000)
    for n in range(300):
        fetch(large, entry(n, 10), Use(1, 0, 50))
    assert fetch(small, entry(5000), Use(1, 0, 50))
    assert disk_used(small.folder) <= 100_000


def test_the_users_own_files_are_neither_touched_nor_counted(cache, tmp_path):
    mine = tmp_path / entry(1).key
    mine.write_bytes(b"x" * 2_000_000)
    mode = tmp_path.stat().st_mode
    assert all(fetch(cache, entry(n)) for n in range(100))
    cache.clear()
    assert mine.read_bytes() == b"x" * 2_000_000
    assert tmp_path.stat().st_mode == mode


def test_the_folder_is_private(cache):
    os.mkdir(cache.folder)
    os.chmod(cache.folder, 0o777)
    fetch(cache, entry(1))
    for path in (Path(cache.folder), *Path(cache.folder).iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_another_users_folder_is_neither_read_nor_written(tmp_path, monkeypatch):
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    cache = Cache(tmp_path, "1MB")
    os.mkdir(cache.folder)
    Path(cache.folder, entry(1).key).write_bytes(bytes(SIZE))
    assert not fetch(cache, entry(1))
    assert "belongs to another user" in cache.warning
    assert os.listdir(cache.folder) == [entry(1).key]
    with pytest.raises(StorageError, match="cannot be cleared: it belongs to another user"):
        cache.clear()


def test_a_link_in_place_of_the_folder_is_not_followed(cache, tmp_path):
    (tmp_path / "mine").mkdir()
    os.symlink(tmp_path / "mine", cache.folder)
    assert not fetch(cache, entry(1))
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
        assert not any(fetch(cache, entry(n)) for n in range(30))
    assert os.strerror(code) in cache.warning
    assert cache.info().files == 0
    assert psutil.Process().num_fds() <= descriptors
    assert fetch(cache, entry(1))


@pytest.mark.parametrize("error", [StorageError("down"), KeyboardInterrupt()])
def test_a_failed_download_leaves_nothing(cache, error):
    def download():
        raise error

    with pytest.raises(type(error)):
        cache.fetch(entry(1), download)
    assert kept(cache) == set()
    assert fetch(cache, entry(1))
    assert cache.warning is None


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data + b"x", lambda data: b""])
def test_an_entry_of_another_size_is_fetched_again(cache, damage):
    fetch(cache, entry(1))
    Path(cache.folder, entry(1).key).write_bytes(damage(content(entry(1))))
    assert cache.get(entry(1)) is None
    assert fetch(cache, entry(1))
    assert cache.info().files == 1


def test_a_discarded_entry_is_counted_while_it_is_pinned(cache):
    big = entry(1, 600_000)
    pin = fetch(cache, big)
    cache.discard(big.key)
    assert cache.get(big) is None
    assert not fetch(cache, big)
    assert pin[:] == content(big)
    del pin
    assert fetch(cache, big)


def delete(pattern):
    return lambda folder: [path.unlink() for path in Path(folder).glob(pattern)]


@pytest.mark.parametrize(
    "harm",
    [
        lambda folder: shutil.rmtree(Path(folder).parent),
        shutil.rmtree,
        delete("*"),
        delete("0*"),
        delete("lock"),
        lambda folder: Path(folder, "lock").write_bytes(b""),
        lambda folder: Path(folder, "lock").write_bytes(b"junk" * 999),
    ],
)
def test_the_cache_heals_and_counts_deleted_files_that_are_still_mapped(cache, harm):
    pinned = [fetch(cache, entry(n)) for n in range(40)]
    fetch(cache, entry(40), before_download=lambda _: harm(cache.folder))
    for n in range(100, 200):
        assert fetch(cache, entry(n))
        assert disk_used(cache.folder) + deleted_but_mapped(cache.folder) <= cache.limit
    assert pinned[0][:] == content(entry(0))
    assert cache.warning is None
    cache.clear()
    del pinned
    cache.clear()
    assert sum(map(bool, [fetch(cache, entry(n)) for n in range(100)])) >= 75


def test_files_from_before_a_power_cut_are_counted_afresh(cache):
    fetch(cache, entry(1))
    Path(cache.folder, entry(2).key).write_bytes(bytes(900_000))
    os.utime(Path(cache.folder, "lock"), (0, 0))
    fetch(cache, entry(3, 500_000))
    assert disk_used(cache.folder) <= cache.limit


def test_a_folder_that_the_first_release_filled_is_used_and_its_leftovers_give_way(cache):
    os.mkdir(cache.folder)
    files = {"lock": b"\0", "ledger": bytes(200_000), "gone-77-200000": bytes(200_000)}
    files |= {entry(1).key: content(entry(1)), entry(2, 400_000).key: bytes(399_999)}
    for name, data in files.items():
        Path(cache.folder, name).write_bytes(data)
    assert fetch(cache, entry(1), before_download=pytest.fail)
    pins = []
    for n in range(2, 77):
        pins.append(fetch(cache, entry(n)))
        assert pins[-1] and disk_used(cache.folder) <= cache.limit
    assert not Path(cache.folder, "ledger").exists()


def test_clear_spares_what_is_pinned(cache):
    pinned = fetch(cache, entry(0))
    for n in range(1, 5):
        fetch(cache, entry(n))
    assert cache.info().files == 5
    cleared = cache.clear()
    assert cleared.files == 4
    assert cleared.bytes >= 4 * SIZE
    assert kept(cache) == {0}
    assert pinned[:] == content(entry(0))


def test_caches_and_pins_hold_no_descriptor(tmp_path):
    before = psutil.Process().num_fds()
    caches = [Cache(tmp_path, "10MB") for _ in range(100)]
    pins = [fetch(cache, entry(n)) for n, cache in enumerate(caches)]
    assert all(pins)
    assert psutil.Process().num_fds() <= before


def test_the_interpreters_switch_interval_is_left_as_it_was(cache):
    before = sys.getswitchinterval()
    fetch(cache, entry(1))
    assert sys.getswitchinterval() == before
