"""The two jobs of a worker: to run `fn` on some inputs, and to store some bundles."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, MutableSequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt.errors import NotFoundError, OptionError, UnsupportedValueError, WorkerError, naming
from streamfmt.format.compress import Compressor
from streamfmt.format.contents import Contents
from streamfmt.format.images import holds_decoded_file
from streamfmt.format.raw import RawBlock
from streamfmt.format.rows import Key, Row, check_keys, encode_sample
from streamfmt.processes.pickling import Raised
from streamfmt.storage.store import Store
from streamfmt.writing.optimize.bundles import large_bytes
from streamfmt.writing.optimize.inputs import name_input
from streamfmt.writing.optimize.parts import (
    ENTRY,
    InputFailure,
    Payload,
    count_rows,
    pack_columns,
    pack_rows,
    unpack_rows,
)
from streamfmt.writing.optimize.spool import SpoolBuffer, SpoolLocation
from streamfmt.writing.pipeline import Pipeline
from streamfmt.writing.settings import Settings
from streamfmt.writing.skipped import Skipped

#: A job leaves the rest of its inputs to others once it has made this many bytes.
PART_BYTES = 8 << 20
#: Work that makes fewer bytes a second than this costs more to do again than to save.
SLOW_RATE = 4 << 20

_CELL_BYTES = 8  # about what a packed value takes beside its own bytes
_RUN_BYTES = 1 << 20  # rows are packed in runs of this size, which the processor's cache holds
_SMALL_BYTES = 16 << 10  # fewer rows go back with the result


@dataclass
class JobContext:
    """What every job of a run needs."""

    fn: Callable[[Any], Any]
    store: Store
    settings: Settings
    skip: bool
    #: A file that the run has written, which shows that a worker sees the same storage.
    marker_file: str
    #: Holds the position of the current input, where the main process can read it after a crash.
    current_input: MutableSequence[int] = field(default_factory=lambda: [0])
    #: Returns an empty buffer for a task's rows.
    new_buffer: Callable[[], SpoolBuffer] = SpoolBuffer
    #: Called when a job has only its uploads left. Its payloads may then be overwritten.
    on_idle: Callable[[], object] = lambda: None

    @contextlib.contextmanager
    def pipeline(self, compressor: Compressor, *, threaded: bool = True) -> Iterator[Pipeline]:
        """Open a pipeline, which is stopped on the way out."""
        try:
            _check_visible(self.store, self.marker_file)
        except NotFoundError:
            raise OptionError(
                f"A worker does not see the files that optimize wrote in {self.store.url}. "
                "Write to storage that every worker shares, such as S3 or a network file system."
            ) from None
        pipeline = Pipeline(self.store, self.settings, compressor, threaded=threaded)
        try:
            yield pipeline
        finally:
            pipeline.abort()


class Task(NamedTuple):
    """Inputs to run `fn` on."""

    start: int
    items: list[Any]
    compressor: Compressor
    #: After how many seconds the rest of the inputs is left to others.
    time_limit: float
    #: Whether the main process wants the rows of slow work, to save them.
    saving: bool


class Written(NamedTuple):
    """Chunks that a job has stored, and its compressor, which may have learnt dictionaries."""

    contents: Contents
    compressor: Compressor


class Outcome(NamedTuple):
    """The result of a task's inputs before `stop`. The one at `stop` may be `large`, or have `raised`."""

    stop: int
    entries: NDArray[Any]
    failures: list[InputFailure]
    rows: bytes | None
    large: Written | None
    raised: Raised | None
    seconds: float
    #: Whether its first sample held an image that was decoded from a file.
    decoded_files: bool


class StoreRequest(NamedTuple):
    """Bundles to store, each as its slices: (number of the payload, its rows, start, stop)."""

    bundles: list[list[tuple[int, int, int, int]]]
    compressor: Compressor
    more: bool
    #: Whether other processors may be idle.
    threaded: bool


def run_task(context: JobContext, task: Task) -> tuple[Outcome, SpoolLocation | bytearray | bytes]:
    """Run `fn` on inputs until there are enough rows. Many rows are returned apart, as a payload."""
    began = time.monotonic()
    rows = _TaskRows(context, task.compressor)
    entries = []
    large = raised = None
    stop = task.start
    with rows.stack:
        for item in task.items:
            context.current_input[0] = stop
            try:
                count, size = rows.add(stop, item)
            except _InputFailed as failed:
                rows.undo()
                if not context.skip:
                    raised = Raised(failed.args[0])
                    break
                reason = f"{type(failed.args[0]).__name__}: {failed.args[0]}"
                rows.failures.append(InputFailure(stop, f"{name_input(stop, item)}: {reason}", True))
            else:
                if rows.pipeline is not None:
                    large = rows.finish_large()
                    break
                if count:
                    entries.append((stop, count, size, 0))
            stop += 1
            if len(rows.payload) >= PART_BYTES or time.monotonic() - began > task.time_limit:
                break
    payload = rows.finish()
    seconds = time.monotonic() - began
    small = len(payload) < _SMALL_BYTES
    worth_saving = task.saving and len(payload) < SLOW_RATE * (seconds + 0.1)
    inline = bytes(payload[:]) if small or worth_saving else None
    outcome = Outcome(
        stop,
        np.array(entries, ENTRY),
        rows.failures,
        inline,
        large,
        raised,
        seconds,
        bool(rows.decoded_files),
    )
    # The payload never depends on the time taken, since Ray may run the job again to get it back.
    return outcome, b"" if small else payload.hand_over()


def store_bundles(context: JobContext, request: StoreRequest, *payloads: Payload) -> tuple[Written, bytes]:
    """Cut, compress and upload the rows of some bundles."""
    compressor = _copy_of(request.compressor)
    with context.pipeline(compressor, threaded=request.threaded) as pipeline:
        for slices in request.bundles:
            for number, rows, start, stop in slices:
                payload = payloads[number]
                if count_rows(payload) != rows:
                    message = (
                        "Inputs ran again after a node was lost, and fn gave another number of samples "
                        "the second time. Run again with resume=True."
                    )
                    raise naming(WorkerError(message), "with resume=True")
                for run in unpack_rows(payload, start, stop):
                    pipeline.extend(run)
            pipeline.end_chunk(more=request.more)
        context.on_idle()
        return Written(pipeline.finish(), compressor), b""


@functools.lru_cache(maxsize=1)
def _check_visible(store: Store, name: str) -> None:
    store.read(name)


def _copy_of(compressor: Compressor) -> Compressor:
    """Return a compressor that a job may train, though others in this process got the same one."""
    return copy.deepcopy(compressor)


class _InputFailed(Exception):
    """Carries an input's error. A failure of the store is no such error, and is never skipped."""


class _TaskRows:
    """The rows of one task. Those of the current input can be taken back, or go to chunks of their own."""

    def __init__(self, context: JobContext, compressor: Compressor) -> None:
        self.failures: list[InputFailure] = []
        self.payload = context.new_buffer()
        self.stack = contextlib.ExitStack()
        #: Set while the current input is large.
        self.pipeline: Pipeline | None = None
        #: As in `Outcome`, or None before the first sample.
        self.decoded_files: bool | None = None
        self._context = context
        self._shared = self._compressor = compressor
        self._large = large_bytes(context.settings)
        self._open: list[Row] = []
        self._open_bytes = 0
        self._keys: tuple[Key, ...] = ()
        self._packed_before = self._open_before = self._failures_before = 0

    def add(self, position: int, item: Any) -> tuple[int, int]:
        """Add an input's rows, and return their number and their bytes."""
        self._packed_before, self._open_before = len(self.payload), len(self._open)
        self._failures_before = len(self.failures)
        count = size = cells = 0
        spilt = -self._open_bytes  # the weight at which the open rows began
        due = min(spilt + _RUN_BYTES, self._large)
        for row in self._encode(position, item):
            if isinstance(row, tuple):
                batch = None
                self._open.append(row)
                count += 1
                size += row[2]
                cells += len(row[0]) + 1
            else:
                batch = row
                count += row.rows
                size += row.size
                cells += row.rows * (len(row.segments) + 1)
            if batch or size + _CELL_BYTES * cells >= due:
                spilt = size + _CELL_BYTES * cells
                self._spill(spilt >= self._large, batch)
                due = spilt + _RUN_BYTES if self.pipeline else min(spilt + _RUN_BYTES, self._large)
        self._open_bytes = size + _CELL_BYTES * cells - spilt
        return count, size

    def undo(self) -> None:
        """Forget all that came of the current input."""
        self.payload.truncate(self._packed_before)
        del self._open[self._open_before :], self.failures[self._failures_before :]
        self.stack.close()
        self.pipeline = None

    def finish_large(self) -> Written:
        """Store the last rows of a large input."""
        assert self.pipeline is not None
        self._spill(large=True)
        return Written(self.pipeline.finish(more=True), self._compressor)

    def finish(self) -> SpoolBuffer:
        """Return all the rows, packed."""
        if self._open:
            pack_rows(self._open, self.payload)
        return self.payload

    def _encode(self, position: int, item: Any) -> Iterator[Row | RawBlock]:
        """Yield an input's rows. Functions of this library may also give rows that are encoded by column."""
        try:
            result = self._context.fn(item)
            samples: Iterable[Any]
            if isinstance(result, Iterator):
                samples = result
            elif result is None:
                samples = []
            else:
                samples = [result]
            while True:
                try:
                    for sample in samples:
                        if type(sample) is Skipped:
                            self.failures.append(InputFailure(position, str(sample.message), False))
                            continue
                        if type(sample) is RawBlock:
                            yield sample
                            continue
                        row = encode_sample(sample)
                        if self.decoded_files is None:
                            self.decoded_files = holds_decoded_file(sample)
                        if row[0] != self._keys:
                            check_keys(row[0])
                            self._keys = row[0]
                        yield row
                    return
                except UnsupportedValueError as error:
                    if not isinstance(result, Generator):
                        raise
                    samples = _after_refusal(result, error)
        except Exception as error:  # noqa: BLE001
            raise _InputFailed(error) from None

    def _spill(self, large: bool, batch: RawBlock | None = None) -> None:
        """Move the open rows, and then a batch, to the payload, or to chunks if their input is large."""
        if self._open_before:
            pack_rows(self._open[: self._open_before], self.payload)
            del self._open[: self._open_before]
            self._packed_before, self._open_before = len(self.payload), 0
        if large and self.pipeline is None:
            self._compressor = _copy_of(self._shared)
            self.pipeline = self.stack.enter_context(self._context.pipeline(self._compressor))
            packed = memoryview(bytes(self.payload[self._packed_before :]))  # it outlives its place
            self.payload.truncate(self._packed_before)
            for run in unpack_rows(packed):
                self.pipeline.extend(run)
        if self.pipeline is not None:
            self.pipeline.extend(self._open)
            self.pipeline.extend(batch or ())
        else:
            if self._open:
                pack_rows(self._open, self.payload)
            if batch:
                pack_columns(batch, self.payload)
        self._open, self._open_bytes = [], 0


def _after_refusal(generator: Generator[Any, Any, Any], error: Exception) -> Iterable[Any]:
    """Raise a refusal where the sample was yielded, and return what the generator goes on to yield."""
    try:
        return itertools.chain([generator.throw(error)], generator)
    except StopIteration:
        return ()
