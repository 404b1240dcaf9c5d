"""One cached file: how it is filled, pinned and waited for, none of which needs the folder's lock.

A file is reserved one byte short of its size, so it is whole exactly when its last byte has landed.
A shared flock pins it, and the map keeps that flock alive. An exclusive flock is a claim: its holder is
downloading that file, and the others that it reserved with it.
"""

from __future__ import annotations

import fcntl
import os
import weakref
from dataclasses import dataclass

from streamfmt.cache.locks import Handle
from streamfmt.errors import CorruptDataError
from streamfmt.storage.files import write_parts
from streamfmt.storage.maps import Bytes, map_file

# Linux allows a process 65,530 maps by default, and the allocator needs some of them.
_MOST_PINS = 30_000


@dataclass(slots=True)
class Pin:
    """A file that this process has mapped. If it is deleted, `stand_in` pins its place in the accounts."""

    path: str
    inode: int
    size: int
    data: weakref.ref[Bytes]
    stand_in: Bytes | None = None


_pins: dict[int, Pin] = {}


def pin(path: str, size: int) -> Bytes | None:
    """Return a pinned map of the file, if it is there and whole."""
    try:
        with Handle(path) as file:
            return _map(file, path, size) if file.lock(fcntl.LOCK_SH) else None
    except (OSError, CorruptDataError):
        return None


def fill(file: Handle, path: str, data: Bytes) -> Bytes | None:
    """Write a reserved file and return its pinned map, unless the reservation was lost meanwhile."""
    if os.fstat(file.fd).st_size != data.size - 1:
        return None
    write_parts(file.fd, [data.data], 0)
    # This also ends the claim, if the file carries one.
    return _map(file, path, data.size) if file.lock(fcntl.LOCK_SH) else None


def is_claimed(path: str, patience: float = 0) -> bool:
    """Return whether a downloader still holds the file after `patience` seconds."""
    try:
        with Handle(path) as file:
            return not file.lock(fcntl.LOCK_SH, patience, longest_pause=0.01)
    except OSError:
        return False


def deleted_pins(folder: str) -> list[Pin]:
    """Return this process's pins on files that have been deleted from `folder`."""
    ours = [pin for pin in _pins.copy().values() if os.path.dirname(pin.path) == folder]
    return [pin for pin in ours if inode_of(pin.path) != pin.inode]


def inode_of(path: str) -> int | None:
    try:
        return os.lstat(path).st_ino
    except FileNotFoundError:
        return None


def _map(file: Handle, path: str, size: int) -> Bytes | None:
    status = os.fstat(file.fd)
    if status.st_size != size or status.st_nlink == 0 or status.st_uid != os.geteuid():
        return None
    data = map_file(file.fd, 0, size)
    if len(_pins) >= _MOST_PINS:
        data = data.copy()
        data.flags.writeable = False
        return data
    # The callback binds `pop`, as the module's names may be gone when the interpreter exits.
    number, forget = id(data), _pins.pop
    _pins[number] = Pin(path, status.st_ino, size, weakref.ref(data, lambda _: forget(number, None)))
    return data
