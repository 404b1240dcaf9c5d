"""Fixtures for the tests of streamfmt, beside those of testbed/fixtures.py. All servers are on loopback."""

import fcntl
import gc
import multiprocessing
import os
from pathlib import Path

import pytest

import streamfmt as sf
from streamfmt.format import codecs
from testbed.servers import Place
from tests.support.clouds import AzureServer, GcsServer, HubServer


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
    items.sort(key=lambda item: item.path.parent.name in ("datasets", "format", "order", "sources"))


@pytest.fixture(scope="session", autouse=True)
def quick_processes():
    """Do the same for the processes that tests start, and let them start no threads for BLAS."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent / "support" / "startup"), prepend=os.pathsep)
        patch.setenv("OPENBLAS_NUM_THREADS", "1")
        multiprocessing.set_forkserver_preload(["torch"])
        yield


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
