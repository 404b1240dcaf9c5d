"""Reserves and frees the cache's disk space, under the folder's lock.

The lock file holds a count of bytes that is never too low: it is raised before a file grows, and lowered
only by counting the files anew. So a process may be killed at any moment, and nothing needs repair.
"""

from __future__ import annotations

import contextlib
import enum
import errno
import fcntl
import os
import re
import stat
import sys
import threading
import time
from collections.abc import Iterator

from streamfmt.cache import entries
from streamfmt.cache.entries import Entry, Use
from streamfmt.cache.locks import Handle

LOCK = "lock"
KEY = re.compile(r"[0-9a-f-]{1,200}")

#: The folder, its lock and their room to grow, with the smallest disk blocks.
EMPTY_SIZE = 24 * 1024

#: Seconds after which the holder of a lock or a claim is taken to be stopped.
LOCK_TIMEOUT = 30.0

# Files that were renamed while pinned, and the accounts of version 0.1, which makes them anew if it must.
_LEFTOVER = re.compile(r"ledger|gone-\d+-\d+")

# Each eviction frees this part of the limit too, so that the files are seldom counted.
_EXTRA_EVICTION_SHARE = 1 / 32
# This part of the files, the most recently used, goes last: a slower worker or rank may still want them.
_RECENT_SHARE = 1 / 4

Files = dict[str, os.stat_result]

# One thread of a process asks for the lock at a time. A fork waits for its turn too.
_thread_lock = threading.RLock()
os.register_at_fork(
    before=_thread_lock.acquire, after_in_parent=_thread_lock.release, after_in_child=_thread_lock.release
)


class Refusal(enum.Enum):
    """Why an entry got no space."""

    #: Another has just reserved the same entry.
    TAKEN = enum.auto()
    #: Other processes pin files, and may soon let go of them.
    BUSY = enum.auto()
    FULL = enum.auto()


class Space:
    """The disk space of one cache folder. Its methods raise OSError."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._stalled = False

    def open_folder(self) -> Handle:
        """Return the folder, which is made if need be, and which only its owner can open."""
        flags = os.O_RDONLY | os.O_DIRECTORY
        try:
            folder = Handle(self.path, flags)
        except FileNotFoundError:
            os.makedirs(self.path, 0o700, exist_ok=True)
            folder = Handle(self.path, flags)
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(folder)
            status = os.fstat(folder.fd)
            if status.st_uid != os.geteuid():
                raise PermissionError(errno.EACCES, "it belongs to another user")
            if status.st_mode & 0o077:
                os.fchmod(folder.fd, status.st_mode & 0o700)
            cleanup.pop_all()
        return folder

    def files(self) -> Files:
        """Return all that lies in the folder but its lock."""
        found = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self.path) as listed:
            for file in listed:
                with contextlib.suppress(FileNotFoundError):
                    found[file.name] = file.stat(follow_symlinks=False)
        found.pop(LOCK, None)
        return found

    def reserve(self, entry: Entry, limit: int, use: Use | None, *, early: bool) -> Handle | Refusal:
        """Return a new, claimed file for an entry. An `early` one displaces none that is needed sooner."""
        with self._locked() as (folder, lock):
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(entry.key, dir_fd=folder.fd)
                if status.st_size in (entry.size - 1, entry.size):
                    return Refusal.TAKEN
                _free_name(folder, entry.key, status)
            # Network filesystems report their transfer size here.
            block = min(max(os.fstatvfs(folder.fd).f_frsize, 4096), 65536)
            # One new name can add two blocks to the folder, and the lock takes one.
            allowed = limit - disk_bytes(os.fstat(folder.fd)) - 3 * block - _cost(entry.size, block)
            used, refusal = _read_count(lock), None
            if used is None or used > allowed:
                used, refusal = self._make_room(
                    folder, allowed, int(limit * _EXTRA_EVICTION_SHARE), block, use, early
                )
            if refusal is None:
                used += _cost(entry.size, block)
            os.pwrite(lock.fd, used.to_bytes(8, "little"), 0)
            return refusal or _create(folder, entry)

    def clear(self) -> list[os.stat_result]:
        """Delete, and return, all that is neither pinned nor being downloaded."""
        with self._locked() as (folder, _):
            return [status for name, status in self.files().items() if _evict(folder, name, status)]

    def discard(self, key: str) -> None:
        """Drop an entry."""
        with self._locked() as (folder, _), contextlib.suppress(FileNotFoundError):
            _free_name(folder, key, os.lstat(key, dir_fd=folder.fd))

    def _make_room(
        self, folder: Handle, allowed: int, extra: int, block: int, use: Use | None, early: bool
    ) -> tuple[int, Refusal | None]:
        """Count the files, and evict until `allowed` bytes or fewer are used. Return how many are."""
        files, pinned = self.files(), entries.own_pins(self.path)
        # A reserved file is a byte short, and must be counted as what it will be.
        costs = {s.st_ino: max(_cost(s.st_size + 1, block), disk_bytes(s)) for s in files.values()}
        # A file that someone deleted keeps its space while it is mapped.
        costs = {inode: _cost(size, block) for inode, size in pinned.items()} | costs
        used, refusal = sum(costs.values()), Refusal.FULL
        if used <= allowed:
            return used, None
        first, last = _eviction_order(files, use, early)
        for names, goal in ((first, allowed - extra), (last, allowed)):
            for name in names:
                status = files[name]
                if used <= goal:
                    break
                if status.st_ino in pinned:
                    continue
                if _evict(folder, name, status):
                    used -= costs.get(status.st_ino, 0)
                else:
                    refusal = Refusal.BUSY
        return used, None if used <= allowed else refusal

    @contextlib.contextmanager
    def _locked(self) -> Iterator[tuple[Handle, Handle]]:
        with (
            _thread_lock,
            self.open_folder() as folder,
            Handle(LOCK, os.O_RDWR | os.O_CREAT, folder) as lock,
            _short_switch_interval(),
        ):
            self._stalled = not lock.lock(fcntl.LOCK_EX, 0 if self._stalled else LOCK_TIMEOUT)
            if self._stalled:
                raise TimeoutError("a stopped process holds its lock")
            yield folder, lock


def disk_bytes(status: os.stat_result) -> int:
    """Return what a file takes on disk, or will when it is written."""
    return max(status.st_size, 512 * status.st_blocks)


def _cost(size: int, block: int) -> int:
    """Return the most disk space that a file of `size` bytes can take, given the disk's block size."""
    # A large file may need blocks that list its blocks.
    blocks = -(-size // block)
    return (blocks + (1 + blocks // 256 if blocks > 32 else 0)) * block


def _read_count(lock: Handle) -> int | None:
    """Return the count of used bytes in the lock file, or None if it is missing or predates this boot."""
    count = os.pread(lock.fd, 9, 0)
    # Nothing is synced, so a power cut may have kept any part of the last changes.
    booted = time.time() - time.monotonic()
    return (
        int.from_bytes(count, "little") if len(count) == 8 and os.fstat(lock.fd).st_mtime > booted else None
    )


def _eviction_order(files: Files, use: Use | None, early: bool) -> tuple[list[str], list[str]]:
    """Return two lists of files: those to evict, best first, and recent ones to evict only if need be.

    First come cheap files, and then those of other jobs and those whose next use has passed, least recently
    used first. Then come this job's files, beginning with the one that it needs last, unless the room is for
    a cheap file.
    """
    by_age = sorted(files, key=lambda name: files[name].st_ctime_ns)
    cheap = [name for name in by_age if files[name].st_mtime_ns == entries.CHEAP_STAMP]
    names = [name for name in by_age if files[name].st_mtime_ns != entries.CHEAP_STAMP]
    recent = len(names) - int(len(names) * _RECENT_SHARE)
    others, next_uses = [], {}
    for name in names[:recent]:
        at = None if use is None else entries.next_use(files[name], use.job)
        if use is None or at is None or at < use.now:
            others.append(name)
        elif not early or at > use.at:
            next_uses[name] = at
    if use is not None and use.cheap:
        return [*cheap, *others], []
    own = sorted(next_uses, key=next_uses.__getitem__, reverse=True)
    return [*cheap, *others, *own], [] if early else names[recent:]


def _create(folder: Handle, entry: Entry) -> Handle:
    with contextlib.ExitStack() as cleanup:
        file = cleanup.enter_context(Handle(entry.key, os.O_RDWR | os.O_CREAT | os.O_EXCL, folder))
        cleanup.callback(os.unlink, entry.key, dir_fd=folder.fd)
        # Another process may be looking at the new file for an instant.
        if not file.lock(fcntl.LOCK_EX, LOCK_TIMEOUT):
            raise TimeoutError("a stopped process holds one of its files")
        os.ftruncate(file.fd, entry.size - 1)
        cleanup.pop_all()
    return file


def _free_name(folder: Handle, name: str, status: os.stat_result) -> None:
    """Delete a file. If it is pinned, rename it, so that it is counted until it can be evicted."""
    if not _evict(folder, name, status):
        os.rename(name, f"gone-{status.st_ino}-0", src_dir_fd=folder.fd, dst_dir_fd=folder.fd)


def _evict(folder: Handle, name: str, status: os.stat_result) -> bool:
    """Delete a file of ours unless it is locked, and tell whether it is gone. Others are only counted."""
    if not stat.S_ISREG(status.st_mode) or not (KEY.fullmatch(name) or _LEFTOVER.fullmatch(name)):
        return False
    with contextlib.suppress(FileNotFoundError), Handle(name, os.O_RDWR, folder) as file:
        # A downloader that failed may have given the name up, and another may have taken it.
        if not file.lock(fcntl.LOCK_EX) or os.fstat(file.fd).st_nlink == 0:
            return False
        os.unlink(name, dir_fd=folder.fd)
    return True


@contextlib.contextmanager
def _short_switch_interval() -> Iterator[None]:
    """Let this thread regain the GIL quickly, as every process of the machine may be waiting for it.

    Beside a thread that runs Python code, each system call would otherwise cost 5 ms.
    """
    usual, half_tick = sys.getswitchinterval(), 5e-7  # Python rounds down to whole microseconds
    sys.setswitchinterval(min(usual, 2e-5) + half_tick)
    try:
        yield
    finally:
        sys.setswitchinterval(usual + half_tick)
