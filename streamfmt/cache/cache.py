"""The block cache: one download for all the processes of a machine, under a hard limit on disk.

It only makes reads faster. Whatever it cannot keep comes back from memory, at once.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import platformdirs

from streamfmt.cache import entries
from streamfmt.cache.folder import Folder
from streamfmt.cache.ledger import Clock, Wanted
from streamfmt.cache.locks import Handle
from streamfmt.cache.space import EMPTY_SIZE, KEY, LEDGER, LOCK, Plan, Space
from streamfmt.errors import CorruptDataError, OptionError, StorageError
from streamfmt.options import check_int, format_size, parse_size
from streamfmt.storage.maps import Bytes

__all__ = ["Cache", "Check", "Clock", "Held", "NoRoom", "Usage", "Wanted"]

Buffer = bytes | bytearray | memoryview | Bytes
Download = Callable[[list[int]], Sequence[Buffer]]
Check = Callable[[int, Bytes], object]

LARGEST_DEFAULT_LIMIT = 32 * 2**30

# Seconds that a fetch waits for other downloaders, before it downloads for itself.
DOWNLOAD_PATIENCE = 30.0

# A fetch goes round again when a downloader that it waited for fails.
_ROUNDS = 5


class Held(NamedTuple):
    """An entry's read-only bytes; whether they lie in the cache; whether this call was spared a download."""

    data: Bytes
    cached: bool
    hit: bool


class NoRoom(Exception):
    """The cache is full of entries in use, and the caller would rather come back than go without it."""


class Usage(NamedTuple):
    """A number of entries in a cache folder, and their bytes on disk."""

    folder: str
    files: int
    bytes: int


class Cache:
    """A folder of downloaded entries, shared by threads, processes and jobs.

    Cached data is a map that pins its file until the last view of it is collected. A forked child
    inherits the maps, valid and pinned, until it drops them or ends; it inherits no lock or download.

        cache = Cache("/scratch", "50GB")
        [held] = cache.fetch([Wanted("3f9a-0", 5)], lambda numbers: [b"hello"])
    """

    def __init__(
        self, cache_dir: str | os.PathLike[str] | None = None, max_size: int | str | None = None
    ) -> None:
        self.folder = os.path.join(_parent_folder(cache_dir), f"streamfmt-blocks-{os.geteuid()}")
        #: Why something could not be kept, once that has happened.
        self.trouble: str | None = None
        self._limit = None if max_size is None else parse_size("max_cache_size", max_size, minimum=0)
        self._attached: Folder | None = None
        # The claims that were waited for in vain.
        self._stalled: set[str] = set()

    def __reduce__(self) -> tuple[type[Cache], tuple[str, int | None]]:
        return Cache, (os.path.dirname(self.folder), self._limit)

    @property
    def limit(self) -> int:
        """The most bytes on disk. The default is fixed when it is first needed."""
        if self._limit is None:
            held = 0
            with contextlib.suppress(OSError):
                held = self._shared.change(Space.used) if os.path.isdir(self.folder) else 0
            self._limit = min(LARGEST_DEFAULT_LIMIT, (_free_space(self.folder) + held) // 2)
        return self._limit

    def fetch(
        self,
        wanted: Sequence[Wanted],
        download: Download,
        clock: Clock | None = None,
        check: Check | None = None,
        *,
        insist: bool = True,
    ) -> list[Held]:
        """Return each entry, from disk, from another's download, or from `download`.

        `download(numbers)` returns the verified bytes of those positions in `wanted`; it may be called more
        than once. `check(number, data)` raises CorruptDataError to have an entry on disk fetched again.
        Without `insist`, entries in use that leave no room raise NoRoom.
        """
        clock = _plain(clock)
        wanted = [_checked(one) for one in wanted]
        numbers: dict[str, int] = {}
        for number, one in enumerate(wanted):
            numbers.setdefault(one.key, number)
        held: dict[str, Held] = {}

        def load(keys: list[str]) -> None:
            positions = sorted(numbers[key] for key in keys)
            for number, data in zip(positions, download(positions) if keys else (), strict=True):
                held[wanted[number].key] = Held(_as_bytes(data, wanted[number]), False, False)

        missing = [wanted[number] for number in numbers.values()]
        patience = DOWNLOAD_PATIENCE
        for _ in range(_ROUNDS):
            for one in missing:
                if found := self._find(one, numbers[one.key], check):
                    held[one.key] = found
            hits = [one for one in missing if one.key in held and one.size]
            missing = [one for one in missing if one.key not in held]
            plan = Plan()
            try:
                self._plan(plan, hits, missing, clock, insist)
                load(plan.reserved + plan.refused)
                self._keep(plan, held)
            finally:
                self._release(plan, [wanted[numbers[key]] for key in plan.reserved], held)
            missing = [one for one in missing if one.key not in held]
            # Waiting only when no claim is held is what rules out a deadlock.
            started = time.monotonic()
            if not missing or not self._wait(plan.awaited, started + patience):
                break
            patience -= time.monotonic() - started
        for one in missing:
            if found := self._find(one, numbers[one.key], check):
                held[one.key] = found
        load([one.key for one in missing if one.key not in held])
        return [held[one.key] for one in wanted]

    def peek(self, wanted: Wanted, clock: Clock | None = None, check: Check | None = None) -> Held | None:
        """Return an entry if it is already there. `check` is called with the number 0."""
        wanted = _checked(wanted)
        found = self._find(wanted, 0, check)
        if found and wanted.size:
            self.foresee([wanted], clock)
        return found

    def foresee(self, wanted: Sequence[Wanted], clock: Clock | None) -> None:
        """Note new times for entries that are in use."""
        self._plan(Plan(), list(map(_checked, wanted)), [], _plain(clock))

    def discard(self, key: str) -> None:
        """Drop a damaged entry, so that it is downloaded again. Maps of it stay valid."""
        _check_key(key)
        if os.path.exists(self._path(key)):
            with contextlib.suppress(OSError):
                self._shared.change(lambda space: space.discard(key))

    def info(self) -> Usage:
        """Return what the cache holds."""
        sizes = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self.folder) as files:
            for file in files:
                if file.name not in (LOCK, LEDGER):
                    with contextlib.suppress(FileNotFoundError):
                        status = file.stat(follow_symlinks=False)
                        sizes.append(max(status.st_size, 512 * status.st_blocks))
        return Usage(self.folder, len(sizes), sum(sizes))

    def clear(self) -> Usage:
        """Delete every entry that no process is using, and return what was deleted."""
        try:
            evicted = self._shared.change(Space.clear) if os.path.lexists(self.folder) else []
        except OSError as error:
            raise StorageError(
                f"The cache in {self.folder} cannot be cleared: {error}. It is safe to delete that folder."
            ) from error
        return Usage(self.folder, len(evicted), sum(entry.cost for entry in evicted))

    @property
    def _shared(self) -> Folder:
        if self._attached is None:
            self._attached = Folder.at(self.folder)
        return self._attached

    def _path(self, key: str) -> str:
        return f"{self.folder}/{key}"

    def _find(self, wanted: Wanted, number: int, check: Check | None) -> Held | None:
        if wanted.size == 0:
            return Held(np.frombuffer(b"", np.uint8), True, True)
        data = entries.pin(self._path(wanted.key), wanted.size)
        if data is None:
            return None
        with contextlib.suppress(CorruptDataError):
            if check is not None:
                check(number, data)
            return Held(data, True, True)
        del data  # unpinned, the file can be deleted at once
        self.discard(wanted.key)
        return None

    def _plan(
        self, plan: Plan, hits: list[Wanted], missing: list[Wanted], clock: Clock | None, insist: bool = True
    ) -> None:
        limit = self.limit
        smallest = min((one.size for one in hits + missing), default=limit)
        try:
            # A limit with no room for an entry may have none for the folder either, so do not make one.
            if smallest + EMPTY_SIZE <= limit or (limit >= EMPTY_SIZE and os.path.isdir(self.folder)):
                self._shared.change(lambda space: space.plan(plan, hits, missing, clock, limit))
            else:
                plan.refused = [one.key for one in missing]
        except OSError as error:
            plan.reset()
            plan.refused = [one.key for one in missing]
            if missing:
                self._note_failure(error)
            return
        if plan.refused:
            size = next(one.size for one in missing if one.key == plan.refused[0])
            if not insist and size + EMPTY_SIZE <= limit:
                raise NoRoom
            why = "has no room for" if size + EMPTY_SIZE > limit else "is too full of blocks in use to take"
            self.trouble = (
                f"The cache in {self.folder}, limited to {format_size(limit)}, {why} a block of "
                f"{format_size(size)}."
            )

    def _keep(self, plan: Plan, held: dict[str, Held]) -> None:
        """Write the reserved entries; last the one that carries the claim."""
        for key in reversed(plan.reserved):
            path = self._path(key)
            claim = plan.claim if key == plan.reserved[0] else None
            try:
                with claim or Handle(path, os.O_RDWR) as file:
                    # Pinned first, so that it is counted while it is written even if the claim is forgotten.
                    locked = claim is not None or file.lock(fcntl.LOCK_SH)
                    data = entries.fill(file, path, held[key].data) if locked else None
            except FileNotFoundError:  # the cache was deleted, and will be made again
                continue
            except OSError as error:
                self._note_failure(error)
                continue
            if data is not None:
                held[key] = Held(data, True, False)

    def _release(self, plan: Plan, reserved: list[Wanted], held: dict[str, Held]) -> None:
        """End the claim, and give back the space of what was not written."""
        if plan.claim is not None:
            plan.claim.close()
        if unwritten := [one for one in reserved if one.key not in held or not held[one.key].cached]:
            with contextlib.suppress(OSError):
                self._shared.change(lambda space: [space.vacate(one, set()) for one in unwritten])

    def _wait(self, claims: set[str], deadline: float) -> bool:
        """Wait for other downloaders, and return whether they all ended. None is waited out twice."""
        for claim in claims:
            patience = 0 if claim in self._stalled else deadline - time.monotonic()
            if entries.is_claimed(self._path(claim), patience):
                self._stalled.add(claim)
                return False
            self._stalled.discard(claim)
        return True

    def _note_failure(self, error: OSError) -> None:
        self.trouble = f"The cache in {self.folder} cannot be written: {error.strerror or error}."


def _parent_folder(cache_dir: str | os.PathLike[str] | None) -> str:
    name = "cache_dir"
    if cache_dir is None:
        name = "STREAMFMT_CACHE_DIR"
        cache_dir = os.environ.get(name) or platformdirs.user_cache_dir("streamfmt")
    path = os.fspath(cache_dir) if isinstance(cache_dir, str | os.PathLike) else None
    if not isinstance(path, str) or not path or "://" in path or "\0" in path:
        # A URL may hold a password.
        shown = "a URL" if isinstance(path, str) and "://" in path else repr(cache_dir)
        raise OptionError(f"{name} is {shown}. Give the path of a folder on a local disk.")
    return os.path.abspath(os.path.expanduser(path))


def _free_space(path: str) -> int:
    """Return the free bytes on the disk where `path` is, or would be made."""
    while True:
        try:
            return shutil.disk_usage(path).free
        except OSError:
            if path == os.path.dirname(path):
                return 0
            path = os.path.dirname(path)


def _check_key(key: str) -> None:
    if not KEY.fullmatch(key):
        raise OptionError(f"{key!r} is not a cache key. Give 1 to 200 of the characters 0-9, a-f and '-'.")


def _checked(wanted: Wanted) -> Wanted:
    _check_key(wanted.key)
    return Wanted(wanted.key, check_int("size", wanted.size), float(wanted.until), float(wanted.again))


def _plain(clock: Clock | None) -> Clock | None:
    """Return the clock in Python's own numbers: SQLite would store NumPy's as bytes."""
    return None if clock is None else Clock(int(clock.job) % 2**63, float(clock.now), float(clock.lag))


def _as_bytes(buffer: Buffer, wanted: Wanted) -> Bytes:
    data = np.frombuffer(buffer, np.uint8)
    if data.size != wanted.size:
        raise CorruptDataError(f"The download of {wanted.key} has {data.size} bytes, not {wanted.size}.")
    data.flags.writeable = False
    return data
