"""Labels mean the same in every split."""

import pytest

import streamfmt as sf
from streamfmt.storage.store import Store
from tests.support.raw_input import advice, convert, picture, put, read, refusal, samples


@pytest.fixture(autouse=True)
def photos(here):
    for folder in ("train/a", "train/b", "train/c", "val/a", "val/c"):
        put(here / "in" / folder / "1.png", picture(0))


def labels(url="out"):
    return [sample["label"] for sample in samples(url)]


@pytest.mark.parametrize("sources", [["in/val"], ["in/val/*"], ["in/val/a", "in/val/b", "in/val/c"]])
def test_an_empty_folder_is_a_class(here, sources):
    put(here / "in/val/b/.gitkeep", "")
    assert "still take a label: ['b']" in convert(*sources, "out").stderr
    assert labels() == [0, 2]


def test_an_empty_folder_in_a_bucket_is_a_class(s3):
    for name in ("a/1.png", "b/.gitkeep", "c/1.png"):
        Store(s3.url, s3.options).write(name, picture(0))
    assert read(s3.url, storage_options=s3.options).column("label") == [0, 2]


def test_a_split_that_lacks_a_class_is_told_where_to_take_the_classes_from():
    convert("in/val", "out", *advice(convert("in/val", "shifted").stderr, "--classes-from"))
    assert labels() == [0, 2] and sf.StreamingDataset("out").metadata["classes"] == ["a", "b", "c"]


def test_classes_may_come_from_a_dataset_or_a_list(here):
    convert("in/train", "train")
    convert("in/val", "out", "--classes-from=train")
    assert labels() == [0, 2]
    told = convert("in/val", "listed", "--classes-from", put(here / "names.txt", "z\r\nc\r\n")).stderr
    assert labels("listed") == [2, 1] and "take the next labels: ['a']" in told
    assert "has no classes" in refusal("in/val", "other", "--classes-from=in/val/a")


def test_a_subset_numbers_its_classes_as_the_training_split_does(here):
    convert("in", "out", *advice(refusal("in", "out"), "--subset"))
    assert labels() == [0, 1, 2]
    for name in ("0", "train"):  # CIFAR-100 has a class "train"
        put(here / "in/val" / name / "1.png", picture(0))
    assert read("in", subset="val").column("label") == [3, 0, 2, 4]
    assert read("in", subset="train").classes == ["a", "b", "c"]


def test_texts_in_the_classes_of_a_subset_are_labelled(here):
    for folder in ("train/neg", "train/pos", "test/pos"):
        put(here / "texts" / folder / "1.txt", "text")
    assert read("texts", subset="test", split="file").column("label") == [1]


def test_splits_that_hold_files_directly_are_told_and_give_no_label_alone(here):
    for split in ("train", "test"):
        put(here / "flat" / split / "1.png", picture(0))
    told = convert("flat", "both").stderr
    assert "taken for classes" in told
    convert("flat", "out", *advice(told, "--subset"))
    assert [(list(sample), sample["path"]) for sample in samples()] == [(["image", "path"], "train/1.png")]


def test_a_folder_that_only_wraps_the_data_is_no_useful_class(here):
    put(here / "plain/images/1.png", picture(0))
    assert read("plain").classes == []
    (here / "wrapped").mkdir()
    (here / "in/train").rename(here / "wrapped/flowers")
    convert("wrapped", "out", *advice(convert("wrapped", "one").stderr, "--labels"))
    assert labels() == [0, 1, 2]
