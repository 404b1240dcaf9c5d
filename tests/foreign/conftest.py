import pytest

from tests.support import foreign


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def documents():
    return [foreign.document(number) for number in range(60)]


@pytest.fixture(params=foreign.FORMATS)
def folder(request, tmp_path, documents):
    """The documents in each format in turn, 12 to a shard. The folder is named for the format."""
    return foreign.write(request.param, tmp_path / request.param, documents, 12)
