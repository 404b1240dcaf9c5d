"""One source of samples: a table, a selection of its rows, and the functions that they go through."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

from streamfmt.datasets.column_map import Transform as Transform
from streamfmt.datasets.column_map import by_column
from streamfmt.datasets.selections import Selection
from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType
from streamfmt.lazy import cached_property
from streamfmt.media.decoder import Decoder
from streamfmt.order.lanes import Layout
from streamfmt.order.permutation import Ints
from streamfmt.reading import Schema, Table, holds_large_values


@dataclass(frozen=True, eq=False)
class View:
    """The immutable contents of a StreamingDataset. Unlike that class, it does not need torch."""

    table: Table
    selection: Selection
    fingerprint: str
    transform: Transform | None = None
    maps: tuple[Transform, ...] = ()
    #: A subclass's own `__getitem__`, which makes the sample of each of the table's rows.
    getitem: Callable[[int], Any] | None = None
    #: If False, an image file stays an `Image`.
    open_images: bool = True
    #: The decoders run before `transform` and `maps`. One for a column that the table lacks is ignored.
    decoders: Mapping[Key, Decoder] = field(default_factory=dict)

    @classmethod
    def of(cls, table: Table) -> View:
        """Return all the rows of a table."""
        return cls(table, Selection(Layout(table.block_rows)), table.fingerprint)

    def __len__(self) -> int:
        return self.selection.layout.length

    @cached_property
    def schema(self) -> Schema:
        """The form of the samples, after the decoders and before the functions."""
        if self.getitem is not None:
            return Schema("any", {})
        decoded = {
            key: None if decoder.shape is None else ValueType("array", decoder.dtype.str, decoder.shape)
            for key, decoder in self.decoding.items()
        }
        return Schema(self.table.schema.form, {**self.table.schema.columns, **decoded})

    @property
    def final_schema(self) -> Schema | None:
        """The form and keys of the samples after the functions, or None if only the samples can show them."""
        return self.schema if self.getitem is None and by_column(self.functions) else None

    @cached_property
    def decoding(self) -> dict[Key, Decoder]:
        """The decoders of the table's columns."""
        return {key: self.decoders[key] for key in self.table.schema.columns if key in self.decoders}

    @cached_property
    def prefetched(self) -> Table | None:
        """The table of the columns that are read ahead, or None if there are none.

        Columns of large values are left out if their decoders read them as files.
        """
        table = self.table
        files = [
            key
            for key, decoder in self.decoding.items()
            if decoder.takes_file and holds_large_values(table, key)
        ]
        if not files:
            return table
        others = [key for key in table.schema.columns if key not in files]
        return table.with_columns(others) if others else None

    @property
    def functions(self) -> tuple[Transform, ...]:
        """What each sample goes through, in order."""
        return self.maps if self.transform is None else (self.transform, *self.maps)

    def narrowed(self, selection: Selection, *how: int | str | bool | list[int]) -> View:
        """Return a view of other samples. `how` describes the choice, and goes into its fingerprint."""
        fingerprint = xxhash.xxh3_128_hexdigest(
            json.dumps([self.fingerprint, *how], separators=(",", ":")).encode()
        )
        return replace(self, selection=selection, fingerprint=fingerprint)

    def sliced(self, chosen: range) -> View:
        """Return a view of the samples in a range."""
        if len(chosen) < 2:  # the step makes no difference, so keep it out of the fingerprint
            chosen = range(chosen[0], chosen[0] + 1) if chosen else range(0)
        return self.narrowed(self.selection.slice(chosen), "slice", chosen.start, len(chosen), chosen.step)

    def picked(self, indices: Ints) -> View:
        """Return a view of the listed samples."""
        digest = xxhash.xxh3_128_hexdigest(indices.astype("<i8").tobytes())
        return self.narrowed(self.selection.pick(indices), "select", digest)

    def name_of(self, index: int) -> str:
        """Return a sample's name in messages."""
        url, stored = self.table.url, int(self.selection.take(np.array([index]))[0])
        name = f"{self.table.noun} {stored} of {url}"
        return name if stored == index else f"{name} (index {index} of its view)"
