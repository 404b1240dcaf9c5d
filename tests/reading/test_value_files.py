"""A stored value as a file: it reads like any other, fetches little, and checks every byte."""

import io
import pickle
import random
import zipfile

import pytest

import streamfmt as sf
from streamfmt.errors import CorruptDataError, InputError
from streamfmt.reading import StoredTable, holds_large_values, open_gathered
from testbed.remote import entries, payload
from tests.support.folders import files, flip, store_of, write

LARGE = payload(0, 5_000_000)
LINES = b"".join(b"line %d\n" % number for number in range(250_000))


def seekable(place, options=None, **more):
    options = options or place.options
    return sf.StreamingDataset(place.url, decode={"data": sf.Seekable()}, storage_options=options, **more)


def test_reads_and_seeks_give_what_a_file_in_memory_gives(place):
    held = [LARGE, b"", b"short", LINES, LARGE[: 2 << 20], sf.Image(LARGE[1:]), bytearray(b"changing")]
    held += [{"path": "é.bin", "bytes": LARGE[2:]}, {"bytes": b"few", "path": None}]
    table = StoredTable(store_of(write(place, [{"data": value} for value in held], block_bytes="12MiB")))
    choices = random.Random(0)
    for row in range(len(held)):
        file, plain = table.open(row, "data"), open_gathered(table, row, "data")
        size = plain.seek(0, io.SEEK_END)
        for _ in range(12):
            whence, count = choices.randrange(3), choices.choice([0, 1, 100, 600_000])
            offset = choices.randint(0, size + 2) - [0, plain.tell(), size][whence]
            file.seek(plain.tell())
            assert file.seek(offset, whence) == plain.seek(offset, whence)
            assert (file.read(count), file.readline(), file.tell()) == (
                plain.read(count),
                plain.readline(),
                plain.tell(),
            )
        assert file.seek(0) == 0 and file.read() == plain.getvalue()
        assert pickle.loads(pickle.dumps(file)).tell() == size
        for own in (file, plain):
            assert own.readable() and own.seekable() and not own.writable()
            with pytest.raises(io.UnsupportedOperation):
                own.write(b"x")
            own.close()
            with pytest.raises(ValueError, match="closed"):
                own.read()


def test_no_value_opens_as_none_and_one_that_is_no_file_is_refused(tmp_path):
    held = [{"data": None}, {"other": 1}, {"data": "a.mp4"}, {"data": {"bytes": None, "path": "a.mp4"}}]
    table = StoredTable(store_of(write(tmp_path, held)))
    assert table.open(0, "data") is None and table.open(1, "data") is None
    with pytest.raises(InputError, match="type str, and not a file"):
        table.open(2, "data")
    with pytest.raises(InputError, match="only the path"):
        table.open(3, "data")


@pytest.mark.parametrize("cache_size", [None, 0])
def test_a_member_of_a_stored_archive_costs_its_own_frames(s3, proxy, cache_size):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr("large", LARGE * 2)
        members.writestr("small", b"wanted")
    write(s3, [{"id": 7, "data": {"bytes": archive.getvalue(), "path": "a.zip"}}])
    [batch] = sf.StreamingDataLoader(seekable(s3, proxy.options, max_cache_size=cache_size))
    assert zipfile.ZipFile(batch["data"][0]).read("small") == b"wanted" and batch["id"].tolist() == [7]
    assert proxy.bytes_served < 600_000


def test_reading_in_order_downloads_each_frame_once_and_the_cache_keeps_them(s3, proxy):
    dataset = seekable(write(s3, [{"data": LARGE}]), proxy.options)
    file = dataset[0]["data"]
    assert b"".join(iter(lambda: file.read(30_000), b"")) == LARGE
    assert proxy.bytes_served < 1.01 * len(LARGE)
    proxy.reset()
    assert dataset[0]["data"].read() == LARGE and not proxy.requests


def test_damage_is_found_by_the_read_that_touches_it(place):
    write(place, [{"data": LARGE}])
    flip(place, *files(place, "chunks"))
    file = seekable(place, retry_seconds=0)[0]["data"]
    assert file.read(1000) == LARGE[:1000]
    with pytest.raises(CorruptDataError, match="checksum mismatch"):
        file.read()


def test_a_damaged_copy_in_the_cache_is_downloaded_again(s3, fresh_cache):
    dataset = seekable(write(s3, [{"data": LARGE}]))
    dataset[0]["data"].read(1_000_000)
    for path in entries(fresh_cache):
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(b"wrong")
    assert dataset[0]["data"].read(1_000_000) == LARGE[:1_000_000]


def test_files_leave_a_worker_and_only_large_ones_are_not_read_ahead(tmp_path):
    for name, value in {"large": LARGE, "small": LARGE[:100_000]}.items():
        url = write(tmp_path / name, [{"data": value}] * 2)
        assert holds_large_values(StoredTable(store_of(url)), "data") == (name == "large")
        [batch] = sf.StreamingDataLoader(
            sf.StreamingDataset(url, decode={"data": sf.Seekable()}), num_workers=1
        )
        assert [file.read() for file in batch["data"]] == [value] * 2
