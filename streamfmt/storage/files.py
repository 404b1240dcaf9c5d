"""Local files that are read and written by position, which threads can do side by side."""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import weakref
from collections.abc import Iterator, Sequence

from streamfmt.errors import StorageError

_MAX_OPEN = 256
# The rest of a process's descriptors are left to the program.
_SHARE_OF_THE_LIMIT = 8

_MAX_PARTS = 1024  # that one call may write, on Linux and macOS

_open: weakref.WeakSet[OpenFile] = weakref.WeakSet()


class OpenFile:
    """A file whose slices are read without the GIL. It is closed when it is collected."""

    def __init__(self, path: str) -> None:
        self._path, self.descriptor = path, os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.size = os.fstat(self.descriptor).st_size
        _open.add(self)

    @staticmethod
    def may_open() -> bool:
        """Tell whether this process may keep another file open, within its share of the descriptors."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return len(_open) < (_MAX_OPEN if limit < 0 else min(_MAX_OPEN, limit // _SHARE_OF_THE_LIMIT))

    def __getitem__(self, part: slice) -> bytes:
        """Return those bytes, or as many of them as the file has."""
        [data] = read_parts([self], [part.start], [part.stop - part.start])
        return data

    def will_need(self, start: int, size: int) -> None:
        """Ask the kernel to read these bytes ahead. That is slow, so it is skipped if they seem cached."""
        with contextlib.suppress(OSError, AttributeError):  # only Linux has this flag
            os.preadv(self.descriptor, [bytearray(1)], start + size // 2, os.RWF_NOWAIT)
            return
        with contextlib.suppress(OSError, AttributeError):
            os.posix_fadvise(self.descriptor, start, size, os.POSIX_FADV_WILLNEED)


def read_parts(files: Sequence[OpenFile], starts: Sequence[int], sizes: Sequence[int]) -> Iterator[bytes]:
    """Yield one part of each file, all of which lie in one folder."""
    try:
        yield from map(os.pread, [file.descriptor for file in files], sizes, starts)
    except OSError as error:
        where = files[0]._path if len(set(files)) == 1 else f"a file in {os.path.dirname(files[0]._path)}"
        raise StorageError(f"Could not read {where}: {error.strerror}.") from error


def write_parts(descriptor: int, parts: Sequence[bytes | memoryview], start: int) -> None:
    """Write the parts one after another, without joining them."""
    left = list(filter(len, parts))
    while left:
        if hasattr(os, "pwritev"):
            written = os.pwritev(descriptor, left[:_MAX_PARTS], start)
        else:
            written = os.pwrite(descriptor, left[0], start)
        if written == 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        start += written
        left = split_parts(left, written)[1]


def split_parts(
    parts: Sequence[bytes | memoryview], size: int
) -> tuple[list[bytes | memoryview], list[bytes | memoryview]]:
    """Return the parts that make up the first `size` bytes, and the rest."""
    for number, part in enumerate(parts):
        if len(part) > size:
            view = memoryview(part)
            return [*parts[:number], view[:size]], [view[size:], *parts[number + 1 :]]
        size -= len(part)
    return list(parts), []
