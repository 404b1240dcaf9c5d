"""Reads byte ranges over kept-alive HTTP connections, on the calling thread and mostly without the GIL."""

from __future__ import annotations

import contextlib
import http.client
import io
import select
import socket
import ssl
import struct
import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, cast
from urllib.parse import urlsplit

from streamfmt.storage import ranges
from streamfmt.storage.failures import StatusError
from streamfmt.storage.retry import TICK, Attempt, Transient


class HttpPool:
    """Idle connections, by server. Threads can share it."""

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        self._tls = tls
        self._idle: dict[tuple[str, str], list[http.client.HTTPConnection]] = defaultdict(list)
        weakref.finalize(self, _close_all, self._idle)

    def read(self, url: str, headers: Mapping[str, Any], start: int, end: int, attempt: Attempt) -> bytes:
        """Return exactly that range. An answer that does not hold all of it raises StatusError."""
        scheme, server, path, query, _ = urlsplit(url)
        connection = self._take(scheme, server, attempt.limit)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(connection.close)
            target = f"{path}?{query}" if query else path
            connection.request("GET", target, headers={**headers, **ranges.range_header(start, end)})
            cast(_WatchedSocket, connection.sock).attempt = attempt
            try:
                reply = connection.getresponse()
            except http.client.HTTPException as error:
                raise Transient(f"the answer is missing or malformed ({type(error).__name__})") from error
            cleanup.callback(reply.close)
            if reply.status == http.HTTPStatus.OK and (reply.length or 0) >= end:  # the range was ignored
                for skipped in range(0, start, ranges.PIECE_BYTES):
                    reply.read(min(ranges.PIECE_BYTES, start - skipped))
            elif not ranges.is_exactly(reply.headers["Content-Range"], start, end):
                raise StatusError(reply.status, reply.reason)
            try:
                data = reply.read(end - start)
            except http.client.IncompleteRead as error:
                data = error.partial
            if len(data) < end - start:
                raise Transient(f"the answer was cut short, at byte {start + len(data)}")
            if reply.isclosed() and not reply.will_close:
                cleanup.pop_all()
                self._idle[scheme, server].append(connection)
            return data

    def _take(self, scheme: str, server: str, timeout: float) -> http.client.HTTPConnection:
        with contextlib.suppress(IndexError):
            while True:
                connection = self._idle[scheme, server].pop()
                poller = select.poll()
                poller.register(connection.sock.fileno(), select.POLLIN)
                if not poller.poll(0):  # else the server has closed it
                    return connection
                connection.close()
        if scheme == "https":
            connection = http.client.HTTPSConnection(server, timeout=timeout, context=self._tls)
        else:
            connection = http.client.HTTPConnection(server, timeout=timeout)
        connection.connect()
        connection.sock = _WatchedSocket(connection.sock)
        return connection


def _close_all(idle: Mapping[Any, list[http.client.HTTPConnection]]) -> None:
    for connections in list(idle.values()):
        for connection in connections:
            connection.close()


class _WatchedSocket:
    """What http.client needs of a socket. Its answers are read under the limits of `attempt`."""

    attempt: Attempt

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self.sendall, self.fileno, self.close = connected.sendall, connected.fileno, connected.close
        if isinstance(connected, ssl.SSLSocket):
            connected.settimeout(TICK)
        else:
            # With the kernel's timeout in place of Python's, one call can wait for a whole body.
            connected.settimeout(None)
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, int(TICK * 1e6)))

    def makefile(self, mode: str) -> io.BufferedReader[Any]:
        return io.BufferedReader(_ResponseStream(self._socket, self.attempt))


class _ResponseStream(io.RawIOBase):
    """The bytes of one answer. Waiting for them ends when the attempt has stalled or is cancelled."""

    def __init__(self, connected: Any, attempt: Attempt) -> None:
        # http.client may close the socket before it reads the body, which an open file of it prevents.
        self._file = connected.makefile("rb", 0)
        self._socket, self._attempt = connected, attempt
        self._whole = 0 if isinstance(connected, ssl.SSLSocket) else socket.MSG_WAITALL

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()
        super().close()

    def readinto(self, buffer: Any) -> int:
        # A read that is larger than the buffered reader's own asks for no more than the body holds.
        flags = self._whole if len(buffer) > io.DEFAULT_BUFFER_SIZE else 0
        while True:
            self._attempt.check_cancelled()
            try:
                count: int = self._socket.recv_into(buffer, len(buffer), flags)
            except (BlockingIOError, TimeoutError):
                self._attempt.tick()
            else:
                self._attempt.progress()
                return count
