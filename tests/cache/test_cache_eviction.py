"""Which entry gives way, and what finding it costs."""

import itertools
import math
import os
import random
import time

import pytest

from streamfmt.cache import Cache, Use
from tests.support.caches import content, entry, fetch, kept

SIZE = 100_000


@pytest.fixture
def cache(tmp_path):
    """A cache with room for three entries."""
    return Cache(tmp_path, 3.8 * SIZE)


def use(cache, number, forecast=None):
    time.sleep(0.011)  # a file's times may be as coarse as the kernel's tick
    return bool(fetch(cache, entry(number, SIZE), forecast))


def test_without_a_forecast_the_least_recently_used_goes(cache):
    for number in (1, 2, 3, 1, 4):
        use(cache, number)
    assert kept(cache) == {1, 3, 4}
    use(cache, 3)
    use(cache, 5)
    assert kept(cache) == {3, 4, 5}


def test_the_entry_needed_last_goes(cache):
    for number, again in ((1, 200), (2, 300), (3, 100)):
        use(cache, number, Use(1, 0, again))
    use(cache, 2)  # a stray read leaves the forecast as it is
    use(cache, 4, Use(1, 10, math.inf))
    assert kept(cache) == {1, 3, 4}


def test_a_cheap_entry_goes_before_any_download(cache):
    use(cache, 1, Use(2, 0, 50))
    use(cache, 2)
    use(cache, 3, Use(1, 0, 20, cheap=True))
    use(cache, 4, Use(1, 10, 30))
    assert kept(cache) == {1, 2, 4}


def test_a_cheap_entry_displaces_what_others_left_but_no_block_of_its_job(cache):
    use(cache, 1, Use(1, 0, 50))
    use(cache, 2)
    use(cache, 3, Use(1, 0, 60))
    assert use(cache, 4, Use(1, 0, 20, cheap=True))
    assert kept(cache) == {1, 3, 4}
    use(cache, 5, Use(1, 0, 70))
    assert not use(cache, 6, Use(1, 0, 20, cheap=True))
    assert kept(cache) == {1, 3, 5}


def test_what_others_left_goes_first_and_oldest_first(cache):
    use(cache, 1, Use(1, 0, math.inf))
    use(cache, 2, Use(2**63 - 1, 0, 50))
    use(cache, 3)
    use(cache, 4, Use(1, 0, math.inf))
    assert kept(cache) == {1, 3, 4}
    use(cache, 5, Use(1, 0, math.inf))
    assert kept(cache) == {1, 4, 5}


def test_an_overdue_entry_goes_first(cache):
    for number, again in ((1, 900), (2, 50), (3, 800)):
        use(cache, number, Use(1, 0, again))
    use(cache, 4, Use(1, 60, 70))
    assert kept(cache) == {1, 3, 4}


def test_the_latest_entries_stay_for_slower_readers(tmp_path):
    cache = Cache(tmp_path, 880_000)
    for number in range(9):  # as without a shuffle, where the latest is needed last
        use(cache, number, Use(1, number, 100 + number))
    assert kept(cache) == set(range(9)) - {5}


def test_an_early_download_displaces_nothing_that_is_needed_sooner(tmp_path, cache):
    for number in (1, 2, 3):
        use(cache, number, Use(1, 0, 100 * number))
    for needed, expected in ((301, {1, 2, 3}), (299, {1, 2, 4})):
        Cache(tmp_path, cache.limit).preload(
            entry(4, SIZE), lambda: content(entry(4, SIZE)), Use(1, 0, needed)
        )
        assert kept(cache) == expected


def lane_visits(blocks, lanes, epochs):
    """Return (start, end, block) for each visit, in order. A block is `lanes` samples long."""
    rng, visits = random.Random(0), []
    for lane in range(lanes):
        first, last = lane * blocks, (lane + 1) * blocks
        cuts = [first, *range((first // lanes + 1) * lanes, last, lanes), last]
        pieces = [(start // lanes, end - start) for start, end in itertools.pairwise(cuts)]
        now = 0
        for _ in range(epochs):
            rng.shuffle(pieces)
            for block, length in pieces:
                visits.append((now, now + length, block))
                now += length
    return sorted(visits)


def test_with_half_the_data_cached_a_later_epoch_downloads_at_most_70_percent(tmp_path):
    blocks, size = 1000, 8 * 4096
    cache = Cache(tmp_path, blocks * size // 2)
    visits = lane_visits(blocks, lanes=256, epochs=3)
    by_block = {block: [visit for visit in visits if visit[2] == block] for block in range(blocks)}
    downloads, pins = [], []
    for now, end, block in itertools.takewhile(lambda visit: visit[0] < 2 * blocks, visits):
        again = min((start for start, _, _ in by_block[block] if start > now), default=math.inf)
        pins = [(until, pin) for until, pin in pins if until > now]
        pin = cache.fetch(
            entry(block, size), lambda now=now: downloads.append(now) or bytes(size), Use(1, now, again)
        )
        pins.append((end, pin))
    first = sum(now < blocks for now in downloads)
    assert blocks <= first <= 1.1 * blocks
    assert len(downloads) - first <= 0.7 * blocks
    assert cache.warning is None


def test_the_work_of_an_eviction_does_not_grow_with_the_number_of_files(tmp_path, monkeypatch):
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(len(os.listdir(path))) or scandir(path))

    def work(files):
        """Return how many files are looked at for each that is added."""
        cache = Cache(tmp_path / str(files), files * 4096)
        for n in range(2 * files):
            if n == files:
                listed.clear()
            assert fetch(cache, entry(n, 1), Use(1, 10, 100 + n))
        return sum(listed) / files

    assert 0 < work(100) < 40
    assert 0 < work(1000) < 40
