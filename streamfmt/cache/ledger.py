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
CREATE TABLE entries (key TEXT PRIMARY KEY, cost, claim, used, job, state, due, again, since);
CREATE INDEX by_use ON entries (job, used);
CREATE INDEX by_need ON entries (job, state, due);
CREATE TABLE total (cost);
INSERT INTO total VALUES (0);
COMMIT;
"""
# used:  the wall time of the last use, in nanoseconds; for a parked entry, when it is tried again.
# due:   when the state ends. That is on the job's clock, except for a parked entry.
# since: a job whose clock is before this has been restarted, and is no longer reading the entry.
_WAITING, _READING, _PARKED = 0, 1, 2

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
_OWN = "SELECT key, cost, claim FROM entries WHERE job = :job AND state = "
_NEEDED_LAST = f"{_OWN} {_WAITING} AND due >= :need ORDER BY due DESC LIMIT 1"
_PARKED_FIRST = f"{_OWN} {_PARKED} AND due != :parked AND again >= :need ORDER BY due LIMIT 1"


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
    #: How late its readers may be for an entry that they will still come for.
    lag: float = 0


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
            "UPDATE entries SET used = ?, job = ?, state = ?, due = ?, again = ?, since = ? WHERE key = ?",
            [(self._time, *_forecast(wanted, clock), wanted.key) for wanted in entries],
        ).rowcount

    def park(self, entry: Entry) -> None:
        """Put off an entry that cannot be evicted now."""
        values = (self._time + _PARKED_NS, entry.key)
        self._db.execute("UPDATE entries SET used = ? WHERE key = ?", values)
        self._db.execute(
            f"UPDATE entries SET state = {_PARKED}, due = ? WHERE key = ? AND state != {_READING}", values
        )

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
            values.update(job=clock.job, need=newcomer.again if newcomer and later else -math.inf)
            queries.append(_PARKED_FIRST if parked else _NEEDED_LAST)
        for query in queries:
            while row := self._db.execute(query, values).fetchone():
                yield Entry(*row)

    def _age(self, clock: Clock) -> None:
        """End the states of the job's entries that are due, and disown those that it never came back for."""
        if self._aged:
            return
        self._aged = True
        update = "UPDATE entries SET {} WHERE job = :job AND state = {} AND {}".format
        wait = f"state = {_WAITING}, due = again"
        values = {"job": clock.job, "now": clock.now, "lag": clock.lag, "time": self._time}
        self._db.execute(update(wait, _PARKED, "due <= :time"), values)
        self._db.execute(update(wait, _READING, "due <= :now"), values)
        last = f"SELECT since > :now FROM entries WHERE job = :job AND state = {_READING} ORDER BY due DESC"
        if self._db.execute(f"{last} LIMIT 1", values).fetchone() == (1,):
            self._db.execute(update(wait, _READING, "since > :now"), values)
        self._db.execute(update(f"job = {_NO_JOB}", _WAITING, "due < :now - :lag"), values)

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
    state: int
    due: float
    again: float
    since: float


_NO_FORECAST = _Forecast(_NO_JOB, _WAITING, 0, 0, 0)


def _forecast(wanted: Wanted, clock: Clock | None) -> _Forecast:
    if clock is None:
        return _NO_FORECAST
    until, again = wanted.until, wanted.again
    if until <= clock.now:
        return _Forecast(clock.job, _WAITING, again, again, 0)
    # Workers lag behind one another, but not by twice the time for which an entry stays in use.
    return _Forecast(clock.job, _READING, until, again, clock.now - 2 * (until - clock.now))
