"""What a reader hands to the training process: some batches, and what it counted while making them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from streamfmt.datasets.blend import Window
from streamfmt.format.rows import Key
from streamfmt.reading import Schema


class Columns(NamedTuple):
    """Several steps' rows, column by column. Workers send this, since a few large arrays travel fastest."""

    form: str
    columns: dict[Key, NDArray[Any] | list[Any]]
    dtypes: dict[Key, str]  # where torch's differs from the array's
    sizes: list[int]

    @classmethod
    def of(cls, rows: Window, schema: Schema, sizes: list[int], *, plain: bool) -> Columns:
        """Return the rows in the form that the schema gives. `plain` is as for `values.decode`."""
        if schema.form == "mixed":
            samples = [rows.transform(row, rows.decoded(row, plain=plain)) for row in range(len(rows))]
            return cls("value", {None: samples}, {}, sizes)
        columns = {key: rows.column(key, kind, plain=plain) for key, kind in schema.columns.items()}
        dtypes = {key: k.name for key, k in schema.columns.items() if k and k.kind == "tensor"}
        return cls(schema.form, columns, dtypes, sizes)

    def batches(self) -> list[Any]:
        """Return one batch for each step."""
        steps = list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(self.sizes)])))
        split = []
        for key, column in self.columns.items():
            parts: list[Any] = [column[step] for step in steps]
            if isinstance(column, np.ndarray):
                # Sliced as arrays, so that each tensor's storage is its batch alone.
                parts = list(map(torch.from_numpy, parts))
            if key in self.dtypes:
                parts = [part.view(getattr(torch, self.dtypes[key])) for part in parts]
            split.append(parts)
        if self.form == "value":
            return split[0]
        by_step = zip(*split) if split else [()] * len(steps)
        return [dict(zip(self.columns, parts)) if self.form == "dict" else list(parts) for parts in by_step]


@dataclass
class Parcel:
    """The next batches of one reader."""

    batches: Columns | list[Any]
    #: The samples that were skipped. A parcel with any has one batch.
    skipped: list[str] = field(default_factory=list)
    counts: defaultdict[str, float] = field(default_factory=lambda: defaultdict(int))
    troubles: dict[str, str] = field(default_factory=dict)

    def unpack(self, pin: bool) -> list[Any]:
        """Return the batches as the trainer gets them."""
        self.batches = self.batches.batches() if isinstance(self.batches, Columns) else self.batches
        if pin:
            from torch.utils.data._utils.pin_memory import pin_memory

            self.batches = [pin_memory(batch) for batch in self.batches]
        return self.batches
