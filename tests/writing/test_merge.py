"""`sf.merge`."""

import shutil

import numpy as np
import pytest

import streamfmt as sf
from streamfmt import catalog
from streamfmt.errors import CorruptDataError, ExistsError, FormatVersionError, NotFoundError, OptionError
from streamfmt.reading import verify
from testbed.proxy import first
from tests.support.folders import beside, files, flip, numbered, prose, read, reseal, store_of, write


def root_of(place):
    return catalog.open_root(store_of(place))


def test_the_result_holds_the_same_files_and_stands_alone(place):
    texts = prose(3000)
    a = write(beside(place, "a"), texts, chunk_size=1000)
    b = write(beside(place, "b"), numbered(0, 30), chunk_size=10, compression=None)
    empty = write(beside(place, "empty"), [])
    assert sf.merge([a.url, empty.url, b.url, a.url], place.url, storage_options=place.options) == 1
    assert files(place, "dictionaries") == files(a, "dictionaries") != []
    assert set(files(place, "chunks")) == {*files(a, "chunks"), *files(b, "chunks")}
    for source in (a, b):
        for name in files(source):
            store_of(source).delete(name)
    assert read(place) == texts + numbered(0, 30) + texts
    assert not verify(store_of(place)).faults


def test_the_fingerprint_is_that_of_writing_the_same_blocks(tmp_path):
    parts = [write(tmp_path / str(start), numbered(start, start + 20), chunk_size=10) for start in (0, 20)]
    sf.merge(iter(parts), tmp_path / "merged")
    whole = write(tmp_path / "whole", numbered(0, 40), chunk_size=10)
    assert root_of(tmp_path / "merged").fingerprint == root_of(whole).fingerprint


def test_sources_may_lie_on_disk_on_a_web_server_and_on_s3(tmp_path, http_server, s3):
    write(tmp_path, [1])
    write(http_server.root, [2])
    remote = write(beside(s3, "source"), [3])
    sf.merge([tmp_path, http_server.url, remote.url], s3.url, storage_options=s3.options)
    assert read(s3) == [1, 2, 3]


def test_within_s3_no_chunk_is_downloaded(s3, proxy):
    source = write(beside(s3, "source"), numbered(0, 50), chunk_size=10)
    sf.merge([source.url], s3.url, storage_options=proxy.options)
    assert not [request for request in proxy.log if request.method == "GET" and "/chunks/" in request.path]
    assert read(s3) == numbered(0, 50)


def test_modes(tmp_path):
    source, target = write(tmp_path / "source", [1, 2]), write(tmp_path / "target", [0])
    with pytest.raises(ExistsError, match='"append"'):
        sf.merge([source], target)
    assert (sf.merge([source], target, mode="append"), read(target)) == (2, [0, 1, 2])
    assert (sf.merge([source], target, mode="overwrite"), read(target)) == (3, [1, 2])


def test_the_destination_may_be_a_source(place):
    other = write(beside(place, "other"), [1])
    write(place, [2])
    sf.merge([other.url, place.url], place.url, mode="overwrite", storage_options=place.options)
    assert read(place) == [1, 2]
    with pytest.warns(sf.StreamfmtWarning, match="will appear twice"):
        sf.merge([f"{place.url}/"], place.url, mode="append", storage_options=place.options)
    assert read(place) == [1, 2, 1, 2]


@pytest.mark.parametrize("folder", ["chunks", "dictionaries"])
def test_damage_is_named_and_not_copied(tmp_path, folder):
    source = write(tmp_path / "source", prose(3000))
    (name,) = files(source, folder)
    flip(source, name)
    with pytest.raises(CorruptDataError, match=f"source/{name} is damaged"):
        sf.merge([source], tmp_path / "merged")
    assert name not in files(tmp_path / "merged")
    assert not files(tmp_path / "merged", "versions")


@pytest.mark.parametrize(("content", "error"), [(None, NotFoundError), (b"short", CorruptDataError)])
def test_a_missing_or_short_chunk_commits_nothing(place, content, error):
    source = write(beside(place, "source"), numbered(0, 30), chunk_size=10)
    name = files(source, "chunks")[1]
    store_of(source).delete(name)
    if content:
        store_of(source).write(name, content)
    with pytest.raises(error, match=f"source/{name} is (missing|damaged)"):
        sf.merge([source.url], place.url, storage_options=place.options)
    assert not files(place, "versions")


def test_a_damaged_source_does_not_spoil_the_destinations_own_copy(s3):
    source = write(beside(s3, "source"), numbered(0, 30))
    write(s3, numbered(0, 30))
    flip(source, *files(source, "chunks"))
    with pytest.raises(CorruptDataError):
        sf.merge([source.url], s3.url, mode="append", storage_options=s3.options)
    assert not verify(store_of(s3)).faults


def test_a_bit_that_flips_on_the_way_is_fetched_again(s3, proxy, tmp_path):
    write(s3, numbered(0, 30))
    flips = first(2, "flip")
    proxy.fault = lambda request: flips(request) if "/chunks/" in request.path else None
    sf.merge([s3.url], tmp_path, storage_options=proxy.options)
    assert sum(request.fault == "flip" for request in proxy.log) == 2
    assert not verify(store_of(tmp_path)).faults


def test_metadata_is_joined_and_the_longer_list_of_classes_is_kept(tmp_path):
    a = write(tmp_path / "a", [1], metadata={"classes": ["cat", "dog"], "same": 1, "a": 1})
    b = write(tmp_path / "b", [2], metadata={"classes": ["cat", "dog", "eel"], "same": 1})
    sf.merge([a, b, a], tmp_path / "merged", metadata={"note": "x"})
    expected = {"classes": ["cat", "dog", "eel"], "same": 1, "a": 1, "note": "x"}
    assert root_of(tmp_path / "merged").metadata == expected


def test_metadata_that_conflicts_is_refused_until_it_is_settled(tmp_path):
    a = write(tmp_path / "a", [1], metadata={"classes": ["cat", "dog"]})
    b = write(tmp_path / "b", [2], metadata={"classes": ["dog", "eel"]})
    for sources, target, mode in [([a, b], tmp_path / "merged", "create"), ([b], a, "append")]:
        with pytest.raises(OptionError, match=r"\['cat', 'dog'\] in .*/a, and \['dog', 'eel'\].*metadata="):
            sf.merge(sources, target, mode=mode)
    assert not (tmp_path / "merged").exists()
    sf.merge([b], a, mode="append", metadata={"classes": None})
    assert (read(a), root_of(a).metadata) == ([1, 2], {"classes": None})


def test_a_tokenizer_is_known_by_its_digest_and_not_its_name(tmp_path):
    a, b, c = (
        write(tmp_path / name, [1], metadata={"tokenizer": {"name": name, "digest": digest}})
        for name, digest in zip("abc", "112")
    )
    sf.merge([a, b], tmp_path / "merged")
    assert root_of(tmp_path / "merged").metadata == root_of(a).metadata
    with pytest.raises(OptionError, match="would mean two things"):
        sf.merge([a, c], tmp_path / "other")


def test_a_column_that_stops_being_a_tensor_is_warned_of(tmp_path):
    a = write(tmp_path / "a", [{"x": np.zeros(2), "y": 1, "text": "a"}])
    b = write(tmp_path / "b", [{"x": np.zeros(3), "y": 2}])
    with pytest.warns(sf.StreamfmtWarning, match=r"\['x'\] differ"):
        sf.merge([a, b], tmp_path / "merged")


@pytest.mark.parametrize(
    ("urls", "words"),
    [("data/a", "single str"), (None, "single NoneType"), ([], "empty"), ({"a"}, "no order"), ([3], "int")],
)
def test_urls_is_a_list_of_locations(tmp_path, urls, words):
    with pytest.raises(OptionError, match=words):
        sf.merge(urls, tmp_path)


def test_a_source_that_cannot_be_taken_stops_it_before_any_copy(tmp_path):
    a, newer = write(tmp_path / "a", [1]), shutil.copytree(tmp_path / "a", tmp_path / "newer")
    reseal(newer, "index.json", b'"optional_features": []', b'"optional_features": ["statistics"]')
    with pytest.raises(NotFoundError, match=r"no dataset at .*absent"):
        sf.merge([a, tmp_path / "absent"], tmp_path / "merged")
    with pytest.raises(FormatVersionError, match="statistics"):
        sf.merge([a, newer], tmp_path / "merged")
    assert not (tmp_path / "merged").exists()
