"""Folders as their makers leave them give what the makers' own readers give."""

import json
import shutil
import tarfile

import datasets
import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamfmt as sf
from tests.support.raw_input import advice, convert, picture, put, read, refusal, same, samples


def numbers(*values):
    return datasets.Dataset.from_dict({"x": values})


def parquet(path, *values):
    pq.write_table(pa.table({"x": values}), put(path, b""))


def test_a_saved_dataset_has_only_the_files_that_its_state_lists():
    numbers(*range(12)).save_to_disk("in", num_shards=3)
    numbers(*range(100, 106)).save_to_disk("in", num_shards=2)
    datasets.load_from_disk("in").shuffle(seed=1).map(lambda row: {"x": -1})
    assert "does not list are left out: 5" in convert("in", "out").stderr
    assert samples() == list(datasets.load_from_disk("in"))


def test_the_splits_of_a_saved_dictionary_are_told_and_can_be_chosen(here):
    datasets.DatasetDict(old=numbers(9)).save_to_disk("in")
    datasets.DatasetDict(train=numbers(1), train_extra=numbers(2), val=numbers(3)).save_to_disk("in")
    told = convert("in", "joined").stderr
    assert samples("joined") == [{"x": 1}, {"x": 2}, {"x": 3}]
    convert("in", "out", *advice(told.partition("The splits")[2], "--subset"))
    assert samples() == list(datasets.load_from_disk("in")["train"])
    assert read("in", subset="validation").column("x") == read("in", subset="val").column("x") == [3]
    assert "Did you mean 'train'" in refusal("in", "other", "--subset=trian")
    (here / "in/val/data-00000-of-00001.arrow").unlink()
    assert "is missing, though in/val/state.json lists it" in refusal("in", "other")


def test_the_cache_of_a_loaded_dataset_leaves_out_its_mapped_copies(here):
    put(here / "a.jsonl", '{"x": 1}')
    loaded = datasets.Dataset.from_json("a.jsonl", cache_dir="cache")
    loaded.map(lambda row: {"x": 2})
    assert read("cache").clean == list(loaded)


@pytest.mark.parametrize(
    "names",
    [
        ["data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"],
        ["train/0.parquet", "test/0.parquet"],
        ["my_training_set.parquet", "eval2.parquet"],
    ],
)
def test_splits_are_found_as_the_hub_finds_them(here, names):
    for number, name in enumerate(names):
        parquet(here / "in" / name, number)
    assert "are joined" in convert("in", "out").stderr
    for split, rows in datasets.load_dataset("in", cache_dir="cache").items():
        assert read("in", subset=split).clean == list(rows)


def test_a_card_says_which_files_make_each_configuration(here):
    for number, name in enumerate(["full/a", "full/b", "small/a", "stale/a"]):
        parquet(here / f"in/{name}.parquet", number)
    card = """---
configs:
- config_name: everything
  default: true
  data_files:
  - {split: train, path: full/a*}
  - {split: test, path: [full/b.parquet]}
- {config_name: tiny, data_dir: small}
---
"""
    put(here / "in/README.md", card)
    told = convert("in", "joined").stderr
    assert samples("joined") == [{"x": 0}, {"x": 1}]
    convert("in", "out", *advice(told, "--subset"))
    assert samples() == list(datasets.load_dataset("in", "tiny", split="train", cache_dir="cache"))
    test = list(datasets.load_dataset("in", split="test", cache_dir="cache"))
    assert read("in", subset="test").clean == read("in", subset="everything/test").clean == test


def test_the_hubs_cache_gives_the_main_revision_once(here):
    blobs = {"a.png": picture(1), "metadata.csv": "file_name,n\na.png,1\n"}
    for revision in ("old", "new"):
        (here / "in/snapshots" / revision).mkdir(parents=True)
        for number, (name, content) in enumerate(blobs.items()):
            (here / "in/snapshots" / revision / name).symlink_to(put(here / f"in/blobs/{number}", content))
    put(here / "in/refs/main", "new")
    assert read("in").column("path") == ["snapshots/new/a.png"]
    assert read("in/snapshots/old").column("n") == [1]


def test_nested_features_keep_their_meaning():
    features = {
        "tags": datasets.List(datasets.ClassLabel(names=["O", "PER"])),
        "extra": datasets.Json(),
        "grid": datasets.Array2D((None, 2), "float32"),
        "object": {"kind": datasets.ClassLabel(names=["cat"])},
    }
    row = {"tags": [0, 1], "extra": {"a": [1, "x"]}, "grid": [[1, 2]], "object": {"kind": 0}}
    datasets.Dataset.from_list([row], datasets.Features(features)).to_parquet("a.parquet")
    convert("a.parquet", "out")
    assert same(samples(), [row | {"grid": np.array([[1, 2]], np.float32)}])
    assert sf.StreamingDataset("out").metadata == {
        "column_classes": {"tags": ["O", "PER"], "object.kind": ["cat"]}
    }


def test_the_rate_of_audio_is_recorded():
    schema = datasets.Features({"sound": datasets.Audio(sampling_rate=16_000)}).arrow_schema
    pq.write_table(pa.table({"sound": [{"bytes": b"RIFF", "path": "a.wav"}]}, schema), "a.parquet")
    convert("a.parquet", "out")
    assert sf.StreamingDataset("out").metadata == {"sampling_rates": {"sound": 16_000}}


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("options", [[], ["--format=parquet"]])
def test_a_delta_table_gives_its_live_rows(here, checkpoint, options):
    deltalake.write_deltalake("in", pa.table({"x": [0], "town": ["gone"]}), partition_by=["town"])
    deltalake.write_deltalake(
        "in", pa.table({"x": [1, 2, 3, 4], "town": ["a b", "a b", "c", None]}), mode="overwrite"
    )
    if checkpoint:
        deltalake.DeltaTable("in").create_checkpoint()
        (here / f"in/_delta_log/{0:020}.json").unlink()
    deltalake.DeltaTable("in").delete("x = 1")
    assert "Delta log does not list" in convert("in", "out", *options).stderr
    live = deltalake.DeltaTable("in").to_pyarrow_table().sort_by("x").to_pylist()
    assert sorted(samples(), key=lambda row: row["x"]) == live
    assert read("in/town=*/*.parquet").noted("is a Delta table")


def test_tables_that_hide_deleted_rows_otherwise_are_refused_by_name(here):
    parquet(here / "delta/a.parquet", 1)
    put(
        here / f"delta/_delta_log/{0:020}.json",
        json.dumps({"add": {"path": "a.parquet", "deletionVector": {"a": 1}}}),
    )
    assert "Delta table" in refusal("delta", "out") and "deletion vectors" in refusal("delta", "out")
    parquet(here / "iceberg/data/a.parquet", 1)
    put(here / "iceberg/metadata/v1.metadata.json", "{}")
    assert "Iceberg table" in refusal("iceberg", "out", "--format=parquet")


def test_what_spark_has_not_committed_is_left_out(here):
    for name in ("day=1/part-00000.parquet", "day=1/_temporary/0/part-00000.parquet"):
        parquet(here / "batch" / name, 1)
    for name in ("_SUCCESS", "day=1/.part-00000.parquet.crc", "day=1_$folder$"):
        put(here / "batch" / name, "")
    assert read("batch").clean == [{"x": 1, "day": 1}]
    for number in range(2):
        put(here / f"stream/part-0000{number}.json", json.dumps({"x": number}))
    put(here / "stream/_spark_metadata/0", 'v1\n{"path":"file:///old/part-00001.json","action":"add"}')
    assert read("stream").clean == [{"x": 1}]


def test_a_pointer_of_git_lfs_is_not_taken_for_data(here):
    put(here / "in/a.txt", f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n")
    assert "git lfs pull" in refusal("in", "out")


def test_missing_shards_and_second_copies_are_told(here):
    for name in (
        "a-00000-of-00003.jsonl",
        "b-00000-of-00001.jsonl",
        "b-00000-of-00002.jsonl",
        "c.jsonl",
        "c.jsonl.gz",
    ):
        put(here / "in" / name, "{}")
    reading = read("in")
    assert reading.noted("Only 1 of the 3 shards") and reading.noted("2 different saves")
    assert reading.noted("c.jsonl.gz lies beside")


def test_img2datasets_shards_convert_as_tars_or_as_folders(here):
    for shard in ("00000", "00001"):
        for name, content in {"jpg": picture(0, "JPEG"), "txt": shard, "json": "{}"}.items():
            put(here / f"files/{shard}/{shard}0000.{name}", content)
        with tarfile.open(put(here / f"tars/{shard}.tar", b""), "w") as archive:
            archive.add(f"files/{shard}", ".")
        for folder in ("files", "tars"):
            parquet(here / folder / f"{shard}.parquet", 1)
            put(here / folder / f"{shard}_stats.json", "{}")
    assert read("tars").column("txt") == read("files").column("text") == ["00000", "00001"]
    assert list(read("files").clean[0]) == ["image", "json", "text", "path"]


def test_an_archive_is_read_as_its_error_advises(here):
    put(here / "in/cat/a.png", picture(0))
    shutil.make_archive("archive", "zip", "in")
    convert(refusal("archive.zip", "out").split()[-1].rstrip("."), "out")
    assert samples()[0]["path"] == "cat/a.png"
