"""WebDataset and MDS shards, as their own libraries write them."""

import io
import pickle
import shutil
import tarfile

import numpy as np
import pytest
import webdataset

from streamfmt.errors import NotFoundError
from streamfmt.format.images import Image, open_image
from tests.sources.mds.make_shards import FOLDER, Trap, sample
from tests.support.raw_input import picture, put, read, same


def write_tar(path, samples):
    with open(path, "wb") as file, webdataset.TarWriter(file, compress=path.suffix == ".gz") as writer:
        for number, fields in enumerate(samples):
            writer.write({"__key__": f"v1.0/{number:03}", **fields})
    return path


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_webdataset_fields_are_decoded_by_their_extension(tmp_path, name):
    fields = {
        "cls": 3,
        "json": {"a": [1]},
        "left.png": picture(1),
        "npy": np.eye(2),
        "txt": "é",
        "wav": b"RIFF",
    }
    samples = read(write_tar(tmp_path / name, [fields, {"txt": "alone"}])).clean
    assert same(samples[0], {"__key__": "v1.0/000", **fields, "left.png": Image(picture(1))})
    assert samples[0]["left.png"].data == picture(1)
    assert samples[1] == {"__key__": "v1.0/001", "txt": "alone"}


def test_one_large_shard_is_shared_out_with_its_samples_whole(tmp_path):
    samples = [{"a.bin": bytes(300_000), "cls": number} for number in range(10)]
    reading = read(write_tar(tmp_path / "a.tar", samples))
    assert reading.parts == 3 and reading.column("cls") == list(range(10))


def test_a_bad_field_spoils_only_its_sample_and_only_if_it_is_wanted(tmp_path):
    path = write_tar(tmp_path / "a.tar", [{"png": b"junk", "txt": "a"}, {"cls": b"cat"}, {"txt": "c"}])
    reading = read(path)
    assert reading.bad_places == [1, 2] and "v1.0/000.png" in reading.bad[0][1]
    assert len(read(path, columns=["txt"]).clean) == 3


@pytest.mark.parametrize("damage", ["between members", "in a header", "in a member", "overwritten"])
def test_a_damaged_tar_is_not_taken_for_a_shorter_one(tmp_path, damage):
    path = write_tar(tmp_path / "a.tar", [{"txt": "x" * 100}] * 4)
    with tarfile.open(path) as archive:
        third = archive.getmembers()[2]
    data = path.read_bytes()
    cuts = {
        "between members": third.offset,
        "in a header": third.offset + 99,
        "in a member": third.offset_data + 9,
    }
    put(
        path,
        data[: cuts[damage]] if damage in cuts else data[: third.offset] + b"x" + data[third.offset + 1 :],
    )
    assert "damaged or cut short" in read(path).bad[0][1]


def test_what_is_no_field_is_left_out_with_a_note(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name in ("./._a.txt", "./a.txt", "README"):
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    reading = read(tmp_path / "a.tar")
    assert reading.clean == [{"__key__": "a", "txt": ""}] and reading.noted("README")


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["0.bin", "1.bin", "0.txt", "1.txt"], "tar --sort=name"),
        (["shot_05.01.bin", "shot_05.01.txt", "shot_05.02.bin", "shot_05.02.txt"], "ends at its first dot"),
        (["cat/0.wav", "dog/0.wav"], "folders give no labels"),
        (["0.left.bin", "0.right.bin", "0.top.bin", "1.left.bin", "1.right.bin", "1.top.bin"], None),
    ],
)
def test_a_tar_whose_names_make_odd_samples_is_told(tmp_path, names, words):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    reading = read(tmp_path / "a.tar")
    assert reading.noted(words) if words else reading.notes == []


def test_pickled_fields_stay_bytes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tar, mds = read(write_tar(tmp_path / "a.tar", [{"pyd": Trap()}])), read(FOLDER / "pickled")
    assert tar.column("pyd") == [pickle.dumps(Trap())] and b"unpickled" in mds.column("thing")[0]
    assert tar.noted("never loaded") and mds.noted("never loaded")
    assert not (tmp_path / "unpickled").exists()


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    value = open_image(value.data) if isinstance(value, Image) else value
    return (value.mode, value.size, value.tobytes()) if hasattr(value, "getpixel") else value


@pytest.mark.parametrize("source", ["plain", "zstd", "gz", "zstd/*.mds.zstd"])
def test_every_mds_encoding_is_decoded(source):
    reading = read(FOLDER / source)
    assert len(reading.clean) == 6 and reading.notes == []
    for number, found in enumerate(reading.samples):
        assert same(
            {key: plain(found[key]) for key in sample(0)}, {k: plain(v) for k, v in sample(number).items()}
        )


def test_mds_jpegs_keep_their_bytes():
    (found,) = read(FOLDER / "jpeg").clean
    assert found["one"].data in (FOLDER / "jpeg/shard.00000.mds").read_bytes()
    assert [plain(image) for image in found["many"]] == [("L", (8, 8), b"\x80" * 64)] * 2


def test_the_mds_index_decides_which_shards_count(tmp_path):
    folder = shutil.copytree(FOLDER / "zstd", tmp_path / "data")
    shutil.copy(FOLDER / "plain/shard.00000.mds", folder)  # as mosaic's cache leaves it
    assert read(folder).column("id") == list(range(6))
    (folder / "shard.00001.mds.zstd").unlink()
    with pytest.raises(NotFoundError, match=r"shard\.00001\.mds\.zstd is missing"):
        read(folder)


def test_any_damage_to_an_mds_shard_gives_samples_or_a_report(tmp_path):
    data = (FOLDER / "plain/shard.00001.mds").read_bytes()
    for position in range(0, len(data), 11):
        assert read(put(tmp_path / "a.mds", data[:position])).bad
        reading = read(put(tmp_path / "a.mds", data[:position] + b"\xff" + data[position + 1 :]))
        assert reading.bad or len(reading.samples) == 2
