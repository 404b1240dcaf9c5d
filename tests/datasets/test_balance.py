"""balance: a mixture of a column's classes."""

from collections import Counter

import numpy as np
import pytest

import streamfmt as sf
from streamfmt.errors import ColumnError, OptionError
from testbed.remote import Remote
from tests.datasets.stock import dataset, loaded, rows


@pytest.fixture
def pets(tmp_path):
    labels = ["fish" if n % 35 == 0 else "dog" if n % 7 in (1, 2) and n < 56 else "cat" for n in range(140)]
    assert Counter(labels) == {"cat": 120, "dog": 16, "fish": 4}
    return dataset(tmp_path, [{"id": n, "label": label} for n, label in enumerate(labels)], block_bytes=200)


@pytest.mark.parametrize("power", [0, 0.5, 1, -1])
def test_an_epoch_has_each_class_by_its_count_to_the_power(pets, power):
    counts = Counter(row["label"] for row in loaded(pets.balance("label", power), shuffle=True))
    weights = {"cat": 120**power, "dog": 16**power, "fish": 4**power}
    assert counts.total() == 140
    assert all(abs(counts[name] - 140 * own / sum(weights.values())) < 1 for name, own in weights.items())


def test_later_epochs_reach_the_rest_of_a_large_class(pets):
    loader = sf.StreamingDataLoader(pets.balance("label"), 10, shuffle=True)
    assert {row["id"] for _ in range(3) for batch in loader for row in rows(batch)} == set(range(140))


def test_classes_are_named_sources_that_keep_their_functions(pets):
    mix = pets[1:].map(lambda pet: pet["id"]).balance("label")
    assert [mix["fish", index] for index in range(3)] == [35, 70, 105]


def test_what_cannot_be_balanced_is_refused(pets, tmp_path):
    for power in ("1", float("nan"), 100):
        with pytest.raises(OptionError, match="power="):
            pets.balance("label", power)
    with pytest.raises(OptionError, match="has none"):
        pets[:0].balance("label")
    with pytest.raises(ColumnError, match="more than 10,000 distinct"):
        dataset(tmp_path / "ids", [{"id": n} for n in range(10_001)]).balance("id")
    with pytest.raises(ColumnError, match="holds a dict"):
        dataset(tmp_path / "dicts", [{"label": {"a": 1}}]).balance("label")


def test_many_classes_do_not_each_download_the_blocks_of_a_dataset_that_outgrows_its_cache(
    s3, proxy, tmp_path
):
    remote = Remote.write(s3, 200, sample_bytes=10_000)
    labels = dataset(tmp_path, [{"label": n % 20} for n in range(200)])
    mix = remote.open(proxy, max_cache_size="500KB").zip(labels).balance("label")
    proxy.reset()
    remote.assert_epoch(sf.StreamingDataLoader(mix, 20, shuffle=True))
    assert proxy.bytes_served < 1.3 * remote.size


@pytest.mark.parametrize("options", [{}, {"group_by": "odd"}])
def test_sources_that_share_a_table_keep_their_own_rows_and_functions(tmp_path, options):
    ds = dataset(tmp_path, [{"id": n, "odd": n % 2} for n in range(60)], block_bytes=200)
    sources = {"low": ds[:20], "minus": ds[:19:-1].map({"id": lambda n: -n}), "again": ds[5:9]}
    mix = sf.CombinedStreamingDataset(sources, source_key="from")
    expected = [("low", n) for n in range(20)] + [("minus", -n) for n in range(20, 60)]
    found = [(row["from"], row["id"]) for row in loaded(mix, shuffle=True, **options)]
    assert sorted(found) == sorted(expected + [("again", n) for n in range(5, 9)])


def test_the_classes_of_one_table_are_fetched_together(pets):
    mixture, sources = pets.balance("label")._mixture, np.arange(3)
    assert len(mixture.fetch(sources, np.zeros_like(sources)).parts) == 1
