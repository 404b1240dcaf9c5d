"""One cached file: how it is pinned, and how it records its next use. Neither needs the folder's lock.

A file is reserved one byte short of its size, so it is whole exactly when its last byte has landed.
A shared flock pins it, and the map keeps that flock alive. An exclusive flock is the claim of the process
that downloads it. Its change time is its last use, and its modification time holds its next.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import weakref
from typing import NamedTuple

from streamfmt.cache.locks import Handle
from streamfmt.storage.maps import map_pages

#: An entry's bytes. A map pins its file until it is collected.
Content = mmap.mmap | bytes

# Linux allows a process 65,530 maps by default, and the allocator needs some of them.
_MAX_PINS = 30_000

# A modification time, in nanoseconds, is 16 bits of job and 44 of position. That is a date before 2007, so
# the time of an ordinary write names no job.
_JOBS, _POSITIONS = 1 << 16, 1 << 44
#: The modification time of a cheap entry.
CHEAP_STAMP = 0


class Entry(NamedTuple):
    """Some bytes, named by their content with up to 200 of the characters 0-9, a-f and '-'."""

    key: str
    size: int


class Use(NamedTuple):
    """When a job needs an entry. Times are positions in the job's order, counted on through the epochs."""

    #: Shared by the ranks and workers that follow one order.
    job: int
    #: All of its readers have come this far.
    now: float
    #: The time of the entry's next use.
    at: float
    #: Whether the entry can be made again without a download. Such entries are evicted first, and displace no
    #: block that their job needs.
    cheap: bool = False


class Pin(NamedTuple):
    """A file that this process has mapped."""

    folder: str
    inode: int
    size: int


_pins: weakref.WeakKeyDictionary[mmap.mmap, Pin] = weakref.WeakKeyDictionary()


def pin(file: Handle, folder: str, size: int, use: Use | None) -> Content | None:
    """Return a file's content and note the use, if the file is whole. That ends a claim on it."""
    if os.fstat(file.fd).st_size != size or not file.lock(fcntl.LOCK_SH):
        return None
    status = os.fstat(file.fd)
    if status.st_size != size or status.st_nlink == 0 or status.st_uid != os.geteuid():
        return None
    if use is None:  # a read outside any order keeps the next use that a job has recorded
        stamp = status.st_mtime_ns
    elif use.cheap:
        stamp = CHEAP_STAMP
    else:
        stamp = use.job % _JOBS * _POSITIONS + int(min(use.at, _POSITIONS - 1))
    with contextlib.suppress(OSError):
        os.utime(file.fd, ns=(status.st_atime_ns, stamp))
    if len(_pins) < _MAX_PINS:
        with contextlib.suppress(OSError):  # some filesystems cannot map
            content = map_pages(file.fd, 0, size)
            _pins[content] = Pin(folder, status.st_ino, size)
            return content
    return os.pread(file.fd, size, 0)


def next_use(status: os.stat_result, job: int) -> int | None:
    """Return when a job needs a file next, or None if the recorded use is not that job's."""
    owner, position = divmod(status.st_mtime_ns, _POSITIONS)
    return position if owner == job % _JOBS else None


def pin_count() -> int:
    """Return how many files this process pins."""
    return len(_pins)


def own_pins(folder: str) -> dict[int, int]:
    """Return the size of each file of a folder that this process pins, by inode. Some may be deleted."""
    maps = (reference() for reference in _pins.keyrefs())  # a copy, which no thread can disturb
    pins = [_pins[content] for content in maps if content is not None]
    return {pin.inode: pin.size for pin in pins if pin.folder == folder}
