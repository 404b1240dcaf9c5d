"""Descriptors that carry file locks, and that a forked child does not keep."""

from __future__ import annotations

import copy
import fcntl
import math
import os
import threading
from concurrent.futures import Future
from typing import Self

from streamfmt.storage.executors import wait_for_any
from streamfmt.storage.retry import TICK

# An flock lasts until every copy of its descriptor is closed, so a child closes the copies it inherits.
# A fork waits for `_opening`, so that the child's `_handles` names exactly those.
_opening = threading.RLock()
_handles: set[Handle] = set()


class Handle:
    """An open file or folder. It is closed in a forked child, and never follows a symbolic link."""

    def __init__(self, path: str, flags: int = os.O_RDONLY, inside: Handle | None = None) -> None:
        folder = None if inside is None else inside.fd
        with _opening:
            self.fd: int = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)
            _handles.add(self)

    def lock(self, mode: int, timeout: float = 0) -> bool:
        """Take an flock, unless that needs more than `timeout` seconds: its holder may be stopped.

        After a failure, close the handle. The lock may still be granted to it.
        """
        try:
            fcntl.flock(self.fd, mode | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if timeout <= 0:
                return False
        # flock has no timeout, so another thread waits in it, on a descriptor of its own.
        granted: Future[None] = Future()
        waiter = threading.Thread(target=self._duplicate()._wait, args=(mode, granted), daemon=True)
        waiter.start()
        for _ in range(math.ceil(timeout / TICK)):
            if wait_for_any([granted]):
                granted.result()
                return True
        return False

    def _duplicate(self) -> Handle:
        duplicate = copy.copy(self)
        with _opening:
            duplicate.fd = os.dup(self.fd)
            _handles.add(duplicate)
        return duplicate

    def _wait(self, mode: int, granted: Future[None]) -> None:
        try:
            with self:
                fcntl.flock(self.fd, mode)
        except OSError as error:
            granted.set_exception(error)
        else:
            granted.set_result(None)

    def close(self) -> None:
        with _opening:
            fd, self.fd = self.fd, -1
            _handles.discard(self)
            if fd >= 0:
                os.close(fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _close_inherited() -> None:
    _opening.release()
    for handle in list(_handles):
        handle.close()


os.register_at_fork(
    before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_close_inherited
)
