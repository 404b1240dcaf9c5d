"""Turns spans of rows into batches. The training process and the workers both use it."""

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

# A skipped sample is replaced by a neighbour if possible, since that is cheap to read. But bad samples often
# lie together, so later tries are scattered over the whole source.
_NEIGHBOURS = 4
_REFILL_TRIES = 256


@dataclass(frozen=True)
class BatchOptions:
    """The loader's options that say how samples become a batch."""

    collate_fn: Callable[[list[Any]], Any] | None
    skip: bool
    seed: int
    #: If set, a skipped sample is replaced from its own group where possible.
    groups: Groups | None = None


class BatchBuilder:
    """Takes spans, and returns their batches in order.

    If no sample needs the user's code, torch or Pillow, a gathering thread turns a whole window into columns.
    Otherwise the caller's thread builds one step at a time, under that step's seed. In both cases the
    decoders have already run, on their own threads.
    """

    def __init__(
        self, mixture: Mixture, options: BatchOptions, threads: int, decode_threads: int = 0
    ) -> None:
        self._mixture, self._options = mixture, options
        self._by_column = not mixture.transformed and options.collate_fn is None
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
            seed=options.seed,
        )
        #: The span, position and size of each step that is still to be built.
        self._steps: deque[tuple[Span, int, int]] = deque()
        #: The window that steps are being built from, or None once its rows are used up.
        self._window: Window | None = None
        self._next_row = 0
        self._last_counts = mixture.counts()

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
        if self._window is None and (columns := self._take_window(message, timeout)):
            message.batches = columns
            for _ in columns.sizes:
                self._steps.popleft()
        else:
            span, position, size = self._steps.popleft()
            with seeded(derive("transform", self._options.seed, span.epoch, position, span.rank)):
                if self._by_column:
                    message.batches = self._step_by_column(span, size, message)
                else:
                    message.batches = [self._step_by_sample(size, message, timeout)]
        if self._mixture.caches:
            before, now = self._last_counts, self._mixture.counts()
            message.counts.update({name: count - before[name] for name, count in now.items()})
            message.cache_problems = self._mixture.cache_problems()
            self._last_counts = now
        return message

    def cancel(self) -> None:
        """From any thread, make the downloads that are under way fail soon."""
        self._prefetcher.cancelled.set()

    def close(self) -> None:
        """Stop reading."""
        self._prefetcher.close()
        self._steps.clear()
        self._window = None

    def _take_window(self, message: BatchMessage, timeout: float | None) -> BatchColumns | None:
        """Take the next window, and return its batches if they are built already."""
        ready = self._prefetcher.take(timeout)
        message.counts["decode_seconds"] += ready.seconds
        if isinstance(ready.result, BatchColumns):
            return ready.result
        self._window, self._next_row = ready.result, 0
        return None

    def _take_rows(self, count: int) -> tuple[Window, int]:
        """Use up the next `count` rows, and return their window and the first of them."""
        window, row = cast(Window, self._window), self._next_row
        self._next_row += count
        if self._next_row == len(window):
            self._window = None
        return window, row

    def _step_by_column(self, span: Span, size: int, message: BatchMessage) -> BatchColumns:
        """Return one step as columns, where values may fail to decode or have a function for their column."""
        window, first = self._take_rows(size)
        rows, began = window.part(first, first + size), time.perf_counter()
        schema = _schema(self._mixture, span, rows)
        if not self._mixture.mapped and rows.complete:
            # After a failure the samples are built one by one below, which finds the bad one.
            with contextlib.suppress(Exception):
                columns = BatchColumns.of(rows, schema, [size], plain=False)
                message.counts["decode_seconds"] += time.perf_counter() - began
                return columns
        return BatchColumns.of_samples(
            rows, schema, [self._fill_row(rows, row, schema, message) for row in range(size)]
        )

    def _step_by_sample(self, size: int, message: BatchMessage, timeout: float | None) -> Any:
        """Return one step's batch, built sample by sample and then collated. It may span several windows."""
        samples: list[Any] = []
        origins: list[tuple[int, int]] = []  # each sample's source and index
        while len(samples) < size:
            if self._window is None:
                self._take_window(message, timeout)
            count = min(size - len(samples), len(cast(Window, self._window)) - self._next_row)
            window, first = self._take_rows(count)
            rows = slice(first, first + count)
            origins += zip(window.sources[rows].tolist(), window.indices[rows].tolist())
            for row in range(first, first + count):
                filled = self._fill_row(window, row, None, message)
                if filled.window is not window:  # a replacement
                    origins[len(samples)] = (
                        filled.window.sources[filled.row],
                        filled.window.indices[filled.row],
                    )
                samples.append(filled.sample)
            del window, filled  # a large sample is freed before the next is read
        return self._collate(samples, origins, message)

    def _fill_row(self, rows: Window, row: int, schema: Schema | None, message: BatchMessage) -> Filled:
        """Return a row's sample, or a replacement if it fails and `on_error` is "skip"."""
        try:
            began = time.perf_counter()
            sample = rows.decoded(row)
            decoded = time.perf_counter()
            sample = rows.transform(row, sample)
            message.counts["decode_seconds"] += decoded - began
            message.counts["transform_seconds"] += time.perf_counter() - decoded
            return Filled.of(rows, row, sample, schema) if schema else Filled(sample, rows, row)
        except StreamfmtError as error:
            if not self._options.skip or isinstance(error, _NEVER_SKIPPED):
                raise
            message.skipped.append(str(error))
            return self._replacement(rows.part(row, row + 1), schema, error)

    def _replacement(self, skipped: Window, schema: Schema | None, failure: StreamfmtError) -> Filled:
        """Return another sample of the skipped one's source. The choice depends only on the skipped index."""
        source, index = skipped.sources, int(skipped.indices[0])
        length = len(self._mixture.views[source[0]])
        scattered = permute(np.arange(min(length, _REFILL_TRIES)), length, derive("refill", index))
        groups = self._options.groups
        same_group = groups.alike(int(source[0]), index, _REFILL_TRIES).tolist() if groups else []
        neighbours = range(index + 1, min(length, index + 1 + _NEIGHBOURS))
        for candidate in [*same_group, *neighbours, *scattered.tolist()]:
            rows = self._mixture.read(source, np.array([candidate]), skipped.seeds)
            try:
                return Filled.of(rows, 0, rows.sample(0), schema)
            except StreamfmtError as error:
                if isinstance(error, _NEVER_SKIPPED):
                    raise
        raise type(failure)(
            f"{failure} (on_error='skip' tried {len(scattered)} others in its place, and all failed too)"
        ) from failure.__cause__

    def _collate(self, samples: list[Any], origins: list[tuple[int, int]], message: BatchMessage) -> Any:
        began = time.perf_counter()
        try:
            batch = (self._options.collate_fn or default_collate)(samples)
        except Exception as error:
            raise blame(error, self._collate_failure(samples, origins)) from error
        message.counts["transform_seconds"] += time.perf_counter() - began
        return batch

    def _collate_failure(self, samples: list[Any], origins: list[tuple[int, int]]) -> str:
        """Return the message for a batch that could not be collated.

        It blames the sample that differs from the others. A user's `collate_fn` may accept such samples, so
        then it only names the first sample of the batch.
        """
        function, what = self._options.collate_fn, "collate_fn failed"
        if function is None:
            what = "default_collate failed (make the transformed samples alike, or give a collate_fn)"
        general = f"{self._mixture.name_of(*origins[0])} starts a batch on which {what}"
        if function not in (None, collate, default_collate):
            return general
        outlier = odd_one(samples)
        if not outlier:
            return general
        row, difference = outlier
        name = self._mixture.name_of(*origins[row])
        others = samples[:row] + samples[row + 1 :]
        if all(odd_one(pair) for pair in itertools.pairwise(others)):  # all differ, so none is to blame
            return f"{general}. In {name}, {difference}"
        return f"{name}: {difference}, so {what}"


def _plain_columns(mixture: Mixture, span: Span, rows: slice, window: Window) -> BatchColumns | Window:
    """Return a window's batches, or the window itself if a value fails or needs the caller's thread.

    This runs on a gathering thread, which must stay out of torch: a daemon thread that is inside torch when
    Python exits aborts the process.
    """
    first, last = span.sizes.cumsum().searchsorted([rows.start, rows.stop], "right").tolist()
    with contextlib.suppress(Exception):
        return BatchColumns.of(
            window, _schema(mixture, span, window), span.sizes[first:last].tolist(), plain=True
        )
    return window


def _schema(mixture: Mixture, span: Span, window: Window) -> Schema:
    """Return the schema of a window's batches: their source's if each step has one, else the mixture's."""
    if span.by_source and (window.sources == window.sources[0]).all():
        return mixture.schema_of([mixture.views[window.sources[0]]])
    return mixture.schema
