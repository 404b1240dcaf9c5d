"""Keeps rows, copied out of their blocks, from when the order reaches them until their step."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from streamfmt.datasets.mixture import FetchedMixture, Mixture
from streamfmt.datasets.pipeline.job import EarlyRows, Span
from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType
from streamfmt.reading import Column, Fetched, OpenBlocks

#: The type and the bytes of each column's value.
Row = tuple[tuple[ValueType, bytes], ...]


class HeldRows:
    """One reader's rows that wait for their steps: about one batch for each group."""

    def __init__(self, mixture: Mixture) -> None:
        self._mixture = mixture
        self._rows: dict[int, list[Row]] = defaultdict(list)  # by time; a repeat in a last step is a second
        self._keys: dict[int, list[Key]] = {}  # by leading source
        self._done = 0  # of the present span's early rows

    def fetch(
        self, span: Span, early: EarlyRows, rows: slice, open_blocks: Sequence[OpenBlocks]
    ) -> tuple[FetchedMixture, float]:
        """Return these rows of a span, and the next early row's time. Early rows are read as needed."""
        times, stop = span.times[rows], len(early.times)
        start = self._done if rows.start else 0
        if rows.stop < len(span.times):
            stop = max(start, int(early.times.searchsorted(times.max(), "right")))
        end = float(early.times[stop]) if stop < len(early.times) else early.forecast.end
        if stop > start:
            to_read = early.part(slice(start, stop))
            fetched = self._mixture.fetch(
                to_read.sources, to_read.indices, replace(to_read.forecast, end=end), open_blocks
            )
            for source, (places, part) in fetched.parts.items():
                if part is not None:
                    self._keep(source, to_read.times[places].tolist(), part.gather(0, len(places)))
        self._done, sources = stop, span.sources[rows]
        places_of = self._mixture.by_leader(sources)
        parts = {source: (places, self._take(source, times[places].tolist())) for source, places in places_of}
        return FetchedMixture(self._mixture, sources, span.indices[rows], parts), end

    def _keep(self, source: int, times: list[int], columns: Mapping[Key, Column]) -> None:
        keys = self._keys.setdefault(source, list(columns))
        values = [zip(_types(columns[key]), map(bytes, columns[key].data)) for key in keys]
        for time, row in zip(times, zip(*values)):
            self._rows[time].append(row)

    def _take(self, source: int, times: list[int]) -> Fetched | None:
        if not (keys := self._keys.get(source)):
            return None
        rows = []
        for time in times:
            rows.append(self._rows[time].pop())
            if not self._rows[time]:
                del self._rows[time]
        return _Taken({key: _column(values) for key, values in zip(keys, zip(*rows))})


class _Taken:
    """Rows whose step has come. It is a `Fetched`."""

    def __init__(self, columns: dict[Key, Column]) -> None:
        self._columns = columns
        self.sizes = np.sum([column.lengths for column in columns.values()], axis=0)

    def gather(self, start: int, stop: int) -> dict[Key, Column]:
        return {key: column.part(start, stop) for key, column in self._columns.items()}


def _types(column: Column) -> list[ValueType]:
    if column.tags is None:
        return list(itertools.repeat(column.types[0], len(column.lengths)))
    return list(map(column.types.__getitem__, column.tags.tolist()))


def _column(values: Sequence[tuple[ValueType, bytes]]) -> Column:
    kinds, data = zip(*values)
    tags = {kind: tag for tag, kind in enumerate(dict.fromkeys(kinds))}
    lengths = np.fromiter(map(len, data), np.int64, len(data))
    row_tags = np.fromiter(map(tags.__getitem__, kinds), np.int64, len(kinds)) if len(tags) > 1 else None
    return Column(data, lengths, list(tags), row_tags)
