"""Append, overwrite, `version=`, and writers that race."""

import multiprocessing
import shutil

import pytest

import streamfmt as sf
from streamfmt import catalog
from streamfmt.errors import ExistsError, FormatVersionError, NotFoundError, OptionError
from tests.support.folders import beside, numbered, read, reseal, store_of, write, writer_at


def open_dataset(place, **options):
    return sf.StreamingDataset(place.url, storage_options=place.options, **options)


def test_each_write_is_a_version_that_can_still_be_opened(place):
    write(place, numbered(0, 10), "append")
    write(place, numbered(10, 15), "append", compression=None)
    write(place, numbered(50, 53), "overwrite")
    assert list(open_dataset(place)) == numbered(50, 53)
    assert list(open_dataset(place, version=1)) == numbered(0, 10)
    assert list(open_dataset(place, version=2)) == numbered(0, 15)
    with pytest.raises(NotFoundError, match="no version 4; its newest is 3"):
        open_dataset(place, version=4)


@pytest.mark.parametrize("version", [0, -1, "1", 1.0, True])
def test_a_version_is_a_whole_number_from_one(tmp_path, version):
    with pytest.raises(OptionError, match="version="):
        read(write(tmp_path, [1]), version)


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_an_open_reader_keeps_its_version(place, mode):
    dataset = open_dataset(write(place, numbered(0, 30), chunk_size=10))
    write(place, numbered(100, 130), mode, chunk_size=10)
    assert list(dataset) == numbered(0, 30)


@pytest.mark.parametrize("delete_first", [False, True])
def test_a_new_reader_sees_only_the_new_data_of_the_same_size(http_server, delete_first):
    folder, url = http_server.root / "data", f"{http_server.url}/data"
    old, new = ([bytes([first + n]) * 500 for n in range(40)] for first in (0, 100))
    write(folder, old, compression=None)
    assert list(sf.StreamingDataset(url)) == old  # which fills the cache
    if delete_first:
        shutil.rmtree(folder)
    write(folder, new, "overwrite", compression=None)
    assert list(sf.StreamingDataset(url)) == new


def test_an_append_may_bring_other_columns_and_types(tmp_path):
    write(tmp_path, [{"a": 1}])
    write(tmp_path, [{"a": "one", "b": 2.0}], "append")
    assert read(tmp_path) == [{"a": 1}, {"a": "one", "b": 2.0}]


def test_an_append_updates_the_metadata_and_an_overwrite_replaces_it(tmp_path):
    write(tmp_path, [1], metadata={"a": 1, "b": 1})
    write(tmp_path, [], "append", metadata={"b": 2})
    assert sf.StreamingDataset(tmp_path).metadata == {"a": 1, "b": 2}
    write(tmp_path, [1], "overwrite", metadata={"c": 3})
    assert sf.StreamingDataset(tmp_path).metadata == {"c": 3}


def test_an_append_refuses_features_that_it_would_lose(tmp_path):
    write(tmp_path, [1])
    reseal(tmp_path, "index.json", b'"optional_features": []', b'"optional_features": ["statistics"]')
    with pytest.raises(FormatVersionError, match="statistics"):
        sf.Writer(tmp_path, "append")


def test_a_lagging_or_absent_copy_of_the_index_hides_no_version(place):
    store = store_of(write(place, [1]))
    write(write(place, [2], "append"), [3], "append")
    store.write("index.json", store.read("versions/00000001.json"))
    assert read(place) == [1, 2, 3]
    store.delete("index.json")
    assert read(write(place, [4], "append")) == [1, 2, 3, 4]


def test_an_append_that_was_overtaken_lands_on_top(place):
    with writer_at(write(place, [0]), "append") as slow:
        slow.write(2)
        write(place, [1], "append")
    assert (slow.version, read(place)) == (3, [0, 1, 2])


def race(number, rounds, barrier, outcomes):
    """Write each round's samples, and commit at the same moment as the other process."""
    for place, mode, start in rounds:
        writer = writer_at(place, mode, chunk_size=20)
        for sample in numbered(start + 50 * number, start + 50 * number + 50):
            writer.write(sample)
        barrier.wait(120)
        try:
            writer.close()
        except ExistsError:
            outcomes.put((place.url, number))
        barrier.wait(120)


def run_race(rounds):
    """Return the number of the process that was refused, by URL."""
    context = multiprocessing.get_context("spawn")
    barrier, outcomes = context.Barrier(2), context.SimpleQueue()
    racers = [context.Process(target=race, args=(n, rounds, barrier, outcomes), daemon=True) for n in (0, 1)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0, 0]
    return list(iter(lambda: None if outcomes.empty() else outcomes.get(), None))


def test_appends_of_two_processes_all_land(place):
    write(place, numbered(0, 100))
    assert run_race([(place, "append", start) for start in range(100, 500, 100)]) == []
    assert sorted(sample["id"] for sample in read(place, 3)) == list(range(200))
    assert sorted(sample["id"] for sample in read(place)) == list(range(500))
    assert catalog.list_versions(store_of(place)) == list(range(1, 10))


def test_of_two_racing_creates_one_is_refused(place):
    places = [beside(place, number) for number in range(4)]
    refused = run_race([(each, "create", 0) for each in places])
    assert [url for url, _ in refused] == [each.url for each in places]
    for each, (_, loser) in zip(places, refused):
        assert read(each) == (numbered(0, 50) if loser else numbered(50, 100))


def test_a_racing_append_cannot_change_what_labels_mean(tmp_path):
    url = write(tmp_path, [0], metadata={"classes": ["cat"]})
    clashing = sf.Writer(url, "append", metadata={"classes": ["cat", "eel"]})
    shorter = sf.Writer(url, "append", metadata={"classes": ["cat"]})
    write(url, [1], "append", metadata={"classes": ["cat", "dog"]})
    with shorter:
        shorter.write(0)
    with pytest.raises(OptionError, match="would mean two things"), clashing:
        clashing.write(1)
    assert (read(url), sf.StreamingDataset(url).metadata) == ([0, 1, 0], {"classes": ["cat", "dog"]})
    with pytest.raises(OptionError, match="would mean two things"):
        sf.Writer(url, "append", metadata={"classes": ["dog"]})
