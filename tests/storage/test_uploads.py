"""A file that is written as a stream appears whole or not at all, under the store's retries."""

import contextlib

from streamfmt.storage.s3 import PART_BYTES
from streamfmt.storage.store import Store
from testbed.proxy import Fault

PIECE = bytes(range(256)) * 4096
PIECES = PART_BYTES // len(PIECE) + 1


@contextlib.contextmanager
def large_upload(url, options):
    upload = Store(url, options).upload()
    try:
        for _ in range(PIECES):
            upload.add(memoryview(PIECE))
        yield upload
    finally:
        upload.discard()


def test_a_stream_repeats_only_the_request_that_failed(s3, proxy):
    proxy.fault = lambda request: {1: Fault.UNAVAILABLE, 4: Fault.LOSE_REPLY}.get(request.number)
    with large_upload(f"{s3.url}/out", proxy.options) as upload:
        upload.add(memoryview(b"end"))
        upload.publish()
    store = Store(s3.url, proxy.options)
    assert [request.method for request in proxy.log[:6]] == ["POST", *["PUT"] * 3, "POST", "POST"]
    assert [entry.size for entry in store.list()] == [PIECES * len(PIECE) + 3]
    assert store.read("out", PART_BYTES - len(PIECE)) == PIECE * 2 + b"end"


def test_a_discarded_stream_leaves_no_file_and_no_parts(s3, s3_server, proxy):
    store = Store(s3.url, proxy.options)
    bucket, _, key = store.path("out").partition("/")
    with large_upload(f"{s3.url}/out", proxy.options):
        assert s3_server.client().list_multipart_uploads(Bucket=bucket, Prefix=key).get("Uploads")
    assert not s3_server.client().list_multipart_uploads(Bucket=bucket, Prefix=key).get("Uploads")
    assert store.list() == []
