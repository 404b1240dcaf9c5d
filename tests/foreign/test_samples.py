"""Data that is read in place gives the samples of its conversion, and those that were written."""

import datetime as dt
import decimal
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamfmt as sf
from streamfmt.errors import InputError, NotFoundError, OptionError
from tests.converting.made import make
from tests.sources.mds import make_shards
from tests.support import foreign
from tests.support.foreign import first_tokens, plain
from tests.support.raw_input import convert, picture, put

LITDATA = ("arrow", "batch", "chunk", "rich", "sample", "tokens", "tuples")
MDS = ("plain", "zstd", "gz", "br", "snappy", "jpeg", "zstd/*.mds.zstd", "plain/shard.00001.mds")


def assert_like_its_conversion(source, **options):
    """Compare samples, batches and metadata, and return the samples."""
    shutil.rmtree("out", ignore_errors=True)
    convert(source, "out", "--arrays")
    ours, converted = sf.StreamingDataset(source, **options), sf.StreamingDataset("out", **options)
    samples = list(ours)
    assert plain(samples) == plain(list(converted))
    assert plain(ours[len(ours) - 1]) == plain(samples[-1])
    assert plain(list(sf.StreamingDataLoader(ours, 4))) == plain(list(sf.StreamingDataLoader(converted, 4)))
    assert ours.metadata == converted.metadata
    return samples


@pytest.mark.parametrize("name", MDS)
def test_shards_of_mosaic_s_writer(name):
    samples = assert_like_its_conversion(f"{make_shards.FOLDER}/{name}")
    if name != "jpeg":
        assert plain(samples) == plain([make_shards.sample(sample["id"]) for sample in samples])


@pytest.mark.parametrize(
    "name", [name for name in LITDATA if name not in ("batch", "chunk", "rich", "sample")]
)
def test_chunks_of_litdata_s_writer(name):
    assert len(assert_like_its_conversion(make.FOLDER / name)) == make.COUNT


@pytest.mark.parametrize("name", ["batch", "chunk", "rich", "sample"])
def test_every_encoding_and_compression_of_litdata_s(name):
    columns = [key for key in make.rich_row(0) if key != "sizes"]  # only a scan would show its one shape
    samples = assert_like_its_conversion(make.FOLDER / name, columns=columns)
    assert plain(samples) == plain(
        [{key: make.rich_row(n)[key] for key in columns} for n in range(make.COUNT)]
    )
    assert plain(sf.StreamingDataset(make.FOLDER / name)[0]["sizes"]) == plain(np.array([1, 2]))


@pytest.mark.parametrize(
    "name", ["", "/web_text_document", "/web_text_document.idx", "/web_text_document.bin"]
)
def test_megatron_s_files_go_by_either_name_or_their_prefix(name):
    samples = assert_like_its_conversion(f"{make.FOLDER}/megatron{name}")
    assert plain(samples) == plain([{"tokens": make.tokens(number)} for number in range(make.COUNT)])


def many_types(rows=9):
    numbers = range(rows)
    columns = {
        "int": pa.array(numbers, pa.int16()),
        "huge": pa.array([2**64 - 1 - n for n in numbers], pa.uint64()),
        "holes": [None if n == 7 else n for n in numbers],
        "half": pa.array(np.arange(rows, dtype="f2")),
        "float": pa.array(numbers, pa.float32()),
        "bool": [n % 2 == 0 for n in numbers],
        "text": [f"é{n}" * n for n in numbers],
        "category": pa.array(["a", None, "b"] * (rows // 3)).dictionary_encode(),
        "bytes": [bytes(n) for n in numbers],
        "ragged": pa.array([list(range(n % 3 + 1)) for n in numbers], pa.list_(pa.uint16())),
        "equal": [[n, n] for n in numbers],
        "equal_at_first": [[1, 2] if n < 7 else [1] * (n - 6) * (n - 6) for n in numbers],
        "fixed": pa.array([[n, 0.5] for n in numbers], pa.list_(pa.float32(), 2)),
        "gaps": [[[], None, [1, None], [2]][n % 4] for n in numbers],
        "nested": [{"ids": [n], "tags": ["x"], "inner": {"when": dt.date(2020, 1, 1 + n)}} for n in numbers],
        "map": pa.array([[("k", n)] for n in numbers], pa.map_(pa.string(), pa.int32())),
        "time": [dt.datetime(2020, 1, 1, n) for n in numbers],
        "price": [decimal.Decimal(f"{n}.10") for n in numbers],
        "nothing": pa.nulls(rows),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((rows, 2, 2), "f4")),
    }
    return pa.table(columns)


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "snappy"},
        {"compression": "zstd", "data_page_version": "2.0", "write_page_checksum": True},
        {"compression": "gzip", "use_dictionary": False},
        {"compression": "none", "use_deprecated_int96_timestamps": True},
    ],
)
def test_parquet_of_many_types(options):
    pq.write_table(many_types(), "a.parquet", row_group_size=3, **options)
    samples = assert_like_its_conversion("a.parquet")
    for ours, theirs in zip(samples, pq.read_table("a.parquet").to_pylist(), strict=True):
        for key in ("int", "huge", "holes", "text", "category", "ragged", "fixed", "gaps", "time", "price"):
            assert (ours[key].tolist() if isinstance(ours[key], np.ndarray) else ours[key]) == theirs[key]


def test_parquet_of_the_datasets_library_keeps_its_features():
    datasets = pytest.importorskip("datasets")
    features = {
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=["cat", "dog"]),
        "grid": datasets.Array2D((1, 2), "int8"),
    }
    rows = {"image": [{"bytes": picture(n), "path": None} for n in range(5)], "label": [0, 1, 0, 1, 1]}
    theirs = datasets.Dataset.from_dict({**rows, "grid": [[[1, 2]]] * 5}, datasets.Features(features))
    theirs.to_parquet("a.parquet")
    samples = assert_like_its_conversion("a.parquet")
    assert plain([sample["image"] for sample in samples]) == plain(list(theirs["image"]))
    assert sf.StreamingDataset("a.parquet").metadata == {"classes": ["cat", "dog"]}


def test_hive_s_partitions_are_columns_and_spark_s_leftovers_are_not_data():
    table = pa.table({"x": range(6), "year": [2020, 2021, None] * 2, "land": ["1", "b", "b"] * 2})
    pq.write_to_dataset(table, "in", ["year", "land"])
    put(Path("in/_SUCCESS"), "")
    put(Path("in/README.md"), "About")
    samples = assert_like_its_conversion("in")
    assert sorted(samples, key=lambda sample: sample["x"]) == table.to_pylist()
    assert list(sf.StreamingDataset("in", ["land"])) == [{"land": sample["land"]} for sample in samples]


def test_a_glob_and_a_list_choose_files_in_their_order(documents, tmp_path):
    files = foreign.shard_files(foreign.write("parquet", tmp_path / "in", documents, 12))
    assert first_tokens(sf.StreamingDataset("in/*[12].parquet")) == list(range(12, 36))
    assert first_tokens(sf.StreamingDataset([files[4], str(files[0])])) == [*range(48, 60), *range(12)]


def test_format_settles_a_doubt(documents, tmp_path):
    foreign.write("parquet", tmp_path / "in", documents, 60)
    put(tmp_path / "in/notes.csv", "a,b\n1,2\n")
    with pytest.raises(InputError, match=r"part-00000\.parquet.*format='parquet'"):
        sf.StreamingDataset("in")
    with pytest.warns(sf.StreamfmtWarning, match=r"left out.*notes\.csv"):
        assert len(sf.StreamingDataset("in", format="parquet")) == 60
    with pytest.raises(NotFoundError, match="no dataset"):
        sf.StreamingDataset("in", format="streamfmt")
    with pytest.raises(OptionError, match="megatron"):
        sf.StreamingDataset("in", format="csv")


def test_splits_are_not_joined_silently():
    for split in ("train", "test"):
        pq.write_table(pa.table({"x": [1]}), put(Path(f"in/data/{split}-00000-of-00001.parquet"), ""))
    with pytest.warns(sf.StreamfmtWarning, match="test, train are joined.* a glob") as caught:
        assert len(sf.StreamingDataset("in")) == 2
    assert "--" not in str(caught[0].message)


def test_empty_files_and_row_groups_hold_no_samples():
    empty = pa.table({"x": pa.array([], pa.int64())})
    pq.write_table(empty, put(Path("in/a.parquet"), ""))
    assert list(sf.StreamingDataLoader(sf.StreamingDataset("in"), 2, shuffle=True)) == []
    pq.write_table(pa.table({"x": [5]}), "in/b.parquet")
    assert list(sf.StreamingDataset("in")) == [{"x": 5}]


def test_a_folder_of_folders_with_a_merged_index(documents, tmp_path):
    shards = []
    for part in (0, 1):
        folder = foreign.write("mds", tmp_path / f"in/{part}", documents[30 * part :][:30], 12)
        for entry in json.loads((folder / "index.json").read_text())["shards"]:
            entry["raw_data"]["basename"] = f"{part}/{entry['raw_data']['basename']}"
            shards.insert(0, entry)
    put(tmp_path / "in/index.json", json.dumps({"shards": shards}))
    assert first_tokens(assert_like_its_conversion("in"))[:7] == [*range(54, 60), 42]
    assert len(sf.StreamingDataset("in/index.json")) == 60


@pytest.mark.parametrize("kind", ["parquet", "mds", "litdata", "megatron"])
@pytest.mark.parametrize("short", [None, 20, 59])
def test_arrays_make_a_tensor_only_if_they_have_one_shape(kind, short, tmp_path):
    rows = [np.full(3 if number == short else 4, number, np.int32) for number in range(60)]
    dataset = sf.StreamingDataset(foreign.write(kind, tmp_path / "in", rows, 12))
    (batch,) = sf.StreamingDataLoader(dataset, 60)
    assert isinstance(batch["tokens"], list) == (short is not None)
    assert [row.tolist() for row in batch["tokens"]] == [row.tolist() for row in rows]
