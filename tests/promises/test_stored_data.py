"""What a release stored opens whole, and its loader states resume in the same order."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import streamfmt as sf
from tests.promises import behaviour, programs
from tests.promises.record import RELEASES, list_releases, load

pytestmark = pytest.mark.filterwarnings("ignore::streamfmt.StreamfmtWarning")


def recorded(kind):
    cases = [(release, name) for release in list_releases() for name in load(release, kind)]
    return pytest.mark.parametrize(("release", "name"), cases)


def data(release):
    return RELEASES / release / "data"


@recorded("datasets")
def test_a_released_dataset_gives_the_same_samples(release, name):
    assert behaviour.read_dataset(data(release), name) == load(release, "datasets")[name]


@recorded("states")
def test_a_released_state_is_followed_by_the_same_batches_on_any_cluster(release, name):
    state = load(release, "states")[name]
    assert behaviour.resume(data(release), name, state) == load(release, "batches")[name]


@recorded("states")
def test_a_loader_that_a_release_could_build_saves_exactly_its_state_on_every_rank(release, name):
    """torch.distributed.checkpoint fails on a key that a checkpoint lacks. It stores plain lists whole."""
    released = load(release, "states")[name]
    for state in behaviour.save_states(data(release), name):
        assert_extends(json.loads(json.dumps(state)), released)


def assert_extends(state, released):
    """Dicts have exactly the released keys, also inside lists. Only a list of plain values may grow."""
    assert type(state) is type(released)
    if isinstance(released, dict):
        assert state.keys() == released.keys()
        for key, value in released.items():
            assert_extends(state[key], value)
    elif isinstance(released, list):
        assert len(state) >= len(released)
        assert len(state) == len(released) or not any(isinstance(item, dict) for item in state)
        for item, value in zip(state, released):
            assert_extends(item, value)
    else:
        assert state == released


@pytest.mark.parametrize("release", list_releases())
def test_workers_follow_a_released_state_with_the_same_batches(release):
    name, options = programs.LOADERS["schedule"]
    batch_size = programs.make_loaders(data(release), "schedule", 1, 1)[0].batch_size
    dataset = programs.open_dataset(data(release), name)
    loader = sf.StreamingDataLoader(dataset, batch_size, num_workers=2, **options)
    loader.load_state_dict(load(release, "states")["schedule"])
    expected = load(release, "batches")["schedule"]["rank 0 of 1"]["batches"][:-1]
    assert list(map(behaviour.summarize, loader)) == expected


@pytest.mark.parametrize("release", list_releases())
def test_a_released_dataset_can_be_appended_to_and_verified(release, tmp_path):
    folder = shutil.copytree(data(release) / "notes", tmp_path / "notes")
    with sf.Writer(folder, mode="append") as writer:
        writer.write({"id": -1})
    *samples, added = sf.StreamingDataset(folder)
    assert behaviour.digest(samples) == load(release, "datasets")["plain"]["samples"]
    assert added == {"id": -1}
    subprocess.run([Path(sys.executable).with_name("streamfmt"), "verify", folder], check=True)


@pytest.mark.parametrize("transport", ["s3fs", "direct"])
def test_the_released_variables_still_work(transport, s3, tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMFMT_S3_TRANSPORT", transport)
    monkeypatch.setenv("STREAMFMT_CACHE_DIR", str(tmp_path))
    sf.merge([data("0.1.0") / "notes"], s3.url, storage_options=s3.options)
    samples = list(sf.StreamingDataset(s3.url, storage_options=s3.options))
    assert behaviour.digest(samples) == load("0.1.0", "datasets")["plain"]["samples"]
    assert any(path.is_file() for path in tmp_path.rglob("*"))


def test_a_summary_changes_with_any_value_or_type():
    columns = [[1], [True], [1.0], [2], (1,), [np.int64(1)], [np.int32(1)], [b"1"], [bytearray(b"1")]]
    columns += [torch.tensor([1]), torch.tensor([[1]]), torch.tensor([1], dtype=torch.int32), np.array([1])]
    assert len({behaviour.summarize({"x": column}) for column in columns}) == len(columns)


@pytest.mark.parametrize(
    "state",
    [
        {"sources": [{"lanes": 1}], "weights": [1], "new": 0},
        {"sources": [{"lanes": 1, "new": 0}], "weights": [1]},
        {"sources": [{"lanes": 1}, {"lanes": 1}], "weights": [1]},
        {"sources": [{"lanes": 2}], "weights": [1]},
        {"sources": [{"lanes": 1}]},
    ],
)
def test_a_state_with_other_keys_or_values_is_noticed(state):
    with pytest.raises(AssertionError):
        assert_extends(state, {"sources": [{"lanes": 1}], "weights": [1]})
