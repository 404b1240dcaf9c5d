"""A network link on loopback: it delays each request, limits the rate of all answers, and counts them."""

from __future__ import annotations

import contextlib
import multiprocessing
import socket
import threading
import time
from urllib.parse import urlsplit

_PIECE_BYTES = 1 << 20
#: Connections share a limited link by taking turns with pieces of this size.
_LIMITED_PIECE_BYTES = 32 << 10
#: A link that was idle may run ahead by so much, which makes up for sleeps that end late.
_BURST_SECONDS = 0.005


class Link(contextlib.AbstractContextManager["Link"]):
    """Relays bytes between `endpoint` and `upstream` in a process of its own, without reading them."""

    def __init__(self, upstream: str, delay: float, bytes_a_second: float | None = None) -> None:
        address = urlsplit(upstream)
        self._upstream, self._delay, self._rate = (address.hostname, address.port), delay, bytes_a_second
        self._busy_until = 0.0
        context = multiprocessing.get_context("fork")
        self._answered = context.Value("q", 0)
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            self.endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
            self._process = context.Process(target=self._serve, args=(listener,), daemon=True)
            self._process.start()

    @property
    def bytes_answered(self) -> int:
        """All that has passed towards the clients, with HTTP's headers."""
        return int(self._answered.value)

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()

    def _serve(self, listener: socket.socket) -> None:
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                threading.Thread(target=self._relay, args=(listener.accept()[0],), daemon=True).start()

    def _relay(self, client: socket.socket) -> None:
        with client, socket.create_connection(self._upstream) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            requests = threading.Thread(target=self._pass_requests, args=(client, server), daemon=True)
            requests.start()
            self._pass_answers(server, client)
            requests.join()

    def _pass_requests(self, client: socket.socket, server: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while request := client.recv(_PIECE_BYTES):
                time.sleep(self._delay)
                server.sendall(request)
        _hang_up(server)

    def _pass_answers(self, server: socket.socket, client: socket.socket) -> None:
        piece = memoryview(bytearray(_LIMITED_PIECE_BYTES if self._rate else _PIECE_BYTES))
        with contextlib.suppress(OSError):
            while size := server.recv_into(piece):
                self._take_turn(size)
                client.sendall(piece[:size])
        _hang_up(client)

    def _take_turn(self, size: int) -> None:
        """Count a piece, and wait until the link has carried it and all that came before it."""
        with self._answered.get_lock():
            self._answered.value += size
            if not self._rate:
                return
            now = time.monotonic()
            arrival = self._busy_until = max(self._busy_until, now - _BURST_SECONDS) + size / self._rate
        time.sleep(max(0, arrival - now))


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
