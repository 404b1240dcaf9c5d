"""A file of any size, written as a stream, which appears whole or not at all."""

from __future__ import annotations

import abc
import contextlib
import os
import posixpath
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from streamfmt.errors import StorageError
from streamfmt.storage import failures

if TYPE_CHECKING:
    from streamfmt.storage.backend import Backend


class Upload(abc.ABC):
    """A file that is being written. Unlike a `Draft`, its name is known, so it need not wait in memory."""

    @abc.abstractmethod
    def add(self, data: memoryview) -> None:
        """Append some bytes. Their buffer is free again on return."""

    @abc.abstractmethod
    def publish(self) -> None:
        """Store the file atomically, in place of any other of its name."""

    @abc.abstractmethod
    def discard(self) -> None:
        """Delete what has been written, unless it is published."""


class FilesystemUpload(Upload):
    """Goes through an fsspec file. That cannot repeat a part, so the stream relies on fsspec's retries."""

    def __init__(self, backend: Backend) -> None:
        from streamfmt.storage.filesystems import open_filesystem

        self._backend = backend
        with self._translated_errors():
            self._filesystem, self._path = open_filesystem(backend.location, skip_instance_cache=True)
            folder = posixpath.dirname(self._path)
            self._temporary = posixpath.join(folder, f".{os.urandom(8).hex()}.tmp")
            self._file: Any = self._filesystem.open(self._temporary, "wb")

    def add(self, data: memoryview) -> None:
        with self._translated_errors():
            self._file.write(data)

    def publish(self) -> None:
        with self._translated_errors():
            self._file.close()
        # mv would take the name for a pattern.
        self._backend.run("write", "", lambda _: self._filesystem.cp_file(self._temporary, self._path))

    def discard(self) -> None:
        with contextlib.suppress(Exception):
            self._file.close()
        with contextlib.suppress(Exception):
            self._filesystem.rm_file(self._temporary)

    @contextlib.contextmanager
    def _translated_errors(self) -> Iterator[None]:
        """Turn whatever a filesystem raises into our error, with no secret."""
        location = self._backend.location
        try:
            yield
        except Exception as error:  # noqa: BLE001 - a back end may raise anything
            cause = failures.describe(error, location.scrub)
            raise StorageError(f"Could not write {location.url}: {cause}.") from None
