"""Reserves and frees the cache's disk space. All of it runs under the folder's lock."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import stat
from collections.abc import Sequence
from dataclasses import dataclass, field

from streamfmt.cache.entries import deleted_pins, inode_of, is_claimed
from streamfmt.cache.ledger import Clock, Entry, Ledger, Wanted
from streamfmt.cache.locks import Handle
from streamfmt.storage.maps import map_file

LOCK, LEDGER = "lock", "ledger"
KEY = re.compile(r"[0-9a-f-]{1,200}")

# Counts a file that has lost its name but is still mapped: gone-INODE-SIZE.
_STAND_IN = re.compile(r"gone-\d+-(\d+)")

# The folder, its ledger and their room to grow, with the smallest disk blocks.
EMPTY_SIZE = 24 * 1024

# How many entries that were pinned a moment ago are tried again before a newcomer is turned away.
_SECOND_TRIES = 32


class StaleLedger(Exception):
    """The ledger and the files disagree."""

    def __str__(self) -> str:
        return "something keeps changing its files"


@dataclass
class Plan:
    """What to do about each missing entry, by key. One that is in no group has just become whole."""

    reserved: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    #: The claims of the other downloaders to wait for.
    awaited: set[str] = field(default_factory=set)
    #: The first reserved file. Its lock claims them all, so a fetch of any size holds one descriptor.
    claim: Handle | None = None

    def reset(self) -> None:
        """End the claim, and plan nothing."""
        if self.claim is not None:
            self.claim.close()
        self.reserved, self.refused, self.awaited, self.claim = [], [], set(), None


def delete_ledger(folder: Handle) -> None:
    """Delete the ledger, and empty it too, as idle processes still have it open."""
    with contextlib.suppress(FileNotFoundError), Handle(LEDGER, os.O_WRONLY | os.O_TRUNC, folder):
        os.unlink(LEDGER, dir_fd=folder.fd)


class Space:
    """The files of one cache folder, changed in step with their ledger."""

    def __init__(self, path: str, folder: Handle, ledger: Ledger) -> None:
        self.ledger = ledger
        self._path = path
        self._folder = folder
        # Network filesystems report their transfer size here.
        self._block = min(max(os.fstatvfs(folder.fd).f_frsize, 4096), 65536)
        self._claims: dict[str, bool] = {}
        self._just_reserved: set[str] = set()
        self._second_tries = 0

    def begin(self) -> None:
        self.ledger.begin()
        self._claims.clear()
        self._just_reserved.clear()
        self._second_tries = _SECOND_TRIES

    def used(self) -> int:
        """Return the bytes on disk or reserved, with the folder's and the ledger's own."""
        status = os.fstat(self._folder.fd)
        own = max(status.st_size, 512 * status.st_blocks) + self._cost(self.ledger.own_size())
        return self.ledger.total + own

    def plan(
        self, plan: Plan, hits: Sequence[Wanted], missing: Sequence[Wanted], clock: Clock | None, limit: int
    ) -> None:
        """Note the hits, and reserve and claim each missing entry that nobody is downloading, if it fits."""
        plan.reset()  # an earlier attempt may have been cut short
        if hits and self.ledger.touch(hits, clock) < len(hits):
            unknown = (wanted.key for wanted in hits if self.ledger.find(wanted.key) is None)
            if any(inode_of(os.path.join(self._path, key)) for key in unknown):
                raise StaleLedger
        # One new name can add two blocks to the folder, and one row a few pages to the ledger.
        ceiling = limit - 3 * self._block - min(limit // 128, 2**20)
        # This evicts only after a job with a larger limit. Then even what this job is reading must go.
        if not self._make_room(ceiling + self._block, None, clock):
            self._make_room(ceiling + self._block, None, None)
        if self.ledger.total == 0 and os.fstat(self._folder.fd).st_size > 4 * self._block:
            # On ext4 a folder never shrinks, and one that held many files could fill a small limit alone.
            delete_ledger(self._folder)
            os.unlink(LOCK, dir_fd=self._folder.fd)
            os.rmdir(self._path)
            raise StaleLedger
        for wanted in missing:
            if self.vacate(wanted, plan.awaited):
                fits = self._reserve(wanted, clock, ceiling, plan)
                (plan.reserved if fits else plan.refused).append(wanted.key)

    def vacate(self, wanted: Wanted, awaited: set[str]) -> bool:
        """Drop what a failed download left. Return False if the entry is whole, or is being downloaded."""
        entry = self.ledger.find(wanted.key)
        if entry is None:
            return True
        if entry.claim is not None and self._is_downloading(entry):
            awaited.add(entry.claim)
            return False
        if os.stat(entry.key, dir_fd=self._folder.fd).st_size == wanted.size:
            return False
        self.discard(entry.key)
        return True

    def discard(self, key: str) -> None:
        """Free a name. If its file is pinned, that is still counted, and is the first to be evicted."""
        entry = self.ledger.find(key)
        if entry is None or self._is_downloading(entry) or self._evict(entry):
            return
        status = os.stat(key, dir_fd=self._folder.fd)
        name = self._count_stand_in(status.st_ino, entry.cost)
        os.rename(key, name, src_dir_fd=self._folder.fd, dst_dir_fd=self._folder.fd)
        self.ledger.remove(entry)

    def clear(self) -> list[Entry]:
        """Evict, and return, all that is neither pinned nor being downloaded."""
        return [entry for entry in self.ledger.entries() if self._evict(entry)]

    def count_files(self) -> None:
        """Fill an empty ledger from the folder. Files that are not ours are counted, and never evicted."""
        for name in os.listdir(self._folder.fd):
            if name in (LOCK, LEDGER):
                continue
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(name, dir_fd=self._folder.fd)
                # A reserved file is a byte short, and must be counted as what it will be.
                cost = max(self._cost(status.st_size + 1), 512 * status.st_blocks)
                if stand_in := _STAND_IN.fullmatch(name):
                    self.ledger.add_leftover(Entry(name, max(cost, int(stand_in[1])), None), 0)
                elif KEY.fullmatch(name) and stat.S_ISREG(status.st_mode):
                    self.ledger.add_leftover(Entry(name, cost, name), status.st_mtime_ns)
                else:
                    self.ledger.total += cost

    def count_deleted_pins(self) -> None:
        """Count the files that someone deleted while this process maps them, for as long as it does."""
        for pin in deleted_pins(self._path):
            name = self._count_stand_in(pin.inode, self._cost(pin.size))
            with Handle(name, os.O_RDWR | os.O_CREAT, self._folder) as file:
                if os.fstat(file.fd).st_size == 0:
                    os.ftruncate(file.fd, 1)
                file.lock(fcntl.LOCK_SH)
                pin.stand_in = map_file(file.fd, 0, 1)

    def _count_stand_in(self, inode: int, cost: int) -> str:
        name = f"gone-{inode}-{cost}"
        if self.ledger.find(name) is None:
            self.ledger.add_leftover(Entry(name, cost, None), 0)
        return name

    def _cost(self, size: int) -> int:
        # A large file may need blocks that list its blocks.
        blocks = -(-size // self._block)
        return (blocks + (1 + blocks // 256 if blocks > 32 else 0)) * self._block

    def _reserve(self, wanted: Wanted, clock: Clock | None, ceiling: int, plan: Plan) -> bool:
        cost = self._cost(wanted.size)
        if not self._make_room(ceiling - cost, wanted, clock):
            return False
        file = Handle(wanted.key, os.O_RDWR | os.O_CREAT | os.O_EXCL, self._folder)
        with contextlib.ExitStack() as cleanup:
            if plan.claim is None:
                plan.claim = file
                # Another process may be looking at the new file for an instant.
                file.lock(fcntl.LOCK_EX, patience=1)
            else:
                cleanup.enter_context(file)
            os.ftruncate(file.fd, wanted.size - 1)
        claim = plan.reserved[0] if plan.reserved else wanted.key
        # Older entries that name this file as their claim belong to a download that is over.
        self._claims[claim] = False
        self._just_reserved.add(wanted.key)
        self.ledger.add(Entry(wanted.key, cost, claim), wanted, clock)
        return True

    def _make_room(self, target: int, newcomer: Wanted | None, clock: Clock | None) -> bool:
        """Evict until at most `target` bytes are used, and return whether that was reached."""
        allowed = target - (self.used() - self.ledger.total)
        if self.ledger.total <= allowed:
            return True
        if allowed < 0 and newcomer is not None:
            return False
        for parked in (False, True):
            for entry in self.ledger.victims(newcomer, clock, parked):
                if parked and self._second_tries <= 0:
                    return False
                if not self._evict(entry):
                    self.ledger.park(entry)
                    self._second_tries -= parked
                elif self.ledger.total <= allowed:
                    return True
        return False

    def _evict(self, entry: Entry) -> bool:
        if not KEY.fullmatch(entry.key) and not _STAND_IN.fullmatch(entry.key):
            raise StaleLedger
        # A claim on the file itself shows when its lock is tried.
        if entry.claim != entry.key and self._is_downloading(entry):
            return False
        with Handle(entry.key, os.O_RDWR, self._folder) as file:
            if not file.lock(fcntl.LOCK_EX):
                return False
            os.unlink(entry.key, dir_fd=self._folder.fd)
        self.ledger.remove(entry)
        return True

    def _is_downloading(self, entry: Entry) -> bool:
        if entry.claim is None:
            return False
        if entry.key in self._just_reserved:
            return True
        if entry.claim not in self._claims:
            self._claims[entry.claim] = is_claimed(os.path.join(self._path, entry.claim))
        return self._claims[entry.claim]
