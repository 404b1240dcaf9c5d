"""Builds the batches of spans, in the training process and in a worker alike."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from torch.utils.data import default_collate

from streamfmt.datasets.mixture import Mixture
from streamfmt.datasets.pipeline.batch import BatchColumns, Filled
from streamfmt.datasets.pipeline.collation import collate, odd_one
from streamfmt.datasets.pipeline.job import Span
from streamfmt.datasets.pipeline.prefetch import Prefetcher
from streamfmt.datasets.pipeline.window import Window
from streamfmt.errors import CorruptDataError, MissingExtraError, StorageError, StreamfmtError, blame
from streamfmt.format.codecs import UnknownCodecError
from streamfmt.loader.messages import BatchMessage
from streamfmt.loader.seeding import seeded
from streamfmt.order.groups import Groups
from streamfmt.order.permutation import derive, permute
from streamfmt.reading import Schema

# These say nothing about one sample: skipping would hide an outage, damage or a missing part of the program.
_NEVER_SKIPPED = (StorageError, CorruptDataError, UnknownCodecError, MissingExtraError, MemoryError)

# A skipped sample's neighbours are at hand. But bad samples often lie together, so later tries go further.
_NEIGHBOURS = 4
_REFILL_TRIES = 256


@dataclass(frozen=True)
class BatchOptions:
    """The loader's options that say how samples become a batch."""

    collate_fn: Callable[[list[Any]], Any] | None
    skip: bool
    seed: int
    #: If set, a skipped sample's stand-in is sought in its own group first.
    groups: Groups | None = None


class BatchBuilder:
    """Takes spans, and gives their batches in order.

    Where no sample needs the user's code, torch or Pillow, a gathering thread turns a whole window into
    columns. Else the caller's thread builds one step at a time, under that step's seed. Either way, the
    decoders have run before, on threads of their own.
    """

    def __init__(
        self, mixture: Mixture, batching: BatchOptions, threads: int, decode_threads: int = 0
    ) -> None:
        self._mixture, self._batching = mixture, batching
        self._by_column = not mixture.transformed and batching.collate_fn is None
        finish = (
            functools.partial(_plain_columns, mixture)
            if self._by_column
            else lambda span, rows, window: window
        )
        self._prefetcher = Prefetcher[BatchColumns | Window](
            mixture,
            finish,
            threads,
            split_steps=not self._by_column,
            decode_threads=decode_threads,
            seed=batching.seed,
        )
        self._steps: deque[tuple[Span, int, int]] = deque()  # still to build: their position and their size
        self._window: Window | None = None  # the latest, while it has rows from `_row` on
        self._row = 0
        self._counted = mixture.counts()

    @property
    def has_work(self) -> bool:
        """Whether any step that was added is still to be built."""
        return bool(self._steps)

    def add(self, span: Span) -> None:
        """Begin to read a span."""
        self._steps.extend(zip(itertools.repeat(span), span.positions.tolist(), span.sizes.tolist()))
        self._prefetcher.add(span)

    def next_message(self, timeout: float | None = None) -> BatchMessage:
        """Return the next batches. The user's code runs here, on the caller's thread."""
        message = BatchMessage([])
        if self._window is None and (columns := self._take(message, timeout)):
            message.batches = columns
            for _ in columns.sizes:
                self._steps.popleft()
        else:
            span, position, size = self._steps.popleft()
            with seeded(derive("transform", self._batching.seed, span.epoch, position, span.rank)):
                if self._by_column:
                    message.batches = self._step_by_column(span, size, message)
                else:
                    message.batches = [self._step_by_sample(size, message, timeout)]
        if self._mixture.caches:
            counted, self._counted = self._counted, self._mixture.counts()
            message.counts.update({name: count - counted[name] for name, count in self._counted.items()})
            message.troubles = self._mixture.troubles()
        return message

    def cancel(self) -> None:
        """From any thread, make the downloads that are under way fail soon."""
        self._prefetcher.cancelled.set()

    def close(self) -> None:
        """Stop reading."""
        self._prefetcher.close()
        self._steps.clear()
        self._window = None

    def _take(self, message: BatchMessage, timeout: float | None) -> BatchColumns | None:
        """Take the next window, and return its batches if they are built already."""
        ready = self._prefetcher.take(timeout)
        message.counts["decode_seconds"] += ready.seconds
        if isinstance(ready.result, BatchColumns):
            return ready.result
        self._window, self._row = ready.result, 0
        return None

    def _advance(self, count: int) -> tuple[Window, int]:
        """Return the window and the first of its next `count` rows."""
        window, row = cast(Window, self._window), self._row
        self._row += count
        if self._row == len(window):
            self._window = None
        return window, row

    def _step_by_column(self, span: Span, size: int, message: BatchMessage) -> BatchColumns:
        """Return one step whose values may fail to decode, as an image may, or go through functions."""
        window, first = self._advance(size)
        rows, began = window.part(first, first + size), time.perf_counter()
        schema = _schema(self._mixture, span, rows)
        if not self._mixture.mapped and rows.complete:
            with contextlib.suppress(Exception):  # one at a time, the samples tell which it was
                columns = BatchColumns.of(rows, schema, [size], plain=False)
                message.counts["decode_seconds"] += time.perf_counter() - began
                return columns
        return BatchColumns.of_samples(
            rows, schema, [self._fill(rows, row, schema, message) for row in range(size)]
        )

    def _step_by_sample(self, size: int, message: BatchMessage, timeout: float | None) -> Any:
        samples: list[Any] = []
        places: list[tuple[int, int]] = []  # each one's source and index
        while len(samples) < size:
            if self._window is None:
                self._take(message, timeout)
            count = min(size - len(samples), len(cast(Window, self._window)) - self._row)
            window, row = self._advance(count)
            for own in range(row, row + count):
                filled = self._fill(window, own, None, message)
                samples.append(filled.sample)
                places.append((filled.window.sources[filled.row], filled.window.indices[filled.row]))
            del window, filled  # a large sample is freed before the next is read
        return self._collate(samples, places, message)

    def _fill(self, rows: Window, row: int, schema: Schema | None, message: BatchMessage) -> Filled:
        """Return the sample that fills a row: its own, or a stand-in if that is skipped."""
        try:
            began = time.perf_counter()
            sample = rows.decoded(row)
            decoded = time.perf_counter()
            sample = rows.transform(row, sample)
            message.counts["decode_seconds"] += decoded - began
            message.counts["transform_seconds"] += time.perf_counter() - decoded
            return Filled.of(rows, row, sample, schema)
        except StreamfmtError as error:
            if not self._batching.skip or isinstance(error, _NEVER_SKIPPED):
                raise
            message.skipped.append(str(error))
            return self._stand_in(rows.part(row, row + 1), schema, error)

    def _stand_in(self, skipped: Window, schema: Schema | None, failure: StreamfmtError) -> Filled:
        source, index = skipped.sources, int(skipped.indices[0])
        length = len(self._mixture.views[source[0]])
        scattered = permute(np.arange(min(length, _REFILL_TRIES)), length, derive("refill", index))
        groups = self._batching.groups
        alike = groups.alike(int(source[0]), index, _REFILL_TRIES).tolist() if groups else []
        for other in [*alike, *range(index + 1, min(length, index + 1 + _NEIGHBOURS)), *scattered.tolist()]:
            rows = self._mixture.read(source, np.array([other]), skipped.seeds)
            try:
                return Filled.of(rows, 0, rows.sample(0), schema)
            except StreamfmtError as error:
                if isinstance(error, _NEVER_SKIPPED):
                    raise
        raise type(failure)(
            f"{failure} (on_error='skip' tried {len(scattered)} others in its place, and all failed too)"
        ) from failure.__cause__

    def _collate(self, samples: list[Any], places: list[tuple[int, int]], message: BatchMessage) -> Any:
        began = time.perf_counter()
        try:
            batch = (self._batching.collate_fn or default_collate)(samples)
        except Exception as error:
            raise blame(error, self._collate_failure(samples, places)) from error
        message.counts["transform_seconds"] += time.perf_counter() - began
        return batch

    def _collate_failure(self, samples: list[Any], places: list[tuple[int, int]]) -> str:
        """Return what failed and on which sample: the odd one, unless the user's function may allow that."""
        function, what = self._batching.collate_fn, "collate_fn failed"
        if function is None:
            what = "default_collate failed (make the transformed samples alike, or give a collate_fn)"
        general = f"{self._mixture.name_of(*places[0])} starts a batch on which {what}"
        if function not in (None, collate, default_collate) or not (odd := odd_one(samples)):
            return general
        name, others = self._mixture.name_of(*places[odd[0]]), samples[: odd[0]] + samples[odd[0] + 1 :]
        if all(odd_one(pair) for pair in itertools.pairwise(others)):  # none is usual, so none is odd
            return f"{general}. In {name}, {odd[1]}"
        return f"{name}: {odd[1]}, so {what}"


def _plain_columns(mixture: Mixture, span: Span, rows: slice, window: Window) -> BatchColumns | Window:
    """On a gathering thread, build a window's batches, unless a value needs the caller's thread or fails.

    A daemon thread that is inside torch when Python exits aborts the process.
    """
    first, last = span.sizes.cumsum().searchsorted([rows.start, rows.stop], "right").tolist()
    with contextlib.suppress(Exception):
        return BatchColumns.of(
            window, _schema(mixture, span, window), span.sizes[first:last].tolist(), plain=True
        )
    return window


def _schema(mixture: Mixture, span: Span, window: Window) -> Schema:
    """Return the form of a window's batches."""
    if span.by_source and (window.sources == window.sources[0]).all():
        return mixture.schema_of([mixture.views[window.sources[0]]])
    return mixture.schema
