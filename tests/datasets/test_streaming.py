"""StreamingDataset itself: indexing, columns, transforms, subclasses and the stock DataLoader."""

import copy

import numpy as np
import pytest
import torch

import streamfmt as sf
from streamfmt.errors import ColumnError, OptionError
from tests.datasets.stock import Doubled, assert_reads_as, loaded
from tests.support.folders import numbered, write


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "d", numbered(0, 50), chunk_size=8, metadata={"classes": ["cat"]})


def test_a_dataset_reads_as_the_list_that_was_written(place):
    write(place, numbered(0, 50), chunk_size=8)
    assert_reads_as(sf.StreamingDataset(place.url, storage_options=place.options), numbered(0, 50))


def test_any_integer_is_an_index(folder):
    ds = sf.StreamingDataset(folder)
    assert [ds[index]["id"] for index in (np.uint8(3), torch.tensor(4), np.array(5), -50)] == [3, 4, 5, 0]
    assert [sample["id"] for sample in reversed(ds[:3])] == [2, 1, 0]


@pytest.mark.parametrize(
    ("index", "error", "words"),
    [
        (50, IndexError, "Index 50 .* 50 samples"),
        (-51, IndexError, "Index -51"),
        (1.0, TypeError, "1.0 is not an index"),
        ("id", TypeError, "columns="),
        ([1, 2], TypeError, "select"),
    ],
)
def test_a_bad_index_raises_what_a_list_raises(folder, index, error, words):
    with pytest.raises(error, match=words):
        sf.StreamingDataset(folder)[index]


def test_it_describes_itself(folder):
    ds = sf.StreamingDataset(folder)
    ds.metadata["classes"].clear()
    assert (ds.columns, ds.version, ds[2:].metadata) == (["id", "text"], 1, {"classes": ["cat"]})
    assert repr(ds[2:]) == f"<StreamingDataset of 48 samples from {folder}, version 1>"


def test_columns_choose_what_the_transform_sees(folder):
    assert sf.StreamingDataset(folder, ["text"])[3] == {"text": "sample 3"}
    assert sf.StreamingDataset(folder, ["text", "id"], list)[3] == ["text", "id"]
    with pytest.raises(ColumnError, match=r"'txt'. Did you mean 'text'"):
        sf.StreamingDataset(folder, ["txt"])
    with pytest.raises(OptionError, match="transform='upper'"):
        sf.StreamingDataset(folder, transform="upper")


def test_a_new_transform_runs_before_the_maps_and_changes_no_other_view(folder):
    ds = sf.StreamingDataset(folder, transform=lambda sample: sample["id"])
    doubled, copied = ds.map(lambda number: 2 * number), copy.copy(ds)
    doubled.transform = copied.transform = lambda sample: -sample["id"]
    assert (ds[3], doubled[3], copied[3]) == (3, -6, -3)
    assert loaded(doubled[:3]) == [0, -2, -4]


def test_every_way_of_reading_goes_through_a_subclass(folder):
    ds, expected = Doubled(folder), [{"id": 2 * n} for n in range(50)]
    assert_reads_as(ds, expected)
    assert_reads_as(ds.filter(lambda sample: sample["id"] > 90, ["id"]), expected[46:])
    assert loaded(sf.CombinedStreamingDataset([ds])) == expected
    assert next(iter(torch.utils.data.DataLoader(ds, 3)))["id"].tolist() == [0, 2, 4]


@pytest.mark.parametrize("early", [False, True])
def test_a_subclass_that_keeps_and_calls_its_transform_has_it_applied_once(folder, early):
    class Ids(sf.StreamingDataset):
        def __init__(self, url, transform):
            if early:
                self.transform = transform
            super().__init__(url)
            if not early:
                self.transform = transform

        def __getitem__(self, index):
            return self.transform(super().__getitem__(index)["id"])

    assert loaded(Ids(folder, lambda number: number + 100)) == list(range(100, 150))


def test_a_subclass_may_set_its_transform_before_it_opens_the_dataset(folder):
    class Ids(sf.StreamingDataset):
        def __init__(self, url):
            self.transform = lambda sample: sample["id"]
            super().__init__(url)

    assert loaded(Ids(folder)) == list(range(50))


@pytest.mark.parametrize(
    ("keyword", "words"),
    [
        ("shuffle", "Give it to StreamingDataLoader"),
        ("cache_limit", "Give max_cache_size"),
        ("colums", r"Did you mean 'columns'\? It takes url, columns"),
    ],
)
def test_an_unknown_keyword_names_the_way_that_works(folder, keyword, words):
    with pytest.raises(OptionError, match=f"StreamingDataset has no option '{keyword}'. {words}"):
        sf.StreamingDataset(folder, **{keyword: 1})


def test_an_iterator_goes_on_in_a_forked_worker_and_in_its_parent(tmp_path):
    samples = iter(sf.StreamingDataset(write(tmp_path / "d", range(2000), chunk_size=500)))
    assert next(samples) == 0
    rest = type("Rest", (torch.utils.data.IterableDataset,), {"__iter__": lambda self: samples})()
    [batch] = torch.utils.data.DataLoader(
        rest, 2000, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    assert batch.tolist() == list(samples) == list(range(1, 2000))


@pytest.mark.parametrize("name", ["__iter__", "__getitems__", "transform"])
def test_an_override_that_the_loader_would_bypass_is_refused(folder, name):
    with pytest.raises(OptionError, match=f"bypass Own.{name}. Override __getitem__"):
        type("Own", (sf.StreamingDataset,), {name: lambda self, *given: None})(folder)


def test_a_mixture_refuses_a_source_with_a_length_of_its_own(folder):
    short = type("Short", (sf.StreamingDataset,), {"__len__": lambda self: 5})(folder)
    with pytest.raises(OptionError, match=r"its own __len__ \(5, not 50\)"):
        sf.CombinedStreamingDataset([short])


def test_stock_samplers_and_wrappers_work(folder):
    ds = sf.StreamingDataset(folder, ["id"])
    assert not isinstance(ds, torch.utils.data.IterableDataset)
    samplers = [torch.utils.data.DistributedSampler(ds, 2, rank) for rank in range(2)]
    batches = [batch for sampler in samplers for batch in torch.utils.data.DataLoader(ds, 4, sampler=sampler)]
    assert sorted(torch.cat([batch["id"] for batch in batches]).tolist()) == list(range(50))
    [batch] = torch.utils.data.DataLoader(torch.utils.data.Subset(ds, torch.tensor([7, 2])), 2)
    assert batch["id"].tolist() == [7, 2]
