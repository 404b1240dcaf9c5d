"""What a store asks of the code that serves one kind of URL."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from streamfmt.errors import StorageError
from streamfmt.storage import failures
from streamfmt.storage.location import Location
from streamfmt.storage.retry import Attempt, Policy, Transient
from streamfmt.storage.uploads import FilesystemUpload, Upload

T = TypeVar("T")


class ListedFile(NamedTuple):
    """A file in a listing. `name` is relative to the store's root, and `mtime` is Unix time."""

    name: str
    size: int
    mtime: float


class Backend(abc.ABC):
    """Reaches one store's files from one process. The store has already checked the names that it passes."""

    def __init__(self, location: Location, retry_seconds: float) -> None:
        self.location = location
        self.policy = Policy(retry_seconds, self.classify)

    def classify(self, error: Exception, attempt: Attempt) -> Exception:
        """Return a Transient if the request is worth retrying, and else one of our errors with the cause."""
        if self.location.has_worked and failures.is_credential_lookup_failure(error):
            return Transient(failures.describe(error, self.location.scrub))
        return failures.classify(error, self.location.scrub, remote=self.location.local_root is None)

    def run(self, verb: str, name: str, request: Callable[[Attempt], T]) -> T:
        """Run one request about one file under the retry policy."""
        result = self.policy.run(f"{verb} {self.location.show(name)}", request)
        if verb != "open":
            self.location.has_worked = True
        return result

    @abc.abstractmethod
    def filesystem(self) -> Any:
        """Return this process's fsspec filesystem."""

    @abc.abstractmethod
    def path(self, name: str) -> str:
        """Return what that filesystem calls a file, or the root for an empty name."""

    @abc.abstractmethod
    def read(self, name: str, start: int, end: int | None, limit: int | None) -> bytes | None:
        """Return the bytes of the range that the file has, or None if an open range exceeds `limit`."""

    @abc.abstractmethod
    def put(self, name: str, data: memoryview, replace: bool) -> bool:
        """Store a file atomically. Return False if it exists and is not to be replaced."""

    def draft(self, folder: str) -> Draft:
        """Begin a file that will get its name in this folder."""
        return _MemoryDraft(self)

    def upload(self) -> Upload:
        """Begin the file that the location itself names."""
        return FilesystemUpload(self)

    @abc.abstractmethod
    def list(self, folder: str) -> list[ListedFile]:
        """Return the files directly in a folder, in any order."""

    @abc.abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file. It may raise NotFoundError."""

    def copy_directly(self, source: Backend, name: str) -> bool:
        """Copy a file without bringing it into this process. Return False if there is no such way."""
        return False


class Draft(abc.ABC):
    """A file that is built part by part, and named when it is whole."""

    @abc.abstractmethod
    def add(self, *parts: bytes | memoryview) -> None:
        """Append some bytes. Their buffers are free again on return."""

    @abc.abstractmethod
    def publish(self, name: str) -> None:
        """Store the file atomically, in place of any other of that name."""

    @abc.abstractmethod
    def discard(self) -> None:
        """Free the draft's memory or disk space, unless it is published. Any thread may call it."""


class _MemoryDraft(Draft):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._parts: list[bytes] | None = []

    def add(self, *parts: bytes | memoryview) -> None:
        if (held := self._parts) is not None:
            held.append(b"".join(parts))

    def publish(self, name: str) -> None:
        parts, self._parts = self._parts, None
        if parts is None:
            raise StorageError(f"Could not write {self._backend.location.show(name)}: it was cancelled.")
        data = memoryview(b"".join(parts))
        parts.clear()
        self._backend.put(name, data, replace=True)

    def discard(self) -> None:
        self._parts = None
