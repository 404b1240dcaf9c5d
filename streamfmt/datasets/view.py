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
    """What a StreamingDataset is, without torch. It never changes."""

    table: Table
    selection: Selection
    fingerprint: str
    transform: Transform | None = None
    maps: tuple[Transform, ...] = ()
    #: A subclass's own `__getitem__`, which makes the sample of each of the table's rows.
    getitem: Callable[[int], Any] | None = None
    #: If False, an image file stays an `Image`.
    open_images: bool = True
    #: They come before the functions. One whose column the table lacks has no effect.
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
            key: None if own.shape is None else ValueType("array", own.dtype.str, own.shape)
            for key, own in self.decoding.items()
        }
        return Schema(self.table.schema.form, {**self.table.schema.columns, **decoded})

    @property
    def final_schema(self) -> Schema | None:
        """The form and keys of the samples after the functions, if the index can tell."""
        return self.schema if self.getitem is None and by_column(self.functions) else None

    @cached_property
    def decoding(self) -> dict[Key, Decoder]:
        """The decoders of the table's columns."""
        return {key: self.decoders[key] for key in self.table.schema.columns if key in self.decoders}

    @cached_property
    def prefetched(self) -> Table | None:
        """The table without the large values that their decoders read as files, or None if that is all."""
        table = self.table
        files = [
            key for key, own in self.decoding.items() if own.takes_file and holds_large_values(table, key)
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
        """Return a view of other samples. `how` tells it from every other view of this one."""
        fingerprint = xxhash.xxh3_128_hexdigest(
            json.dumps([self.fingerprint, *how], separators=(",", ":")).encode()
        )
        return replace(self, selection=selection, fingerprint=fingerprint)

    def sliced(self, chosen: range) -> View:
        """Return a view of the samples in a range."""
        if len(chosen) < 2:  # one spelling, whatever the step
            chosen = range(chosen[0], chosen[0] + 1) if chosen else range(0)
        return self.narrowed(self.selection.slice(chosen), "slice", chosen.start, len(chosen), chosen.step)

    def picked(self, indices: Ints) -> View:
        """Return a view of the listed samples."""
        listed = xxhash.xxh3_128_hexdigest(indices.astype("<i8").tobytes())
        return self.narrowed(self.selection.pick(indices), "select", listed)

    def name_of(self, index: int) -> str:
        """Return a sample's name in messages."""
        url, stored = self.table.url, int(self.selection.take(np.array([index]))[0])
        name = f"{self.table.noun} {stored} of {url}"
        return name if stored == index else f"{name} (index {index} of its view)"
