"""Objects on S3, or on any store that speaks its protocol."""

from __future__ import annotations

import asyncio
import contextlib
import io
import os
import re
import secrets
import warnings
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

from streamfmt.errors import AccessError, StorageError, StreamfmtWarning, naming
from streamfmt.storage import connections, ranges, s3_direct, s3_failures
from streamfmt.storage.backend import Backend, ListedFile
from streamfmt.storage.location import Location
from streamfmt.storage.retry import Attempt, Transient
from streamfmt.storage.s3_connection import S3Connection
from streamfmt.storage.uploads import Upload

T = TypeVar("T")

PART_BYTES = 64 << 20  # an object of more than two parts goes up in parts, each tried again by itself

_MARK = "streamfmt-upload"
_BUCKET = re.compile(r"(arn:.*?accesspoint[/:][^/]+|[^/]+)/?")  # an access point's ARN holds slashes

_OK, _REFUSED, _ABSENT, _EXISTS, _NOT_OFFERED = 200, 400, 404, 412, 501
# Statuses that are no failure, but an outcome for the caller to act on.
_EXPECTED = {
    "complete_multipart_upload": (_ABSENT, _EXISTS, _NOT_OFFERED),
    "copy_object": (_REFUSED, _NOT_OFFERED),  # one over 5 GB is refused
    "head_object": (_ABSENT,),
    "put_object": (_EXISTS, _NOT_OFFERED),
}

_Fields = dict[str, Any]


class _Reply(NamedTuple):
    status: int
    fields: _Fields


class S3Backend(Backend):
    def __init__(self, location: Location, retry_seconds: float) -> None:
        super().__init__(location, retry_seconds)
        bucket, prefix = _BUCKET.split(location.root.partition("://")[2].strip("/"), maxsplit=1)[1:]
        self._bucket: str = bucket
        self._prefix: str = prefix
        self._connection: S3Connection | None = None

    def _connect(self) -> S3Connection:
        if self._connection is None:
            options, stall = self.location.options, self.policy.stall
            environment = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
            direct = s3_direct.is_wanted()
            identity = ("s3", sorted(options.items()), stall, environment, direct)
            self._connection = connections.shared(
                identity, lambda: S3Connection(options, stall, direct=direct)
            )
        return self._connection

    def filesystem(self) -> Any:
        return self._connect().filesystem

    def path(self, name: str) -> str:
        return f"{self._bucket}/{self._key(name)}".rstrip("/")

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}" if self._prefix else name

    def _request(
        self, verb: str, name: str, send: Callable[[Any, Attempt], Coroutine[Any, Any, T]], slow: bool = False
    ) -> T:
        """Run `send(filesystem, attempt)`. A `slow` request has work to do before it can answer."""
        return self.run(verb, name, lambda attempt: self._send(send, attempt, slow))

    def _send(
        self, send: Callable[[Any, Attempt], Coroutine[Any, Any, T]], attempt: Attempt, slow: bool = False
    ) -> T:
        filesystem = self.filesystem()
        future = asyncio.run_coroutine_threadsafe(send(filesystem, attempt), filesystem.loop)
        return attempt.wait(future, extra=2 * attempt.limit if slow else 0)

    def _call(
        self, verb: str, name: str, method: str, body: memoryview | None = None, **arguments: Any
    ) -> _Reply:
        """Call one method of the S3 API on the object `name`."""

        async def send(filesystem: Any, attempt: Attempt) -> _Reply:
            given = {"Bucket": self._bucket, "Key": self._key(name).rstrip("/"), **arguments}
            if body is not None:
                given["Body"] = _RequestBody(body, attempt)
            try:
                return _Reply(_OK, await filesystem._call_s3(method, **given))
            except OSError as error:
                if (status := s3_failures.outcome(error)) in _EXPECTED.get(method, ()):
                    return _Reply(status, {})
                raise

        slow = method in ("copy_object", "complete_multipart_upload") or len(body or b"") > 1 << 20
        return self._request(verb, name, send, slow)

    def read(self, name: str, start: int, end: int | None, limit: int | None) -> bytes | None:
        def get_object(filesystem: Any, **headers: str) -> Any:
            return filesystem._call_s3("get_object", Bucket=self._bucket, Key=self._key(name), **headers)

        async def get(filesystem: Any, attempt: Attempt) -> bytes | None:
            try:
                reply = await get_object(filesystem, **ranges.range_header(start, end))
            except OSError as error:
                if s3_failures.outcome(error) == ranges.UNSATISFIABLE:
                    return b""
                raise
            attempt.progress()
            with contextlib.closing(reply["Body"]) as body:
                return await ranges.receive(
                    body.read,
                    reply.get("ContentRange"),
                    reply.get("ContentLength"),
                    start=start,
                    end=end,
                    limit=limit,
                    attempt=attempt,
                )

        # The first try at a range is direct. Any other try goes through s3fs.
        tries = 0

        def request(attempt: Attempt) -> bytes | None:
            nonlocal tries
            connection = self._connect()
            tries += 1
            if tries == 1 and end is not None and connection.direct is not None:
                data = connection.direct.read(self.path(name), get_object, start, end, attempt)
                if data is not None:
                    return data
            return self._send(get, attempt)

        return self.run("read", name, request)

    def put(self, name: str, data: memoryview, replace: bool) -> bool:
        metadata = self._marked_metadata()
        upload = self._put_whole if len(data) <= 2 * PART_BYTES else self._put_in_parts
        status = upload(name, data, metadata, {} if replace else {"IfNoneMatch": "*"})
        if status == _NOT_OFFERED and not replace:
            warnings.warn(
                f"The store of {self.location.url} has no conditional writes. Let only one writer at a time "
                "work on a dataset there, or one's samples may be lost.",
                StreamfmtWarning,
                stacklevel=1,
            )
            absent = self._call("write", name, "head_object").status == _ABSENT
            status = upload(name, data, metadata, {}) if absent else _EXISTS
        if self._has_arrived(name, status, metadata):
            return True
        if status == _EXISTS and not replace:
            return False
        raise self._dropped_upload_error(name, status)

    def upload(self) -> Upload:
        return _StreamUpload(self)

    def _marked_metadata(self) -> _Fields:
        # A try whose answer was lost may be what the next one collides with, and aiohttp may have repeated
        # it without telling us. So the object carries a mark by which we know our own.
        given = (self.location.options.get("s3_additional_kwargs") or {}).get("Metadata", {})
        return {**given, _MARK: secrets.token_hex(16)}

    def _has_arrived(self, name: str, status: int, metadata: _Fields) -> bool:
        """Tell whether this upload is stored: it succeeded, or an earlier try of it did and left its mark."""
        if status == _OK:
            return True
        return metadata[_MARK] in self._call("write", name, "head_object").fields.get("Metadata", {}).values()

    def _dropped_upload_error(self, name: str, status: int) -> StorageError:
        message = (
            f"Could not write {self.location.show(name)}: the store dropped the upload (HTTP {status}). "
            "Check storage_options, and run it again."
        )
        return naming(StorageError(message), "storage_options")

    def _put_whole(self, name: str, data: memoryview, metadata: _Fields, condition: _Fields) -> int:
        return self._call("write", name, "put_object", data, Metadata=metadata, **condition).status

    def _put_in_parts(self, name: str, data: memoryview, metadata: _Fields, condition: _Fields) -> int:
        with contextlib.closing(_Multipart(self, name, metadata)) as multipart:
            for start in range(0, len(data), PART_BYTES):
                multipart.send(data[start : start + PART_BYTES])
            return multipart.complete(condition)

    def _abort(self, name: str, upload: str) -> None:
        """Free an upload's parts, with one try only: the store may be the reason that it failed."""
        filesystem = self.filesystem()
        abort = filesystem._call_s3(
            "abort_multipart_upload", Bucket=self._bucket, Key=self._key(name).rstrip("/"), UploadId=upload
        )
        with contextlib.suppress(Exception):
            Attempt(self.policy.stall).wait(asyncio.run_coroutine_threadsafe(abort, filesystem.loop))

    def list(self, folder: str) -> list[ListedFile]:
        inside = f"{folder}/" if folder else ""
        prefix = self._key(inside)
        query = {"Bucket": self._bucket, "Prefix": prefix, "Delimiter": "/"}
        entries = []
        while True:
            page = self._request("list", folder, lambda fs, _: fs._call_s3("list_objects_v2", **query))
            for item in page.get("Contents", ()):
                if child := item["Key"][len(prefix) :]:  # not the marker of the folder itself
                    entries.append(ListedFile(inside + child, item["Size"], item["LastModified"].timestamp()))
            if not page.get("IsTruncated"):
                return entries
            query["ContinuationToken"] = page["NextContinuationToken"]

    def delete(self, name: str) -> None:
        self._call("delete", name, "delete_object")

    def copy_directly(self, source: Backend, name: str) -> bool:
        if not isinstance(source, S3Backend) or source.location.options != self.location.options:
            return False
        origin = {"Bucket": source._bucket, "Key": source._key(name)}
        verb = f"copy {source.location.show(name)} to"
        return self._call(verb, name, "copy_object", CopySource=origin).status == _OK

    def classify(self, error: Exception, attempt: Attempt) -> Exception:
        verdict, connection = s3_failures.classify(error, self.location.scrub), self._connection
        if not isinstance(verdict, AccessError):
            return verdict
        with contextlib.suppress(Exception):  # the refusal itself says more than a failed look-up
            if connection is not None and connection.renew(attempt.began):
                return Transient("the credentials have changed")
        # Credentials that used to work, here or in a worker's parent, are probably between two rotations.
        can_rotate = connection is None or connection.can_rotate
        if self.location.has_worked and can_rotate and s3_failures.is_stale_key(error):
            return Transient("the credentials are no longer valid, and no new ones have appeared")
        return verdict


class _Multipart:
    """An object that goes up in parts. Closing it frees them, unless it is complete."""

    def __init__(self, backend: S3Backend, name: str, metadata: _Fields) -> None:
        self._backend, self._name = backend, name
        reply = backend._call("write", name, "create_multipart_upload", Metadata=metadata)
        self._id = reply.fields["UploadId"]
        self._parts: list[_Fields] = []
        self._status = 0

    def send(self, part: memoryview) -> None:
        number = len(self._parts) + 1
        reply = self._call("upload_part", part, PartNumber=number)
        self._parts.append({"PartNumber": number, "ETag": reply.fields["ETag"]})

    def complete(self, condition: _Fields) -> int:
        arguments = {"MultipartUpload": {"Parts": self._parts}, **condition}
        self._status = self._call("complete_multipart_upload", None, **arguments).status
        return self._status

    def close(self) -> None:
        if self._status != _OK:
            self._backend._abort(self._name, self._id)

    def _call(self, method: str, body: memoryview | None, **arguments: Any) -> _Reply:
        return self._backend._call("write", self._name, method, body, UploadId=self._id, **arguments)


class _StreamUpload(Upload):
    """Holds one part in memory. A file that is no larger goes up in one request."""

    def __init__(self, backend: S3Backend) -> None:
        self._backend = backend
        self._metadata = backend._marked_metadata()
        self._unsent = bytearray()
        self._multipart: _Multipart | None = None

    def add(self, data: memoryview) -> None:
        self._unsent += data
        while len(self._unsent) > PART_BYTES:
            self._multipart = self._multipart or _Multipart(self._backend, "", self._metadata)
            self._multipart.send(memoryview(self._unsent)[:PART_BYTES])
            self._unsent = self._unsent[PART_BYTES:]

    def publish(self) -> None:
        if self._multipart is None:
            self._backend.put("", memoryview(self._unsent), replace=True)
            return
        self._multipart.send(memoryview(self._unsent))
        status = self._multipart.complete({})
        if not self._backend._has_arrived("", status, self._metadata):
            raise self._backend._dropped_upload_error("", status)

    def discard(self) -> None:
        if self._multipart is not None:
            self._multipart.close()


class _RequestBody(io.RawIOBase):
    """A request's body, which is not copied whole, and which reports each piece that is taken from it."""

    def __init__(self, data: memoryview, attempt: Attempt) -> None:
        self._data, self._attempt, self._position = data, attempt, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        end = None if size is None or size < 0 else self._position + size
        piece = self._data[self._position : end]
        self._position += len(piece)
        self._attempt.progress()
        return bytes(piece)
