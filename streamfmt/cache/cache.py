"""The cache: one download for all the processes of a machine. It only makes reads faster."""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import shutil
import socket
import time
from collections.abc import Callable
from typing import NamedTuple

import platformdirs

from streamfmt.cache import entries
from streamfmt.cache.entries import Content, Entry, Use
from streamfmt.cache.locks import Handle
from streamfmt.cache.space import EMPTY_SIZE, KEY, LOCK_TIMEOUT, Refusal, Space, disk_bytes
from streamfmt.errors import OptionError, StorageError
from streamfmt.options import format_size, parse_size
from streamfmt.storage import retry
from streamfmt.storage.files import write_parts

LARGEST_DEFAULT_LIMIT = 32 * 2**30

#: Readers that share a cache move on to new blocks at nearly the same time. In a full cache, the first
#: gives the others this many seconds to let go of the old ones.
ROOM_TIMEOUT = 2.0


class Usage(NamedTuple):
    """A number of files in a cache folder, and their bytes on disk."""

    folder: str
    files: int
    bytes: int


class Cache:
    """A folder of downloaded entries, shared by threads, processes and jobs.

    An entry comes back as a map that pins its file until it is collected. A forked child inherits the maps,
    valid and pinned, until it drops them or ends; it inherits no lock or download.
    """

    def __init__(
        self, cache_dir: str | os.PathLike[str] | None = None, max_size: int | str | None = None
    ) -> None:
        self.folder = _folder_in(cache_dir)
        #: Why a block could not be kept, once that has happened. It is only for a warning.
        self.warning: str | None = None
        #: Whether the latest try to keep something met no error of the disk.
        self.is_writable = True
        self._limit = None if max_size is None else parse_size("max_cache_size", max_size, minimum=0)
        self._space = Space(self.folder)
        # After a failed search for room, or a failed wait for it, the next one is put off until these times.
        self._next_search = self._next_wait = 0.0
        # If this process's own pins left no room, it does not search again until it has fewer than this.
        self._pins_when_full = math.inf

    def __reduce__(self) -> tuple[type[Cache], tuple[str, int | None]]:
        return Cache, (os.path.dirname(self.folder), self._limit)

    @property
    def limit(self) -> int:
        """The most bytes on disk. The default is fixed when it is first needed."""
        if self._limit is None:
            available = _free_space(self.folder)
            if available < 2 * LARGEST_DEFAULT_LIMIT:
                with contextlib.suppress(OSError):
                    available += self.info().bytes
            self._limit = min(LARGEST_DEFAULT_LIMIT, available // 2)
        return self._limit

    def get(self, entry: Entry, use: Use | None = None) -> Content | None:
        """Return an entry if it is there. Its bytes have not been checked since they were written."""
        try:
            with Handle(self._path(entry.key)) as file:
                return entries.pin(file, self.folder, entry.size, use)
        except OSError:
            return None

    def fetch(
        self, entry: Entry, download: Callable[[], bytes], use: Use | None = None, *, optional: bool = False
    ) -> Content | None:
        """Return an entry: from the disk, from another process's download, or from `download`.

        If it cannot be kept, return None, and download nothing. Lack of room is noted for a warning, unless
        the entry is `optional`.
        """
        return self._fetch(entry, download, use, optional, early=False)

    def preload(self, entry: Entry, download: Callable[[], bytes], use: Use) -> None:
        """Download an entry early, unless another does, or it would displace one that is needed sooner."""
        self._fetch(entry, download, use, optional=True, early=True)

    def discard(self, key: str) -> None:
        """Drop a damaged entry, so that it is downloaded again. Maps of it stay valid."""
        if os.path.exists(self._path(key)):
            with contextlib.suppress(OSError):
                self._space.discard(key)

    def info(self) -> Usage:
        """Return what the cache holds."""
        files = self._space.files().values()
        return Usage(self.folder, len(files), sum(map(disk_bytes, files)))

    def clear(self) -> Usage:
        """Delete every entry that no process is using, and return what was deleted."""
        try:
            deleted = self._space.clear() if os.path.lexists(self.folder) else []
        except OSError as error:
            raise StorageError(
                f"The cache in {self.folder} cannot be cleared: {error.strerror or error}. "
                "It is safe to delete that folder."
            ) from error
        return Usage(self.folder, len(deleted), sum(map(disk_bytes, deleted)))

    def _path(self, key: str) -> str:
        if not KEY.fullmatch(key):
            raise OptionError(
                f"{key!r} is not a cache key. Give 1 to 200 of the characters 0-9, a-f and '-'."
            )
        return f"{self.folder}/{key}"

    def _fetch(
        self, entry: Entry, download: Callable[[], bytes], use: Use | None, optional: bool, early: bool
    ) -> Content | None:
        if (content := self.get(entry, use)) is not None:
            return content
        if entry.size + EMPTY_SIZE > self.limit:  # there may be no room for the folder either
            self._note_refusal(entry, "has no room for", optional)
            return None
        if time.monotonic() < self._next_search and (optional or entries.pin_count() >= self._pins_when_full):
            return None
        with contextlib.ExitStack() as cleanup:
            try:
                if (file := self._claim(entry, use, optional, early)) is None:
                    return None
                cleanup.enter_context(file)
                if os.fstat(file.fd).st_size == entry.size:
                    return entries.pin(file, self.folder, entry.size, use)
                cleanup.callback(self._remove_unless_whole, file, entry)
                if entry.size > 1 and hasattr(os, "posix_fallocate"):  # a full disk shows before the download
                    os.posix_fallocate(file.fd, 0, entry.size - 1)
            except OSError as error:
                self._note_failure(error)
                return None
            data = download()
            try:
                write_parts(file.fd, [data], 0)
                self.is_writable = True
                return entries.pin(file, self.folder, entry.size, use) or data
            except OSError as error:
                self._note_failure(error)
                return data

    def _claim(self, entry: Entry, use: Use | None, optional: bool, early: bool) -> Handle | None:
        """Return an entry's file, whole or else reserved and claimed, or None if it cannot be had."""
        began = time.monotonic()
        timeout = 0 if optional or began < self._next_wait else ROOM_TIMEOUT
        while (waited := time.monotonic() - began) < LOCK_TIMEOUT + timeout:
            try:
                if file := self._take_over(entry, wait=not early):
                    return file
            except TimeoutError:
                return None
            outcome = self._space.reserve(entry, self.limit, use, early=early)
            if isinstance(outcome, Handle):
                return outcome
            if outcome is Refusal.FULL or (outcome is Refusal.BUSY and waited >= timeout):
                if waited >= timeout > 0:
                    self._next_wait = time.monotonic() + LOCK_TIMEOUT
                self._next_search = time.monotonic() + min(10 * (time.monotonic() - began), ROOM_TIMEOUT)
                full_of_own_pins = outcome is Refusal.FULL and not optional
                self._pins_when_full = entries.pin_count() if full_of_own_pins else math.inf
                self._note_refusal(entry, "is too full of blocks in use to take", optional)
                return None
            if retry.is_cancelled():
                return None
            retry.pause(min(retry.TICK, waited))
        return None

    def _take_over(self, entry: Entry, wait: bool) -> Handle | None:
        """Return an entry's file once another's download has made it whole, or has died and left it."""
        with contextlib.ExitStack() as cleanup, contextlib.suppress(FileNotFoundError):
            file = cleanup.enter_context(Handle(self._path(entry.key), os.O_RDWR))
            claimed = file.lock(fcntl.LOCK_EX)
            # Counted from the start of its download, a stopped process is waited for only once.
            timeout = min(LOCK_TIMEOUT, os.fstat(file.fd).st_ctime + LOCK_TIMEOUT - time.time())
            if not claimed and not file.lock(fcntl.LOCK_SH, timeout if wait else 0):
                raise TimeoutError
            status = os.fstat(file.fd)
            usable = status.st_size == entry.size or (claimed and status.st_size == entry.size - 1)
            if usable and status.st_nlink and status.st_uid == os.geteuid():
                cleanup.pop_all()
                return file
        return None

    def _remove_unless_whole(self, file: Handle, entry: Entry) -> None:
        with contextlib.suppress(OSError):
            status = os.fstat(file.fd)
            if status.st_size != entry.size and status.st_nlink:
                os.unlink(self._path(entry.key))

    def _note_refusal(self, entry: Entry, why: str, optional: bool) -> None:
        if not optional:
            self.warning = (
                f"The cache in {self.folder}, limited to {format_size(self.limit)}, {why} a block of "
                f"{format_size(entry.size)}."
            )

    def _note_failure(self, error: OSError) -> None:
        if isinstance(error, StorageError):  # the wait was cancelled
            raise error
        if not isinstance(error, FileNotFoundError):  # a folder that was deleted just now is made again
            self.is_writable = False
            self.warning = f"The cache in {self.folder} cannot be written: {error.strerror or error}."


def _folder_in(cache_dir: str | os.PathLike[str] | None) -> str:
    name, folder_name = "cache_dir", f"streamfmt-blocks-{os.geteuid()}"
    if cache_dir is None:
        name = "STREAMFMT_CACHE_DIR"
        cache_dir = os.environ.get(name) or _default_parent(folder_name)
    path = os.fspath(cache_dir) if isinstance(cache_dir, str | os.PathLike) else None
    if not isinstance(path, str) or not path or "://" in path or "\0" in path:
        # A URL may hold a password.
        shown = "a URL" if isinstance(path, str) and "://" in path else repr(cache_dir)
        raise OptionError(f"{name} is {shown}. Give the path of a folder on a local disk.")
    return os.path.join(os.path.abspath(os.path.expanduser(path)), folder_name)


def _default_parent(folder_name: str) -> str:
    """Return a folder for this host alone: nodes often share a home, whose locks may not hold."""
    shared = platformdirs.user_cache_dir("streamfmt")
    parent = os.path.join(shared, socket.gethostname())
    if os.path.isdir(old := os.path.join(shared, folder_name)):  # where version 0.1 kept its cache
        with contextlib.suppress(OSError):
            os.makedirs(parent, exist_ok=True)
            os.rename(old, os.path.join(parent, folder_name))
    return parent


def _free_space(path: str) -> int:
    """Return the free bytes on the disk where `path` is, or would be made."""
    while True:
        try:
            return shutil.disk_usage(path).free
        except OSError:
            if path == os.path.dirname(path):
                return 0
            path = os.path.dirname(path)
