"""Messages between a process and its worker, over a socket. No shared memory is used.

A message is its number of buffers, their sizes, and the buffers: a pickle, and then its large arrays.
"""

from __future__ import annotations

import contextlib
import pickle
import socket
import struct
from typing import Any

import numpy as np

Message = list[Any]  # buffers, ready to send

_COUNT = struct.Struct("<Q")
_SMALL_BYTES = 16 << 10
_SOCKET_BYTES = 4 << 20


class _Pieces(list[Any]):
    """A file that keeps what is written to it, so that nothing is sent unless all of it pickles."""

    write = list.append


def pack(value: Any, pickler: type[pickle.Pickler] = pickle.Pickler) -> Message:
    """Return a value as buffers. Large arrays are not copied."""
    parts, arrays = _Pieces(), []

    def keep(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes >= _SMALL_BYTES:
            arrays.append(buffer.raw())
        return buffer.raw().nbytes < _SMALL_BYTES

    pickler(parts, 5, buffer_callback=keep).dump(value)
    sizes = [sum(memoryview(part).nbytes for part in parts), *(array.nbytes for array in arrays)]
    return [struct.pack(f"<{len(sizes) + 1}Q", len(sizes), *sizes), *parts, *arrays]


def send(connection: socket.socket, message: Message) -> None:
    """Send what `pack` returned."""
    for part in message:
        connection.sendall(part)


def receive(connection: socket.socket) -> list[Any]:
    """Return the next message's buffers, for `unpack`. It raises EOFError once the other side has gone."""
    (count,) = _COUNT.unpack(_read(connection, _COUNT.size))
    return [_read(connection, size) for (size,) in _COUNT.iter_unpack(_read(connection, count * _COUNT.size))]


def unpack(buffers: list[Any]) -> Any:
    """Return the value of a message. Its arrays are writable, and the receiver's own."""
    return pickle.loads(buffers[0], buffers=buffers[1:])


def connect() -> tuple[socket.socket, socket.socket]:
    """Return the two ends of a new connection."""
    ends = socket.socketpair()
    for end in ends:
        end.settimeout(None)
        with contextlib.suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
    return ends


def _read(connection: socket.socket, size: int) -> memoryview:
    buffer = rest = np.empty(size, np.uint8).data
    while len(rest):
        try:
            count = connection.recv_into(rest, len(rest), socket.MSG_WAITALL)
        except OSError:
            count = 0
        if not count:
            raise EOFError
        rest = rest[count:]
    return buffer
