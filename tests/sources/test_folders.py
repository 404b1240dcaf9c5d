"""Folders of files, and how sources are found and their format chosen."""

import gzip
import io
import os
import struct
import zipfile
import zlib

import numpy as np
import PIL.Image
import pytest

from streamfmt.errors import InputError, NotFoundError, OptionError
from streamfmt.format.images import Image
from streamfmt.storage.store import Store
from tests.support.raw_input import picture, put, read


@pytest.fixture
def photos(tmp_path):
    root = tmp_path / "photos [2024]"
    put(root / "dog/b.JPG", picture(1, "JPEG"))
    put(root / "cat/old/z.webp", picture(2, "WEBP"))
    put(root / "cat/a.png", picture(3))
    for clutter in (".DS_Store", "cat/._a.png", "cat/Thumbs.db", "__MACOSX/cat/a.png", ".git/x.png"):
        put(root / clutter, b"junk")
    return root


@pytest.mark.parametrize("pattern", ["", "*", "**/*.*"])
def test_subfolders_are_classes_and_images_keep_their_bytes(photos, pattern):
    reading = read(photos / pattern)
    assert reading.classes == ["cat", "dog"] and reading.notes == []
    assert reading.clean == [
        {"image": Image(photos / path), "label": label, "path": path}
        for label, path in [(0, "cat/a.png"), (0, "cat/old/z.webp"), (1, "dog/b.JPG")]
    ]


def test_class_folders_that_a_shell_listed_are_still_classes(photos):
    assert read(photos / "cat", photos / "dog").clean == read(photos).clean
    assert read(photos / "cat/a.png", photos / "dog/b.JPG").column("label") == [0, 1]


def test_labels_can_come_from_the_nearest_folder_or_from_none(photos):
    assert read(photos, labels="parent").classes == ["cat", "dog", "old"]
    assert (
        list(read(photos, labels="none").clean[0]) == list(read(photos / "dog").clean[0]) == ["image", "path"]
    )


def test_splits_are_not_taken_for_classes(tmp_path):
    for path in ("train/cat/a.png", "test/cat/a.png", "test/dog/a.png"):
        put(tmp_path / path, picture(0))
    with pytest.raises(InputError, match="look like splits"):
        read(tmp_path)
    assert read(tmp_path, labels="parent").column("label") == [0, 1, 0]


def test_other_files_and_unlabelled_ones_are_told(photos):
    put(photos / "labels.csv", "a,b")
    put(photos / "loose.png", picture(0))
    reading = read(photos)
    assert reading.column("label") == [0, 0, 1, None]
    assert reading.noted("labels.csv") and reading.noted("loose.png")


@pytest.mark.parametrize(
    "data", [b"", b"<html>", picture(9, "JPEG")[:-30], picture(9)[:45] + picture(9)[46:]]
)
def test_a_broken_image_is_found_while_converting(photos, data):
    put(photos / "dog/a.jpg", data)
    reading = read(photos)
    assert len(reading.samples) == 3 and len(reading.bad) == 1


def test_a_sound_image_past_a_limit_of_pillows_is_not_called_damaged(tmp_path):
    PIL.Image.new("L", (8, 8)).save(profile := io.BytesIO(), "PNG", icc_profile=bytes(2_000_000))
    header = b"IHDR" + struct.pack(">II", 14_000, 14_000) + picture(0)[24:29]
    put(
        tmp_path / "large.png",
        picture(0)[:12] + header + struct.pack(">I", zlib.crc32(header)) + picture(0)[33:],
    )
    put(tmp_path / "profile.png", profile.getvalue())
    assert ["past a limit of Pillow's" in reason for _, reason in read(tmp_path).bad] == [True, True]
    assert len(read(tmp_path, format="files").clean) == 2


def test_stereo_photos_are_images(tmp_path):
    frame = PIL.Image.new("RGB", (8, 8))
    frame.save(tmp_path / "a.MPO", save_all=True, append_images=[frame])
    assert read(tmp_path).column("image") == [Image(tmp_path / "a.MPO")]


@pytest.mark.parametrize(("name", "column"), [("a.WAV", "audio"), ("a.pdf", "data"), ("a.bin.gz", "data")])
def test_audio_and_other_files_are_stored_as_they_are(tmp_path, name, column):
    data = gzip.compress(b"x")
    put(tmp_path / "yes" / name, data)
    assert read(tmp_path).clean == [{column: data, "label": 0, "path": f"yes/{name}"}]


def test_classes_of_assorted_files_are_stored_whole(tmp_path):
    for path in ("ham/a.eml", "ham/b.txt", "spam/a.pdf"):
        put(tmp_path / path, path)
    assert read(tmp_path).column("label") == [0, 0, 1]


def test_texts_and_arrays_in_subfolders_need_a_decision(tmp_path):
    for label in ("neg", "pos"):
        put(tmp_path / "texts" / label / "1.txt", f"{label}\r\né".encode("utf-16"))
        np.save(put(tmp_path / "arrays" / label / "1.npy", b""), np.eye(2))
    with pytest.raises(InputError, match=r"--split file .* --split line"):
        read(tmp_path / "texts")
    assert read(tmp_path / "texts", split="file").clean[1] == {
        "text": "pos\né",
        "label": 1,
        "path": "pos/1.txt",
    }
    assert len(read(tmp_path / "texts", split="line").clean) == 4
    assert np.array_equal(read(tmp_path / "arrays", split="file").column("array"), [np.eye(2)] * 2)


def test_a_folder_of_records_leaves_out_what_describes_them(tmp_path):
    put(tmp_path / "license_plates.jsonl.gz", gzip.compress(b'{"n": 2}'))
    put(tmp_path / "a.JSON", '[{"n": 1}]')
    for name in ("README.md", "dataset_info.json", "_SUCCESS"):
        put(tmp_path / name, "{}")
    reading = read(tmp_path)
    assert reading.column("n") == [1, 2] and reading.noted("README.md")


def test_mixed_formats_need_a_decision(tmp_path):
    put(tmp_path / "a.csv", "n\n1\n")
    put(tmp_path / "b.jsonl", '{"n": 2}')
    with pytest.raises(InputError, match=r"1 csv, 1 json.*--format"):
        read(tmp_path)
    assert read(tmp_path, format="jsonl").column("n") == [2]
    assert read(tmp_path, format="files").column("path") == ["a.csv", "b.jsonl"]


def test_a_format_can_be_given_for_any_name(tmp_path):
    path = put(tmp_path / "export.dat", "a\tb\n1\t2\n")
    with pytest.raises(InputError, match="Give --format"):
        read(path)
    assert read(path, format="tsv").clean == read(tmp_path, format="csv").clean == [{"a": 1, "b": 2}]
    with pytest.raises(OptionError, match="--delimiter does not apply to text"):
        read(path, format="text", delimiter=",")


def test_sources_keep_their_order_and_braces_are_expanded(tmp_path):
    for number in range(8, 12):
        put(tmp_path / f"p{number:02}.txt", str(number))
    assert read(tmp_path / "p11.txt", tmp_path / "p{08..10}.txt").column("text") == ["11", "8", "9", "10"]


def test_very_many_files_are_a_part_each(tmp_path):
    for number in range(70):
        put(tmp_path / f"{number:02}.csv", "n\n" + f"{number + 100}\n" * 20)
    reading = read(tmp_path, max_record_size=16)
    assert reading.parts == 70 and reading.column("n") == sorted([*range(100, 170)] * 20)


def test_links_are_followed_but_not_in_circles(tmp_path):
    put(tmp_path / "real/a.txt", "a")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/link").symlink_to(tmp_path / "real")
    (tmp_path / "real/loop").symlink_to(tmp_path / "data")
    assert read(tmp_path / "data").column("text") == ["a"]


def test_what_is_not_there_or_is_no_file_is_refused(tmp_path):
    put(tmp_path / "train.csv", "a\n1")
    with pytest.raises(NotFoundError, match=r"Did you mean 'train\.csv'"):
        read(tmp_path / "trian.csv")
    with pytest.raises(NotFoundError, match="No files found"):
        read(tmp_path / "*.json")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OptionError, match="pipe"):
        read(tmp_path / "pipe")


def test_files_folders_and_globs_on_s3(s3):
    store = Store(s3.url, s3.options)
    store.write("photos/cat/a 1.png", picture(1))
    store.write("photos/dog/b.png", picture(2))
    store.write("photos/.DS_Store", b"junk")
    store.write("a.txt.gz", gzip.compress(b"one\ntwo"))
    for source in ("photos", "photos/", "photos/*", "photos/*/*.png"):
        assert read(f"{s3.url}/{source}", storage_options=s3.options).column("label") == [0, 1]
    assert read(f"{s3.url}/a.txt.gz", storage_options=s3.options).column("text") == ["one", "two"]
    with pytest.raises(NotFoundError, match=r"b\.txt"):
        read(f"{s3.url}/b.txt", storage_options=s3.options)


def test_a_signed_web_address_is_read_and_never_shown(http_server):
    put(http_server.root / "my file.csv", "Title;\n\na;b\n1;2,5\n")
    reading = read(f"{http_server.url}/my%20file.csv?token=hush-hush")
    assert reading.clean == [{"a": 1, "b": 2.5}]
    assert reading.noted("my file.csv") and not reading.noted("hush")


def test_any_fsspec_url_is_a_source(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("in/a.txt", "zipped")
    for inside in ("in/a.txt", "in", "**/*.txt"):
        assert read(f"zip://{inside}::{tmp_path}/a.zip").column("text") == ["zipped"]


def test_a_loose_file_that_a_shell_listed_makes_no_class(photos):
    reading = read(put(photos / "a.png", picture(0)), photos / "cat", photos / "dog")
    assert reading.classes == ["cat", "dog"] and reading.clean == read(photos).clean


def test_one_file_that_starts_like_a_table_does_not_decide_for_a_folder(tmp_path):
    contents = [b"\xff" * 8, b"\0"]
    for name, content in zip("ab", contents):
        put(tmp_path / name / "x.bin", content)
    assert read(tmp_path).column("data") == contents


def test_a_file_that_two_sources_name_is_told(photos):
    reading = read(photos, photos / "*")
    assert len(reading.clean) == 6 and reading.noted("read each time: 3")
