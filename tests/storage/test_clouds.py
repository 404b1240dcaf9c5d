"""What is particular to GCS, Azure, the Hub and redirects."""

import gzip
import json

import pytest

import streamfmt as sf
from streamfmt.errors import AccessError
from streamfmt.storage.store import Store
from testbed.proxy import Proxy
from testbed.servers import FileHandler, Handler, HttpServer, LoopbackServer, Place
from tests.support.clouds import TOKEN, places, through
from tests.support.folders import beside, read, run, store_of, write


@pytest.mark.parametrize("chained", [False, True])
def test_gcs_is_read_without_the_grpc_client_that_a_fork_cannot_survive(gcs_server, chained):
    # Only against Google's own servers would the channel crash a worker, so look at what could open one.
    with_grpc = pytest.importorskip("gcsfs.extended_gcsfs", reason="this gcsfs has no gRPC client")
    place = gcs_server.place()
    if chained:
        place = Place(f"dir::{place.url}", {"gs": place.options})
    assert read(write(place, range(5))) == list(range(5))
    assert not store_of(place).call(
        "look", lambda fs: isinstance(getattr(fs, "fs", fs), with_grpc.ExtendedGcsFileSystem)
    )


def test_another_library_that_is_registered_for_a_cloud_is_used(monkeypatch):
    from fsspec.implementations.memory import MemoryFileSystem
    from fsspec.registry import _registry

    monkeypatch.setitem(_registry, "gs", type("Other", (MemoryFileSystem,), {"protocol": "gs"}))
    assert Store("gs://bucket/data").call("look", lambda fs: type(fs).__name__) == "Other"


def test_a_gcs_token_that_cannot_be_renewed_for_a_moment_is_asked_for_again(gcs_server):
    from google.oauth2.credentials import Credentials

    class Issuer(Handler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status = next(statuses, 200)
            token = {"access_token": TOKEN, "expires_in": 1}  # so each request needs a new one
            self.answer(status, json.dumps(token if status == 200 else {"error": "invalid_grant"}).encode())

    with LoopbackServer(Issuer) as issuer:
        user = {"refresh_token": "r", "client_id": "i", "client_secret": "s", "token_uri": issuer.endpoint}
        store = Store(gcs_server.place().url, {**gcs_server.options, "token": Credentials(None, **user)})
        statuses = iter([400])
        with pytest.raises(AccessError):  # it has never worked
            store.write("a", b"data")
        store.write("a", b"data")
        statuses = iter([400])
        assert (store.read("a", 0, 4), store.retries) == (b"data", 1)


def test_an_azure_key_that_was_cut_short_is_refused_at_once(azure_server):
    place, key = azure_server.place(), azure_server.key(TOKEN)
    cut = {"connection_string": place.options["connection_string"].replace(key, key[:-3])}
    with pytest.raises(AccessError, match="Check the credentials") as caught:
        sf.StreamingDataset(place.url, storage_options=cut, retry_seconds=2)
    assert place.url in str(caught.value) and key[:-3] not in str(caught.value)


@pytest.mark.parametrize("kind", ["gcs", "azure"])
def test_a_file_that_the_store_would_unpack_on_the_way_is_refused(kind, request, tmp_path):
    place, _ = places(kind, request)
    store, lines = store_of(place), gzip.compress(b'{"n": 1}\n' * 1000)
    if kind == "gcs":
        marked = {"fixed_key_metadata": {"content_encoding": "gzip"}}
        store.call("write", lambda fs: fs.pipe_file(store.path("a.jsonl"), lines, **marked))
    else:
        from azure.storage.blob import ContentSettings

        blob = request.getfixturevalue("azure_server").client.get_blob_client(
            *store.path("a.jsonl").split("/", 1)
        )
        blob.upload_blob(lines, content_settings=ContentSettings(content_encoding="gzip"))
    for source in (place, Place(f"{place.url}/a.jsonl", place.options)):
        assert "Content-Encoding: gzip" in run("convert", source, tmp_path / "out", status=1).stderr


@pytest.mark.parametrize(("outcome", "copies"), [("success", 1), ("failed", 2)])
@pytest.mark.parametrize("command", ["merge", "export"])
def test_an_azure_copy_that_is_pending_is_waited_for(azure_server, command, outcome, copies):
    # Azurite copies at once, so a proxy changes what it says of that.
    source, statuses = write(azure_server.place(), [{"n": 1}]), ["pending", "pending", "pending", outcome]
    with Proxy(source.endpoint) as proxy:
        proxy.edit = lambda name, value: statuses.pop(0) if name == "x-ms-copy-status" and statuses else value
        early = []
        proxy.fault = lambda sent: early.append(sent) if statuses else None
        target = beside(through(proxy, source), "copy")
        if command == "merge":
            sf.merge([source.url], target.url, storage_options=target.options)
            assert read(target) == [{"n": 1}]
        else:
            run("export", source.url, Place(f"{target.url}/a.jsonl", target.options))
            assert json.loads(store_of(target).read("a.jsonl")) == {"n": 1}
    assert not statuses
    assert not [sent for sent in early if sent.method == "DELETE" or "if-none-match" in sent.headers]
    assert sum("x-ms-copy-source" in sent.headers for sent in proxy.log) == copies


def test_a_range_from_the_hub_costs_one_request_for_just_its_bytes(hub_server, request):
    written, place = places("hub", request)
    store_of(written).write("a", bytes(6 << 20))
    with Proxy(place.endpoint) as proxy:
        store = store_of(through(proxy, place))
        store.read("a", 0, 1)
        proxy.reset()
        assert store.read("a", 5000, 6000) == bytes(1000)
        assert (proxy.requests, proxy.bytes_served) == (1, 1000)


def test_a_gated_repository_is_refused_at_once(hub_server, request):
    written, place = places("hub", request)
    write(written, [1])
    hub_server.gated = True
    with pytest.raises(AccessError, match="gated"):
        sf.StreamingDataset(place.url, storage_options=place.options)


@pytest.mark.parametrize(
    ("location", "sent"),
    [("/b%2Fc?sig=x%2Fy%3D%7E", "/b%2Fc?sig=x%2Fy%3D%7E"), ("/b c?sig=%2F", "/b%20c?sig=%2F")],
)
def test_a_redirect_is_followed_as_it_was_given(tmp_path, location, sent):
    class Redirecting(FileHandler):
        def do_GET(self):
            if self.path == "/a":
                return self.answer(302, headers={"Location": location})
            return self.send_file(tmp_path / "file") if self.path == sent else self.answer(403)

        do_HEAD = do_GET

    (tmp_path / "file").write_bytes(b"0123456789")
    with HttpServer(tmp_path, Redirecting) as server:
        store = Store(server.url)
        assert store.read("a", 2, 5) == b"234"
        assert store.call("look", lambda fs: fs.size(store.path("a"))) == 10
