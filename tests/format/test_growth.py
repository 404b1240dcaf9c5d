"""A reader says so when a dataset is absent, foreign or too new, and reads past what it may ignore."""

import shutil

import pytest

import streamfmt as sf
from spec.vectors.tools.draft import edit_root
from spec.vectors.tools.generate import VECTORS
from streamfmt.errors import CorruptDataError, FormatVersionError, NotFoundError


def test_a_missing_dataset_is_named_with_the_way_to_make_one(tmp_path):
    with pytest.raises(NotFoundError, match=r"no dataset at .*absent.*streamfmt convert") as caught:
        sf.StreamingDataset(tmp_path / "absent")
    assert isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize("text", ['{"version": 2, "shards": []}', "[]"])
def test_another_format_s_index_is_called_that(tmp_path, text):
    (tmp_path / "index.json").write_text(text)
    with pytest.raises(CorruptDataError, match=r"not a streamfmt index.*streamfmt convert"):
        sf.StreamingDataset(tmp_path)


def test_a_newer_format_asks_for_an_upgrade_whatever_else_its_root_holds(tmp_path):
    (tmp_path / "index.json").write_text('{"format": "streamfmt", "format_version": 7}')
    with pytest.raises(
        FormatVersionError, match=r"index\.json.*format version 7.*reads 1.*Upgrade streamfmt"
    ):
        sf.StreamingDataset(tmp_path)


@pytest.mark.parametrize("mode", [None, "append", "overwrite"])
def test_an_unknown_required_feature_is_named_to_readers_and_writers(store, mode):
    edit_root(folder := store([1]), lambda root: root.update(required_features=["encryption"]))
    with pytest.raises(FormatVersionError, match=r"'encryption'.*Upgrade streamfmt"):
        sf.Writer(folder, mode) if mode else sf.StreamingDataset(folder)


def test_an_old_version_stays_readable_after_a_newer_release_has_appended(store):
    folder = store([1])
    for name in ("index.json", "versions/00000002.json"):
        (folder / name).write_text('{"format": "streamfmt", "format_version": 2}')
    assert list(sf.StreamingDataset(folder, version=1)) == [1]


def test_an_unknown_optional_feature_is_read_but_never_dropped(tmp_path):
    folder = shutil.copytree(VECTORS / "valid/future", tmp_path / "future")
    assert sf.StreamingDataset(folder)[1] == {"n": 1, "word": "ab", "tokens": [1]}
    with pytest.raises(FormatVersionError, match="'statistics'"):
        sf.Writer(folder, "append")
    with pytest.raises(FormatVersionError, match="'statistics'"):
        sf.merge([folder], tmp_path / "merged")
