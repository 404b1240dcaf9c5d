"""Fixtures for the whole suite. Every server is real, and listens on loopback only."""

import fcntl
import gc
import multiprocessing
import os
import signal
from pathlib import Path

import pytest

import streamfmt as sf
from streamfmt.format import codecs
from tests.support.clouds import AzureServer, GcsServer, HubServer
from tests.support.proxy import Proxy
from tests.support.servers import KEY, SECRET, HttpServer, Place, S3Server, free_port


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


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the collector from walking the libraries' modules again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Leave the quick folders for last, so that both test processes end together."""
    items.sort(
        key=lambda item: item.path.parent.name in ("benchmarks", "datasets", "format", "order", "sources")
    )


@pytest.fixture(scope="session", autouse=True)
def quick_processes():
    """Do the same for the processes that tests start, and let them start no threads for BLAS."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent / "support" / "startup"), prepend=os.pathsep)
        patch.setenv("OPENBLAS_NUM_THREADS", "1")
        multiprocessing.set_forkserver_preload(["torch"])
        yield


@pytest.fixture(autouse=True)
def fresh_cache(tmp_path_factory, monkeypatch):
    """The default cache folder, which is new for each test and lies outside its `tmp_path`."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("STREAMFMT_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def no_codecs():
    """Leave no codec behind: every later worker would import its module, and so torch."""
    yield
    codecs.BY_NAME.clear()
    codecs.BY_CLASS.clear()


@pytest.fixture(scope="session")
def tiny_chunks(tmp_path_factory):
    """A dataset of the numbers below 10,000, two to a chunk. Being slow to write, it is shared."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "tiny-chunks"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "index.json").exists():
            with sf.Writer(folder, chunk_size=2) as writer:
                for number in range(10_000):
                    writer.write(number)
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


@pytest.fixture(scope="session")
def gcs_server(tmp_path_factory):
    with GcsServer(tmp_path_factory.mktemp("gcs")) as server:
        yield server


@pytest.fixture(scope="session")
def azure_server(tmp_path_factory):
    with AzureServer(tmp_path_factory.mktemp("azure")) as server:
        yield server


@pytest.fixture
def hub_server(tmp_path_factory):
    """A stand-in for the Hub that publishes the empty folder `root` at `url`, with `options`."""
    with HubServer(tmp_path_factory.mktemp("hub")) as server:
        yield server


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path):
    """A fresh place for a dataset, on local disk and on S3 in turn: `url` and `options`."""
    return Place(str(tmp_path / "dataset")) if request.param == "local" else request.getfixturevalue("s3")
