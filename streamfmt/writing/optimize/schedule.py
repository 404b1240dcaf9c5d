"""Keeps an executor busy, in bounded memory, until every input's samples are stored.

Tasks are sized by time and may end in any order. That never shows in the result, because the bundler
sees their rows in input order and cuts by size alone.
"""

from __future__ import annotations

import heapq
import math
import time
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from typing import Any

from streamfmt import catalog
from streamfmt.errors import WorkerError, blame, naming
from streamfmt.format.contents import Contents, join
from streamfmt.format.rows import Key
from streamfmt.processes.pickling import Raised
from streamfmt.writing.optimize import jobs
from streamfmt.writing.optimize.bundles import Bundle, Bundler, large_bytes
from streamfmt.writing.optimize.executors import JobExecutor, WorkerLost
from streamfmt.writing.optimize.inputs import InputBatch, InputStream, name_input
from streamfmt.writing.optimize.jobs import JobContext, Outcome, StoreRequest, Task, Written
from streamfmt.writing.optimize.journal import Journal
from streamfmt.writing.optimize.parts import PackedPart, StoredSpan
from streamfmt.writing.optimize.replay import Replay
from streamfmt.writing.optimize.reporter import Reporter

_TASK_SECONDS = 0.1
_MAX_INPUTS = 1 << 13  # in a task
_MAX_BUNDLES = 16  # in a request
_MAX_WAITING = 1 << 14  # spans that are done before an earlier one

# After an input has failed, earlier ones may finish for this long: one of them may fail too.
_GRACE_SECONDS = 3.0


class Schedule:
    """One pass over the inputs."""

    def __init__(
        self,
        context: JobContext,
        executor: JobExecutor,
        stream: InputStream,
        journal: Journal,
        reporter: Reporter,
    ) -> None:
        self._context = context
        self._executor = executor
        self._stream = stream
        self._journal = journal
        self._reporter = reporter
        self._bundler = Bundler(context.settings)
        self._compressor = context.settings.compressor()
        self._trained = context.settings.level is None
        recovered = journal.recover()
        self._replay = Replay(context.store, recovered, skip=context.skip)
        for stored in sorted(
            (s for s in recovered if isinstance(s, StoredSpan)), key=lambda span: span.start
        ):
            self._learn(stored)
        self._running: dict[Future[Any], InputBatch | list[Bundle]] = {}
        self._returned: list[tuple[int, InputBatch]] = []  # a heap of the inputs that tasks have left over
        self._waiting: dict[int, StoredSpan | PackedPart] = {}  # by first input
        self._bundles: deque[Bundle] = deque()
        self._stored: dict[int, StoredSpan] = {}  # by first input
        self._safe = 0  # all the inputs before it are stored
        self._held_bytes = self._made_bytes = 0
        self._task_size = 1
        self._began = time.monotonic()
        self._failure: tuple[int, BaseException, float] | None = None  # the input, its error, a deadline

    def run(self) -> Contents:
        """Return the description of all the samples, which are stored and recorded."""
        while True:
            while len(self._running) < self._executor.size * (1 + self._executor.backlog) and self._advance():
                pass
            if self._failure is not None:
                position, error, deadline = self._failure
                if not self._is_worth_waiting(position, deadline):
                    raise error
            if not self._running:
                break
            for future in wait(self._running, 0.25, FIRST_COMPLETED).done:
                self._collect(future)
            self._journal.save(self._safe)
        self._replay.check_ended(self._stream)
        self._journal.flush()
        return join([self._stored[start].contents for start in sorted(self._stored)])

    def _advance(self) -> bool:
        """Do the most urgent thing that can be done now, and tell whether there was one."""
        stream, failed = self._stream, self._failure[0] if self._failure else math.inf
        if self._bundles and (self._trained or not self._is_storing()):
            self._submit_bundles()
        elif self._returned and self._returned[0][0] < failed and self._has_room(self._returned[0][0]):
            _, batch = heapq.heappop(self._returned)
            self._requeue(batch, batch.start + self._task_size)
            self._submit(batch.cut(batch.start, batch.start + self._task_size))
        elif self._failure is not None:
            return False
        elif stream.ended:
            finished = stream.error is None and self._bundler.position == stream.position
            return finished and self._enqueue(self._bundler.flush())
        elif not self._has_room(stream.position):
            return False
        elif gap := self._replay.gap(stream.position):
            # Towards the end tasks shrink, so that no worker is left with all that remains.
            left = (
                math.inf
                if stream.count is None
                else (stream.count - stream.position) // (2 * self._executor.size)
            )
            self._submit(stream.take(int(max(1, min(self._task_size, gap, left)))))
        else:
            span = self._replay.take(stream, self._reporter.note_failures)
            self._reporter.count(span, recovered=True)
            self._place(span)
        return True

    def _has_room(self, position: int) -> bool:
        """Tell whether the input at a position may run, or must wait for earlier rows to be stored."""
        room = (self._executor.size + 2) * large_bytes(self._context.settings)
        awaited = position == self._bundler.position and not self._bundles
        return awaited or (self._held_bytes < room and len(self._waiting) < _MAX_WAITING)

    def _is_storing(self) -> bool:
        return any(isinstance(work, list) for work in self._running.values())

    def _is_worth_waiting(self, failed: int, deadline: float) -> bool:
        earlier = any(isinstance(work, list) or work.start < failed for work in self._running.values())
        return earlier and time.monotonic() < deadline

    def _submit(self, batch: InputBatch) -> None:
        if not batch.items:
            return
        saving = self._made_bytes < jobs.SLOW_RATE * (time.monotonic() - self._began + 1)
        time_limit = math.inf if self._executor.may_repeat else 3 * _TASK_SECONDS
        task = Task(batch.start, batch.items, self._compressor, time_limit, saving)
        self._running[self._executor.submit(jobs.run_task, task)] = batch

    def _requeue(self, batch: InputBatch, start: int) -> None:
        if start < batch.stop:
            heapq.heappush(self._returned, (start, batch.cut(start, batch.stop)))

    def _submit_bundles(self) -> None:
        """Hand out the next bundle, and with it some more if they are small."""
        bundles = [self._bundles.popleft()]
        while self._bundles and self._bundles[0].start == bundles[-1].stop and len(bundles) < _MAX_BUNDLES:
            if sum(bundle.size for bundle in bundles) + self._bundles[0].size > jobs.PART_BYTES:
                break
            bundles.append(self._bundles.popleft())
        payloads = {id(piece.payload): piece.payload for bundle in bundles for piece in bundle.slices}
        numbers = {key: number for number, key in enumerate(payloads)}
        slices = [[(numbers[id(p.payload)], p.rows, p.start, p.stop) for p in b.slices] for b in bundles]
        alone = bundles[0].start == 0 and self._stream.ended and bundles[0].stop == self._stream.position
        request = StoreRequest(
            slices,
            self._compressor,
            more=not alone,
            threaded=not self._executor.uses_all_cores or self._stream.ended,
        )
        future = self._executor.submit(jobs.store_bundles, request, list(payloads.values()))
        self._running[future] = [replace(bundle, slices=[]) for bundle in bundles]  # holding no payload

    def _collect(self, future: Future[Any]) -> None:
        work = self._running.pop(future)
        try:
            result, payload = self._executor.collect(future)
        except WorkerLost as lost:
            raise _worker_died(work, lost) from lost.__cause__
        if isinstance(result, Raised):
            raise result.error
        if isinstance(work, InputBatch):
            self._take_outcome(work, result, payload)
            return
        failures = [failure for bundle in work for failure in bundle.failures]
        self._held_bytes -= sum(bundle.size for bundle in work)
        contents, codings = _contents_and_codings(result)
        stored = StoredSpan(work[0].start, work[-1].stop, work[-1].digest, failures, contents, codings)
        self._keep(self._record(stored, result))

    def _take_outcome(self, batch: InputBatch, outcome: Outcome, payload: Any) -> None:
        stop, entries = outcome.stop, outcome.entries
        spans: list[StoredSpan | PackedPart] = []
        if stop > batch.start:
            entries = entries.copy()  # Ray's arrays are read-only
            entries["digest"] = batch.digests[entries["position"] - batch.start]
            failures = [failure for failure in outcome.failures if failure.position < stop]
            rows = payload if outcome.rows is None else outcome.rows
            part = PackedPart(
                batch.start, stop, batch.digest(stop), failures, entries, rows, int(entries["rows"].sum())
            )
            self._made_bytes += _size(part) + 2 * entries.nbytes
            self._journal.add(part)
            spans.append(part)
        if outcome.large is not None:
            failures = [failure for failure in outcome.failures if failure.position == stop]
            stored = StoredSpan(
                stop, stop + 1, batch.digest(stop + 1), failures, *_contents_and_codings(outcome.large)
            )
            spans.append(self._record(stored, outcome.large))
        for span in spans:
            self._reporter.note_failures(batch, span)
            self._reporter.count(span)
            self._place(span)
        if outcome.decoded_files:
            self._reporter.note_decoded_files()
        if outcome.raised is not None:
            self._fail(stop, batch.items[stop - batch.start], outcome.raised.error)
        else:
            self._requeue(batch, spans[-1].stop)
            self._resize(spans, outcome.seconds)

    def _fail(self, position: int, item: Any, error: Any) -> None:
        if self._failure is None or position < self._failure[0]:
            deadline = self._failure[2] if self._failure else time.monotonic() + _GRACE_SECONDS
            self._failure = position, blame(error, name_input(position, item)), deadline

    def _resize(self, spans: list[StoredSpan | PackedPart], seconds: float) -> None:
        """Size the next tasks by the last one, growing with care: the next inputs may be slower."""
        inputs = spans[-1].stop - spans[0].start
        share = max(seconds / _TASK_SECONDS, 1.25 * sum(map(_size, spans)) / jobs.PART_BYTES, 1e-6)
        limit = min(max(4 * inputs, self._task_size), _MAX_INPUTS)
        self._task_size = max(1, min(int(inputs / share), limit))

    def _place(self, span: StoredSpan | PackedPart) -> None:
        """Pass on, in the order of the inputs, all that is now ready."""
        self._waiting[span.start] = span
        self._held_bytes += _size(span)
        while ready := self._waiting.pop(self._bundler.position, None):
            self._held_bytes -= _size(ready)
            if isinstance(ready, PackedPart):
                self._enqueue(self._bundler.add(ready))
            else:
                self._enqueue(self._bundler.skip(ready))
                self._keep(ready)

    def _enqueue(self, bundles: list[Bundle]) -> bool:
        self._bundles += bundles
        self._held_bytes += sum(bundle.size for bundle in bundles)
        return bool(bundles)

    def _record(self, stored: StoredSpan, written: Written) -> StoredSpan:
        self._journal.add(stored)
        self._learn(stored, written.compressor.dictionaries)
        return stored

    def _keep(self, stored: StoredSpan) -> None:
        self._stored[stored.start] = stored
        while self._safe in self._stored:
            self._safe = self._stored[self._safe].stop

    def _learn(self, stored: StoredSpan, dictionaries: dict[str, bytes] | None = None) -> None:
        """Let later jobs share the dictionaries that this one has trained."""
        self._trained |= stored.contents.samples > 0
        known = self._compressor
        if fresh := {key: name for key, name in stored.codings.items() if key not in known.codings}:
            # Jobs on other threads may be reading the old one.
            self._compressor = self._context.settings.compressor()
            self._compressor.codings.update({**known.codings, **fresh})
            self._compressor.dictionaries.update(known.dictionaries)
            for name in filter(None, fresh.values()):
                data = (
                    dictionaries[name] if dictionaries else catalog.read_dictionary(self._context.store, name)
                )
                self._compressor.dictionaries[name] = data


def _contents_and_codings(written: Written) -> tuple[Contents, dict[Key, str]]:
    """Return a job's chunks, and its choices of dictionary, less any that it did not store."""
    stored = {"", *written.contents.dictionaries}
    return written.contents, {key: name for key, name in written.compressor.codings.items() if name in stored}


def _size(span: StoredSpan | PackedPart) -> int:
    """Return about how many bytes a span holds in memory."""
    return (
        int(span.entries["size"].sum() + 8 * span.entries["rows"].sum())
        if isinstance(span, PackedPart)
        else 0
    )


def _worker_died(work: InputBatch | list[Bundle], lost: WorkerLost) -> WorkerError:
    if not isinstance(work, InputBatch):
        doing = f"storing the samples of inputs {work[0].start} to {work[-1].stop - 1}"
    else:
        known = lost.position is not None and work.start <= lost.position < work.stop
        positions: Any = [lost.position] if known else sorted({work.start, work.stop - 1})
        doing = "on " + " to ".join(name_input(at, work.items[at - work.start]) for at in positions)
    message = (
        f"A worker died while {doing}: {lost}. Nothing was committed. "
        "Remove the cause, and run again with resume=True to keep the finished work."
    )
    return naming(WorkerError(message), "with resume=True")
