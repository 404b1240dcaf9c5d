"""Builds the batches of spans, in the training process and in a worker alike."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import default_collate

from streamfmt.datasets.ahead import ReadAhead
from streamfmt.datasets.blend import Blend, Blended
from streamfmt.errors import CorruptDataError, MissingExtraError, StorageError, StreamfmtError, blame
from streamfmt.format.codecs import UnknownCodecError
from streamfmt.loader.parcels import Columns, Parcel
from streamfmt.loader.plan import Span
from streamfmt.loader.seeding import seeded
from streamfmt.order.permutation import Ints, derive, permute

# These say nothing about one sample: skipping would hide an outage, damage or a missing part of the program.
_NEVER_SKIPPED = (StorageError, CorruptDataError, UnknownCodecError, MissingExtraError, MemoryError)

# A skipped sample's neighbours are at hand. But bad samples often lie together, so later tries go further.
_NEIGHBOURS = 4
_REFILL_TRIES = 256


@dataclass(frozen=True)
class Batching:
    """The loader's options that say how samples become a batch."""

    collate_fn: Callable[[list[Any]], Any] | None
    skip: bool
    seed: int


class _Window(NamedTuple):
    """The decoded rows of some steps of a span."""

    span: Span
    steps: slice
    rows: Blended


class Builder:
    """Takes spans, and gives their batches in order."""

    def __init__(self, blend: Blend, batching: Batching, threads: int) -> None:
        self._blend, self._batching = blend, batching
        self._by_column = not blend.transformed and batching.collate_fn is None
        self._infallible = self._by_column and blend.schema.plain
        # A daemon thread that is inside torch when Python exits aborts the process.
        self._in_background = self._infallible and not _lists_tensors(blend)
        self._ahead = ReadAhead[Columns | _Window](blend, threads)
        self._parcels: Iterator[Parcel] = iter(())
        self._in_hand = 0  # parcels that the latest window still gives
        self._counted = blend.counts()

    @property
    def has_work(self) -> bool:
        """Whether any step that was added is still to be built."""
        return bool(self._in_hand or self._ahead.spans)

    def add(self, span: Span) -> None:
        """Begin to read a span."""
        edges = [0, *np.cumsum(span.sizes).tolist()]
        cuts = [*range(0, len(span.sizes), span.window), len(span.sizes)]
        windows = [
            (edges[first], edges[last], functools.partial(self._finish, span, slice(first, last)))
            for first, last in itertools.pairwise(cuts)
        ]
        self._ahead.add(span.sources, span.indices, span.outlook, windows)

    def wait(self, timeout: float) -> bool:
        """Wait for the next step's bytes, and tell whether they came in time."""
        return self._in_hand > 0 or self._ahead.wait(timeout)

    def next_parcel(self) -> Parcel:
        """Return the next batches. The user's code runs here, on the caller's thread."""
        seconds = 0.0
        if not self._in_hand:
            window, seconds = self._ahead.take()
            if isinstance(window, _Window) and self._infallible:
                began = time.perf_counter()
                window = self._columns(window)
                seconds += time.perf_counter() - began
            if isinstance(window, Columns):
                self._parcels, self._in_hand = iter([Parcel(window)]), 1
            else:
                self._parcels, self._in_hand = (
                    self._step_by_step(window),
                    window.steps.stop - window.steps.start,
                )
        parcel = next(self._parcels)
        self._in_hand -= 1
        parcel.counts["decode_seconds"] += seconds
        if self._blend.caches:
            counted, self._counted = self._counted, self._blend.counts()
            parcel.counts.update({name: count - counted[name] for name, count in self._counted.items()})
            parcel.troubles = self._blend.troubles()
        return parcel

    def cancel(self) -> None:
        """From any thread, make the downloads that are under way fail soon."""
        self._ahead.cancelled.set()

    def close(self) -> None:
        """Stop reading."""
        self._ahead.close()
        self._parcels = iter(())

    def _finish(self, span: Span, steps: slice, rows: Blended) -> Columns | _Window:
        """On a decoding thread, build the batches if that takes neither torch nor the user's code."""
        window = _Window(span, steps, rows)
        return self._columns(window) if self._in_background else window

    def _columns(self, window: _Window) -> Columns:
        (span, steps, rows), schema = window, self._blend.schema
        if span.by_source and (rows.sources == rows.sources[0]).all():
            schema = self._blend.schema_of([self._blend.views[rows.sources[0]]])
        return Columns.of(rows, schema, span.sizes[steps].tolist())

    def _step_by_step(self, window: _Window) -> Iterator[Parcel]:
        span, steps, rows = window
        start = 0
        for position, size in zip(span.positions[steps].tolist(), span.sizes[steps].tolist()):
            parcel, began = Parcel([]), time.perf_counter()
            with seeded(derive("transform", self._batching.seed, span.epoch, position, span.rank)):
                if self._by_column:
                    parcel.batches = self._careful_columns(window, parcel)
                else:
                    samples = [self._sample(rows, row, parcel)[1] for row in range(start, start + size)]
                    parcel.batches = [self._collate(samples, rows, start, parcel)]
            parcel.counts["decode_seconds"] += (
                time.perf_counter() - began - parcel.counts["transform_seconds"]
            )
            start += size
            yield parcel

    def _careful_columns(self, window: _Window, parcel: Parcel) -> Columns:
        """Return one step whose values may fail to decode, as an image may."""
        try:
            return self._columns(window)
        except Exception:  # noqa: BLE001 - one at a time, the samples tell which it was
            rows = window.rows
        indices = np.array([self._sample(rows, row, parcel)[0] for row in range(len(rows))])
        return self._columns(window._replace(rows=self._blend.fetch(rows.sources, indices)))

    def _sample(self, rows: Blended, row: int, parcel: Parcel) -> tuple[int, Any]:
        """Return the index and the sample that fill a row: its own, or a stand-in if that is skipped."""
        try:
            sample = rows.decoded(row)
            began = time.perf_counter()
            sample = rows.transform(row, sample)
            parcel.counts["transform_seconds"] += time.perf_counter() - began
            return rows.indices[row], sample
        except StreamfmtError as error:
            if not self._batching.skip or isinstance(error, _NEVER_SKIPPED):
                raise
            parcel.skipped.append(str(error))
            return self._stand_in(rows.sources[row : row + 1], int(rows.indices[row]), error)

    def _stand_in(self, source: Ints, index: int, failure: StreamfmtError) -> tuple[int, Any]:
        length = len(self._blend.views[source[0]])
        scattered = permute(np.arange(min(length, _REFILL_TRIES)), length, derive("refill", index))
        for other in [*range(index + 1, min(length, index + 1 + _NEIGHBOURS)), *scattered.tolist()]:
            rows = self._blend.fetch(source, np.array([other]))
            try:
                return other, rows.sample(0)
            except StreamfmtError as error:
                if isinstance(error, _NEVER_SKIPPED):
                    raise
        raise type(failure)(
            f"{failure} (on_error='skip' tried {len(scattered)} others in its place, and all failed too)"
        ) from failure.__cause__

    def _collate(self, samples: list[Any], rows: Blended, first: int, parcel: Parcel) -> Any:
        began = time.perf_counter()
        try:
            batch = (self._batching.collate_fn or default_collate)(samples)
        except Exception as error:
            where = f"{self._blend.name_of(rows.sources[first], rows.indices[first])} starts a batch on which"
            if self._batching.collate_fn is None:
                advice = "(make the transformed samples alike, or give a collate_fn)"
                raise blame(error, f"{where} default_collate failed {advice}") from error
            raise blame(error, f"{where} collate_fn failed") from error
        parcel.counts["transform_seconds"] += time.perf_counter() - began
        return batch


def _lists_tensors(blend: Blend) -> bool:
    """Tell whether a batch may hold a stored tensor on its own, and not stacked with the others."""
    schema = blend.schema
    return any(
        kind.kind == "tensor"
        for reader in blend.readers
        for key, column in reader.root.columns.items()
        if key in schema.columns and (schema.columns[key] is None or schema.form == "mixed")
        for kind in column.types
    )
