"""A small dataset of `documents` in many blocks, which tests only read."""

import pytest

import streamfmt as sf
from tests.datasets.stock import documents
from tests.support.folders import write


@pytest.fixture(scope="session")
def docs_url(tmp_path_factory):
    return write(tmp_path_factory.mktemp("documents") / "docs", documents(90), block_bytes=200)


@pytest.fixture
def docs(docs_url):
    return sf.StreamingDataset(docs_url)
