"""The pytest plugin that every test gets: real servers on loopback, and no way to a real account."""

import os
import signal

import pytest

from testbed.proxy import Proxy
from testbed.servers import KEY, SECRET, HttpServer, S3Server, free_port


def pytest_configure():
    """Keep every test, and every process that it starts, away from a real account and a metadata service."""
    prefixes = ("AWS_", "AZURE_", "FSSPEC_", "GCE_", "GOOGLE_", "HF_TOKEN", "SLURM_", "STREAMFMT_")
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{free_port()}",  # until `s3_server` starts
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        STORAGE_EMULATOR_HOST=f"http://127.0.0.1:{free_port()}",
        FETCH_RAW_TOKEN_EXPIRY="false",  # or gcsfs would ask Google about a dummy token
        NO_GCE_CHECK="true",
        GCSFS_NO_TELEMETRY="true",
        HF_HUB_DISABLE_TELEMETRY="1",  # TRL reports each trainer that is built
    )
    # A shell's background job ignores Ctrl-C, and so would every process that a test interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def fresh_cache(tmp_path_factory, monkeypatch):
    """The default cache folder, which is new for each test and lies outside its `tmp_path`."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("STREAMFMT_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server, pytest.MonkeyPatch.context() as patch:
        # A test that forgets its storage_options still talks to this server only.
        patch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        yield server


@pytest.fixture
def s3(s3_server):
    """A fresh prefix on the S3 server: `url`, `options` and `endpoint`."""
    return s3_server.place()


@pytest.fixture
def proxy(s3_server):
    """A proxy before the S3 server. Use `s3.url` with `proxy.options`."""
    with Proxy(s3_server.endpoint, s3_server.options) as proxy:
        yield proxy


@pytest.fixture
def http_server(tmp_path_factory):
    """A web server that publishes the empty folder `root` at `url`."""
    with HttpServer(tmp_path_factory.mktemp("www")) as server:
        yield server
