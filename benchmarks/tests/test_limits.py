"""The limits do all the work that they are credited with, and the link is as slow as it says."""

import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import streamfmt as sf
from benchmarks import limits
from benchmarks.link import Link


@pytest.mark.parametrize("compression", ["zstd", None])
def test_decoding_makes_every_byte_of_its_share_of_the_blocks(tmp_path, compression):
    with sf.Writer(tmp_path, compression=compression, chunk_size=100) as writer:
        for number in range(400):
            writer.write({"id": number, "text": f"{number:03} " * 50 if number % 2 else ""})
    decode, share = limits.prepare_decoding(tmp_path)
    assert decode() == 200 * 8 + 100 * 200
    assert share == pytest.approx(0.5, abs=0.05)


def test_the_plain_download_writes_every_range(s3_server, s3, tmp_path):
    data = np.random.default_rng(0).bytes(limits.RANGE_BYTES + 5)
    bucket, prefix = s3.url.removeprefix("s3://").split("/")
    s3_server.client().put_object(Bucket=bucket, Key=f"{prefix}/chunks/one", Body=data)
    limits.prepare_download(s3.url, s3.endpoint, tmp_path)()
    assert b"".join(path.read_bytes() for path in sorted(tmp_path.iterdir())) == data


def test_connections_share_the_rate_of_a_link(http_server):
    data = np.random.default_rng(0).bytes(200_000)
    (http_server.root / "file").write_bytes(data)

    def fetch(_):
        with urllib.request.urlopen(f"{link.endpoint}/file") as answer:
            return answer.read()

    with Link(http_server.url, delay=0.1, bytes_a_second=4e6) as link, ThreadPoolExecutor(4) as pool:
        start = time.monotonic()
        assert list(pool.map(fetch, range(4))) == [data] * 4
        assert time.monotonic() - start > 0.1 + 0.19
        assert 800_000 < link.bytes_answered < 801_000
