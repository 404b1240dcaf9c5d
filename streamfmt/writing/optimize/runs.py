"""The runs that have left files in a dataset's folder: what each was asked to do, and whether it lives.

A run has a header, `runs/TOKEN.json`, and records, `runs/TOKEN.NAME.record`. The process that works on
it keeps rewriting its heartbeat, `runs/TOKEN.ATTEMPT.pulse`. Whoever creates that file takes the run over.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from streamfmt.errors import CorruptDataError, NotFoundError
from streamfmt.format.index import seal
from streamfmt.storage.executors import in_parallel
from streamfmt.storage.store import ListedFile, Store
from streamfmt.writing.optimize.parts import PackedPart, StoredSpan
from streamfmt.writing.optimize.records import read_record

HEARTBEAT_SECONDS = 3.0

_SILENT_SECONDS = 4 * HEARTBEAT_SECONDS
_CLOCK_SKEW_SECONDS = 900  # S3 refuses a client whose clock is further off
_FILE = re.compile(r"runs/([0-9a-f]{32})\.(?:json|(\d{1,9})\.pulse|\w+\.record)")


@dataclass(frozen=True)
class Run:
    """The files of one run, as they were listed."""

    store: Store
    token: str
    #: What the run was asked to do, and "base", the version that it found.
    header: dict[str, Any]
    files: list[ListedFile]

    @property
    def attempt(self) -> int:
        """How many processes have worked on the run."""
        return max(int(match[2] or 0) for entry in self.files if (match := _FILE.fullmatch(entry.name)))

    @property
    def last_seen(self) -> float:
        """When the run last wrote a file."""
        return max(entry.mtime for entry in self.files)

    def records(self) -> dict[str, list[StoredSpan | PackedPart]]:
        """Return what each of the run's records holds."""
        names = [entry.name for entry in self.files if entry.name.endswith(".record")]
        records = list(in_parallel(lambda name: read_record(self.store, name), names))
        return dict(zip(names, records))

    def is_dead(self, *, wait: bool) -> bool:
        """Tell whether no process works on the run. Without `wait`, a doubtful run counts as alive."""
        name = heartbeat_path(self.token, self.attempt)
        heartbeat = read_fields(self.store, name)
        if not heartbeat:  # it is damaged, or the run has just begun or ended
            return any(
                (run.token, run.attempt) == (self.token, self.attempt) for run in list_runs(self.store)
            )
        if heartbeat["stopped"] or self.last_seen < time.time() - _CLOCK_SKEW_SECONDS:
            return True
        if heartbeat["machine"] == _machine() and not _exists(heartbeat["pid"]):
            return True
        deadline = time.monotonic() + _SILENT_SECONDS
        while wait and (latest := read_fields(self.store, name)) == heartbeat:
            if time.monotonic() > deadline:
                return True
            time.sleep(0.25)
        return wait and bool(latest.get("stopped"))


def header_path(token: str) -> str:
    """Return where a run's header lies within its dataset."""
    return f"runs/{token}.json"


def heartbeat_path(token: str, attempt: int) -> str:
    """Return where a process shows that it works on a run."""
    return f"runs/{token}.{attempt}.pulse"


def pack_heartbeat(*, stopped: bool = False) -> bytes:
    """Return the content of this process's heartbeat file, which differs each time."""
    return pack_fields({"machine": _machine(), "pid": os.getpid(), "time": time.time(), "stopped": stopped})


def pack_fields(fields: dict[str, Any]) -> bytes:
    """Return a dict as JSON with a checksum."""
    return seal(json.dumps(fields)[1:].encode())


def read_fields(store: Store, name: str) -> dict[str, Any]:
    """Return what `pack_fields` made, or nothing if the file is gone or damaged."""

    def check(data: bytes) -> None:
        if seal(data.partition(b"\n")[2]) != data:
            raise CorruptDataError("checksum mismatch")

    try:
        fields: dict[str, Any] = json.loads(store.read(name, check=check))
    except (NotFoundError, ValueError):
        return {}
    return fields


def list_runs(store: Store) -> list[Run]:
    """Return the runs, the one that was last seen first."""
    files = defaultdict(list)
    for entry in store.list("runs"):
        if match := _FILE.fullmatch(entry.name):
            files[match[1]].append(entry)
    runs = [Run(store, token, read_fields(store, header_path(token)), files[token]) for token in files]
    return sorted((run for run in runs if run.header), key=lambda run: -run.last_seen)


def delete_run(store: Store, token: str) -> None:
    """Delete a run's files, in an order that lets no resume take it for unfinished and commit it again."""
    names = [entry.name for entry in store.list("runs") if entry.name.startswith(f"runs/{token}.")]
    last = [header_path(token), *(name for name in names if name.endswith(".pulse"))]
    list(in_parallel(store.delete, set(names) - set(last)))
    for name in last:
        store.delete(name)


def files_in_use(store: Store, since: float) -> set[str]:
    """Return the journals, chunks and dictionaries of the runs that have shown life after a Unix time."""
    return {name for run in list_runs(store) if run.last_seen >= since for name in _files_of(run)}


def _files_of(run: Run) -> Iterator[str]:
    yield from (entry.name for entry in run.files)
    for spans in run.records().values():
        yield from (name for span in spans if isinstance(span, StoredSpan) for name in span.contents.files())


def _machine() -> str:
    """Return a name that two processes share only if they share their process ids."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as status:
        return status.read().rpartition(")")[2].split()[0] != "Z"
    return True
