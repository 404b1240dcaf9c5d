"""S3 beyond a plain bucket: look-alikes, throttles, access points, S3 Express, and rotating keys."""

import json
import multiprocessing

import pytest
from fsspec.asyn import sync

from streamfmt.errors import AccessError
from streamfmt.storage.store import Store
from testbed.servers import KEY, SECRET, FileHandler, HttpServer, Place
from tests.support.folders import run, write

SESSION = """<CreateSessionResult><Credentials><SessionToken>express</SessionToken>
<AccessKeyId>a</AccessKeyId><SecretAccessKey>b</SecretAccessKey>
<Expiration>2100-01-01T00:00:00Z</Expiration></Credentials>
</CreateSessionResult>"""


class OneObject(FileHandler):
    """Answers any read with one file, after the errors in `server.errors`."""

    def do_GET(self):
        if self.path.endswith("?session"):
            return self.answer(200, SESSION.encode())
        self.server.seen.append((self.path, self.headers))
        if self.server.errors:
            status, code = self.server.errors.pop()
            return self.answer(status, f"<Error><Code>{code}</Code></Error>".encode())
        return self.send_file(self.server.root / "file")


@pytest.fixture
def server(tmp_path):
    (tmp_path / "file").write_bytes(b"0123456789")
    with HttpServer(tmp_path, OneObject) as server:
        server.seen, server.errors, server.options = [], [], {"endpoint_url": server.endpoint}
        yield server


def test_only_aws_is_sent_the_checksums_that_look_alikes_reject(s3, proxy):
    def checksums():
        return {
            name for sent in proxy.log for name in sent.headers if "checksum" in name or "trailer" in name
        }

    place = write(Place(s3.url, proxy.options), [{"n": 1}])
    run("export", place, f"{s3.url}/all.jsonl")
    assert checksums() <= {"x-amz-checksum-mode"}  # which only asks for one
    # Nothing is sent there: a client is made, and its setting is read.
    aws = Store(s3.url, {**s3.options, "endpoint_url": "https://s3.us-east-1.amazonaws.com"})
    client = aws.call("connect", lambda filesystem: sync(filesystem.loop, filesystem.get_s3))
    assert client.meta.config.request_checksum_calculation == "when_supported"


def test_the_requester_pays_for_every_request(s3, proxy):
    store = Store(s3.url, {**proxy.options, "requester_pays": True})
    assert store.create("a", b"data") and not store.create("a", b"other")
    assert (store.read("a"), store.read("a", 1, 3), len(store.list())) == (b"data", b"at", 1)
    store.delete("a")
    assert {sent.headers.get("x-amz-request-payer") for sent in proxy.log} == {"requester"}


@pytest.mark.parametrize("error", [(400, "Throttling"), (400, "SlowDown"), (403, "RequestLimitExceeded")])
def test_a_throttle_is_waited_out_whatever_its_status(server, error):
    server.errors = [error] * 3
    assert Store("s3://bucket/data", server.options).read("a", 2, 5) == b"234"


def test_an_access_points_arn_is_the_bucket(server):
    # The server stands as a proxy, so that the access point's host is never looked up.
    options = {"endpoint_url": "http://s3.invalid", "config_kwargs": {"proxies": {"http": server.endpoint}}}
    store = Store("s3://arn:aws:s3:us-east-1:123456789012:accesspoint/train/data/set", options)
    assert store.read("chunks/a", 2, 5) == b"234"
    assert server.seen[0][0] == "http://train-123456789012.s3.invalid/data/set/chunks/a"


def test_an_arn_without_a_region_is_not_taken_for_a_chain():
    url = "s3://arn:aws:s3::123456789012:accesspoint/name.mrap/data"
    assert Store(url).path("a") == f"{url.removeprefix('s3://')}/a"


def test_s3_express_is_read_directly_with_its_sessions_token(server):
    store = Store("s3://data--use1-az4--x-s3/set", server.options)
    assert [store.read("a", 2, 5), store.read("a", 0, 1)] == [b"234", b"0"]
    for _, headers in server.seen:
        assert headers["x-amz-s3session-token"] == "express"
        assert "range" not in headers["Authorization"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_look_up_that_fails_in_a_new_worker_is_tried_again(server, tmp_path, monkeypatch, method):
    keys = json.dumps({"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET})
    fail = tmp_path / "fail"
    (tmp_path / "keys").write_text(f"rm {fail} && exit 1\necho '{keys}'")
    (tmp_path / "config").write_text(f"[default]\ncredential_process=sh {tmp_path}/keys\n")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    store = Store("s3://bucket/data", server.options)
    fail.touch()
    with pytest.raises(AccessError, match="no AWS credentials"):  # they have never worked
        store.read("a")
    store.read("a")
    fail.touch()
    worker = multiprocessing.get_context(method).Process(target=store.read, args=("a", 2, 5))
    worker.start()
    worker.join(120)
    assert (worker.exitcode, fail.exists()) == (0, False)
