"""Files on a plain HTTP or HTTPS server, which can only be read."""

from __future__ import annotations

import asyncio
import string
from typing import Any, NoReturn
from urllib.parse import quote

import aiohttp
import fsspec
import yarl
from fsspec.asyn import sync

from streamfmt.errors import AccessError
from streamfmt.storage import connections, ranges
from streamfmt.storage.backend import Backend, ListedFile
from streamfmt.storage.failures import StatusError
from streamfmt.storage.retry import Attempt


class _Request(aiohttp.ClientRequest):
    """Escapes only what cannot stand in a request, such as a space."""

    def __init__(self, method: str, url: yarl.URL, **options: Any) -> None:
        escaped = quote(str(url), safe=string.punctuation, errors="surrogateescape")
        super().__init__(method, yarl.URL(escaped, encoded=True), **options)


class WebBackend(Backend):
    _filesystem: Any = None

    def filesystem(self) -> Any:
        if self._filesystem is None:
            identity = ("http", self.location.options, self.policy.stall)
            self._filesystem = connections.shared(identity, self._connect)
        return self._filesystem

    def _connect(self) -> Any:
        async def get_client(**options: Any) -> aiohttp.ClientSession:
            # aiohttp's own default would end any transfer after five minutes.
            library_timeout = 3 * self.policy.stall
            options.setdefault(
                "timeout", aiohttp.ClientTimeout(sock_connect=library_timeout, sock_read=library_timeout)
            )
            if "connector" not in options:
                options["connector"] = aiohttp.TCPConnector(limit=connections.POOL_SIZE)
            # Normalising the escapes of a URL, also of one that we are sent to, would break its signature.
            options.setdefault("requote_redirect_url", False)
            options.setdefault("request_class", _Request)
            return aiohttp.ClientSession(**options)

        options = {"get_client": get_client, **self.location.options, "skip_instance_cache": True}
        filesystem = fsspec.filesystem("http", **options)
        connections.close_only_here(filesystem)
        sync(filesystem.loop, filesystem.set_session)
        return filesystem

    def path(self, name: str) -> str:
        return self.location.web_address(name)

    def read(self, name: str, start: int, end: int | None, limit: int | None) -> bytes | None:
        async def get(filesystem: Any, attempt: Attempt) -> bytes | None:
            options = dict(filesystem.kwargs)
            # A range of a body that was compressed for the journey would be a range of other bytes.
            headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
            headers.update(ranges.range_header(start, end))
            base, mark, query = self.path(name).partition("?")
            address = yarl.URL(f"{filesystem.encode_url(base)}{mark}{query}", encoded=True)
            session = await filesystem.set_session()
            async with session.get(address, headers=headers, **options) as reply:
                if reply.status == ranges.UNSATISFIABLE:
                    return b""
                if reply.status >= 300:
                    raise StatusError(reply.status, reply.reason)
                attempt.progress()
                encoded = reply.headers.get("Content-Encoding", "identity") != "identity"
                return await ranges.receive(
                    reply.content.read,
                    reply.headers.get("Content-Range"),
                    None if encoded else reply.content_length,
                    start=start,
                    end=end,
                    limit=limit,
                    attempt=attempt,
                )

        def request(attempt: Attempt) -> bytes | None:
            filesystem = self.filesystem()
            return attempt.wait(asyncio.run_coroutine_threadsafe(get(filesystem, attempt), filesystem.loop))

        return self.run("read", name, request)

    def put(self, name: str, data: memoryview, replace: bool) -> bool:
        self._refuse("write", name)

    def list(self, folder: str) -> list[ListedFile]:
        return []  # HTTP has no listing

    def delete(self, name: str) -> None:
        self._refuse("delete", name)

    def _refuse(self, verb: str, name: str) -> NoReturn:
        raise AccessError(
            f"Could not {verb} {self.location.show(name)}: an HTTP store is read-only. "
            "Use the folder or the bucket that the server publishes."
        )
