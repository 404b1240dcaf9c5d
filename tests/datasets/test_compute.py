"""compute stores a function of each batch, row for row beside the view that it was called on."""

import os
import random
import signal
import subprocess
import sys

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import streamfmt as sf
from streamfmt.errors import NotFoundError, OptionError, StateError, UnsupportedValueError
from tests.support.folders import write
from tests.support.optimizing import contents_of


@pytest.fixture
def ds(tmp_path):
    write(tmp_path / "source", ({"n": n, "text": "x" * (n % 90)} for n in range(200)), block_bytes=1000)
    return sf.StreamingDataset(tmp_path / "source")


def double(batch):
    return {"double": batch["n"] * 2, "pid": [os.getpid()] * len(batch["n"])}


def compute(ds, fn, url, **options):
    return ds.compute(fn, url, **{"batch_size": 16, "progress": False, **options})


def block_ends(place):
    return set(contents_of(place).blocks["rows"].cumsum().tolist())


def test_fn_gets_whole_batches_of_the_chosen_columns_in_this_process(ds, tmp_path, capsys):
    seen = []
    result = ds.compute(lambda batch: seen.append(batch) or double(batch), tmp_path / "out", ["n"], 64)
    assert [(list(batch), len(batch["n"])) for batch in seen] == [(["n"], 64)] * 3 + [(["n"], 8)]
    assert ds.zip(result)[77] == {**ds[77], "double": torch.tensor(154), "pid": os.getpid()}
    assert "200 samples" in capsys.readouterr().err


def test_blocks_end_with_the_source_s_and_at_block_bytes(ds, tmp_path):
    compute(ds, double, tmp_path / "narrow")
    assert block_ends(tmp_path / "narrow") == block_ends(tmp_path / "source")
    compute(
        ds, lambda batch: {"wide": np.zeros((len(batch["n"]), 100), "u1")}, tmp_path / "wide", block_bytes=500
    )
    assert block_ends(tmp_path / "wide") > block_ends(tmp_path / "source")
    assert contents_of(tmp_path / "wide").blocks["rows"].max() == 5


VIEWS = {
    "slice": lambda ds: ds[5:150:3],
    "shuffled": lambda ds: ds.select(random.Random(0).choices(range(200), k=70)),
    "mapped": lambda ds: ds.map(lambda sample: {"n": sample["n"] + 1}),
    "renamed": lambda ds: ds.rename({"n": "m"}).rename({"m": "n"}),
    "empty": lambda ds: ds[:0],
}


@pytest.mark.parametrize("take", VIEWS.values(), ids=VIEWS)
def test_the_result_of_a_view_zips_with_that_view(ds, tmp_path, take):
    view = take(ds)
    both = view.zip(compute(view, double, tmp_path / "out", columns=["n"]))
    assert [int(sample["double"]) for sample in both] == [2 * sample["n"] for sample in view]


def test_the_result_is_refused_beside_other_samples(ds, tmp_path):
    result = compute(ds[:100], double, tmp_path / "out", metadata={"model": "v1"})
    assert result.metadata["model"] == "v1"
    with pytest.raises(OptionError, match="computed from other samples"):
        ds[100:].zip(result)


def test_workers_store_the_same_dataset_with_the_same_random_crops(tmp_path):
    rng = random.Random(0)
    images = (PIL.Image.frombytes("RGB", (20, 20), rng.randbytes(1200)) for _ in range(24))
    write(
        tmp_path / "photos", ({"image": sf.Image(image, format="png")} for image in images), block_bytes=9000
    )
    photos = sf.StreamingDataset(tmp_path / "photos", decode={"image": sf.DecodeImage(4, crop="random")})
    here = compute(photos, lambda batch: {"crop": batch["image"]}, tmp_path / "here", batch_size=5)
    shared = compute(
        photos, lambda batch: {"crop": batch["image"]}, tmp_path / "shared", batch_size=7, num_workers=1
    )
    assert here[0]["crop"].shape == (3, 4, 4)
    assert here.fingerprint == shared.fingerprint


def test_a_label_beside_images_downloads_under_a_twentieth(s3, proxy, tmp_path):
    rng = random.Random(0)
    write(s3, ({"image": rng.randbytes(20_000), "n": n} for n in range(200)), block_bytes="400kB")
    remote = sf.StreamingDataset(s3.url, storage_options=proxy.options)
    assert compute(remote, double, tmp_path / "out", columns=["n"]).column("double").sum() == 199 * 200
    assert 0 < proxy.bytes_served < 0.05 * 200 * 20_000


@pytest.mark.parametrize(
    ("fn", "error", "words"),
    [
        (lambda batch: {"n": batch["n"][1:]}, OptionError, "samples 0 to 15.*15 rows for a batch of 16"),
        (lambda batch: {"n": batch["n"], "m": [1]}, OptionError, "equally long"),
        (lambda batch: {"mean": batch["n"].sum()}, OptionError, "'mean' is a single Tensor"),
        (lambda batch: batch["n"], OptionError, "not a dict of named columns"),
        (lambda batch: {}, OptionError, "not a dict of named columns"),
        (
            lambda batch: {"n": [n if n != 40 else ... for n in batch["n"]]},
            UnsupportedValueError,
            "Sample 40 .*'n'",
        ),
        (lambda batch: 1 / 0, ZeroDivisionError, "samples 0 to 15"),
    ],
)
def test_a_bad_result_is_named_and_commits_nothing(ds, tmp_path, fn, error, words):
    with pytest.raises(error, match=words):
        compute(ds, fn, tmp_path / "out")
    with pytest.raises(NotFoundError):
        sf.StreamingDataset(tmp_path / "out")


@pytest.mark.parametrize("options", [{"mode": "append"}, {"on_error": "skip"}, {"batch_size": 0}])
def test_options_that_would_misalign_the_rows_are_refused(ds, tmp_path, options):
    with pytest.raises(OptionError, match=next(iter(options))):
        compute(ds, double, tmp_path / "out", **options)


def test_a_resume_does_only_what_is_left_and_only_for_the_same_columns(ds, tmp_path):
    firsts = []

    def fn(batch, fails_at=None):
        firsts.append(int(batch["n"][0]))
        if firsts[-1] == fails_at:
            raise RuntimeError("out of memory")
        return double(batch)

    with pytest.raises(RuntimeError, match="out of memory"):
        compute(ds, lambda batch: fn(batch, fails_at=96), tmp_path / "out")
    with pytest.raises(StateError, match="columns"):
        compute(ds.zip(compute(ds, double, tmp_path / "other")), fn, tmp_path / "out", resume=True)
    firsts.clear()
    resumed = compute(ds, fn, tmp_path / "out", resume=True)
    assert firsts == list(range(96, 200, 16))
    assert resumed.fingerprint == sf.StreamingDataset(tmp_path / "other").fingerprint


KILLED = """
import glob, os, sys, streamfmt as sf
def fn(batch):
    if glob.glob(sys.argv[2] + "/chunks/" + "?" * 32):
        os.kill(os.getpid(), 9)
    return {"double": batch["n"] * 2}
sf.StreamingDataset(sys.argv[1]).compute(fn, sys.argv[2], batch_size=4, chunk_size=8, progress=False)
"""


def test_a_killed_run_leaves_chunks_but_no_dataset(ds, tmp_path):
    killed = subprocess.run(
        [sys.executable, "-c", KILLED, tmp_path / "source", tmp_path / "out"], check=False
    )
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(NotFoundError):
        sf.StreamingDataset(tmp_path / "out")


def test_a_finished_result_is_refused_with_advice_that_works(tmp_path):
    with sf.Writer(tmp_path / "data") as writer:
        writer.write({"n": 1})
    ds = sf.StreamingDataset(tmp_path / "data")
    ds.compute(dict, tmp_path / "copy")
    with pytest.raises(sf.errors.ExistsError, match="finished result, open it"):
        ds.compute(dict, tmp_path / "copy", resume=True)


def test_parquet_in_place_is_computed_zipped_and_saved_but_not_into_its_own_folder(tmp_path):
    (folder := tmp_path / "parquet").mkdir()
    rows = [{"id": n, "text": None if n == 7 else "a" * n, "meta": {"n": n}} for n in range(30)]
    pq.write_table(pa.Table.from_pylist(rows), folder / "0.parquet", row_group_size=8)
    ds = sf.StreamingDataset(folder)
    both = ds.zip(ds.compute(lambda batch: {"twice": 2 * batch["id"]}, tmp_path / "twice", ["id"], 7))
    saved = both[5:].save(tmp_path / "saved")
    assert list(saved) == [row | {"twice": 2 * row["id"]} for row in rows[5:]]
    with pytest.raises(sf.errors.OptionError, match="another folder"):
        both[5:].save(folder)
    assert len(sf.StreamingDataset(folder)) == 30


def test_a_column_that_only_a_transform_makes_is_refused_with_advice_that_works(tmp_path):
    with sf.Writer(tmp_path) as writer:
        writer.write({"n": 1})
    with pytest.raises(sf.errors.ColumnError, match="give that function to map"):
        sf.StreamingDataset(tmp_path, transform=lambda sample: {"new": 2}).column("new")
    assert sf.StreamingDataset(tmp_path).map(lambda sample: {"new": 2}).column("new").tolist() == [2]
