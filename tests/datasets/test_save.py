"""save stores a view's samples as a Writer would, and keeps the bytes of what nothing changes."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import pytest
import torch

import streamfmt as sf
from streamfmt.errors import ExistsError, OptionError, StreamfmtWarning, UnsupportedValueError
from tests.format.sameness import assert_same
from tests.support.folders import write

SAMPLES = {
    "dicts": lambda rng: {
        "n": rng.randrange(9),
        "pair": np.ones((2, 3), "u1"),
        "half": torch.ones(70, dtype=torch.bfloat16),
        "tokens": np.arange(rng.randrange(1, 400), dtype="u2"),
        **({"rare": rng.choice([None, "a", [1.5]])} if rng.random() < 0.1 else {}),
    },
    "tuples": lambda rng: (rng.random(), "text", b"x" * rng.randrange(300))[: rng.randint(2, 3)],
    "mixed": lambda rng: rng.choice([{"a": 1}, {}, (1, "b"), 2.5]),
}
VIEWS = {
    "all": lambda ds: ds,
    "shuffled": lambda ds: ds.select(random.Random(0).choices(range(len(ds)), k=70)),
    "split": lambda ds: ds.split([0.3, 0.7])[0],
    "mapped": lambda ds: ds.map(lambda sample: [sample]),
    "empty": lambda ds: ds[:0],
}


def check(view, tmp_path, **options):
    saved = view.save(tmp_path / "saved", block_bytes=3000, progress=False, **options)
    write(tmp_path / "written", view, block_bytes=3000)
    assert_same(list(saved), list(view))
    assert saved.fingerprint == sf.StreamingDataset(tmp_path / "written").fingerprint


def source(tmp_path, kind, **options):
    rng = random.Random(0)
    write(tmp_path / "source", (SAMPLES[kind](rng) for _ in range(100)), block_bytes=2000)
    return sf.StreamingDataset(tmp_path / "source", **options)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("kind", SAMPLES)
def test_a_view_is_stored_as_a_writer_would_store_its_samples(tmp_path, kind, view):
    check(VIEWS[view](source(tmp_path, kind)), tmp_path)


def test_a_packed_view_is_saved_as_its_sequences(tmp_path):
    check(source(tmp_path, "dicts").pack(64), tmp_path)


def test_chosen_places_of_tuples_are_numbered_anew(tmp_path):
    check(source(tmp_path, "tuples", columns=[2, 0]), tmp_path)


def test_a_zip_is_saved_as_one_dataset_by_workers(tmp_path):
    ds = source(tmp_path, "dicts")
    computed = ds.compute(lambda batch: {"m": batch["n"] + 1}, tmp_path / "m", ["n"], progress=False)
    with ThreadPoolExecutor(2) as executor:
        check(ds.zip(computed).rename({"n": "label"}), tmp_path, executor=executor)
    assert computed[::-1].save(tmp_path / "copy", progress=False).metadata == {}


def test_large_and_small_rows_come_back_in_order(tmp_path):
    samples = [bytes([n]) * (3 << 20 if n % 9 == 4 else n) for n in range(40)]
    write(tmp_path / "source", samples, compression=None)
    assert list(sf.StreamingDataset(tmp_path / "source")[::-1].save(tmp_path / "out")) == samples[::-1]


PHOTO = sf.Image(PIL.Image.new("RGB", (8, 6)), format="jpeg")


@pytest.fixture
def photos(tmp_path):
    samples = [{"image": PHOTO, "nested": [PHOTO], "other": PHOTO, "label": n} for n in range(3)]
    write(tmp_path / "photos", samples, metadata={"classes": ["a", "b", "c"]})
    return tmp_path / "photos"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("options", "other"),
    [
        ({}, PHOTO),
        ({"transform": {"other": lambda image: image.size}}, (8, 6)),
        ({"decode": {"other": sf.DecodeImage(2)}, "transform": {"other": lambda pixels: pixels.numel()}}, 12),
        ({"decode": {"other": sf.Seekable()}}, PHOTO),
    ],
)
def test_files_that_nothing_changes_keep_their_bytes(photos, tmp_path, options, other):
    saved = sf.StreamingDataset(photos, **options)[1:].save(tmp_path / "out", metadata={"part": 1})
    assert saved.metadata == {"classes": ["a", "b", "c"], "part": 1}
    stored = sf.StreamingDataset(tmp_path / "out", decode=False)[0]
    assert stored == {"image": PHOTO, "nested": [PHOTO], "other": other, "label": 1}


def test_files_that_pass_through_a_function_of_whole_samples_are_warned_of(photos, tmp_path):
    with pytest.warns(StreamfmtWarning, match="decode=False"):
        sf.StreamingDataset(photos).map(dict).save(tmp_path / "out")


def test_refusals_name_their_cause(photos, tmp_path):
    ds = sf.StreamingDataset(photos)
    with pytest.raises(ExistsError, match="overwrite"):
        ds.save(photos)
    with pytest.raises(OptionError, match="Did you mean 'compression'"):
        ds.save(tmp_path / "out", compresion=None)
    with pytest.raises(UnsupportedValueError, match=r"Sample 2 of .*key 'label'"):
        ds.map({"label": lambda n: ... if n == 2 else n}).save(tmp_path / "out")
