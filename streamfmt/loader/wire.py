"""Messages between the training process and a worker, over a socket. No shared memory is used."""

from __future__ import annotations

import contextlib
import pickle
import socket
import struct
import sys
from typing import Any

import cloudpickle
import numpy as np
import torch

Message = list[Any]  # buffers, ready to send

_COUNT = struct.Struct("<Q")
_SMALL_BYTES = 16 << 10
_SOCKET_BYTES = 4 << 20


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and _is_plain(value):
            # torch's own reducers cost half a millisecond a tensor, and copy all that a view's base holds.
            flat = value.contiguous().reshape(-1)
            raw = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
            return _tensor, (raw, str(value.dtype).removeprefix("torch."), tuple(value.shape))
        if type(value) is np.ndarray and not value.flags.writeable:
            return value.copy().__reduce_ex__(5)
        by_value = isinstance(value, type) and value.__module__ == "__main__"
        if by_value and getattr(sys.modules["__main__"], value.__name__, None) is not value:
            # A notebook's class came to this worker by value, and only so can it find its way back.
            return pickle.loads, (cloudpickle.dumps(value),)
        return NotImplemented


def _is_plain(tensor: torch.Tensor) -> bool:
    special = (
        tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    )
    return (
        tensor.device.type == "cpu" and tensor.layout == torch.strided and tensor.numel() > 0 and not special
    )


def _tensor(raw: Any, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(raw).view(getattr(torch, dtype)).reshape(shape)


class _Parts(list[Any]):
    """A file that keeps what is written to it, so that nothing is sent unless all of it pickles."""

    write = list.append


def pack(value: Any) -> Message:
    """Return a value as buffers. Large arrays are not copied."""
    parts, arrays = _Parts(), []

    def keep(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes >= _SMALL_BYTES:
            arrays.append(buffer.raw())
        return buffer.raw().nbytes < _SMALL_BYTES

    _Pickler(parts, 5, buffer_callback=keep).dump(value)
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
