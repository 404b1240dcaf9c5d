"""The cache's folder: keeps it private, lets one process change it at a time, and repairs its ledger."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import sqlite3
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

from streamfmt.cache.entries import inode_of
from streamfmt.cache.ledger import Ledger
from streamfmt.cache.locks import Handle
from streamfmt.cache.space import LEDGER, LOCK, Space, StaleLedger, delete_ledger

T = TypeVar("T")

# Seconds to wait for the folder's lock. It is held for milliseconds, unless its holder has been stopped.
LOCK_PATIENCE = 10.0

_ATTEMPTS = 3

# Python rounds its switch interval down to whole microseconds.
_HALF_TICK = 5e-7

# The lock file's size says whether the last change was finished. A new lock file says that it was not.
_UNFINISHED, _FINISHED = 0, 1

# Threads share a descriptor, so its flock does not keep them apart. A fork waits for its turn too, so
# that no child inherits half a transaction.
_turn = threading.RLock()
_folders: weakref.WeakValueDictionary[str, Folder] = weakref.WeakValueDictionary()


class Folder:
    """This process's three descriptors on a cache folder, however many datasets use it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._open = contextlib.ExitStack()
        weakref.finalize(self, self._open.close).atexit = False
        self._handles: tuple[Handle, Handle] | None = None
        self._space: Space | None = None
        self._ledger_inode: int | None = None
        self._stalled = False
        self._failure = ""
        self._rest_until = 0.0

    @staticmethod
    def at(path: str) -> Folder:
        with _turn:
            return _folders.setdefault(path, Folder(path))

    def change(self, action: Callable[[Space], T]) -> T:
        """Run `action` under the folder's lock; again, if the ledger proves wrong. Raises OSError."""
        with _turn:
            started = time.monotonic()
            if started < self._rest_until:
                raise OSError(self._failure)
            for _ in range(_ATTEMPTS):
                try:
                    return self._attempt(action)
                except TimeoutError:
                    raise
                except (OSError, sqlite3.Error, StaleLedger) as error:
                    self._failure = getattr(error, "strerror", None) or str(error)
            # A repair scans the folder, which on a full disk must not be the price of every read.
            now = time.monotonic()
            self._rest_until = now + min(10 * (now - started), 60)
            raise OSError(self._failure)

    def detach(self) -> None:
        self._handles = self._space = None
        self._open.close()

    def _attempt(self, action: Callable[[Space], T]) -> T:
        try:
            folder, lock, finished = self._lock()
            with _prompt_switching():
                os.ftruncate(lock.fd, _UNFINISHED)
                space = self._begin(folder, rebuild=not finished)
                result = action(space)
                space.ledger.commit()
                os.ftruncate(lock.fd, _FINISHED)
                fcntl.flock(lock.fd, fcntl.LOCK_UN)
            return result
        except BaseException:
            self.detach()
            raise

    def _lock(self) -> tuple[Handle, Handle, bool]:
        """Return the folder and its held lock, and whether the ledger can be trusted."""
        for _ in range(_ATTEMPTS):
            folder, lock = self._handles = self._handles or self._attach()
            self._stalled = not lock.lock(fcntl.LOCK_EX, 0 if self._stalled else LOCK_PATIENCE)
            if self._stalled:
                raise TimeoutError("a stopped process holds its lock")
            status = os.fstat(lock.fd)
            if inode_of(os.path.join(self.path, LOCK)) == status.st_ino:
                # Nothing is synced, so a power cut may have kept any part of the last changes.
                booted = time.time() - time.monotonic()
                return folder, lock, status.st_size == _FINISHED and status.st_mtime > booted
            self.detach()
        raise StaleLedger

    def _attach(self) -> tuple[Handle, Handle]:
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.mkdir(self.path, 0o700)
        folder = self._open.enter_context(Handle(self.path, os.O_RDONLY | os.O_DIRECTORY))
        status = os.fstat(folder.fd)
        if status.st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, "it belongs to another user")
        if status.st_mode & 0o077:
            os.fchmod(folder.fd, status.st_mode & 0o700)
        return folder, self._open.enter_context(Handle(LOCK, os.O_RDWR | os.O_CREAT, folder))

    def _begin(self, folder: Handle, rebuild: bool) -> Space:
        path = os.path.join(self.path, LEDGER)
        inode = inode_of(path)
        rebuild = rebuild or inode is None
        if self._space is not None:
            if not rebuild and inode == self._ledger_inode:
                self._space.begin()
                return self._space
            self._space.ledger.close()
        if rebuild:
            delete_ledger(folder)
            Handle(LEDGER, os.O_WRONLY | os.O_CREAT, folder).close()
        # A rebuilt ledger has a new inode, which is how the other processes learn of it.
        ledger = Ledger(path, create=rebuild)
        self._open.callback(ledger.close)
        self._space, self._ledger_inode = Space(self.path, folder, ledger), inode_of(path)
        self._space.begin()
        if rebuild:
            self._space.count_files()
        self._space.count_deleted_pins()
        return self._space


@contextlib.contextmanager
def _prompt_switching() -> Iterator[None]:
    """Let this thread regain the GIL quickly, as every process of the machine may be waiting for it.

    Beside a thread that runs Python code, each system call would otherwise cost 5 ms.
    """
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, 2e-5) + _HALF_TICK)
    try:
        yield
    finally:
        sys.setswitchinterval(usual + _HALF_TICK)


def _detach_inherited() -> None:
    _turn.release()
    for folder in list(_folders.values()):
        folder.detach()


os.register_at_fork(before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_detach_inherited)
