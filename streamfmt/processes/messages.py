"""Messages between a process and its worker, over a socket. No shared memory is used.

A message is its number of buffers, the size of each and whether it is read-only, and the buffers: a pickle,
and then its large arrays and bytes.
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
_BUFFER = struct.Struct("<Q?")
_SOCKET_BYTES = 4 << 20

#: A smaller buffer travels inside the pickle.
SMALL_BYTES = 16 << 10


class _Pieces(list[Any]):
    """A file that keeps what is written to it, so that nothing is sent unless all of it pickles."""

    write = list.append


def pack(value: Any, pickler: type[pickle.Pickler] = pickle.Pickler) -> Message:
    """Return a value as buffers. Large arrays are not copied."""
    parts, arrays = _Pieces(), []

    def keep(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes >= SMALL_BYTES:
            arrays.append(buffer.raw())
        return buffer.raw().nbytes < SMALL_BYTES

    pickler(parts, 5, buffer_callback=keep).dump(value)
    header = [
        _COUNT.pack(1 + len(arrays)),
        _BUFFER.pack(sum(memoryview(part).nbytes for part in parts), False),
    ]
    header += [_BUFFER.pack(array.nbytes, array.readonly) for array in arrays]
    return [b"".join(header), *parts, *arrays]


def send(connection: socket.socket, message: Message) -> None:
    """Send what `pack` returned."""
    for part in message:
        connection.sendall(part)


def receive(connection: socket.socket) -> list[Any]:
    """Return the next message's buffers, for `unpack`. It raises EOFError once the other side has gone."""
    (count,) = _COUNT.unpack(_read(connection, _COUNT.size))
    return [
        _read_bytes(connection, size) if read_only else _read(connection, size)
        for size, read_only in _BUFFER.iter_unpack(_read(connection, count * _BUFFER.size))
    ]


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


def _read_bytes(connection: socket.socket, size: int) -> bytes:
    """Receive straight into a bytes object, which then needs no copy."""
    data = b""
    with contextlib.suppress(OSError):
        data = connection.recv(size, socket.MSG_WAITALL)
    return data if len(data) == size else data + _read(connection, size - len(data))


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
