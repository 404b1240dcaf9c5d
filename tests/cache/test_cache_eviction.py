"""Which entry gives way, and what finding it costs."""

import itertools
import math
import random
import sqlite3

import pytest

from streamfmt.cache.cache import Cache, Clock
from tests.support.caches import entry, fetch, kept

SIZE = 100_000


@pytest.fixture
def cache(tmp_path):
    """A cache with room for three entries."""
    return Cache(tmp_path, 3.8 * SIZE)


def use(cache, number, clock=None, **forecast):
    return fetch(cache, [entry(number, SIZE, **forecast)], clock)[0].cached


def test_without_a_clock_the_least_recently_used_goes(cache):
    for number in (1, 2, 3, 1, 4):
        use(cache, number)
    assert kept(cache) == {1, 3, 4}
    cache.peek(entry(3, SIZE))
    use(cache, 5)
    assert kept(cache) == {3, 4, 5}


def test_the_entry_needed_last_goes(cache):
    for number, again in ((1, 200), (2, 300), (3, 100)):
        use(cache, number, Clock(1, 0), again=again)
    use(cache, 4, Clock(1, 10), until=20)
    assert kept(cache) == {1, 3, 4}


def test_what_others_left_goes_first_and_oldest_first(cache):
    use(cache, 1, Clock(1, 0))
    use(cache, 2, Clock(2**63 - 1, 0), until=50)
    use(cache, 3)
    use(cache, 4, Clock(1, 0))
    assert kept(cache) == {1, 3, 4}
    use(cache, 5, Clock(1, 0))
    assert kept(cache) == {1, 4, 5}


def test_an_overdue_entry_goes_first(cache):
    for number, again in ((1, 900), (2, 50), (3, 800)):
        use(cache, number, Clock(1, 0), until=10, again=again)
    use(cache, 4, Clock(1, 60), until=70)
    assert kept(cache) == {1, 3, 4}


def test_an_entry_in_use_stays_until_its_time_is_up(cache):
    for number, until in ((1, 30), (2, 20), (3, 40)):
        use(cache, number, Clock(1, 10), until=until)
    assert not use(cache, 4, Clock(1, 5), until=50)  # a worker that lags
    assert not use(cache, 4, Clock(1, 19), until=50)
    assert use(cache, 4, Clock(1, 20), until=50)
    assert kept(cache) == {1, 3, 4}


def test_a_newcomer_displaces_nothing_that_is_needed_sooner(cache):
    for number in (1, 2, 3):
        use(cache, number, Clock(1, 0), again=100 * number)
    assert not use(cache, 4, Clock(1, 0), again=301)
    assert use(cache, 4, Clock(1, 0), again=299)
    assert kept(cache) == {1, 2, 4}


def test_a_job_that_starts_over_is_not_blocked_by_its_own_future(cache):
    for number in (1, 2, 3):
        use(cache, number, Clock(1, 5000), until=5100, again=9000)
    assert use(cache, 4, Clock(1, 0), until=100)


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
    downloads = [0, 0]
    for now, _, block in itertools.takewhile(lambda visit: visit[0] < 2 * blocks, visits):
        until = max(end for start, end, _ in by_block[block] if start <= now)
        again = min((start for start, _, _ in by_block[block] if start > now), default=math.inf)
        [held] = cache.fetch([entry(block, size, until, again)], lambda _: [bytes(size)], Clock(1, now))
        downloads[now // blocks] += not held.hit
    assert blocks <= downloads[0] <= 1.1 * blocks
    assert downloads[1] <= 0.7 * blocks
    assert cache.trouble is None


@pytest.mark.parametrize("clock", [None, Clock(1, 10)])
def test_the_work_of_an_eviction_does_not_grow_with_the_number_of_files(tmp_path, monkeypatch, clock):
    steps, connect = [], sqlite3.connect

    def counting_connect(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(lambda: steps.append(1), 10)
        return connection

    def work(files):
        cache = Cache(tmp_path / str(files), files * 4096)
        fetch(cache, [entry(n, 1, until=n % 2 * 20, again=100 + n) for n in range(files)], clock)
        steps.clear()
        for n in range(files, files + 20):
            assert fetch(cache, [entry(n, 1, until=20)], clock)[0].cached
        return len(steps)

    monkeypatch.setattr(sqlite3, "connect", counting_connect)
    # On a slow machine, what was parked while the cache filled would come due in the counted part.
    monkeypatch.setattr("streamfmt.cache.ledger._PARKED_NS", 3600 * 10**9)
    assert 0 < work(2000) <= 1.5 * work(100)
