"""Ranges from S3 go over our own connections, and whatever those cannot do goes through s3fs."""

import os
import ssl
import subprocess
import threading
import traceback

import pytest

import streamfmt as sf
from streamfmt.errors import AccessError, CorruptDataError, NotFoundError, OptionError, StorageError
from streamfmt.storage import retry
from streamfmt.storage.store import Store
from testbed.proxy import Fault, Proxy, first
from testbed.remote import Remote

DATA = os.urandom(300_000)


@pytest.fixture
def store(s3, proxy):
    store = Store(s3.url, proxy.options, retry_seconds=2)
    store.write("a b+c", DATA)
    proxy.reset()
    return store


def direct(proxy):
    """Tell of each request whether it was direct: s3fs signs the range too."""
    return ["range" not in request.headers["authorization"] for request in proxy.log]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_takes_its_blocks_directly(s3, proxy, workers):
    remote = Remote.write(s3, 200)
    dataset = remote.open(proxy)
    assert remote.checked([dataset[0]]) == [0]
    proxy.reset()
    loader = sf.StreamingDataLoader(dataset, 16, shuffle=True, num_workers=workers)
    remote.assert_epoch(loader)
    assert set(direct(proxy)) == {True}
    assert loader.stats()["retries"] == 0


@pytest.mark.parametrize("fault", [Fault.CUT, Fault.UNAVAILABLE, Fault.RESET, Fault.DOWN, Fault.STALL_BODY])
def test_s3fs_repeats_a_spoiled_request_and_the_next_is_direct_again(store, proxy, fault):
    proxy.fault = first(1, fault)
    assert [store.read("a b+c", 5, 200_000), store.read("a b+c", 0, 9)] == [DATA[5:200_000], DATA[:9]]
    assert (direct(proxy), store.retries) == ([True, False, True], 1)


@pytest.mark.parametrize("fault", [Fault.STALL, Fault.STALL_BODY])
def test_a_stalled_request_can_be_cancelled(s3, store, proxy, fault):
    stop = threading.Event()
    proxy.fault = lambda request: threading.Timer(0.2, stop.set).start() or fault
    with retry.cancel_on(stop), pytest.raises(StorageError, match="cancelled"):
        Store(s3.url, proxy.options, retry_seconds=3600).read("a b+c", 0, 200_000)
    assert direct(proxy) == [True]


def test_errors_are_those_of_s3fs_and_show_no_signature(s3, store, proxy):
    with pytest.raises(NotFoundError, match="absent"):
        store.read("absent", 0, 9)
    with pytest.raises(CorruptDataError, match="cut short"):
        store.read("a b+c", 9, len(DATA) + 1)
    proxy.fault = lambda request: Fault.DOWN
    with pytest.raises(StorageError, match="retry_seconds") as caught:
        Store(s3.url, proxy.options, retry_seconds=0).read("a b+c", 0, 9)
    assert "Signature" not in "".join(traceback.format_exception(caught.value))


def test_a_store_that_refuses_direct_requests_is_soon_left_to_s3fs(store, proxy):
    proxy.fault = lambda request: Fault.NOT_IMPLEMENTED if direct(proxy)[-1] else None
    assert [store.read("a b+c", 3, 9) for _ in range(70)] == [DATA[3:9]] * 70
    assert direct(proxy)[-5:] == [False] * 5


def test_options_that_shape_a_request_hold_for_direct_ones(s3, store, proxy):
    options = {**proxy.options, "s3_additional_kwargs": {"RequestPayer": "requester"}}
    assert Store(s3.url, options).read("a b+c", 3, 9) == DATA[3:9]
    assert (direct(proxy), proxy.log[0].headers["x-amz-request-payer"]) == ([True], "requester")


def test_options_of_the_connection_and_the_variable_choose_s3fs(s3, store, proxy, monkeypatch):
    options = {**proxy.options, "config_kwargs": {"connector_args": {"keepalive_timeout": 5}}}
    assert Store(s3.url, options).read("a b+c", 3, 9) == DATA[3:9]
    monkeypatch.setenv("STREAMFMT_S3_TRANSPORT", "s3fs")
    assert Store(s3.url, proxy.options).read("a b+c", 3, 9) == DATA[3:9]
    assert direct(proxy) == [False, False]


def test_over_tls_the_certificate_is_checked_as_the_options_say(s3, s3_server, store, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    class TlsProxy(Proxy):
        def get_request(self):
            connection, address = super().get_request()
            return context.wrap_socket(connection, server_side=True), address

    with TlsProxy(s3_server.endpoint, s3_server.options) as proxy:
        options = {**proxy.options, "endpoint_url": proxy.endpoint.replace("http:", "https:")}
        with pytest.raises(AccessError, match="certificate is not trusted"):
            Store(s3.url, options).read("a b+c", 0, 9)
        for verify in (str(certificate), False):
            secure = Store(s3.url, {**options, "client_kwargs": {"verify": verify}})
            assert [secure.read("a b+c", 5, 200_000) for _ in range(2)] == [DATA[5:200_000]] * 2
        assert direct(proxy) == [True] * 4


def test_an_unknown_transport_is_refused(s3, monkeypatch):
    monkeypatch.setenv("STREAMFMT_S3_TRANSPORT", "fast")
    with pytest.raises(OptionError, match=r"STREAMFMT_S3_TRANSPORT='fast'.*direct"):
        sf.StreamingDataset(s3.url, storage_options=s3.options)
