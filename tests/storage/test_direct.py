"""The optional transport that fetches signed URLs, and leaves every failure to s3fs."""

import os
import traceback

import pytest

import streamfmt as sf
from streamfmt.errors import CorruptDataError, NotFoundError, OptionError, StorageError, StreamfmtWarning
from streamfmt.storage import s3_direct
from streamfmt.storage.store import Store
from tests.support.proxy import Fault, first
from tests.support.remote import Remote

DATA = os.urandom(300_000)


@pytest.fixture(autouse=True)
def direct(monkeypatch):
    monkeypatch.setenv("STREAMFMT_S3_TRANSPORT", "direct")


@pytest.fixture
def store(s3, proxy):
    store = Store(s3.url, proxy.options, retry_seconds=2)
    store.write("a b+c", DATA)
    proxy.reset()
    return store


def signed(proxy):
    return ["X-Amz-Signature=" in request.path for request in proxy.log]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_takes_its_blocks_by_signed_urls(s3, proxy, workers):
    remote = Remote.write(s3, 200)
    dataset = remote.open(proxy)
    assert remote.checked([dataset[0]]) == [0]
    proxy.reset()
    loader = sf.StreamingDataLoader(dataset, 16, shuffle=True, num_workers=workers)
    remote.assert_epoch(loader)
    assert set(signed(proxy)) == {True}
    assert loader.stats()["retries"] == 0


@pytest.mark.parametrize(
    "fault", [Fault.CUT, Fault.UNAVAILABLE, Fault.RESET, Fault.IGNORE_RANGE, Fault.STALL_BODY]
)
def test_s3fs_repeats_a_spoiled_request_and_the_next_is_direct_again(store, proxy, fault):
    proxy.fault = first(1, fault)
    assert [store.read("a b+c", 5, 200_000), store.read("a b+c", 0, 9)] == [DATA[5:200_000], DATA[:9]]
    assert (signed(proxy), store.retries) == ([True, False, True], 1)


def test_errors_are_those_of_s3fs_and_show_no_signature(s3, store, proxy):
    with pytest.raises(NotFoundError, match="absent"):
        store.read("absent", 0, 9)
    with pytest.raises(CorruptDataError, match="cut short"):
        store.read("a b+c", 9, len(DATA) + 1)
    proxy.fault = lambda request: Fault.DOWN
    with pytest.raises(StorageError, match="retry_seconds") as caught:
        Store(s3.url, proxy.options, retry_seconds=0).read("a b+c", 0, 9)
    assert "Signature" not in "".join(traceback.format_exception(caught.value))


def test_a_store_that_serves_no_signed_range_gets_one_warning(store, proxy, monkeypatch):
    monkeypatch.setattr(s3_direct, "_MOST_REFUSALS", 2)
    proxy.fault = lambda request: Fault.IGNORE_RANGE if "Signature=" in request.path else None
    with pytest.warns(StreamfmtWarning, match="goes on through s3fs") as warned:
        assert [store.read("a b+c", 3, 9) for _ in range(4)] == [DATA[3:9]] * 4
    assert (len(warned), signed(proxy)) == (1, [True, False, True, False, False, False])


def test_an_unknown_transport_is_refused(s3, monkeypatch):
    monkeypatch.setenv("STREAMFMT_S3_TRANSPORT", "fast")
    with pytest.raises(OptionError, match=r"STREAMFMT_S3_TRANSPORT='fast'.*direct"):
        sf.StreamingDataset(s3.url, storage_options=s3.options)
