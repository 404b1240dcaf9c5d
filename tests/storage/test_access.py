"""Keys, buckets and options: what cannot pass fails at once, with its cause and without any secret."""

import traceback
from urllib.parse import unquote

import pytest

from streamfmt.errors import AccessError, NotFoundError, OptionError, StorageError
from streamfmt.storage.store import Store
from testbed.proxy import Fault, Proxy
from testbed.servers import KEY, SECRET, Handler, LoopbackServer

WRONG = "a-wrong/secret+value"


def printed(caught):
    return "".join(traceback.format_exception(caught.value))


class KeyChecker(Handler):
    """Answers as S3 does, to the one key that is valid now, and names the key that it refuses."""

    def do_GET(self):
        key = (
            self.headers.get("Authorization", unquote(self.path))
            .partition("Credential=")[2]
            .partition("/")[0]
        )
        self.server.keys.append(key)
        self.server.on_request()
        refusal = f"<Error><Code>ExpiredToken</Code><Message>{key} has expired.</Message></Error>"
        status, body = (200, b"data") if key == self.server.valid else (400, refusal.encode())
        if status == 200 and self.headers["Range"] == "bytes=0-3":
            self.send_response(206)
            self.send_header("Content-Range", "bytes 0-3/4")
        else:
            self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def checker():
    with LoopbackServer(KeyChecker) as server:
        server.keys, server.valid, server.on_request = [], "first", lambda: None
        server.options = {"endpoint_url": server.endpoint}
        yield server


@pytest.fixture
def save_key(tmp_path, monkeypatch):
    """Takes the keys out of the environment, and returns a function that writes one to a credentials file."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    text = "[default]\naws_access_key_id={}\naws_secret_access_key=unchecked\n"
    return lambda key: (tmp_path / "credentials").write_text(text.format(key))


def test_a_wrong_secret_is_refused_at_once(s3, s3_server):
    if not s3_server.checks_keys:
        pytest.skip("moto accepts any key")
    store = Store(s3.url, {**s3.options, "secret": WRONG})
    for act in (store.read, store.list, store.delete, lambda name: store.create(name, b"")):
        with pytest.raises(AccessError, match=f"{s3.url}/a.*SignatureDoesNotMatch") as caught:
            act("a")
        assert WRONG not in printed(caught) + repr(store)
    assert store.retries == 0


def test_a_missing_bucket_is_told_from_a_missing_file(s3):
    store = Store("s3://no-such-bucket/data", s3.options)
    for act in (store.read, store.list, lambda name: store.write(name, b"")):
        with pytest.raises(NotFoundError, match=r"s3://no-such-bucket/data/a: the bucket does not exist"):
            act("a")
    assert store.retries == 0


def test_no_credentials_names_anonymous_access(checker, save_key):
    chained = Store("dir::s3://bucket/data", {"s3": checker.options})
    for store in (Store("s3://bucket/data", checker.options), chained):
        with pytest.raises(AccessError, match=r"no AWS credentials.*anon=True"):
            store.read("a", 0, 4)
    assert checker.keys == []
    checker.valid = ""
    assert Store("s3://bucket/data", {**checker.options, "anon": True}).read("a") == b"data"


def test_a_rotated_key_is_picked_up_even_if_it_comes_late(checker, save_key):
    save_key("first")
    store = Store("s3://bucket/data", checker.options)
    assert store.read("a") == b"data"
    checker.valid = "second"
    checker.on_request = lambda: len(checker.keys) == 3 and save_key("second")
    assert store.read("a") == b"data"
    assert checker.keys == ["first", "first", "first", "second"]


def test_the_direct_transport_waits_for_a_rotated_key_too(checker, save_key, monkeypatch):
    monkeypatch.setenv("STREAMFMT_S3_TRANSPORT", "direct")
    save_key("first")
    store = Store("s3://bucket/data", checker.options)
    assert store.read("a", 0, 4) == b"data"
    checker.valid = "second"
    checker.on_request = lambda: len(checker.keys) == 4 and save_key("second")
    assert [store.read("a", 0, 4) for _ in range(2)] == [b"data"] * 2
    assert checker.keys == ["first"] * 4 + ["second"] * 2


def test_a_key_that_never_worked_or_cannot_change_is_refused_at_once(checker, save_key):
    save_key("stale")
    with pytest.raises(AccessError, match="ExpiredToken"):
        Store("s3://bucket/data", checker.options).read("a")
    given = Store("s3://bucket/data", {**checker.options, "key": "first", "secret": WRONG})
    given.read("a")
    checker.valid = "second"
    with pytest.raises(AccessError, match=r"\*\*\* has expired"):
        given.read("a")
    assert checker.keys == ["stale", "first", "first"]


def test_two_stores_each_talk_only_to_their_own_endpoint(s3, proxy, checker):
    one = Store(s3.url, proxy.options)
    other = Store(s3.url, {**checker.options, "key": "first", "secret": WRONG})
    one.write("a", b"mine")
    assert (other.read("a"), one.read("a")) == (b"data", b"mine")
    assert checker.keys == ["first"]
    assert [KEY in request.headers["authorization"] for request in proxy.log] == [True, True]


def test_stores_with_the_same_options_share_a_filesystem(s3):
    one, other = (Store(f"{s3.url}/{part}", dict(s3.options)).call("open", id) for part in "ab")
    assert one == other


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ({"endpoint": "x"}, "endpoint"),
        ({"endpoint_url": "not a url"}, "Invalid endpoint"),
        ({"profile": "absent"}, "absent"),
        ({"config_kwargs": {"colour": 1}}, "colour"),
        ({"config_kwargs": "many"}, "storage_options"),
    ],
)
def test_a_bad_option_is_named(s3, option, named):
    with pytest.raises(OptionError, match=named) as caught:
        Store(s3.url, {**s3.options, **option}).read("a")
    assert SECRET not in printed(caught)


def test_a_web_address_keeps_its_password_and_query_for_the_server_alone(http_server):
    (http_server.root / "a").write_bytes(b"data")
    password, signature = "hunter2pass", "c2lnbmF0dXJl"
    with Proxy(http_server.url) as proxy:
        url = proxy.endpoint.replace("//", f"//user:{password}@") + f"/?sig={signature}"
        store = Store(url, {"headers": {"X-Team": "vision"}}, retry_seconds=0)
        assert store.url == proxy.endpoint
        assert store.read("a") == b"data"
        request = proxy.log[0]
        assert (request.path, request.headers["x-team"]) == (f"/a?sig={signature}", "vision")
        assert request.headers["authorization"].startswith("Basic ")
        for fault in (None, Fault.UNAVAILABLE, Fault.DOWN):
            proxy.fault = lambda request, fault=fault: fault
            for act in (
                store.read,
                lambda name: store.call("read", lambda fs: fs.cat_file(store.path(name))),
            ):
                with pytest.raises(StorageError) as caught:
                    act("missing")
                assert isinstance(caught.value, NotFoundError) == (fault is None)
                assert password not in printed(caught) + repr(store)
                assert signature not in printed(caught) + repr(store)


def test_a_signed_query_reaches_the_server_as_it_was_given(http_server):
    (http_server.root / "a b").write_bytes(b"data")
    query = "Policy=e30%3D&Signature=a%2Fb%2Bc~&Key=%7E%3A"
    with Proxy(http_server.url) as proxy:
        assert Store(f"{proxy.endpoint}?{query}").read("a b") == b"data"
        assert proxy.log[0].path == f"/a%20b?{query}"
