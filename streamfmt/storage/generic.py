"""Files behind any other fsspec URL: GCS, Azure, the Hub, SFTP, memory, and chains such as zip::s3."""

from __future__ import annotations

import concurrent.futures
import datetime
import posixpath
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from streamfmt.errors import NotFoundError
from streamfmt.storage import connections, failures, ranges
from streamfmt.storage.backend import Backend, ListedFile
from streamfmt.storage.filesystems import open_filesystem
from streamfmt.storage.retry import Attempt

T = TypeVar("T")

# These libraries do not report progress, so a request is given time by its size.
_SLOWEST_BYTES_A_SECOND = 256 << 10
_UNKNOWN_SIZE = 64 << 20
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "created")


class GenericBackend(Backend):
    _opened: tuple[Any, str, threading.Lock] | None = None

    def _open(self) -> tuple[Any, str, threading.Lock]:
        """Return the filesystem, the root's path in it, and the lock of those who create files there."""

        def connect() -> tuple[Any, str, threading.Lock]:
            filesystem, root = open_filesystem(self.location, use_listings_cache=False)
            if hasattr(type(filesystem), "stop_retrying"):
                filesystem.stop_retrying()
            return filesystem, root, threading.Lock()

        if self._opened is None:
            self._opened = connections.shared((self.location.root, self.location.options), connect)
        return self._opened

    def classify(self, error: Exception, attempt: Attempt) -> Exception:
        if any(type(inner).__module__.startswith("botocore.") for inner in (error, error.__cause__)):
            from streamfmt.storage import s3_failures  # S3 is a link of the chain

            return s3_failures.classify(error, self.location.scrub)
        return super().classify(error, attempt)

    def filesystem(self) -> Any:
        return self._open()[0]

    def path(self, name: str) -> str:
        root = (self._opened or self.run("open", "", lambda _: self._open()))[1]
        return posixpath.join(root, name) if name else root

    def _request(self, verb: str, name: str, size: int, operation: Callable[[Any, str], T]) -> T:
        """Run `operation(filesystem, path)` on a thread that can be left behind if it hangs."""
        path = self.path(name)

        def work(future: concurrent.futures.Future[T]) -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(operation(self.filesystem(), path))
                except Exception as error:  # noqa: BLE001 - classified by the thread that waits
                    # Raising it again on another thread may replace its context, which holds the reason.
                    error.__cause__ = error.__cause__ or error.__context__
                    future.set_exception(error)

        def request(attempt: Attempt) -> T:
            future: concurrent.futures.Future[T] = concurrent.futures.Future()
            threading.Thread(target=work, args=(future,), name="streamfmt-request", daemon=True).start()
            return attempt.wait(future, extra=size / _SLOWEST_BYTES_A_SECOND)

        return self.run(verb, name, request)

    def read(self, name: str, start: int, end: int | None, limit: int | None) -> bytes | None:
        if end is None or end - start > _UNKNOWN_SIZE:  # some back ends allocate all that they are asked for
            size = self._request("read", name, 0, lambda filesystem, path: filesystem.size(path))
            end = min((bound for bound in (end, size) if bound is not None), default=None)
            if end is not None and limit is not None and end - start > limit:
                return None
            if end is not None and end <= start:
                return b""

        def get(filesystem: Any, path: str) -> bytes:
            try:
                data = bytes(filesystem.cat_file(path, start=start, end=end))
            except Exception as error:
                if failures.status_of(error) == ranges.UNSATISFIABLE:
                    return b""
                raise
            return data[start:end] if end is not None and len(data) > end - start else data  # range ignored

        data = self._request("read", name, _UNKNOWN_SIZE if end is None else end - start, get)
        return None if limit is not None and len(data) > limit else data

    def put(self, name: str, data: memoryview, replace: bool) -> bool:
        content, sent = bytes(data), False

        def upload(filesystem: Any, path: str) -> None:
            mode = "overwrite" if replace else "create"
            if _is_object_store(filesystem):
                filesystem.pipe_file(path, content, mode=mode)
                return
            temporary = f"{path}.{secrets.token_hex(8)}.tmp"
            filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
            filesystem.pipe_file(temporary, content)
            filesystem.mv(temporary, path)

        def request(filesystem: Any, path: str) -> bool:
            nonlocal sent
            if replace:
                upload(filesystem, path)
                return True
            with self._open()[2]:
                if filesystem.exists(path):  # for the back ends that have no conditional write
                    return False
                sent = True
                try:
                    upload(filesystem, path)
                except FileExistsError:
                    return False
                return True

        if self._request("write", name, len(content), request):
            return True
        # A try whose answer was lost, ours or a library's, may be what the last one collided with.
        return sent and self.read(name, 0, None, len(content)) == content

    def list(self, folder: str) -> list[ListedFile]:
        def request(filesystem: Any, path: str) -> list[ListedFile]:
            filesystem.invalidate_cache(path)
            return [
                ListedFile(
                    posixpath.join(folder, posixpath.basename(info["name"])), info["size"], _mtime(info)
                )
                for info in filesystem.ls(path, detail=True)
                if info["type"] == "file" and info["name"].strip("/") != path.strip("/")
            ]

        try:
            return self._request("list", folder, _UNKNOWN_SIZE, request)
        except failures.NoBucketError:
            raise
        except NotFoundError:
            return []

    def delete(self, name: str) -> None:
        self._request("delete", name, 0, lambda filesystem, path: filesystem.rm_file(path))

    def copy_directly(self, source: Backend, name: str) -> bool:
        if not isinstance(source, GenericBackend):
            return False
        origin, _ = source.path(name), self.path(name)
        ours, theirs = self.filesystem(), source.filesystem()
        same_server = type(ours) is type(theirs) and ours.storage_options == theirs.storage_options
        if not same_server or not _is_object_store(ours):
            return False
        verb = f"copy {source.location.show(name)} to"
        self._request(verb, name, _UNKNOWN_SIZE, lambda filesystem, path: filesystem.cp_file(origin, path))
        return True


def _is_object_store(filesystem: Any) -> bool:
    """Tell whether a filesystem is an object store, in which a file appears whole and needs no folder."""
    while wrapped := vars(filesystem).get("fs"):  # the next link of a chain
        filesystem = wrapped
    return bool(filesystem.async_impl or "memory" in filesystem.protocol)


def _mtime(info: dict[str, Any]) -> float:
    for value in (info.get(key) for key in _TIME_KEYS):
        if isinstance(value, datetime.datetime):
            return value.timestamp()
        if isinstance(value, int | float):
            return float(value)
    return time.time()  # a file of unknown age counts as new, so nothing prunes it
