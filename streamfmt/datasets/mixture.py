"""Reads rows of one or more sources together. One dataset is a mixture of one source, with no recipe."""

from __future__ import annotations

import itertools
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamfmt.cache import Cache
from streamfmt.datasets.column_map import ColumnMap, by_column
from streamfmt.datasets.pipeline.decoding import DecodeThreads
from streamfmt.datasets.pipeline.window import Window as Window
from streamfmt.datasets.view import Transform, View
from streamfmt.errors import ColumnError, StreamfmtWarning
from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType
from streamfmt.lazy import cached_property
from streamfmt.order.permutation import Ints
from streamfmt.order.recipe import Recipe
from streamfmt.reading import Fetched, Forecast, OpenBlocks, Samples, Schema, Table
from streamfmt.storage.executors import in_parallel

_SOURCE_NUMBER = ValueType("int")

_warned_folders: set[str] = set()


@dataclass(frozen=True, eq=False)
class Mixture:
    """The sources of a dataset, and the recipe by which they are mixed."""

    views: Sequence[View]
    recipe: Recipe | None = None
    names: Sequence[str] | None = None
    source_key: str | None = None
    maps: tuple[Transform, ...] = ()

    def __len__(self) -> int:
        return len(self.views[0]) if self.recipe is None else self.recipe.length

    @cached_property
    def shares(self) -> list[float]:
        """Each source's largest share of the samples."""
        return [1.0] if self.recipe is None else [float(share) for share in self.recipe.largest_shares()]

    @cached_property
    def drawn(self) -> list[View]:
        """The sources that ever give a sample."""
        return [view for view, share in zip(self.views, self.shares) if share] or list(self.views)

    @cached_property
    def transformed(self) -> bool:
        """Whether samples come out of the user's code, so that the index cannot know their form."""
        return not by_column(self.maps) or any(view.final_schema is None for view in self.drawn)

    @cached_property
    def mapped(self) -> set[Key]:
        """The columns, or a tuple's places, that have a function of their own."""
        functions = itertools.chain(self.maps, *(view.functions for view in self.drawn))
        return {key for function in functions if isinstance(function, ColumnMap) for key in function}

    @cached_property
    def decodes(self) -> bool:
        """Whether any source has a decoder."""
        return any(view.decoding for view in self.views)

    @cached_property
    def schema(self) -> Schema:
        """The form of a batch that may hold any of the sources."""
        return self.schema_of(self.drawn)

    @cached_property
    def tables(self) -> list[Table]:
        """The sources' tables, each once."""
        return list(dict.fromkeys(view.table for view in self.views))

    @cached_property
    def leaders(self) -> Ints:
        """Each source's leader: the first source that reads the same table in the same way.

        Sources with one leader are read together, so the classes of `balance` open each block only once.
        """
        leader_of: dict[Any, int] = {}
        keys = [(view.table, view.open_images, id(view.getitem), id(view.decoders)) for view in self.views]
        return np.array([leader_of.setdefault(key, source) for source, key in enumerate(keys)])

    @cached_property
    def caches(self) -> dict[Cache, Table]:
        """The cache of each remote dataset that was opened, and one of the tables that read through it."""
        return {table.cache: table for table in _innermost(self.tables) if table.cache is not None}

    def schema_of(self, views: Sequence[View]) -> Schema:
        """Return the schema of a batch of these sources.

        A column becomes a tensor only if every source has it, with the same dtype and shape.
        """
        schemas = [view.schema for view in views]
        form = schemas[0].form if len({schema.form for schema in schemas}) == 1 else "mixed"
        columns: dict[Key, ValueType | None] = {}
        for key in dict.fromkeys(key for schema in schemas for key in schema.columns):
            kinds = [schema.columns.get(key) for schema in schemas]
            alike = len({kind and (kind.tensor_dtype, kind.shape) for kind in kinds}) == 1
            columns[key] = kinds[0] if alike else None
        if self.source_key is not None:
            columns[self.source_key] = None if self.names else _SOURCE_NUMBER
        return Schema(form, columns)

    def label(self, source: int) -> str | int:
        """Return a source's name, or else its number."""
        return self.names[source] if self.names else int(source)

    def labelled(self, sample: Any, source: int) -> Any:
        """Return a sample with its source under `source_key`, if there is one."""
        return sample if self.source_key is None else add_label(sample, self.source_key, self.label(source))

    def name_of(self, source: int, index: int) -> str:
        """Return a sample's name in messages."""
        name = self.views[source].name_of(index)
        return name if self.recipe is None else f"{name}, source {self.label(source)!r} of the mixture"

    def row_bytes(self, sources: Ints, blocks: Ints, *, copied: bool) -> Ints:
        """Return about how much memory each of some rows takes when it is fetched, given their blocks."""
        sizes = np.zeros(len(blocks), np.int64)
        for source, rows in self.by_leader(sources):
            if (table := self.views[source].prefetched) is not None:
                sizes[rows] = table.row_bytes(blocks[rows], copied=copied and table.cache is not None)
        return sizes

    def fetch(
        self,
        sources: Ints,
        indices: Ints,
        forecast: Forecast | None = None,
        open_blocks: Sequence[OpenBlocks] = (),
    ) -> FetchedMixture:
        """Fetch these samples, from remote sources in parallel.

        A `forecast` needs `open_blocks`, which has an entry for each source.
        """
        stored = self.stored_rows(sources, indices)

        def fetch_group(group: tuple[int, Ints]) -> Fetched | None:
            leader, rows = group
            group_forecast = forecast and replace(forecast[rows], open_blocks=open_blocks[leader])
            table = self.views[leader].prefetched
            return None if table is None else table.fetch(stored[rows], group_forecast)

        groups = self.by_leader(sources)
        if self.caches and len(groups) > 1:
            results = list(in_parallel(fetch_group, groups))
        else:
            results = list(map(fetch_group, groups))
        parts = {leader: (rows, fetched) for (leader, rows), fetched in zip(groups, results)}
        return FetchedMixture(self, sources, indices, parts)

    def preload(
        self,
        upcoming: Iterable[tuple[int, Ints, Ints]],
        forecast: Forecast,
        open_blocks: Sequence[OpenBlocks],
    ) -> None:
        """Begin to download the blocks that are needed after the forecast's end, the earliest first.

        Each item of `upcoming` is a source, some of its blocks, and the time at which each is needed.
        """
        by_leader = defaultdict(list)
        for source, blocks, times in upcoming:
            by_leader[self.leaders.item(source)].append((blocks, times, [self.shares[source]]))
        for leader, listed in by_leader.items():
            blocks, times, shares = map(np.concatenate, zip(*listed))
            later = np.flatnonzero(times >= forecast.end)
            later = later[times[later].argsort(kind="stable")]
            _, first_uses = np.unique(blocks[later], return_index=True)
            firsts = later[np.sort(first_uses)]
            leader_forecast = replace(
                forecast, again=times[firsts].astype(float), open_blocks=open_blocks[leader]
            )
            if (table := self.views[leader].prefetched) is not None:
                table.preload(blocks[firsts], leader_forecast, min(1.0, shares.sum()))

    def stored_rows(self, sources: Ints, indices: Ints) -> Ints:
        """Return each sample's row in its source's table."""
        stored = np.empty_like(indices)
        for source, rows in self._by_source(sources):
            stored[rows] = self.views[source].selection.take(indices[rows])
        return stored

    def by_leader(self, sources: Ints) -> list[tuple[int, Ints]]:
        """Return each of the `leaders` that has rows, with the rows of all the sources that it leads."""
        return self._by_source(self.leaders[sources])

    def read(self, sources: Ints, indices: Ints, seeds: Sequence[int] | None = None) -> Window:
        """Read some samples by random access. The decoders' `seeds` are by default the indices."""
        window = self.fetch(sources, indices).gather(0, len(indices))
        if not self.decodes:
            return window
        return window.decode(indices.tolist() if seeds is None else seeds, DecodeThreads(0))

    def counts(self) -> Counter[str]:
        """Return this process's counts so far, such as bytes downloaded and cache hits."""
        total: Counter[str] = Counter()
        for table in self.caches.values():
            total.update(table.counts())
        return total

    def cache_problems(self) -> dict[str, str]:
        """Return why a cache could not keep something, by its folder."""
        return {cache.folder: cache.warning for cache in self.caches if cache.warning and cache.limit}

    def _by_source(self, sources: Ints) -> list[tuple[int, Ints]]:
        """Return each source that has rows, with those rows."""
        if len(self.views) == 1:
            return [(0, np.arange(len(sources)))]
        order = np.argsort(sources.astype(np.min_scalar_type(len(self.views))), kind="stable")
        groups = np.split(order, np.cumsum(np.bincount(sources))[:-1])
        return [(source, rows) for source, rows in enumerate(groups) if len(rows)]


class FetchedMixture:
    """Some rows of a mixture, fetched but not yet gathered."""

    def __init__(
        self, mixture: Mixture, sources: Ints, indices: Ints, parts: Mapping[int, tuple[Ints, Fetched | None]]
    ) -> None:
        self._mixture, self._sources, self._indices = mixture, sources, indices
        #: Each leading source's rows, and what was fetched for them.
        self.parts = parts
        #: [rows]: the bytes that gathering each row takes.
        self.sizes = np.zeros(len(indices), np.int64)
        for rows, fetched in parts.values():
            if fetched is not None:
                self.sizes[rows] = fetched.sizes

    def gather(self, start: int, stop: int) -> Window:
        """Return some rows, before their decoders. It runs none of the user's code, so any thread may."""
        parts = {}
        for source, (rows, fetched) in self.parts.items():
            first, last = rows.searchsorted((start, stop)).tolist()
            if last > first:
                view = self._mixture.views[source]
                columns = {} if fetched is None else fetched.gather(first, last)
                samples = Samples(view.table.schema, columns, open_images=view.open_images)
                parts[source] = (rows[first:last] - start, samples)
        return Window(self._mixture, self._sources[start:stop], self._indices[start:stop], parts)


def warn_of_cache_problems(problems: Mapping[str, str]) -> None:
    """Warn, once for each cache, that it cannot keep what is being read."""
    for folder in problems.keys() - _warned_folders:
        _warned_folders.add(folder)
        warnings.warn(
            f"{problems[folder]} Reading goes on from memory, and may download more. It helps to raise "
            "max_cache_size, to choose a cache_dir with room, or to lower shuffle_blocks.",
            StreamfmtWarning,
            stacklevel=3,
        )


def _innermost(tables: Iterable[Table]) -> Iterator[Table]:
    """Yield the tables that read a store themselves. A zipped or packed table wraps those in its `inner`."""
    for table in tables:
        if hasattr(table, "inner"):
            yield from _innermost(table.inner)
        else:
            yield table


def add_label(sample: Any, key: str, label: str | int) -> dict[Any, Any]:
    """Return a copy of a dict sample that has its source's label under `key`."""
    if not isinstance(sample, Mapping):
        raise ColumnError(f"source_key needs samples that are dicts, not {type(sample).__name__}. Use map.")
    if key in sample:
        raise ColumnError(f"it already has the key {key!r}. Give another source_key.")
    return {**sample, key: label}
