"""What every store promises of its files: local disk, S3, GCS, Azure, HTTP, the Hub and other back ends."""

import multiprocessing
import pickle
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from streamfmt.errors import AccessError, CorruptDataError, NotFoundError, OptionError
from streamfmt.storage.store import Store
from tests.support.clouds import places
from tests.support.folders import store_of

DATA = random.Random(0).randbytes(300_000)
WRITABLE = ["local", "s3", "gcs", "azure", "memory", "chained"]


@pytest.fixture(params=WRITABLE)
def store(request):
    """An empty store."""
    return store_of(places(request.param, request)[0])


@pytest.fixture(params=[*WRITABLE, "http", "hub"])
def filled(request):
    """A store that holds "chunks/a", "empty" and a file with an awkward name."""
    writer, reader = map(store_of, places(request.param, request))
    writer.write("chunks/a", DATA)
    writer.write("empty", b"")
    writer.write("a b+%41#é[1].bin", b"awkward")
    return reader


def test_whole_files_come_back(filled):
    assert filled.read("chunks/a") == DATA
    assert filled.read("empty") == b""
    assert filled.read("a b+%41#é[1].bin") == b"awkward"


def test_ranges_are_exact(filled):
    size = len(DATA)
    for start, end in [(0, 1), (5, 5), (7, 70_000), (size - 1, size), (0, size), (9, None), (size, None)]:
        data = filled.read("chunks/a", start, end)
        assert type(data) is bytes
        assert data == DATA[start:end]


def test_a_file_shorter_than_the_range_is_named(filled):
    size = len(DATA)
    for name, start, end in [
        ("chunks/a", size - 1, size + 1),
        ("chunks/a", size, size + 9),
        ("empty", 0, 2**60),
    ]:
        with pytest.raises(CorruptDataError, match=f"{name}.* is cut short"):
            filled.read(name, start, end)


def test_a_file_over_the_limit_is_refused(filled):
    assert filled.read("chunks/a", limit=len(DATA)) == DATA
    with pytest.raises(CorruptDataError, match=r"chunks/a.* is larger than"):
        filled.read("chunks/a", limit=len(DATA) - 1)
    assert filled.retries == 0


def test_a_missing_file_is_named_at_once(filled):
    for span in [(), (3, 9)]:
        with pytest.raises(NotFoundError, match=r"chunks/b.*no such file"):
            filled.read("chunks/b", *span)
    assert filled.retries == 0


def test_a_failed_check_is_raised_and_repeated_only_for_a_remote_store(filled):
    seen = []

    def check(data):
        seen.append(data)
        raise CorruptDataError("checksum mismatch")

    with pytest.raises(CorruptDataError, match="checksum mismatch"):
        filled.read("chunks/a", 1, 4, check=check)
    assert seen == [DATA[1:4]] * (1 if filled.local_root else 12)


def test_many_threads_read_at_once_and_are_all_counted(filled):
    with ThreadPoolExecutor(64) as pool:
        pieces = list(pool.map(lambda i: filled.read("chunks/a", 1000 * i, 1000 * i + 1000), range(128)))
    assert b"".join(pieces) == DATA[:128_000]
    assert filled.bytes_read == 128_000
    assert filled.read_seconds > 0


def test_a_pickled_store_reads_and_starts_its_counts_anew(filled):
    filled.read("chunks/a")
    copy = pickle.loads(pickle.dumps(filled))
    assert (copy.bytes_read, copy.url) == (0, filled.url)
    assert copy.read("chunks/a", 0, 4) == DATA[:4]


def test_a_forked_child_and_its_parent_both_go_on_reading(filled):
    def child():
        assert filled.read("chunks/a", 4, 8) == DATA[4:8]
        assert (filled.bytes_read, filled.retries) == (4, 0)

    filled.read("chunks/a")
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0
    assert filled.read("chunks/a") == DATA
    assert filled.retries == 0


def test_an_operation_gets_the_filesystem(filled):
    assert filled.call("read a file", lambda fs: fs.cat_file(filled.path("chunks/a"))) == DATA
    with pytest.raises(NotFoundError, match="Could not read a file"):
        filled.call("read a file", lambda fs: fs.cat_file(filled.path("chunks/b")))


@pytest.mark.parametrize(
    "name", ["../a", "chunks/../../a", "/a", "a//b", "./a", "", "a\\b", "a\0", "a::b", 3]
)
def test_names_that_could_leave_the_root_are_refused(tmp_path, name):
    store = Store(tmp_path / "root")
    for act in (store.read, store.delete, lambda n: store.write(n, b""), lambda n: store.create(n, b"")):
        with pytest.raises(OptionError, match="not a name inside"):
            act(name)
    assert list(tmp_path.iterdir()) == []


def test_write_replaces_and_takes_any_buffer(store):
    array = np.arange(12, dtype=np.int32).reshape(3, 4)
    for data in (b"bytes", bytearray(b"array"), memoryview(DATA)[5:99], array, array[:, ::2], array[:0]):
        store.write("deep/er/file", data)
        assert store.read("deep/er/file") == memoryview(data).tobytes()
    assert [entry.name for entry in store.list("deep/er")] == ["deep/er/file"]


def test_a_reader_never_sees_half_a_write(store):
    versions = [bytes([i]) * 200_000 for i in range(8)]
    store.write("file", versions[0])
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [store.write("file", version) for version in versions])
        while not writing.done():
            assert store.read("file") in versions
        writing.result()
    assert store.read("file") == versions[-1]


def test_create_keeps_what_is_there(store):
    assert store.create("versions/1", b"first") is True
    assert store.create("versions/1", b"second") is False
    assert store.create("versions/1", b"first") is False
    assert store.read("versions/1") == b"first"
    assert len(store.list("versions")) == 1


def test_one_of_racing_creates_wins(store):
    barrier = threading.Barrier(8)

    def race(number):
        barrier.wait()
        return store.create("versions/1", bytes([number]))

    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(race, range(8)))
    assert sum(won) == 1
    assert store.read("versions/1") == bytes([won.index(True)])


def test_a_listing_has_the_files_directly_inside_and_is_never_stale(store):
    assert store.list("chunks") == store.list("") == []
    for name in ("chunks/b", "chunks/a", "chunks/deeper/c", "chunks-not", "index.json"):
        store.write(name, name.encode())
    assert [(entry.name, entry.size) for entry in store.list("chunks")] == [("chunks/a", 8), ("chunks/b", 8)]
    assert [entry.name for entry in store.list("")] == ["chunks-not", "index.json"]
    assert all(abs(entry.mtime - time.time()) < 600 for entry in store.list("chunks/"))
    store.delete("chunks/a")
    store.delete("chunks/a")
    assert [entry.name for entry in store.list("chunks")] == ["chunks/b"]


@pytest.mark.parametrize("kind", ["local", "s3"])
def test_a_file_is_copied_only_within_a_server(filled, kind, request):
    other = store_of(places(kind, request)[0])
    target = Store(f"{other.url}-copy", other.storage_options)
    if kind == "s3" and filled.url.startswith("s3://"):
        assert target.copy_from(filled, "chunks/a")
        assert target.read("chunks/a") == DATA
        with pytest.raises(NotFoundError, match="chunks/b"):
            target.copy_from(filled, "chunks/b")
    else:
        assert not target.copy_from(filled, "chunks/a")
        assert target.list("chunks") == []


def test_http_is_read_only_and_has_no_listing(http_server):
    (http_server.root / "file").write_bytes(b"kept")
    store = Store(http_server.url)
    for act in (store.delete, lambda n: store.write(n, b""), lambda n: store.create(n, b"")):
        with pytest.raises(AccessError, match="read-only"):
            act("file")
    assert store.list("") == []
    assert store.read("file") == b"kept"
