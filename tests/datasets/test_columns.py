"""column, lengths, indices, groups and batched filter."""

import numpy as np
import pytest
import torch

import streamfmt as sf
from streamfmt.datasets.columnar.categories import groups
from streamfmt.errors import ColumnError, OptionError
from testbed.remote import Remote, entries
from tests.datasets.stock import VIEWS, Doubled, dataset, plain, relabel


@pytest.mark.parametrize("name", VIEWS)
def test_columns_lengths_and_batched_filters_agree_with_the_samples(docs, name):
    view = VIEWS[name](docs)
    samples = plain(list(view))
    for key in samples[0]:
        assert plain(list(view.column(key))) == [own[key] for own in samples]
    if "tokens" in samples[0]:
        assert view.lengths("tokens").tolist() == [len(own["tokens"]) for own in samples]
    key = next(iter(samples[0]))
    kept = view.filter(
        lambda batch: batch[key].reshape(len(batch[key]), -1).sum(1) % 3 == 0, [key], batched=True
    )
    assert kept.fingerprint == view.filter(lambda own: np.sum(own[key]) % 3 == 0).fingerprint
    assert 0 < len(kept) < len(view) or name == "filter"


@pytest.mark.parametrize("name", VIEWS)
def test_indices_are_those_of_the_stored_dataset(docs, name):
    view = VIEWS[name](docs)
    if "pack" in name:
        with pytest.raises(OptionError, match="packed view has no indices"):
            _ = view.indices
        assert not hasattr(view, "indices")
    else:
        ids = [abs(own["id"]) for own in view]
        assert view.indices.tolist() == view.zip(view[::-1]).indices.tolist() == ids
        assert view.rename({"id": "n"})[1:].indices.tolist() == ids[1:]


@pytest.mark.parametrize(
    ("values", "dtype", "shape"),
    [
        ([3, -1, 2**40], "int64", (3,)),
        ([1, 2, 3], "int64", (3,)),
        ([True, False, True], "bool", (3,)),
        ([1, 2.5, 3], "float64", (3,)),
        ([np.float16(n) for n in range(3)], "float16", (3,)),
        ([np.full((2, 70), n, "u2") for n in range(3)], "uint16", (3, 2, 70)),
        ([torch.full((2,), n + 0.5, dtype=torch.bfloat16) for n in range(3)], "float32", (3, 2)),
        (["a", "", "ä"], "object", (3,)),
        ([1, None, 3], "object", (3,)),
        ([[1, 2], [3, 4], [5, 6]], "object", (3,)),
        ([np.zeros(n) for n in range(3)], "object", (3,)),
    ],
)
def test_a_column_is_numbers_where_its_values_are_alike(tmp_path, values, dtype, shape):
    ds = dataset(tmp_path, [{"x": value} for value in values], chunk_size=2)
    for _ in range(2):  # the second time from the cache
        column = ds.column("x")
        assert (column.dtype, column.shape, plain(list(column))) == (dtype, shape, plain(values))
        column[0] = column[1]
    assert len(ds[:0].column("x")) == 0


def test_tuples_and_bare_values_have_columns_too(tmp_path):
    pairs = dataset(tmp_path / "pairs", [(n, "x" * n) for n in range(4)])
    assert pairs.column(0).tolist() == pairs.lengths(1).tolist() == [0, 1, 2, 3]
    assert pairs.map({1: len}).column(1).tolist() == [0, 1, 2, 3]
    assert dataset(tmp_path / "bare", [[1], [], [1, 2]]).lengths("tokens").tolist() == [1, 0, 2]


def test_lengths_count_items_or_bytes(tmp_path):
    values = [
        np.zeros((5, 3)),
        np.zeros((4, 0)),
        [1, 2],
        [0.5] * 3,
        [True],
        "äb",
        b"1234",
        None,
        torch.ones(6),
    ]
    ds = dataset(tmp_path, [*({"x": value} for value in values), {"y": 1}], chunk_size=4)
    assert (ds.lengths("x").tolist(), ds.lengths("x").dtype) == ([5, 4, 2, 3, 1, 3, 4, 0, 6, 0], np.int64)
    with pytest.raises(ColumnError, match=r"Sample 9 of .* has a value with no length in the column 'y'"):
        ds.lengths("y")


def test_a_map_changes_a_column_and_a_transform_of_samples_does_not(docs, docs_url):
    assert docs.map(relabel).column("id")[3] == docs.map({"id": lambda n: -n}).column("id")[3] == -3
    assert docs.map({"tokens": lambda own: own[:2]}).lengths("tokens").max() == 2
    assert docs.map({"tokens": lambda own: 1 / 0}).column("id")[3] == 3
    assert sf.StreamingDataset(docs_url, ["tokens"], transform=len).column("id")[3] == 3
    assert Doubled(docs_url).column("id")[3] == 6


def test_bad_columns_are_named(docs):
    with pytest.raises(ColumnError, match="Did you mean 'tokens'"):
        docs.lengths("token")
    with pytest.raises(ColumnError, match="single numbers, which have no length"):
        docs.lengths("id")
    for name in ("column", "lengths", "indices", "zip", "rename", "balance", "to_arrow"):
        with pytest.raises(OptionError, match="each source"):
            getattr(sf.CombinedStreamingDataset([docs]), name)


def test_a_subclass_may_keep_its_own_attributes_under_the_new_names(docs_url):
    names = ["indices", "lengths", "column", "zip", "rename", "balance", "to_arrow", "save", "compute"]

    class Own(sf.StreamingDataset):
        def __init__(self, url):
            super().__init__(url)
            for name in names:
                setattr(self, name, [name])

    ds = Own(docs_url)
    assert [getattr(ds, name) for name in names] == [[name] for name in names]
    assert len(ds.filter(lambda batch: batch["id"] < 5, batched=True).pack(2)) == 15


def test_a_machine_reads_a_column_once_for_all_its_views(s3, proxy, tmp_path):
    remote = Remote.write(s3, 400)
    ds = remote.open(proxy, cache_dir=tmp_path)
    proxy.reset()
    assert ds[:30].column("id").tolist() == list(range(30))
    assert proxy.requests == 4  # a small view reads only its own blocks
    assert (ds.column("id").tolist(), ds.lengths("data").tolist()) == (list(range(400)), [2000] * 400)
    assert proxy.bytes_served < 0.02 * remote.size
    for path in entries(tmp_path):
        if path.name.count("-") == 2:  # what was downloaded
            path.unlink()
    again = remote.open(proxy, cache_dir=tmp_path).rename({"id": "n"})[::-7]
    proxy.reset()
    assert again.zip(again).column("n").tolist() == list(range(400))[::-7]
    assert again.lengths("data").tolist() == [2000] * 58
    assert proxy.requests == 0


def test_a_column_of_many_blocks_is_read_in_parts(tiny_chunks):
    ds = sf.StreamingDataset(tiny_chunks)
    chosen = [9999, 0, 2048, 2047, 2046, 5000, 0]
    assert ds.select(chosen).column("value").tolist() == chosen
    assert groups(ds.select(chosen)._view, "value", 9).values == sorted(set(chosen))


@pytest.mark.parametrize(
    ("values", "distinct"),
    [
        ([7, -2, 7, 1000], [-2, 7, 1000]),
        (["b", "a", "b", "c"], ["a", "b", "c"]),
        ([[2, 1], np.array([1, 2]), (2, 1), [3]], [(1, 2), (2, 1), (3,)]),
        ([1, "1", 1.0, 2], ["1", 1, 2]),
    ],
)
def test_groups_are_compact_codes_of_sorted_values(tmp_path, values, distinct):
    ds = dataset(tmp_path, [{"x": value} for value in values], chunk_size=3)
    found = groups(ds._view, "x", 3)
    assert (found.codes.tolist(), found.codes.dtype, found.values) == ([1, 0, 1, 2], np.uint8, distinct)
    assert groups(ds[::2]._view, "x", 1).values == distinct[1:2]
    with pytest.raises(ColumnError, match="more than 2 distinct values"):
        groups(ds._view, "x", 2)


def test_a_small_view_has_groups_in_a_column_that_has_too_many(tmp_path):
    with sf.Writer(tmp_path) as writer:
        writer.write_batch({"id": np.arange(70_000)})
        writer.write({"id": -1, "text": "x" * 5000})
    ds = sf.StreamingDataset(tmp_path)
    assert groups(ds.select([9, 3, 9])._view, "id", 2).codes.tolist() == [1, 0, 1]
    with pytest.raises(ColumnError, match="length 5,000, which cannot name a group"):
        groups(ds._view, "text", 2)


@pytest.mark.parametrize("odd", [{"x": None}, {"x": float("nan")}, {}])
def test_a_sample_without_a_group_is_named(tmp_path, odd):
    ds = dataset(tmp_path, [{"x": 1.0}, {"x": 2.0}, odd])
    with pytest.raises(ColumnError, match=r"Sample 2 of .* has no group: its 'x' is None, NaN or missing"):
        groups(ds._view, "x", 9)
    assert groups(ds[:2]._view, "x", 9).values == [1, 2]


def test_a_batched_predicate_gets_what_the_loader_gives(docs):
    def is_long(batch):
        assert isinstance(batch["id"], torch.Tensor)
        return [len(own) > 9 for own in batch["tokens"]]

    assert (
        docs.filter(is_long, batched=True).indices.tolist()
        == np.flatnonzero(docs.lengths("tokens") > 9).tolist()
    )
    assert len(docs.map(relabel).filter(lambda batch: batch["id"] > -5, batched=True)) == 5
    assert len(docs[:0].filter(is_long, batched=True)) == 0


@pytest.mark.parametrize(
    "predicate",
    [lambda batch: True, lambda batch: batch["id"], lambda batch: [True] * (len(batch["id"]) + 1)],
)
def test_a_batched_predicate_must_give_a_bool_for_each_row(docs, predicate):
    with pytest.raises(OptionError, match=r"Sample 0 of .*one bool for each row"):
        docs.filter(predicate, ["id"], batched=True)
