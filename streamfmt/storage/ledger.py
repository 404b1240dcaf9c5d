"""The cache's accounts: what each entry costs, who is downloading it, and which to evict next.

The files are the truth, and this SQLite database only spares a scan of them. It has no journal and no
locks of its own: its user holds the folder's lock, and rebuilds it after any doubt.
"""

from __future__ import annotations

import math
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from urllib.parse import quote

_PAGE = 1024
_NO_JOB = -1

# An entry that is found pinned is not tried again for this long, while there are others to try.
_PARKED_NS = 10**9

_SCHEMA = f"""
PRAGMA page_size = {_PAGE};
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE entries (key TEXT PRIMARY KEY, cost, claim, used, job, open, due, again, since);
CREATE INDEX by_use ON entries (job, used);
CREATE INDEX by_need ON entries (job, open, due);
CREATE TABLE total (cost);
INSERT INTO total VALUES (0);
COMMIT;
"""
# used:  the wall time of the last use, in nanoseconds; in the future while the entry is parked.
# open:  1 while the job is reading the entry. Then `due` is when that ends, and else when it is next needed.
# since: a job whose clock is before this has been restarted, so the entry is no longer open.

_WITHIN = "used > :after AND used <= :before AND used != :parked"

# Steps from job to job through the index, so that this job's own entries are never scanned.
_LEFT_BY_OTHERS = f"""
WITH RECURSIVE jobs(id) AS (
    SELECT min(job) FROM entries
    UNION ALL SELECT (SELECT min(job) FROM entries WHERE job > id) FROM jobs WHERE id IS NOT NULL
)
SELECT key, cost, claim FROM jobs CROSS JOIN entries
ON entries.rowid = (SELECT rowid FROM entries WHERE job = id AND {_WITHIN} ORDER BY used LIMIT 1)
WHERE id IS NOT :job ORDER BY used LIMIT 1
"""
_NEEDED_LAST = f"""
SELECT key, cost, claim FROM entries INDEXED BY by_need
WHERE job = :job AND open = 0 AND due >= :need AND {_WITHIN} ORDER BY due DESC LIMIT 1
"""


class Wanted(NamedTuple):
    """An entry, named by its content. On the job's clock it is in use up to `until`, then from `again`."""

    key: str
    size: int
    until: float = 0
    again: float = math.inf


class Clock(NamedTuple):
    """A job, whose ranks and workers follow one order, and the samples that it has read so far."""

    job: int
    now: float


class Entry(NamedTuple):
    """A file's name, its bytes on disk, and the file that its downloader locked, if that is known."""

    key: str
    cost: int
    claim: str | None


class Ledger:
    """One connection to the accounts. Everything but `close` happens between `begin` and `commit`."""

    def __init__(self, path: str, create: bool) -> None:
        uri = f"file://{quote(os.fsencode(path))}?mode=rw&nolock=1"
        self._db = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
        # Without spilling, the file grows only at a commit, when room has been made for that.
        settings = "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_spill = OFF;"
        try:
            self._db.executescript(settings + (_SCHEMA if create else ""))
        except sqlite3.Error:
            self.close()
            raise
        self.total = self._saved_total = self._time = 0
        self._aged = False

    def close(self) -> None:
        self._db.close()

    def begin(self) -> None:
        self._db.execute("BEGIN")
        self.total = self._saved_total = self._number("SELECT max(cost) FROM total")
        self._time = time.time_ns()
        self._aged = False

    def commit(self) -> None:
        if self.total != self._saved_total:
            self._db.execute("UPDATE total SET cost = ?", (self.total,))
        self._db.execute("COMMIT")

    def own_size(self) -> int:
        """Return the most bytes that the database has, before or after a commit made now."""
        return _PAGE * self._number("PRAGMA page_count")

    def find(self, key: str) -> Entry | None:
        row = self._db.execute("SELECT key, cost, claim FROM entries WHERE key = ?", (key,)).fetchone()
        return Entry(*row) if row else None

    def entries(self) -> list[Entry]:
        return [Entry(*row) for row in self._db.execute("SELECT key, cost, claim FROM entries")]

    def add(self, entry: Entry, wanted: Wanted, clock: Clock | None) -> None:
        self._insert(entry, self._time, _forecast(wanted, clock))

    def add_leftover(self, entry: Entry, used: int) -> None:
        """Count a file that no job is known to need."""
        self._insert(entry, min(used, self._time), _NO_FORECAST)

    def remove(self, entry: Entry) -> None:
        self._db.execute("DELETE FROM entries WHERE key = ?", (entry.key,))
        self.total -= entry.cost

    def touch(self, entries: Iterable[Wanted], clock: Clock | None) -> int:
        """Note a use of each entry, and return how many of them are known."""
        if clock is None:  # a stray read leaves a job's forecast as it is
            uses = [(self._time, wanted.key) for wanted in entries]
            return self._db.executemany("UPDATE entries SET used = ? WHERE key = ?", uses).rowcount
        return self._db.executemany(
            "UPDATE entries SET used = ?, job = ?, open = ?, due = ?, again = ?, since = ? WHERE key = ?",
            [(self._time, *_forecast(wanted, clock), wanted.key) for wanted in entries],
        ).rowcount

    def park(self, entry: Entry) -> None:
        """Put off an entry that cannot be evicted now."""
        self._db.execute("UPDATE entries SET used = ? WHERE key = ?", (self._time + _PARKED_NS, entry.key))

    def victims(self, newcomer: Wanted | None, clock: Clock | None, parked: bool) -> Iterator[Entry]:
        """Yield what may give way to `newcomer`, best first. Remove or park each before taking the next."""
        values: dict[str, float | None] = {
            "job": None,
            "after": self._time if parked else -math.inf,
            "before": math.inf if parked else self._time,
            "parked": self._time + _PARKED_NS,
        }
        queries = [_LEFT_BY_OTHERS]
        if clock is not None:
            self._age(clock)
            later = newcomer is not None and newcomer.until <= clock.now
            values.update(job=clock.job, need=float(newcomer.again) if newcomer and later else -math.inf)
            queries.append(_NEEDED_LAST)
        for query in queries:
            while row := self._db.execute(query, values).fetchone():
                yield Entry(*row)

    def _age(self, clock: Clock) -> None:
        """Close the job's entries whose use has ended, and disown those that it never came back for."""
        if self._aged:
            return
        self._aged = True
        close = "UPDATE entries SET open = 0, due = again WHERE job = ?1 AND open = 1 AND "
        self._db.execute(close + "due <= ?2", clock)
        latest = "SELECT since > ?2 FROM entries WHERE job = ?1 AND open = 1 ORDER BY due DESC LIMIT 1"
        if self._db.execute(latest, clock).fetchone() == (1,):
            self._db.execute(close + "since > ?2", clock)
        self._db.execute(f"UPDATE entries SET job = {_NO_JOB} WHERE job = ? AND open = 0 AND due < ?", clock)

    def _insert(self, entry: Entry, used: int, forecast: _Forecast) -> None:
        self._db.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", (*entry, used, *forecast))
        self.total += entry.cost

    def _number(self, query: str) -> int:
        (number,) = self._db.execute(query).fetchone()
        if not isinstance(number, int) or number < 0:
            raise sqlite3.DatabaseError("the ledger is damaged")
        return number


class _Forecast(NamedTuple):
    job: int
    open: bool
    due: float
    again: float
    since: float


_NO_FORECAST = _Forecast(_NO_JOB, False, 0, 0, 0)


def _forecast(wanted: Wanted, clock: Clock | None) -> _Forecast:
    if clock is None:
        return _NO_FORECAST
    until, again = float(wanted.until), float(wanted.again)
    if until <= clock.now:
        return _Forecast(clock.job, False, again, again, 0)
    # Workers lag behind one another, but not by twice the time for which an entry stays in use.
    return _Forecast(clock.job, True, until, again, clock.now - 2 * (until - clock.now))
