"""Files on a local or mounted disk, written so that a power cut leaves each one old or new, and whole."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import io
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from streamfmt.errors import StorageError
from streamfmt.storage.backend import Backend, Draft, ListedFile
from streamfmt.storage.files import write_parts
from streamfmt.storage.maps import map_file
from streamfmt.storage.retry import Attempt
from streamfmt.storage.uploads import Upload

_UNSUPPORTED = (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL, errno.EXDEV)
_CLOSED = 2**31 - 1  # no descriptor has this number

_FLUSH_BYTES = 4 << 20
_CACHED_BYTES = 12 << 20
_SYNC_FILE_RANGE_WRITE = 2
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)  # Linux alone has it


class LocalBackend(Backend):
    def filesystem(self) -> Any:
        import fsspec

        return fsspec.filesystem("file")

    def path(self, name: str) -> str:
        return os.path.join(self.location.root, name) if name else self.location.root

    def read(self, name: str, start: int, end: int | None, limit: int | None) -> bytes | None:
        def request(_: Attempt) -> bytes | None:
            with open(self.path(name), "rb", opener=_open_nonblocking) as file:
                size = os.fstat(file.fileno()).st_size
                count = (size if end is None else min(end, size)) - start
                if limit is not None and count > limit:
                    return None
                if count <= 0:
                    return b""
                file.seek(start)
                return file.read(count)

        return self.run("read", name, request)

    def put(self, name: str, data: memoryview, replace: bool) -> bool:
        return self.run("write", name, lambda _: _put(self.path(name), data, replace))

    def draft(self, folder: str) -> Draft:
        self.run("write", folder, lambda _: _make_folder(self.path(folder)))
        with contextlib.suppress(OSError, AttributeError):  # macOS and most network mounts have no such files
            return _DiskDraft(self, folder, os.open(self.path(folder), os.O_TMPFILE | os.O_RDWR, 0o666))
        return super().draft(folder)

    def upload(self) -> Upload:
        return _DiskUpload(self)

    def list(self, folder: str) -> list[ListedFile]:
        def request(_: Attempt) -> list[ListedFile]:
            entries = []
            with contextlib.suppress(FileNotFoundError), os.scandir(self.path(folder)) as children:
                for child in children:
                    with contextlib.suppress(FileNotFoundError):  # a temporary file has just been renamed
                        if child.is_file():
                            stat = child.stat()
                            entries.append(
                                ListedFile(os.path.join(folder, child.name), stat.st_size, stat.st_mtime)
                            )
            return entries

        return self.run("list", folder, request)

    def delete(self, name: str) -> None:
        self.run("delete", name, lambda _: os.unlink(self.path(name)))


class _DiskDraft(Draft):
    """Goes to the disk as it grows, in a nameless file that vanishes with its process."""

    def __init__(self, backend: Backend, folder: str, descriptor: int) -> None:
        self._backend, self._folder, self._descriptor, self._size = backend, folder, descriptor, 0
        self._flushed = 0
        self._lock = threading.RLock()  # or a write might go to another file that has got the descriptor
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False

    def add(self, *parts: bytes | memoryview) -> None:
        with self._lock:
            self._backend.run(
                "write", self._folder, lambda _: write_parts(self._descriptor, parts, self._size)
            )
            self._size += sum(map(len, parts))
            while self._size >= self._flushed + _FLUSH_BYTES:
                _start_flush(self._descriptor, self._flushed, _FLUSH_BYTES)
                self._flushed += _FLUSH_BYTES
                if self._flushed > _CACHED_BYTES:
                    _uncache(self._descriptor, self._flushed - _CACHED_BYTES)

    def publish(self, name: str) -> None:
        with self._lock, contextlib.ExitStack() as stack:
            stack.callback(self.discard)
            _sync_once(self._descriptor, self._backend.location.show(name))
            if self._size > _CACHED_BYTES:
                _uncache(self._descriptor, self._size)
            self._backend.run("write", name, lambda _: self._name(self._backend.path(name)))

    def discard(self) -> None:
        with self._lock:
            self._descriptor = _CLOSED
            self._close()

    def _name(self, path: str) -> None:
        folder = os.path.dirname(path)
        with _temporary(path) as temporary:
            try:
                with _open_folder(folder) as within:  # without it, Python links the symbolic link itself
                    os.link(f"/proc/self/fd/{self._descriptor}", temporary, src_dir_fd=within)
            except OSError:
                _write(temporary, map_file(self._descriptor, 0, self._size).data)
            os.replace(temporary, path)
        _sync_folder(folder)


class _DiskUpload(Upload):
    """Grows under a temporary name beside its own. A symbolic link stays, and its target is replaced."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._size = backend, 0
        self._path = os.path.realpath(backend.path(""))
        self._folder = os.path.dirname(self._path)
        self._temporary = os.path.join(self._folder, f".{os.urandom(8).hex()}.tmp")
        backend.run("write", "", lambda _: _make_folder(self._folder))
        self._file = backend.run("write", "", lambda _: io.FileIO(self._temporary, "x"))

    def add(self, data: memoryview) -> None:
        self._backend.run("write", "", lambda _: write_parts(self._file.fileno(), [data], self._size))
        self._size += len(data)

    def publish(self) -> None:
        _sync_once(self._file.fileno(), self._backend.location.url)
        self._backend.run("write", "", lambda _: self._file.close())
        self._backend.run("write", "", lambda _: os.replace(self._temporary, self._path))
        self._backend.run("write", "", lambda _: _sync_folder(self._folder))

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(OSError):
            os.unlink(self._temporary)


def _sync_once(descriptor: int, shown: str) -> None:
    """Sync a file with no second try: the kernel reports a lost write once, and would then claim success."""
    try:
        _sync(descriptor)
    except OSError as error:
        raise StorageError(
            f"Could not write {shown}: {error.strerror}. "
            "Check the disk and its free space, or write elsewhere."
        ) from None


def _open_nonblocking(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # a named pipe in a dataset must not hang its reader


@contextlib.contextmanager
def _temporary(path: str) -> Iterator[str]:
    temporary = f"{path}.{os.urandom(8).hex()}.tmp"
    try:
        yield temporary
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def _write(path: str, data: memoryview) -> None:
    with open(path, "xb") as file:
        file.write(data)
        file.flush()
        _sync(file.fileno())


def _put(path: str, data: memoryview, replace: bool) -> bool:
    folder = os.path.dirname(path)
    _make_folder(folder)
    with _temporary(path) as temporary:
        _write(temporary, data)
        if replace:
            os.replace(temporary, path)
        elif not _publish_if_absent(temporary, path):
            return False
    # The name is durable before the caller goes on to write an index that points to it.
    _sync_folder(folder)
    return True


def _publish_if_absent(temporary: str, path: str) -> bool:
    try:
        os.link(temporary, path)
    except FileExistsError:
        return os.path.samefile(temporary, path)  # NFS may repeat a call that had worked
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EACCES):
            raise
        # No hard links here (exFAT, SMB, many FUSE mounts): writers take turns to look and rename.
        with _open_folder(os.path.dirname(path)) as folder:
            with contextlib.suppress(OSError):  # without locks too, looking first is all that is left
                fcntl.flock(folder, fcntl.LOCK_EX)
            try:
                if os.path.lexists(path):
                    return False
                os.rename(temporary, path)
            finally:
                with contextlib.suppress(OSError):  # closing would not release it while a forked child lives
                    fcntl.flock(folder, fcntl.LOCK_UN)
    return True


def _make_folder(folder: str) -> None:
    if os.path.isdir(folder):
        return
    parent = os.path.dirname(folder)
    _make_folder(parent)
    try:
        os.mkdir(folder)
    except FileExistsError:
        if not os.path.isdir(folder):
            raise NotADirectoryError(folder) from None
    _sync_folder(parent)


@contextlib.contextmanager
def _open_folder(folder: str) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _start_flush(descriptor: int, start: int, size: int) -> None:
    """Let the disk begin on these bytes, so that `_sync` has little to wait for. It reports any failure."""
    if _sync_file_range is not None:
        _sync_file_range(descriptor, ctypes.c_int64(start), ctypes.c_int64(size), _SYNC_FILE_RANGE_WRITE)


def _uncache(descriptor: int, size: int) -> None:
    """Free the memory of those of the first bytes that are on the disk.

    Writing then reuses a few pages, which is faster, and does not push other files out of the page cache.
    """
    with contextlib.suppress(OSError):
        os.posix_fadvise(descriptor, 0, size, os.POSIX_FADV_DONTNEED)


def _sync_folder(folder: str) -> None:
    with contextlib.suppress(PermissionError), _open_folder(folder) as descriptor:
        _sync(descriptor)


def _sync(descriptor: int) -> None:
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):  # on macOS, fsync stops at the drive's cache
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, full_sync)
            return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
