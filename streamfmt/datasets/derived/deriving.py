"""Writes a dataset that is made from a view, a run of samples at a time, by way of `optimize`."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamfmt.datasets.mixture import Mixture, Window, warn_of_cache_problems
from streamfmt.datasets.pipeline.prefetch import decode_seed
from streamfmt.datasets.pipeline.scanning import scan_windows
from streamfmt.datasets.view import View
from streamfmt.errors import OptionError
from streamfmt.options import suggest
from streamfmt.reading import StoredTable, Table
from streamfmt.storage.retry import DEFAULT_RETRY_SECONDS
from streamfmt.storage.store import Store
from streamfmt.writing.optimize import optimize
from streamfmt.writing.writer import Writer

_OPTIONS = ["num_workers", "executor", "resume", "progress", *list(inspect.signature(Writer).parameters)[1:]]


class SampleRange(NamedTuple):
    """Consecutive samples of a view: one input of `optimize`."""

    start: int
    stop: int

    def __repr__(self) -> str:
        return f"samples {self.start} to {self.stop - 1}"


def derive_dataset(
    view: View,
    make: Callable[[Window], Iterator[Any]],
    starts: Sequence[int],
    url: str | os.PathLike[str],
    batch_size: int,
    options: Mapping[str, Any],
) -> View:
    """Write what `make` yields for all of a view's rows, and return the new dataset.

    Work is shared out and resumed in ranges that begin at `starts`. A window holds whole batches of a range.
    """
    store = Store(url, options.get("storage_options"), options.get("retry_seconds", DEFAULT_RETRY_SECONDS))
    _check_not_a_source(store.url, view.table)
    here = not options.get("num_workers") and "executor" not in options
    table = view.table
    # A zip has the fingerprint of its first dataset, so only its columns tell it from another.
    columns = [[key, table.column_id(key)] for key in table.schema.keys if hasattr(table, "column_id")]
    decoders = [[key, repr(decoder)] for key, decoder in view.decoding.items()]
    identity = {
        "dataset": view.fingerprint,
        "columns": columns,
        "decoders": decoders,
        "batch_size": batch_size,
    }
    with contextlib.closing(_RangeWriter(Mixture([view]), make, batch_size, read_ahead=here)) as function:
        settings = {**options, "num_workers": 0} if here else options
        report = optimize(function, _Ranges(starts, len(view)), url, identity=identity, **settings)
    return View.of(StoredTable(store, report.version, table.derived_cache, None))


def check_options(method: str, options: Mapping[str, Any]) -> None:
    """Refuse an option that is neither a writer's nor one of those that say how the work is done."""
    for name in sorted(options.keys() - _OPTIONS):
        raise OptionError(
            f"{method} has no option {name!r}.{suggest(name, _OPTIONS)} It takes {', '.join(_OPTIONS)}."
        )


def _check_not_a_source(url: str, table: Table) -> None:
    """Refuse the folder of another format's files that the view reads, since a dataset there hides them."""
    if hasattr(table, "inner"):
        for inner in table.inner:
            _check_not_a_source(url, inner)
    elif not isinstance(table, StoredTable) and table.url == url:
        raise OptionError(
            f"{url} holds the files that are being read, and a dataset there would be opened in their "
            "place. Write to another folder."
        )


class _Ranges:
    """The ranges that begin at some starts. They may be too many to list, but their number is known."""

    def __init__(self, starts: Sequence[int], stop: int) -> None:
        self._starts, self._stop = starts, stop

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[SampleRange]:
        return itertools.starmap(SampleRange, itertools.pairwise(itertools.chain(self._starts, [self._stop])))


class _RangeWriter:
    """The function that `optimize` calls on each range.

    Only a process that gets every range reads ahead. A worker would read and decode the ranges of others.
    """

    def __init__(
        self, mixture: Mixture, make: Callable[[Window], Iterator[Any]], batch_size: int, *, read_ahead: bool
    ) -> None:
        self._mixture, self._make, self._batch_size, self._read_ahead = mixture, make, batch_size, read_ahead
        self._scan: Generator[Window, None, None] | None = None
        self._window: Window | None = None  # the latest of the scan
        self._position = 0  # the first sample that it has not given out

    def __call__(self, samples: SampleRange) -> Iterator[Any]:
        for window in self._scanned(samples) if self._read_ahead else [self._fetched(samples)]:
            yield from self._make(window)

    def close(self) -> None:
        """Stop reading ahead."""
        if self._scan is not None:
            self._scan.close()
        self._scan = self._window = None

    def _fetched(self, samples: SampleRange) -> Window:
        indices = np.arange(samples.start, samples.stop)
        seeds = [decode_seed(0) | index for index in range(*samples)] if self._mixture.decodes else []
        window = self._mixture.read(np.zeros_like(indices), indices, seeds)
        warn_of_cache_problems(self._mixture.cache_problems())
        return window

    def _scanned(self, samples: SampleRange) -> Iterator[Window]:
        if self._scan is None or samples.start != self._position:  # a resume passes over finished work
            self.close()
            self._scan = scan_windows(self._mixture, batch_size=self._batch_size, start=samples.start)
            self._position = samples.start
        while self._position < samples.stop:
            if self._window is None or self._position > self._window.indices[-1]:
                self._window = None  # so that two are not held at once
                self._window = next(self._scan)
            first = int(self._window.indices[0])
            part = self._window.part(self._position - first, samples.stop - first)
            self._position += len(part)
            yield part
