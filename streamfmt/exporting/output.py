"""One file on any storage, written as a stream, which appears whole or not at all."""

from __future__ import annotations

import contextlib
import io
import os
import posixpath
import secrets
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import IO, Any

import fsspec

from streamfmt.errors import AccessError, ExistsError, OptionError, StorageError
from streamfmt.storage import failures
from streamfmt.storage.filesystems import open_filesystem
from streamfmt.storage.location import Location
from streamfmt.storage.store import Store

_BUFFER_BYTES = 1 << 20


@contextlib.contextmanager
def open_output(
    url: str, options: Mapping[str, Any] | None, retry_seconds: float, overwrite: bool
) -> Iterator[IO[bytes]]:
    """Give a file that takes the name `url` when the block ends without an error."""
    location = Location(url, options)
    if location.local_root and (location.local_root.is_fifo() or location.local_root.is_char_device()):
        with open(location.local_root, "wb") as stream:  # such as /dev/null, which must not be replaced
            yield stream
        return
    if location.protocol in ("http", "https"):
        raise AccessError(f"Could not write {location.url}: HTTP is read-only. Give a path or a bucket.")
    store = Store(url, options, retry_seconds)
    _check_vacant(store, overwrite)
    with _exit_on_termination(), contextlib.ExitStack() as stack:
        draft = _TemporaryFile(location)
        stack.callback(draft.discard)
        with draft.failing_clearly():
            draft.open()
        file = io.BufferedWriter(draft, _BUFFER_BYTES)
        yield file
        file.close()
        _check_vacant(store, overwrite)
        with draft.failing_clearly():
            draft.finish()
        draft.publish(store)


@contextlib.contextmanager
def _exit_on_termination() -> Iterator[None]:
    """Turn the signals that would end this process on the spot into SystemExit, so that it cleans up."""
    can_catch = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if can_catch and signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _check_vacant(store: Store, overwrite: bool) -> None:
    def look(filesystem: Any) -> str | None:
        path = store.path("")
        return "folder" if filesystem.isdir(path) else "file" if filesystem.exists(path) else None

    found = store.call(f"write {store.url}", look)
    if found == "folder":
        raise OptionError(f"{store.url} is a folder. Give the name of the file to write.")
    if found and not overwrite:
        raise ExistsError(f"{store.url} already exists. Give --overwrite to replace it, or write elsewhere.")


class _TemporaryFile(io.RawIOBase):
    """The file under a temporary name beside its own."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._file: Any = None
        self._size = 0

    @contextlib.contextmanager
    def failing_clearly(self) -> Iterator[None]:
        """Turn whatever a filesystem raises into our error, with no secret."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 - a back end may raise anything
            cause = failures.describe(error, self._location.scrub)
            raise StorageError(f"Could not write {self._location.url}: {cause}.") from None

    def open(self) -> None:
        # Not a store's filesystem: we cannot repeat a part of a stream, so it needs fsspec's own retries.
        if self._location.local_root:
            self._filesystem = fsspec.filesystem("file", auto_mkdir=True)
            self._path = os.path.realpath(self._location.local_root)
        else:
            self._filesystem, self._path = open_filesystem(self._location, skip_instance_cache=True)
        self._temporary = posixpath.join(posixpath.dirname(self._path), f".export.{secrets.token_hex(8)}.tmp")
        self._file = self._filesystem.open(self._temporary, "wb")

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        with self.failing_clearly():
            self._file.write(data)
        self._size += len(data)
        return len(data)

    def finish(self) -> None:
        if self._location.local_root:
            self._file.flush()
            os.fsync(self._file.fileno())
        self._file.close()

    def publish(self, store: Store) -> None:
        def rename(filesystem: Any) -> None:
            if self._location.local_root:
                os.replace(self._temporary, self._path)
            else:
                filesystem.cp_file(self._temporary, self._path)  # mv would take the name for a pattern

        store.call(f"write {store.url}", rename)

    def discard(self) -> None:
        self.close()
        if self._file is not None:
            with contextlib.suppress(Exception):
                self._file.close()
            with contextlib.suppress(Exception):
                self._filesystem.rm_file(self._temporary)
