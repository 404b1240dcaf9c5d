"""The journal of the run that this process works on: begun, taken over, added to, and closed."""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from streamfmt import catalog
from streamfmt.errors import StateError, StorageError, StreamfmtWarning, naming, options_named
from streamfmt.format.index import Root
from streamfmt.storage import retry
from streamfmt.storage.store import Store
from streamfmt.writing.commit import check_destination
from streamfmt.writing.optimize import runs
from streamfmt.writing.optimize.inputs import show
from streamfmt.writing.optimize.parts import PackedPart, StoredSpan
from streamfmt.writing.optimize.records import write_record
from streamfmt.writing.optimize.runs import Run

#: Changes with the records' layout, and with the rules by which inputs are bundled.
JOURNAL_FORMAT = 1

_SAVE_SECONDS = (0.25, 60.0)
_SAVE_SHARE = 0.02  # of the time that the run has taken: the most work that a crash undoes
_SAVE_RATE = 8 << 20  # rows that come faster than this, a second, are as soon made again
_STOP_SECONDS = 5.0
_REQUESTS = 4


def refusal(store: Store, difference: str, *options: str) -> StateError:
    """Return the error for a resume that does not fit. `options` are those that `difference` names."""
    message = (
        f"Cannot resume the interrupted run at {store.url}: {difference}. "
        "Run it again as it was, or start afresh with resume=False."
    )
    return naming(StateError(message), "resume=False", *options)


class Journal:
    """Records finished work in the background. `request` is what the run is asked to do, as JSON."""

    def __init__(self, store: Store, mode: str, request: dict[str, Any], *, resume: bool) -> None:
        self._store = store
        self._mode = mode
        self._request = {"journal format": JOURNAL_FORMAT, **request}
        self._earlier = self._take_over() if resume else None
        if self._earlier is None:
            base = check_destination(store, mode, request["metadata"])
            self.token, self._base = secrets.token_hex(16), base.version if base else 0
            self.heartbeat = runs.heartbeat_path(self.token, 1)
            store.write(self.heartbeat, runs.pack_heartbeat())
            store.write(runs.header_path(self.token), runs.pack_fields({**self._request, "base": self._base}))
        else:
            self.token, self._base = self._earlier.token, self._earlier.header["base"]
            self.heartbeat = runs.heartbeat_path(self.token, self._earlier.attempt + 1)
        self._began = self._saved = time.monotonic()
        self._unsaved: list[PackedPart] = []
        self._row_files: list[tuple[int, str]] = []  # records of parts, with the end of their inputs
        self._writes: deque[Future[None]] = deque()
        self._has_work = self._earlier is not None
        self._inherited: set[str] = set()  # the chunks and dictionaries of earlier attempts
        self._pool = ThreadPoolExecutor(_REQUESTS, "streamfmt-journal")
        self._ended, self._cancelled = threading.Event(), threading.Event()
        self._heartbeat_thread = threading.Thread(
            target=self._write_heartbeats, name="streamfmt-heartbeat", daemon=True
        )
        self._heartbeat_thread.start()

    def recover(self) -> list[StoredSpan | PackedPart]:
        """Return the work of earlier attempts, less any whose chunks have been pruned."""
        if self._earlier is None:
            return []
        if self.committed() is None:
            check_destination(self._store, self._mode, self._request["metadata"])
        present = self._present()
        spans: list[StoredSpan | PackedPart] = []
        for name, held in self._earlier.records().items():
            spans += [s for s in held if isinstance(s, PackedPart) or present.issuperset(s.contents.files())]
            if held and isinstance(held[0], PackedPart):
                self._row_files.append((max(part.stop for part in held), name))
        self._inherited = {name for s in spans if isinstance(s, StoredSpan) for name in s.contents.files()}
        return spans

    def committed(self) -> Root | None:
        """Return the version that an earlier attempt committed just before it was interrupted."""
        newest = catalog.find_newest(self._store) if self._earlier else None
        for version in range(self._base + 1, newest.version + 1 if newest else 0):
            with contextlib.suppress(FileNotFoundError):
                if (root := catalog.open_root(self._store, version)).commit == self.token:
                    return root
        return None

    def check_present(self, files: list[str]) -> None:
        """Refuse to go on if a chunk of an earlier attempt has been deleted since it was recovered."""
        if self._inherited and (lost := self._inherited.intersection(files) - self._present()):
            message = (
                f"{self._store.show(min(lost))} was deleted during the run, so nothing was committed. "
                "Run again with resume=True, which writes it anew."
            )
            raise naming(StateError(message), "with resume=True")

    def add(self, span: StoredSpan | PackedPart) -> None:
        """Record chunks now, and a part at the next `save`, if it holds its rows."""
        if isinstance(span, StoredSpan):
            self._write([span])
        elif isinstance(span.payload, bytes):
            self._unsaved.append(span)

    def save(self, safe: int) -> None:
        """Record the parts if it is time to, and drop those before `safe`, whose chunks are recorded."""
        while self._writes and (self._writes[0].done() or len(self._writes) > 4 * _REQUESTS):
            self._writes.popleft().result()
        clock = time.monotonic()
        pause = min(max(_SAVE_SECONDS[0], (clock - self._began) * _SAVE_SHARE), _SAVE_SECONDS[1])
        self._unsaved = [part for part in self._unsaved if part.stop > safe]
        if clock < self._saved + pause:
            return
        parts, seconds = self._unsaved, clock - self._saved
        self._unsaved, self._saved = [], clock
        if parts and sum(len(part.payload) + part.entries.nbytes for part in parts) < _SAVE_RATE * seconds:
            self._row_files.append((max(part.stop for part in parts), self._write(parts)))
        if stale := [name for stop, name in self._row_files if stop <= safe]:
            self._row_files = [file for file in self._row_files if file[0] > safe]
            self._writes.append(self._pool.submit(self._delete, stale, list(self._writes)))

    def flush(self) -> None:
        """Wait until all that was added is recorded."""
        while self._writes:
            self._writes.popleft().result()

    def finish(self) -> None:
        """Delete the journal, and those of dead runs that this one has made pointless."""
        self._pool.shutdown()
        try:
            try:
                runs.delete_run(self._store, self.token)
            finally:
                self._ended.set()
                self._heartbeat_thread.join()
            self._store.delete(self.heartbeat)  # the thread may have written it once more
            for run in runs.list_runs(self._store):
                pointless = self._mode != "append" or not self._differences(run)
                if pointless and run.is_dead(wait=False):
                    runs.delete_run(self._store, run.token)
        except StorageError as error:
            # An error would invite the caller to append the same samples again.
            message = f'The dataset is committed, but its journal stays until "streamfmt prune": {error}'
            warnings.warn(naming(StreamfmtWarning(message), *options_named(error)), stacklevel=3)

    def stop(self) -> None:
        """Leave the journal for a resume, without waiting long for a store that is down."""
        self._ended.set()
        timer = threading.Timer(_STOP_SECONDS, self._cancelled.set)
        timer.start()
        try:
            with contextlib.suppress(StorageError), retry.cancel_on(self._cancelled):
                if self._unsaved:
                    self._write(self._unsaved)
                self._pool.shutdown()
                self._heartbeat_thread.join()
                if self._has_work:
                    self._store.write(self.heartbeat, runs.pack_heartbeat(stopped=True))
                else:
                    self._store.delete(runs.header_path(self.token))
                    self._store.delete(self.heartbeat)
        finally:
            timer.cancel()
            self._cancelled.set()

    def _take_over(self) -> Run | None:
        found = runs.list_runs(self._store)
        others = [run for run in found if self._differences(run)]
        for run in found:
            if not self._differences(run) and run.is_dead(wait=True):
                claim = runs.heartbeat_path(run.token, run.attempt + 1)
                return run if self._store.create(claim, runs.pack_heartbeat()) else None
        for run in others:
            if run.is_dead(wait=True):
                identity = self._request["identity"]
                keys = [f"identity[{key!r}]" for key in identity] if isinstance(identity, dict) else []
                raise refusal(self._store, "; ".join(self._differences(run)[:5]), *keys)
        return None

    def _differences(self, run: Run) -> list[str]:
        then, now = run.header.get("inputs", {}), self._request["inputs"]
        differ = {key for key in now if None not in (then.get(key), now[key]) and then[key] != now[key]}
        found = []
        if "count" in differ:
            found.append(f"it had {then['count']:,} inputs, and now there are {now['count']:,}")
        elif differ:
            found.append("its first input differed" if "first" in differ else "some of its inputs differed")
        for key, value in self._request.items():
            if key != "inputs":
                found += _compare(key, run.header.get(key), value)
        return found

    def _present(self) -> set[str]:
        return {entry.name for folder in ("chunks", "dictionaries") for entry in self._store.list(folder)}

    def _write(self, spans: list[Any]) -> str:
        def write() -> None:
            with retry.cancel_on(self._cancelled):
                write_record(self._store, name, spans)

        name = f"runs/{self.token}.{secrets.token_hex(8)}.record"
        self._has_work = True
        self._writes.append(self._pool.submit(write))
        return name

    def _delete(self, names: list[str], after: list[Future[None]]) -> None:
        wait(after)
        if any(write.exception() for write in after):
            return
        with retry.cancel_on(self._cancelled):
            for name in names:
                self._store.delete(name)

    def _write_heartbeats(self) -> None:
        while not self._ended.wait(runs.HEARTBEAT_SECONDS):
            with contextlib.suppress(StorageError), retry.cancel_on(self._cancelled):
                self._store.write(self.heartbeat, runs.pack_heartbeat())


def _compare(name: str, then: Any, now: Any) -> Iterator[str]:
    """Yield the innermost places where two JSON values differ."""
    if isinstance(then, dict) and isinstance(now, dict) and then.keys() == now.keys():
        for key in now:
            yield from _compare(f"{name}[{key!r}]", then[key], now[key])
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for number, pair in enumerate(zip(then, now)):
            yield from _compare(f"{name}[{number}]", *pair)
    elif then != now:
        yield f"{name} was {show(then)}, and is now {show(now)}"
