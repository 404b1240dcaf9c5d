"""The Writer: its options, what it refuses, how it cuts, and what a failure leaves."""

import gc
import random
import threading
import tracemalloc

import numpy as np
import pytest

import streamfmt as sf
from streamfmt.errors import (
    AccessError,
    ExistsError,
    NotFoundError,
    OptionError,
    StorageError,
    UnsupportedValueError,
)
from streamfmt.reading import StoredTable
from testbed.proxy import at_random
from testbed.servers import Place
from tests.support.folders import files, numbered, prose, read, store_of, write, writer_at


def samples_by_chunk(place):
    contents = StoredTable(store_of(place)).contents
    return np.add.reduceat(contents.blocks["rows"], contents.chunk_starts[:-1]).tolist()


def test_samples_appear_only_on_close(place):
    writer = writer_at(place, chunk_size=10)
    for sample in numbered(0, 100):
        writer.write(sample)
    with pytest.raises(NotFoundError, match="no dataset"):
        read(place)
    writer.close()
    assert writer.version == 1
    assert read(place) == numbered(0, 100)


def test_a_dataset_may_be_empty(place):
    assert read(write(place, [])) == []


def test_compression_changes_the_size_and_nothing_else(tmp_path):
    samples = prose(2000)
    readers = [
        StoredTable(store_of(write(tmp_path / str(number), samples, compression=compression)))
        for number, compression in enumerate([None, "zstd", "zstd:9"])
    ]
    assert all(read(reader.url) == samples for reader in readers)
    assert len({reader.root.fingerprint for reader in readers}) == 1
    raw, *compressed = (reader.contents.stored_bytes for reader in readers)
    assert max(compressed) < raw / 2


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("mode", "w"),
        ("compression", "gzip"),
        ("compression", "zstd:23"),
        ("compression", True),
        ("chunk_bytes", "lots"),
        ("chunk_bytes", 0),
        ("chunk_size", 0),
        ("chunk_size", 2.5),
        ("chunk_size", "64MB"),
        ("block_bytes", -1),
        ("metadata", ["a"]),
        ("metadata", {"a": (1, 2)}),
        ("metadata", {"a": float("nan")}),
        ("metadata", {1: "a"}),
        ("storage_options", "anon"),
        ("retry_seconds", -1),
    ],
)
def test_a_bad_option_is_named_before_anything_is_written(tmp_path, option, value):
    with pytest.raises(OptionError, match=f"^{option}.* (Give|must be) "):
        sf.Writer(tmp_path / "data", **{option: value})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("option", "advice"), [("columns", "Leave it out"), ("size_limit", "chunk_bytes"), ("moed", "'mode'")]
)
def test_an_unknown_option_gets_advice(tmp_path, option, advice):
    with pytest.raises(OptionError, match=f"Writer has no option '{option}'.*{advice}"):
        sf.Writer(tmp_path / "data", **{option: 1})


def test_create_refuses_an_existing_dataset_and_names_the_other_modes(place):
    write(place, numbered(0, 3))
    with pytest.raises(ExistsError, match=r'3 samples.*"append".*"overwrite"'):
        writer_at(place)
    assert read(place) == numbered(0, 3)


@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
def test_another_formats_index_is_never_replaced(tmp_path, mode):
    (tmp_path / "index.json").write_text('{"shards": []}')
    with pytest.raises(ExistsError, match="another folder"):
        sf.Writer(tmp_path, mode)
    assert (tmp_path / "index.json").read_text() == '{"shards": []}'


def test_a_web_server_cannot_be_written_to(http_server):
    with pytest.raises(AccessError, match="read-only"):
        write(f"{http_server.url}/data", [1])


def test_a_refused_sample_leaves_the_writer_usable(tmp_path):
    with sf.Writer(tmp_path) as writer:
        writer.write({"id": 0})
        with pytest.raises(UnsupportedValueError, match=r"sample 1: key 'tags': type set"):
            writer.write({"id": 1, "extra": 5, "tags": {"a"}})
        writer.write({"id": 2})
    assert read(tmp_path) == [{"id": 0}, {"id": 2}]
    assert list(StoredTable(store_of(tmp_path)).root.columns) == ["id"]


def test_changing_a_value_after_write_changes_nothing(tmp_path):
    sample = {"array": np.zeros(3), "list": ["a"]}
    with sf.Writer(tmp_path) as writer:
        writer.write(sample)
        sample["array"] += 1
        sample["list"].append("b")
    (stored,) = read(tmp_path)
    assert (stored["array"].tolist(), stored["list"]) == ([0, 0, 0], ["a"])


def test_write_batch_equals_writing_each_row(tmp_path):
    x, y = np.arange(600, dtype=np.uint8).reshape(100, 2, 3), [f"row {n}" for n in range(100)]
    with sf.Writer(tmp_path / "batches", chunk_size=30) as writer:
        for rows in (slice(0, 45), slice(45, 45), slice(45, 100)):
            writer.write_batch({"x": x[rows], "y": y[rows]})
    write(tmp_path / "rows", [{"x": a, "y": b} for a, b in zip(x, y)], chunk_size=30)
    assert files(tmp_path / "batches") == files(tmp_path / "rows")  # which are named for their content
    assert np.array_equal([sample["x"] for sample in read(tmp_path / "batches")], x)


@pytest.mark.parametrize(
    ("batch", "error", "words"),
    [
        ([{"x": 1}], OptionError, "call write on each"),
        ({"x": [1, 2], "y": [1]}, OptionError, "equally long"),
        ({"x": [1, 2], "y": "ab"}, OptionError, "'y' is a single str"),
        ({"x": np.array(1)}, OptionError, "'x' is a single"),
        ({"x": [1, 2, object()]}, UnsupportedValueError, "sample 3: key 'x'"),
    ],
)
def test_a_refused_batch_adds_no_row(tmp_path, batch, error, words):
    with sf.Writer(tmp_path) as writer:
        writer.write({"x": 0})
        with pytest.raises(error, match=words):
            writer.write_batch(batch)
        writer.write_batch({"x": [9]})
    assert read(tmp_path) == [{"x": 0}, {"x": 9}]


@pytest.mark.parametrize("block_bytes", [100, "2MiB"])
def test_chunk_size_is_the_number_of_samples_in_a_chunk(tmp_path, block_bytes):
    write(tmp_path, numbered(0, 103), chunk_size=25, block_bytes=block_bytes)
    assert samples_by_chunk(tmp_path) == [25, 25, 25, 25, 3]


def test_chunk_bytes_bounds_a_chunk_unless_one_sample_is_larger(tmp_path):
    samples = [bytes([n]) * (25_000 if n == 20 else 1000) for n in range(31)]
    write(tmp_path, samples, chunk_bytes="10kB", block_bytes=2000)
    assert samples_by_chunk(tmp_path) == [10, 10, 1, 10]
    assert read(tmp_path) == samples


def test_memory_does_not_grow_with_the_data(tmp_path):
    generator = random.Random(0)
    tracemalloc.start()
    try:
        samples = (generator.randbytes(64 << 10) for _ in range(2048))  # 128 MiB
        write(tmp_path, samples, chunk_bytes="2MiB", block_bytes="512KiB")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sum(samples_by_chunk(tmp_path)) == 2048
    assert peak < 48 << 20


def test_threads_can_share_a_writer(tmp_path):
    with sf.Writer(tmp_path, chunk_size=70) as writer:
        parts = [range(start, 2000, 4) for start in range(4)]
        threads = [threading.Thread(target=list, args=[map(writer.write, part)]) for part in parts]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(read(tmp_path)) == list(range(2000))


@pytest.mark.parametrize("mode", ["append", "overwrite"])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_in_the_body_commits_nothing(place, mode, error):
    def samples():
        yield from numbered(10, 60)
        raise error

    write(place, numbered(0, 10))
    with pytest.raises(error):
        write(place, samples(), mode, chunk_size=5)
    assert read(place) == numbered(0, 10)
    assert files(place, "versions") == ["versions/00000001.json"]


@pytest.mark.parametrize(("folder", "spared"), [("chunks", 2), ("tables", 0), ("versions", 0)])
def test_a_failed_last_upload_commits_nothing(s3, proxy, folder, spared):
    write(s3, numbered(0, 10))
    uploads = []

    def fail(request):
        if request.method == "PUT" and f"/{folder}/" in request.path:
            uploads.append(request.path)
            return "503" if request.path not in uploads[:spared] else None
        return None

    proxy.fault = fail
    writer = writer_at(Place(s3.url, proxy.options), "overwrite", chunk_size=10, retry_seconds=0)
    for sample in numbered(10, 35):
        writer.write(sample)
    with pytest.raises(StorageError, match=f"{s3.url}/{folder}/"):
        writer.close()
    proxy.fault = None
    with pytest.raises(OptionError, match="committed nothing"):
        writer.close()
    assert read(s3) == numbered(0, 10)
    assert files(s3, "versions") == ["versions/00000001.json"]


def test_a_folder_that_cannot_be_written_commits_nothing(tmp_path):
    (tmp_path / "chunks").write_text("a file, where the folder should be")
    with pytest.raises(StorageError, match="chunks"):
        write(tmp_path, numbered(0, 10))
    assert not (tmp_path / "versions").exists()


def test_a_failed_copy_of_the_index_still_commits(s3, proxy):
    write(s3, numbered(0, 10))
    proxy.fault = lambda request: "503" if request.method == "PUT" and "index.json" in request.path else None
    with pytest.warns(sf.StreamfmtWarning, match="is committed"):
        write(Place(s3.url, proxy.options), numbered(10, 20), "append", retry_seconds=0)
    assert read(s3) == numbered(0, 20)


def test_a_faulty_store_gets_each_sample_once(s3, proxy):
    proxy.fault = at_random(0.2, ["503", "reset", "lose_reply"])
    for start in (0, 50, 100):
        write(Place(s3.url, proxy.options), numbered(start, start + 50), "append", chunk_size=10)
    assert any(request.fault for request in proxy.log)
    assert read(s3) == numbered(0, 150)


def test_a_closed_writer_refuses_samples_and_closes_again_quietly(tmp_path):
    with sf.Writer(tmp_path) as writer:
        writer.write(1)
    writer.close()
    with pytest.raises(OptionError, match="is closed"):
        writer.write(2)
    assert files(tmp_path, "versions") == ["versions/00000001.json"]


def test_abort_commits_nothing(tmp_path):
    with sf.Writer(tmp_path) as writer:
        writer.write(1)
        writer.abort()
    assert writer.version is None
    assert not files(tmp_path, "versions")


def test_a_forgotten_close_is_warned_of(tmp_path):
    writer = sf.Writer(tmp_path)
    writer.write(1)
    with pytest.warns(sf.StreamfmtWarning, match="never closed"):
        del writer
        gc.collect()
