"""What a store does on a local disk that is odd, full or about to lose power."""

import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import streamfmt as sf
from streamfmt.errors import AccessError, CorruptDataError, NotFoundError, StorageError
from streamfmt.storage import local
from streamfmt.storage.store import Store


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def test_bytes_are_durable_before_their_name_and_the_name_before_write_returns(tmp_path, monkeypatch):
    events, target = [], tmp_path / "chunks" / "a"

    def note(descriptor):
        status = os.fstat(descriptor)
        events.append(("folder" if stat.S_ISDIR(status.st_mode) else status.st_size, target.exists()))

    monkeypatch.setattr(local, "_sync", note)
    Store(tmp_path).write("chunks/a", b"12345")
    assert events == [("folder", False), (5, False), ("folder", True)]


def test_files_get_the_usual_permissions(tmp_path):
    before = os.umask(0o027)
    try:
        Store(tmp_path).write("folder/a", b"")
        Store(tmp_path).create("folder/b", b"")
    finally:
        os.umask(before)
    modes = [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("folder", "folder/a", "folder/b")]
    assert modes == [0o750, 0o640, 0o640]


@pytest.mark.parametrize(
    ("code", "kind", "message"),
    [
        (errno.ENOSPC, StorageError, "the disk is full"),
        (errno.EROFS, AccessError, "read-only"),
        (errno.EACCES, AccessError, "permissions"),
        (errno.EIO, StorageError, "Input/output error"),
    ],
)
def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path, monkeypatch, code, kind, message):
    store = Store(tmp_path)
    store.write("a", b"old")
    monkeypatch.setattr(local, "_sync", failing(code))
    with pytest.raises(kind, match=f"Could not write {tmp_path}/a: .*{message}"):
        store.write("a", b"new")
    assert (store.read("a"), os.listdir(tmp_path), store.retries) == (b"old", ["a"], 0)


def test_one_of_racing_creates_wins_without_hard_links(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    store = Store(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: store.create("a", bytes([number])), range(8)))
    assert sum(won) == 1
    assert (store.read("a"), os.listdir(tmp_path)) == (bytes([won.index(True)]), ["a"])


def test_other_things_in_place_of_files_and_folders_are_errors(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    store = Store(tmp_path)
    for act in (store.read, store.list, lambda name: store.write(name, b"")):
        with pytest.raises(NotFoundError, match="is a file, not a folder"):
            act("file/a")
    with pytest.raises(StorageError, match="Is a directory"):
        store.read("folder")
    with pytest.raises(CorruptDataError):
        store.read("pipe", 0, 1)


@pytest.mark.parametrize("lacking", [None, "O_TMPFILE", "pwritev", "link"])
def test_a_draft_appears_whole_under_its_name_or_leaves_nothing(tmp_path, monkeypatch, lacking):
    if lacking == "link":
        monkeypatch.setattr(os, "link", failing(errno.ENOENT))
    elif lacking:
        monkeypatch.delattr(os, lacking, raising=False)
    store = Store(tmp_path)
    store.write("chunks/a", b"old")
    kept, dropped = store.draft("chunks"), store.draft("chunks")
    for part in (b"123", b"", b"45"):
        kept.add(part[:1], part[1:])
        dropped.add(part)
    assert (os.listdir(tmp_path / "chunks"), store.read("chunks/a")) == (["a"], b"old")
    kept.publish("chunks/a")
    dropped.discard()
    with pytest.raises(StorageError, match="Could not write"):
        dropped.publish("chunks/a")
    assert (os.listdir(tmp_path / "chunks"), store.read("chunks/a")) == (["a"], b"12345")
    assert (tmp_path / "chunks/a").stat().st_nlink == 1


def test_a_draft_that_the_disk_lost_is_not_published(tmp_path, monkeypatch):
    draft = Store(tmp_path, retry_seconds=0).draft("chunks")
    draft.add(b"12345")
    monkeypatch.setattr(local, "_sync", failing(errno.ETIMEDOUT))
    with pytest.raises(StorageError, match=f"Could not write {tmp_path}/chunks/a: .*timed out"):
        draft.publish("chunks/a")
    assert not os.listdir(tmp_path / "chunks")


def test_a_failed_writer_gives_back_the_space_of_its_open_chunk(tmp_path, monkeypatch):
    descriptors = psutil.Process().num_fds()
    monkeypatch.setattr(os, "pwritev", failing(errno.ENOSPC))
    with pytest.raises(StorageError, match="the disk is full") as kept, sf.Writer(tmp_path) as writer:
        writer.write(b"12345")
    assert kept.traceback
    assert psutil.Process().num_fds() <= descriptors


def test_a_draft_takes_any_number_of_parts_though_the_disk_writes_them_piecemeal(tmp_path, monkeypatch):
    write = os.pwritev
    monkeypatch.setattr(
        os,
        "pwritev",
        lambda fd, parts, at: write(fd, [*parts[:-1], parts[-1][: 1 + len(parts[-1]) // 2]], at),
    )
    parts = [bytes([number % 256]) * (number * 37 % 9000) for number in range(5000)]
    store = Store(tmp_path)
    draft = store.draft("chunks")
    draft.add(*parts)
    draft.add(memoryview(b"end"))
    draft.publish("chunks/a")
    assert store.read("chunks/a") == b"".join(parts) + b"end"


@pytest.mark.parametrize("url", ["{}", "memory://{}"])
def test_a_drafts_parts_may_be_reused_once_they_are_added(tmp_path, url):
    store, buffer = Store(url.format(tmp_path)), bytearray(b"123")
    draft = store.draft("chunks")
    draft.add(memoryview(buffer))
    buffer[:] = b"456"
    draft.publish("chunks/a")
    assert store.read("chunks/a") == b"123"
