"""`streamfmt verify`."""

import random
import shutil
from dataclasses import replace

import pytest

from streamfmt import catalog
from streamfmt.errors import StorageError
from streamfmt.format import frames
from streamfmt.reading import verify
from streamfmt.storage.store import Store
from streamfmt.writing.commit import commit
from testbed.proxy import at_random
from testbed.servers import Place
from tests.support.folders import files, flip, numbered, prose, read, reseal, run, store_of, write


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Two versions, compressed and not, with a dictionary and files that only the first needs."""
    folder = write(tmp_path_factory.mktemp("original"), prose(3000), chunk_size=1500, block_bytes="100kB")
    write(folder, numbered(0, 20), "overwrite", compression=None, chunk_size=10)
    assert files(folder, "dictionaries")
    return folder


@pytest.fixture
def folder(original, http_server):
    return shutil.copytree(original, http_server.root / "data")


def named(url, *arguments):
    """Return the files that a failing check names."""
    lines = run("verify", url, *arguments, status=1).stdout.splitlines()
    return [line.split()[0].removeprefix(f"{getattr(url, 'url', url)}/") for line in lines]


def test_a_sound_dataset_passes_and_every_file_is_counted(folder, http_server):
    for url in (folder, f"{http_server.url}/data"):
        shown = run("verify", url).stdout
        assert f"is sound: checked {len(files(folder))} files" in shown
        assert "of versions 1-2." in shown


def test_an_empty_dataset_passes(place):
    assert "is sound" in run("verify", write(place, [])).stdout


@pytest.mark.parametrize("harm", ["flip", "cut", "empty", "extend", "delete"])
def test_harm_to_any_one_file_names_that_file(folder, harm):
    generator = random.Random(0)
    for name in files(folder):
        if (harm, name) == ("delete", "versions/00000001.json"):
            continue  # which is what pruning does
        sound = (folder / name).read_bytes()
        if harm == "flip":
            flip(folder, name, generator.randrange(len(sound)))
        elif harm == "delete":
            (folder / name).unlink()
        else:
            (folder / name).write_bytes({"cut": sound[:-1], "empty": b"", "extend": sound + b"\n"}[harm])
        assert named(folder) == [name]
        (folder / name).write_bytes(sound)


def test_it_goes_on_after_the_first_and_says_which_versions_suffer(place):
    write(write(place, numbered(0, 10)), numbered(10, 40), "append", chunk_size=10)
    store = store_of(place)
    _, flipped, deleted, cut = catalog.read_contents(store, catalog.open_root(store)).files()
    flip(place, flipped)
    store.delete(deleted)
    store.write(cut, store.read(cut)[:9])
    result = run("verify", place, status=1)
    for line in (
        f"{flipped} is damaged: checksum",
        f"{deleted} is missing.",
        f"{cut} is damaged: it is cut short",
    ):
        assert f"{place.url}/{line}" in result.stdout
    assert "3 of 9 files failed the check. That spoils version 2. The samples of version 1" in result.stderr
    run("verify", place, "--version", 1)


def test_chunks_are_checked_even_if_their_index_is_lost(folder):
    harmed = sorted([*files(folder, "chunks"), *files(folder, "tables")])
    for name in harmed:
        flip(folder, name)
    assert named(folder) == harmed


def test_a_lost_version_between_others_is_named(http_server):
    for _ in range(4):
        write(http_server.root, [0], "append")
    (http_server.root / "versions/00000002.json").unlink()
    assert named(http_server.root) == named(http_server.url) == ["versions/00000002.json"]


@pytest.mark.parametrize(
    "names", [("index.json", "versions/00000002.json"), ("versions/00000002.json", "index.json")]
)
def test_a_damaged_root_that_has_a_twin_can_be_mended(folder, http_server, names):
    harmed, twin = names
    flip(folder, harmed)
    for url in (folder, f"{http_server.url}/data"):
        assert f"To mend it, copy {twin} to {harmed}." in run("verify", url, status=1).stdout
    shutil.copy(folder / twin, folder / harmed)
    run("verify", folder)


def test_a_lagging_copy_of_the_index_is_no_fault(folder, http_server):
    shutil.copy(folder / "versions/00000001.json", folder / "index.json")
    assert "versions 1-2" in run("verify", f"{http_server.url}/data").stdout


def test_a_newer_format_does_not_pass(folder):
    reseal(folder, "versions/00000001.json", b'"format_version": 1', b'"format_version": 2')
    assert "needs a newer streamfmt" in run("verify", folder, status=1).stdout


def test_it_looks_past_a_cache_that_holds_sound_blocks(folder, http_server):
    url = f"{http_server.url}/data"
    assert len(read(url, 1)) == 3000
    store = Store(folder)
    name = catalog.read_contents(store, catalog.open_root(store, 1)).files()[0]
    flip(folder, name)
    assert named(url) == [name]


def test_it_leaves_the_cache_empty(folder, http_server, fresh_cache):
    run("verify", f"{http_server.url}/data")
    assert not list(fresh_cache.iterdir())


@pytest.mark.parametrize(("vouched", "fault"), [(False, "not the one in the table"), (True, "a frame of")])
def test_a_chunk_that_fits_its_name_is_still_checked_inside(tmp_path, vouched, fault):
    store = store_of(write(tmp_path, numbered(0, 100)))
    contents = catalog.read_contents(store, catalog.open_root(store))
    data = store.read(contents.files()[0])[:-1] + b"?"
    blocks = contents.blocks.copy()
    if vouched:
        blocks["checksum"] = frames.checksums([data])
    store.write(name := f"chunks/{frames.content_name(data)}", data)
    commit(store, replace(contents, blocks=blocks).in_chunk(frames.content_name(data)), "overwrite", {})
    assert fault in verify(store).faults[name]


def test_faults_on_the_way_are_not_taken_for_damage(s3, proxy):
    write(write(s3, numbered(0, 50), chunk_size=5), numbered(50, 60), "append")
    proxy.fault = at_random(0.3, ["flip", "cut", "503"])
    run("verify", Place(s3.url, proxy.options))
    assert any(request.fault == "flip" for request in proxy.log)


def test_a_store_that_is_down_is_an_error_and_no_finding(s3, proxy):
    write(s3, numbered(0, 10))
    proxy.fault = lambda request: "503" if "/chunks/" in request.path else None
    with pytest.raises(StorageError, match="Gave up"):
        verify(Store(s3.url, proxy.options, retry_seconds=0))
