"""A folder of files on any storage, read by range and written atomically, under one retry policy."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from streamfmt.errors import CorruptDataError, NotFoundError, OptionError, naming
from streamfmt.options import check_int, format_size
from streamfmt.storage import retry
from streamfmt.storage.backend import Backend, Draft, ListedFile
from streamfmt.storage.local import LocalBackend
from streamfmt.storage.location import Location, check_name
from streamfmt.storage.retry import DEFAULT_RETRY_SECONDS
from streamfmt.storage.uploads import Upload

__all__ = ["Draft", "ListedFile", "Store"]

T = TypeVar("T")

# If 5% of answers are spoiled, one read in 4 * 10^15 finds this many in a row.
_DAMAGED_TRIES = 12
_DAMAGED_PAUSE = 0.03


class _Session:
    """What a store holds in one process, and neither pickles nor hands to a forked child."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.lock = threading.Lock()
        self.bytes_read = 0
        self.read_seconds = 0.0


class Store:
    """The files under one path or fsspec URL. It is safe to share among threads, to fork and to pickle.

    >>> store = Store("memory://example")
    >>> store.write("chunks/a", b"0123456789")
    >>> store.read("chunks/a", 2, 5)
    b'234'
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        storage_options: Mapping[str, Any] | None = None,
        retry_seconds: float = DEFAULT_RETRY_SECONDS,
    ) -> None:
        self._location = Location(url, storage_options)
        self.url = self._location.url
        self.local_root = self._location.local_root
        self.storage_options = self._location.options
        self.retry_seconds = retry.check_retry_seconds(retry_seconds)
        self._kind = _kind_of(self._location)
        self._sessions: dict[int, _Session] = {}  # by process id

    def __repr__(self) -> str:
        return f"Store({self.url!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sessions": {}}

    @property
    def location(self) -> str:
        """The absolute path, or the URL as it was given. It may hold a secret."""
        return self._location.root

    @property
    def service(self) -> tuple[str, str]:
        """A key that the stores of one bucket or host share if their options match. It may hold a secret."""
        return "/".join(self.url.split("/")[:3]), repr(self.storage_options)

    @property
    def retries(self) -> int:
        """How many requests this process has tried again."""
        return self._session.backend.policy.retries

    @property
    def bytes_read(self) -> int:
        """How many bytes `read` has received in this process, damaged ones included."""
        return self._session.bytes_read

    @property
    def read_seconds(self) -> float:
        """How long this process's threads have waited in `read`, summed."""
        return self._session.read_seconds

    def path(self, name: str) -> str:
        """Return a file's path as the filesystem of `call` knows it. It is not for messages: see `show`."""
        return self._session.backend.path(name and check_name(name))

    def show(self, name: str) -> str:
        """Return a file's URL for messages, with no secret."""
        return self._location.show(name)

    def read(
        self,
        name: str,
        start: int = 0,
        end: int | None = None,
        *,
        check: Callable[[bytes], object] | None = None,
        limit: int | None = None,
    ) -> bytes:
        """Return exactly the bytes from `start` to `end`, or to the end of the file.

        `check(data)` may raise CorruptDataError; a remote read is then tried a few times more, since the
        damage may have happened on the way. A read of more than `limit` bytes is refused.
        """
        check_name(name)
        start = check_int("start", start)
        end = None if end is None else check_int("end", end, start)
        tries = 1 if self.local_root or start == end else _DAMAGED_TRIES
        while True:
            data = b"" if start == end else self._fetch(name, start, end, limit)
            try:
                if end is not None and len(data) != end - start:
                    raise CorruptDataError(
                        f"{self.show(name)} is cut short: it ends before byte {end}. "
                        f'Run "streamfmt verify {self.url}", and restore the file.'
                    )
                if check is not None:
                    check(data)
                return data
            except CorruptDataError:
                tries -= 1
                if not tries:
                    raise
            self._session.backend.policy.count_retry()
            retry.pause(_DAMAGED_PAUSE)

    def write(self, name: str, data: bytes | bytearray | memoryview) -> None:
        """Store a file. A reader, or a crash, finds the old file or the new one, whole."""
        self._session.backend.put(check_name(name), _as_bytes(data), replace=True)

    def draft(self, folder: str) -> Draft:
        """Begin a file of a folder, whose name is not known yet. One that is dropped leaves nothing."""
        return self._session.backend.draft(check_name(folder))

    def upload(self) -> Upload:
        """Begin a file of any size at this store's own URL. The caller must `discard` it in the end."""
        return self._session.backend.upload()

    def create(self, name: str, data: bytes | bytearray | memoryview) -> bool:
        """Store a file only if it is absent, and tell whether it was. Of racing callers, one succeeds."""
        return self._session.backend.put(check_name(name), _as_bytes(data), replace=False)

    def list(self, folder: str = "") -> list[ListedFile]:
        """Return the files directly in a folder, by name. A missing folder, or one on HTTP, shows none."""
        folder = folder.removesuffix("/") or folder
        return sorted(self._session.backend.list(folder and check_name(folder)))

    def delete(self, name: str) -> None:
        """Remove a file, if it is there."""
        with contextlib.suppress(NotFoundError):
            self._session.backend.delete(check_name(name))

    def copy_from(self, other: Store, name: str) -> bool:
        """Have the server copy a file of another store to the same name here, and tell whether it could."""
        return self._session.backend.copy_directly(other._session.backend, check_name(name))

    def call(self, what: str, operation: Callable[[Any], T]) -> T:
        """Return `operation(filesystem)` under the retry policy. `what` completes "Could not ..."."""
        backend = self._session.backend
        what = self._location.scrub(what)
        where = what if self.url in what else f"{what} ({self.url})"
        return backend.policy.run(where, lambda _: operation(backend.filesystem()))

    @property
    def _session(self) -> _Session:
        process = os.getpid()
        return self._sessions.get(process) or self._sessions.setdefault(process, _Session(self._backend()))

    def _backend(self) -> Backend:
        if self._kind == "local":
            return LocalBackend(self._location, self.retry_seconds)
        if self._kind == "s3":
            from streamfmt.storage.s3 import S3Backend

            return S3Backend(self._location, self.retry_seconds)
        if self._kind == "web":
            from streamfmt.storage.web import WebBackend

            return WebBackend(self._location, self.retry_seconds)
        from streamfmt.storage.generic import GenericBackend

        return GenericBackend(self._location, self.retry_seconds)

    def _fetch(self, name: str, start: int, end: int | None, limit: int | None) -> bytes:
        session, began, data = self._session, time.perf_counter(), None
        try:
            if end is None or limit is None or end - start <= limit:
                data = session.backend.read(name, start, end, limit)
        finally:
            with session.lock:
                session.bytes_read += len(data or b"")
                session.read_seconds += time.perf_counter() - began
        if data is None:
            raise CorruptDataError(
                f"{self.show(name)} is larger than the {format_size(limit or 0)} that such a file may be. "
                "It is damaged, or not a part of a dataset."
            )
        return data


def _kind_of(location: Location) -> str:
    """Return which back end serves a location, having refused a URL that none can."""
    if location.local_root is not None:
        return "local"
    if location.chained or location.protocol not in ("s3", "s3a", "http", "https"):
        from streamfmt.storage.filesystems import check_protocols

        check_protocols(location)
        return "generic"
    if not location.url.partition("://")[2].strip("/"):
        raise OptionError(f'{location.url} names no bucket or host. Give a URL such as "s3://bucket/data".')
    if location.protocol in ("http", "https"):
        return "web"
    if location.root.rstrip("/") != location.url:
        message = (
            f"{location.url} was given with a user, a password or a query, which an S3 URL cannot have. "
            'Give storage_options={"key": ..., "secret": ..., "endpoint_url": ...} instead.'
        )
        raise naming(OptionError(message), "storage_options")
    return "s3"


def _as_bytes(data: bytes | bytearray | memoryview) -> memoryview:
    view = memoryview(data)
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
