"""One source of samples: some rows, a selection of them, and the functions that each sample goes through."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from streamfmt.datasets.rows import Decode, Rows, StoredRows
from streamfmt.datasets.selections import Selection
from streamfmt.order.lanes import Layout
from streamfmt.order.permutation import Ints
from streamfmt.reading.reader import Reader
from streamfmt.reading.source import Outlook, Pending

Transform = Callable[[Any], Any]


@dataclass(frozen=True, eq=False)
class View:
    """What a StreamingDataset is, without torch. It never changes."""

    rows: Rows
    selection: Selection
    fingerprint: str
    transform: Transform | None = None
    maps: tuple[Transform, ...] = ()

    @classmethod
    def of(cls, reader: Reader, columns: Any = None) -> View:
        """Return all the samples of a stored dataset."""
        selection = Selection(Layout(reader.contents.blocks["rows"].view("<i4")))
        return cls(StoredRows(reader, columns), selection, f"{reader.root.fingerprint:032x}")

    def __len__(self) -> int:
        return self.selection.layout.length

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

    def locate(self, indices: Ints, outlook: Outlook | None) -> Pending[Decode]:
        """Begin to find these samples."""
        return self.rows.locate(self.selection.take(indices), outlook)

    def name_of(self, index: int) -> str:
        """Return a sample's name in messages."""
        url, stored = self.rows.reader.store.url, int(self.selection.take(np.array([index]))[0])
        name = f"{self.rows.noun} {stored} of {url}"
        return name if stored == index else f"{name} (index {index} of its view)"
