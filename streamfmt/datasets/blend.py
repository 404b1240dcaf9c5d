"""Reads rows of one or more sources together. One dataset is a blend of one source, with no recipe."""

from __future__ import annotations

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamfmt.cache.cache import Cache
from streamfmt.datasets.rows import Decode, Window
from streamfmt.datasets.view import Transform, View
from streamfmt.errors import ColumnError, StreamfmtWarning, blame
from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType
from streamfmt.lazy import cached_property
from streamfmt.order.permutation import Ints
from streamfmt.order.recipe import Recipe
from streamfmt.reading.reader import Reader
from streamfmt.reading.samples import Schema
from streamfmt.reading.source import Outlook, Pending

_SOURCE_NUMBER = ValueType("int")

_warned_folders: set[str] = set()


@dataclass(frozen=True, eq=False)
class Blend:
    """Some sources, and how they are mixed."""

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
        return bool(self.maps) or any(view.functions or view.rows.schema.form == "any" for view in self.drawn)

    @cached_property
    def schema(self) -> Schema:
        """The form of a batch that may hold any of the sources."""
        return self.schema_of(self.drawn)

    @cached_property
    def readers(self) -> list[Reader]:
        """The stored datasets, each once."""
        return list(dict.fromkeys(view.rows.reader for view in self.views))

    @property
    def caches(self) -> list[Cache]:
        """The caches of the remote sources."""
        return [reader.cache for reader in self.readers if reader.cache is not None]

    def schema_of(self, views: Sequence[View]) -> Schema:
        """Return the form of a batch of these sources. A column is a tensor only if it is in all alike."""
        schemas = [view.rows.schema for view in views]
        form = schemas[0].form if len({schema.form for schema in schemas}) == 1 else "mixed"
        columns: dict[Key, ValueType | None] = {}
        for key in dict.fromkeys(key for schema in schemas for key in schema.columns):
            kinds = [schema.columns.get(key) for schema in schemas]
            alike = len({kind and (kind.tensor_dtype, kind.shape) for kind in kinds}) == 1
            columns[key] = kinds[0] if alike else None
        if self.source_key is not None:
            columns[self.source_key] = None if self.names else _SOURCE_NUMBER
        return Schema(form, columns, all(schema.plain for schema in schemas))

    def label(self, source: int) -> str | int:
        """Return a source's name, or else its number."""
        return self.names[source] if self.names else int(source)

    def name_of(self, source: int, index: int) -> str:
        """Return a sample's name in messages."""
        name = self.views[source].name_of(index)
        return name if self.recipe is None else f"{name}, source {self.label(source)!r} of the mixture"

    def locate(self, sources: Ints, indices: Ints, outlook: Outlook | None) -> Callable[[int, int], Blended]:
        """Find these samples, downloading what they need, and return what decodes a run of them."""
        pending: list[tuple[int, Ints, Pending[Decode]]] = []
        if len(self.views) == 1:
            pending.append((0, np.arange(len(indices)), self.views[0].locate(indices, outlook)))
        else:
            order = np.argsort(sources.astype(np.min_scalar_type(len(self.views))), kind="stable")
            for source, rows in enumerate(np.split(order, np.cumsum(np.bincount(sources))[:-1])):
                if len(rows):
                    pending.append(
                        (source, rows, self.views[source].locate(indices[rows], outlook and outlook[rows]))
                    )
        found = [(source, rows, finish()) for source, rows, finish in pending]

        def decode(start: int, stop: int) -> Blended:
            parts = {}
            for source, rows, decode_own in found:
                first, last = rows.searchsorted((start, stop)).tolist()
                if last > first:
                    parts[source] = (rows[first:last] - start, decode_own(first, last))
            return Blended(self, sources[start:stop], indices[start:stop], parts)

        return decode

    def fetch(self, sources: Ints, indices: Ints) -> Blended:
        """Read some samples by random access."""
        return self.locate(sources, indices, None)(0, len(indices))

    def counts(self) -> Counter[str]:
        """Return this process's downloads so far."""
        total: Counter[str] = Counter()
        for reader in self.readers:
            total.update(reader.source.counts())
        return total

    def troubles(self) -> dict[str, str]:
        """Return why a cache could not keep something, by its folder."""
        return {cache.folder: cache.trouble for cache in self.caches if cache.trouble and cache.limit}


class Blended:
    """Some rows of a blend, checked and decompressed."""

    def __init__(
        self, blend: Blend, sources: Ints, indices: Ints, parts: Mapping[int, tuple[Ints, Window]]
    ) -> None:
        self.sources = sources
        self.indices = indices
        self._blend = blend
        self._parts = parts  # each source's rows, and its window

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def _homes(self) -> list[tuple[int, int]]:
        """Each row's source, and its row in that source's window."""
        own = np.empty(len(self), np.int64)
        for rows, _ in self._parts.values():
            own[rows] = np.arange(len(rows))
        return list(zip(self.sources.tolist(), own.tolist()))

    def sample(self, row: int) -> Any:
        """Return one sample, after its transforms. An error names it."""
        return self.transform(row, self.decoded(row))

    def decoded(self, row: int) -> Any:
        """Return one sample before its transforms."""
        source, own = self._homes[row]
        try:
            return self._parts[source][1].sample(own)
        except Exception as error:
            raise self._blame(error, row) from error

    def transform(self, row: int, sample: Any) -> Any:
        """Return what the transforms make of a row's decoded sample."""
        blend, source = self._blend, self._homes[row][0]
        try:
            for function in blend.views[source].functions:
                sample = function(sample)
            if blend.source_key is not None:
                sample = _labelled(sample, blend.source_key, blend.label(source))
            for function in blend.maps:
                sample = function(sample)
        except Exception as error:
            raise self._blame(error, row) from error
        return sample

    def column(self, key: Key, kind: ValueType | None) -> NDArray[Any] | list[Any]:
        """Return a column: an array if the schema gives its `kind`, and else a list."""
        if key is not None and key == self._blend.source_key:
            return self.sources.copy() if kind else list(map(self._blend.label, self.sources.tolist()))
        parts: list[tuple[Ints, Any]] = [
            (rows, window.array(key, kind) if kind else window.objects(key))
            for source, (rows, window) in self._parts.items()
            if key in self._blend.views[source].rows.schema.columns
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
        for row, value in itertools.chain.from_iterable(zip(rows.tolist(), own) for rows, own in parts):
            listed[row] = value
        return listed

    def _blame(self, error: Exception, row: int) -> Exception:
        return blame(error, self._blend.name_of(int(self.sources[row]), int(self.indices[row])))


def warn_of(troubles: Mapping[str, str]) -> None:
    """Warn, once for each cache, that it cannot keep what is being read."""
    for folder in troubles.keys() - _warned_folders:
        _warned_folders.add(folder)
        warnings.warn(
            f"{troubles[folder]} Reading goes on from memory, and may download more. It helps to raise "
            "max_cache_size, to choose a cache_dir with room, or to lower shuffle_blocks.",
            StreamfmtWarning,
            stacklevel=3,
        )


def _labelled(sample: Any, key: str, label: str | int) -> dict[Any, Any]:
    if not isinstance(sample, Mapping):
        raise ColumnError(f"source_key needs samples that are dicts, not {type(sample).__name__}. Use map.")
    if key in sample:
        raise ColumnError(f"it already has the key {key!r}. Give another source_key.")
    return {**sample, key: label}
