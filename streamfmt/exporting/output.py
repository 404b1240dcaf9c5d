"""One file on any storage, written as a stream, which appears whole or not at all."""

from __future__ import annotations

import contextlib
import io
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import IO, Any

from streamfmt.errors import AccessError, ExistsError, OptionError
from streamfmt.storage.location import Location
from streamfmt.storage.store import Store
from streamfmt.storage.uploads import Upload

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
        upload = store.upload()
        stack.callback(upload.discard)
        raw = stack.enter_context(_UploadFile(upload))  # closed first, so that no buffer is flushed later
        file = io.BufferedWriter(raw, _BUFFER_BYTES)
        yield file
        file.close()
        _check_vacant(store, overwrite)
        upload.publish()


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


class _UploadFile(io.RawIOBase):
    """An upload as a file, for the libraries that write to one."""

    def __init__(self, upload: Upload) -> None:
        self._upload = upload
        self._size = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        self._upload.add(memoryview(data))
        self._size += len(data)
        return len(data)
