"""Gathered rows of one or more sources, as samples or as columns."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from streamfmt.datasets.pipeline.decoding import DecodedSamples, DecodeThreads
from streamfmt.datasets.subclasses import call_with_row
from streamfmt.errors import blame
from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType
from streamfmt.lazy import cached_property
from streamfmt.order.permutation import Ints
from streamfmt.reading import Column, Samples

if TYPE_CHECKING:
    from streamfmt.datasets.mixture import Mixture


class Window:
    """Some rows of a mixture, checked and decompressed."""

    def __init__(
        self,
        mixture: Mixture,
        sources: Ints,
        indices: Ints,
        parts: Mapping[int, tuple[Ints, Samples]],
        seeds: Sequence[int] = (),
    ) -> None:
        self.sources = sources
        self.indices = indices
        #: What each row's decoders were seeded with. It is empty if there are none.
        self.seeds = seeds
        self.mixture = mixture
        self._parts = parts  # the rows of each of the mixture's leaders, and their columns

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def _locations(self) -> list[tuple[int, int, int]]:
        """Each row's source, that source's leader, and its row among the leader's."""
        leader_rows = np.empty(len(self), np.int64)
        for rows, _ in self._parts.values():
            leader_rows[rows] = np.arange(len(rows))
        return list(
            zip(self.sources.tolist(), self.mixture.leaders[self.sources].tolist(), leader_rows.tolist())
        )

    @property
    def complete(self) -> bool:
        """Whether no decoder has failed, or found no value for its row of an array."""
        return all(samples.complete for _, samples in self._parts.values())

    def sizes(self) -> Ints:
        """Return the bytes of each row's values."""
        sizes = np.zeros(len(self), np.int64)
        for rows, samples in self._parts.values():
            sizes[rows] = samples.sizes()
        return sizes

    def part(self, start: int, stop: int) -> Window:
        """Return some of the rows."""
        parts = {}
        for source, (rows, samples) in self._parts.items():
            first, last = rows.searchsorted((start, stop)).tolist()
            if last > first:
                parts[source] = (rows[first:last] - start, samples.part(first, last))
        chosen = slice(start, stop)
        return Window(self.mixture, self.sources[chosen], self.indices[chosen], parts, self.seeds[chosen])

    def decode(self, seeds: Sequence[int], threads: DecodeThreads) -> Window:
        """Return these rows after their decoders, which draw on one seed for each row."""
        parts, tasks = dict(self._parts), []
        for source, (rows, samples) in self._parts.items():
            if (view := self.mixture.views[source]).decoding:
                stored = self.mixture.stored_rows(self.sources[rows], self.indices[rows])
                row_seeds = [seeds[row] for row in rows.tolist()]
                decoded, new_tasks = DecodedSamples.begin(view, samples.columns, stored, row_seeds)
                parts[source] = (rows, decoded)
                tasks += new_tasks
        threads.run(tasks)
        return Window(self.mixture, self.sources, self.indices, parts, seeds)

    def sample(self, row: int) -> Any:
        """Return one sample, after its transforms. An error names it."""
        return self.transform(row, self.decoded(row))

    def decoded(self, row: int, *, plain: bool = False) -> Any:
        """Return one sample before its transforms. `plain` is as for `values.decode`."""
        source, leader, leader_row = self._locations[row]
        view, samples = self.mixture.views[source], self._parts[leader][1]
        try:
            if view.getitem is None:
                return samples.sample(leader_row, plain=plain)
            index = int(view.selection.take(self.indices[row : row + 1])[0])
            return call_with_row(view.getitem, view.table, index, samples, leader_row)
        except Exception as error:
            raise blame(error, self.name_of(row)) from error

    def transform(self, row: int, sample: Any) -> Any:
        """Return what the transforms make of a row's decoded sample."""
        mixture, source = self.mixture, self._locations[row][0]
        try:
            for function in mixture.views[source].functions:
                sample = function(sample)
            sample = mixture.labelled(sample, source)
            for function in mixture.maps:
                sample = function(sample)
        except Exception as error:
            raise blame(error, self.name_of(row)) from error
        return sample

    def column(self, key: Key, kind: ValueType | None, *, plain: bool = False) -> NDArray[Any] | list[Any]:
        """Return a column: an array if the schema gives its `kind`, and else a list.

        Unless the rows are `complete`, those that were not decoded are left for the caller to fill.
        """
        if key is not None and key == self.mixture.source_key:
            return self.sources.copy() if kind else list(map(self.mixture.label, self.sources.tolist()))
        parts: list[tuple[Ints, Any]] = [
            (rows, samples.array(key, kind) if kind else samples.objects(key, plain=plain))
            for source, (rows, samples) in self._parts.items()
            if key in self.mixture.views[source].schema.columns
        ]
        if len(parts) == 1 and len(parts[0][0]) == len(self):
            whole: NDArray[Any] | list[Any] = parts[0][1]
            return whole
        if kind:
            joined = np.empty((len(self), *parts[0][1].shape[1:]), kind.dtype)
            for rows, array in parts:
                joined[rows] = array
            return joined
        listed: list[Any] = [None] * len(self)
        for row, value in itertools.chain.from_iterable(zip(rows.tolist(), values) for rows, values in parts):
            listed[row] = value
        return listed

    def stored_columns(self, source: int) -> Mapping[Key, Column]:
        """Return the bytes of one source's rows, in the columns that no decoder has taken."""
        return self._parts[source][1].columns

    def name_of(self, row: int) -> str:
        """Return a row's name in messages."""
        return self.mixture.name_of(int(self.sources[row]), int(self.indices[row]))
