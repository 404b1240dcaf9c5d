"""Requests through a proxy that spoils them: what is tried again, for how long, and what is said then."""

import logging
import random
import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from streamfmt.errors import CorruptDataError, OptionError, StorageError, StreamfmtWarning
from streamfmt.storage import retry
from streamfmt.storage import s3 as s3_module
from streamfmt.storage.store import Store
from testbed.proxy import SPOILERS, Fault, Proxy, at_random, first
from testbed.servers import SECRET, free_port

DATA = random.Random(1).randbytes(400_000)


def expect(wanted):
    def check(data):
        if data != wanted:
            raise CorruptDataError("checksum mismatch")

    return check


@pytest.fixture
def short_stalls(monkeypatch):
    """Give a stalled request up after a second, and keep the long deadline that a loaded machine needs."""
    monkeypatch.setattr(retry, "_LONGEST_STALL", 1.0)


@pytest.fixture(params=["s3", "http"])
def spoiled(request):
    """A proxy, and a function that opens a store behind it. The store holds DATA as "a"."""
    if request.param == "s3":
        s3, proxy = request.getfixturevalue("s3"), request.getfixturevalue("proxy")
        Store(s3.url, s3.options).write("a", DATA)
        yield proxy, lambda **options: Store(s3.url, proxy.options, **options)
    else:
        server = request.getfixturevalue("http_server")
        (server.root / "a").write_bytes(DATA)
        with Proxy(server.url) as proxy:
            yield proxy, lambda **options: Store(proxy.endpoint, **options)


class FakeTime:
    """A clock that only sleeping moves."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds + 1e-9


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(retry, "time", FakeTime())
    monkeypatch.setattr(retry.Policy, "_last_notice", float("-inf"))
    return retry.time


def test_a_read_is_one_request_for_its_bytes_alone(spoiled):
    proxy, open_store = spoiled
    assert open_store().read("a", 10, 1010) == DATA[10:1010]
    assert open_store().read("a", limit=len(DATA)) == DATA
    assert [request.method for request in proxy.log] == ["GET", "GET"]
    assert proxy.bytes_served == 1000 + len(DATA)


def test_every_fault_is_tried_again(spoiled, short_stalls):
    proxy, open_store = spoiled
    store = open_store()
    for fault in (Fault.CUT, Fault.UNAVAILABLE, Fault.RESET, Fault.FLIP, Fault.STALL, Fault.STALL_BODY):
        proxy.reset()
        proxy.fault = first(1, fault)
        assert store.read("a", 7, 300_000, check=expect(DATA[7:300_000])) == DATA[7:300_000]
        assert [request.fault for request in proxy.log[:2]] == [fault, None]
    assert store.retries >= 5  # aiohttp itself sends a request again if a reused connection was reset


def test_a_whole_file_that_is_cut_is_never_returned(spoiled):
    proxy, open_store = spoiled
    proxy.fault = first(2, Fault.CUT)
    assert open_store().read("a") == DATA


def test_a_server_that_ignores_ranges_gives_the_same_bytes(spoiled):
    proxy, open_store = spoiled
    proxy.fault = lambda request: Fault.IGNORE_RANGE
    store = open_store()
    for start, end in [(0, 10), (123_456, 333_333), (399_999, 400_000), (5, None)]:
        assert store.read("a", start, end) == DATA[start:end]
    assert store.retries == 0
    assert proxy.bytes_served == 4 * len(DATA)
    with pytest.raises(CorruptDataError, match="cut short"):
        store.read("a", 399_999, 400_001)


def test_many_threads_read_rightly_through_random_faults(spoiled, short_stalls):
    proxy, open_store = spoiled
    proxy.fault = at_random(0.15)
    store = open_store()

    def read(start):
        return store.read("a", start, start + 2000, check=expect(DATA[start : start + 2000]))

    with ThreadPoolExecutor(32) as pool:
        assert b"".join(pool.map(read, range(0, len(DATA), 2000))) == DATA
    assert {request.fault for request in proxy.log} == {None, *SPOILERS}


def test_64_requests_are_in_flight_at_once(spoiled):
    proxy, open_store = spoiled
    together = threading.Barrier(64, timeout=15)
    proxy.fault = lambda request: together.wait() and None
    store = open_store()
    with ThreadPoolExecutor(64) as pool:
        assert b"".join(pool.map(lambda i: store.read("a", i, i + 1), range(64))) == DATA[:64]


def test_a_slow_transfer_that_moves_is_not_given_up(spoiled, short_stalls):
    proxy, open_store = spoiled
    proxy.fault, proxy.delay = (lambda request: Fault.TRICKLE), 0.15  # 1.5 s in all, at every try
    assert open_store(retry_seconds=30).read("a") == DATA


def test_a_store_that_stays_down_is_given_up_with_one_request_a_try(spoiled):
    proxy, open_store = spoiled
    proxy.fault = lambda request: Fault.UNAVAILABLE
    store = open_store(retry_seconds=0.5)
    with pytest.raises(StorageError, match=r"Could not read .*/a: HTTP 503.*retry_seconds=") as caught:
        store.read("a")
    assert store.url in str(caught.value)
    assert SECRET not in str(caught.value)
    assert proxy.requests == store.retries + 1 > 1
    proxy.fault = None
    assert store.read("a") == DATA


def test_a_store_that_never_answers_is_given_up(spoiled):
    proxy, open_store = spoiled
    proxy.fault = lambda request: Fault.STALL
    with pytest.raises(StorageError, match="no answer for 1 s"):
        open_store(retry_seconds=1).read("a")


def test_a_closed_port_is_named():
    endpoint = f"http://127.0.0.1:{free_port()}"
    for store in (Store(endpoint, None, 0), Store("s3://bucket/data", {"endpoint_url": endpoint}, 0)):
        with pytest.raises(StorageError, match=rf"connect.*{endpoint[7:]}.*Gave up after try 1"):
            store.read("a")


@pytest.mark.parametrize("spoiled", ["http"], indirect=True)
def test_an_outage_of_two_minutes_is_ridden_out_by_default(spoiled, clock, caplog):
    proxy, open_store = spoiled
    proxy.fault = lambda request: Fault.UNAVAILABLE if clock.now < 120 else None
    with caplog.at_level(logging.WARNING, "streamfmt"):
        assert open_store().read("a") == DATA
    assert 120 <= clock.now <= 126
    assert 24 < proxy.requests < 60
    assert 1 <= len(caplog.records) <= 4


@pytest.mark.parametrize("spoiled", ["http"], indirect=True)
def test_the_deadline_is_kept(spoiled, clock):
    proxy, open_store = spoiled
    proxy.fault = lambda request: Fault.UNAVAILABLE
    with pytest.raises(StorageError, match="Gave up"):
        open_store(retry_seconds=17).read("a")
    assert 17 <= clock.now < 17.1


@pytest.mark.parametrize("fault", [Fault.STALL, Fault.UNAVAILABLE])
def test_a_cancelled_thread_gives_up(spoiled, fault):
    proxy, open_store = spoiled
    store, stop = open_store(retry_seconds=float("inf")), threading.Event()
    proxy.fault = lambda request: stop.set() or fault
    with retry.cancel_on(stop), pytest.raises(StorageError, match="cancelled"):
        store.read("a")
    assert proxy.requests == 1
    proxy.fault = None
    assert store.read("a") == DATA


def test_uploads_listings_and_deletions_are_tried_again(s3, proxy, short_stalls):
    store = Store(s3.url, proxy.options)
    for fault in (Fault.UNAVAILABLE, Fault.RESET, Fault.LOSE_REPLY, Fault.STALL):
        proxy.fault = first(1, fault)
        store.write(f"chunks/{fault}", DATA)
        assert store.read(f"chunks/{fault}") == DATA
    proxy.fault = first(2, Fault.CUT)
    assert len(store.list("chunks")) == 4
    proxy.fault = first(2, Fault.UNAVAILABLE)
    store.delete("chunks/stall")
    assert len(store.list("chunks")) == 3


def test_an_upload_that_the_server_never_takes_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        store = Store("s3://bucket/data", {"endpoint_url": f"http://127.0.0.1:{deaf.getsockname()[1]}"}, 1)
        with pytest.raises(StorageError, match="Could not write s3://bucket/data/a: no answer"):
            store.write("a", DATA)


def test_a_create_whose_answer_was_lost_knows_its_own_file(s3, proxy):
    store = Store(s3.url, proxy.options)
    proxy.fault = first(1, Fault.LOSE_REPLY)
    assert store.create("root", b"ours") is True
    for other in (b"them", b"ours"):
        proxy.fault = first(1, Fault.LOSE_REPLY)
        assert store.create("root", other) is False
    assert store.read("root") == b"ours"


def test_a_store_without_conditional_writes_is_written_to_with_a_warning(s3, proxy):
    store = Store(s3.url, proxy.options)
    proxy.fault = lambda request: Fault.NOT_IMPLEMENTED if "if-none-match" in request.headers else None
    with pytest.warns(StreamfmtWarning, match="one writer at a time"):
        assert [store.create("root", data) for data in (b"first", b"second")] == [True, False]
    assert store.read("root") == b"first"


def test_a_large_upload_repeats_only_the_part_that_failed(s3, s3_server, proxy, monkeypatch):
    monkeypatch.setattr(s3_module, "PART_BYTES", 5 << 20)
    data = random.Random(2).randbytes(11 << 20)
    store = Store(s3.url, proxy.options)
    proxy.fault = lambda request: {2: Fault.UNAVAILABLE, 5: Fault.LOSE_REPLY}.get(request.number)
    assert store.create("large", data) is True
    assert [request.method for request in proxy.log[:7]] == ["POST", *["PUT"] * 4, "POST", "POST"]
    assert store.read("large") == data

    proxy.fault = lambda request: Fault.UNAVAILABLE if request.method == "PUT" else None
    with pytest.raises(StorageError, match="Could not write"):
        Store(s3.url, proxy.options, retry_seconds=0).write("large", data[::-1])
    assert store.read("large", 0, 100) == data[:100]
    bucket, _, key = store.path("large").partition("/")
    assert not s3_server.client().list_multipart_uploads(Bucket=bucket, Prefix=key).get("Uploads")


def test_a_copy_within_a_server_moves_no_data(s3, proxy):
    source, target = Store(f"{s3.url}/from", proxy.options), Store(f"{s3.url}/to", proxy.options)
    source.write("a", DATA)
    proxy.reset()
    target.copy_from(source, "a")
    assert proxy.bytes_served < 1000
    assert target.read("a") == DATA


def test_any_other_filesystem_is_tried_again_and_left_behind_when_it_hangs(monkeypatch, short_stalls):
    store, release = Store(f"memory://{uuid.uuid4().hex}"), threading.Event()
    store.write("a", b"0123")
    filesystem = store.call("open", lambda fs: fs)
    cat_file, faults = filesystem.cat_file, iter(["reset", "hang"])

    def flaky(path, start, end):
        fault = next(faults, None)
        if fault == "reset":
            raise ConnectionResetError
        if fault == "hang":
            release.wait()
        return cat_file(path)  # and it ignores the range

    monkeypatch.setattr(filesystem, "cat_file", flaky)
    assert store.read("a", 1, 3) == b"12"
    assert store.retries >= 2
    release.set()


@pytest.mark.parametrize("seconds", [-1, float("nan"), "60", None, True])
def test_a_bad_deadline_is_refused(tmp_path, seconds):
    with pytest.raises(OptionError, match="retry_seconds="):
        Store(tmp_path, retry_seconds=seconds)
