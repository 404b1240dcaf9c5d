"""Batches that are built column by column, where the index tells their form."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from streamfmt.datasets.pipeline.collation import collate_column, odd_one
from streamfmt.datasets.pipeline.window import Window
from streamfmt.errors import InputError, OptionError
from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType
from streamfmt.format.values import NotPlainError
from streamfmt.reading import Schema


class Filled(NamedTuple):
    """A sample of a batch, and the row that it came from, which is another if it replaces a skipped one."""

    sample: Any
    window: Window
    row: int

    @classmethod
    def of(cls, window: Window, row: int, sample: Any, schema: Schema | None) -> Filled:
        """Return a row's sample, if it has a value for each tensor of a batch with this `schema`."""
        for name, key, kind in _named(schema) if schema and schema.form != "mixed" else ():
            if kind and name not in window.mixture.mapped and _value(sample, name) is None:
                raise InputError(
                    f"{window.name_of(row)}: column {key!r} has no value for the batch's tensor. Filter such "
                    'samples out, or give a collate_fn or on_error="skip".'
                )
        return cls(sample, window, row)


class BatchColumns(NamedTuple):
    """Several steps' rows, column by column. Workers send this, since a few large arrays travel fastest."""

    form: str
    columns: dict[Key, Any]  # arrays or lists, or tensors that were collated
    dtypes: dict[Key, str]  # where torch's differs from the array's
    sizes: list[int]

    @classmethod
    def of(cls, rows: Window, schema: Schema, sizes: list[int], *, plain: bool) -> BatchColumns:
        """Return the rows in the form that the schema gives. `plain` is as for `values.decode`.

        Rows that go through a column's function must be a single step. An error names its sample.
        """
        if rows.mixture.mapped or not rows.complete:
            if plain:
                raise NotPlainError
            filled = [Filled.of(rows, row, rows.sample(row), schema) for row in range(len(rows))]
            return cls.of_samples(rows, schema, filled)
        if schema.form == "mixed":
            samples = [rows.transform(row, rows.decoded(row, plain=plain)) for row in range(len(rows))]
            return cls("value", {None: samples}, {}, sizes)
        columns = {key: rows.column(key, kind, plain=plain) for key, kind in schema.columns.items()}
        return cls(schema.form, columns, _dtypes(schema.columns), sizes)

    @classmethod
    def of_samples(cls, rows: Window, schema: Schema, filled: Sequence[Filled]) -> BatchColumns:
        """Return one step in the same form, from samples that were made one at a time."""
        if schema.form == "mixed":
            return cls("value", {None: [entry.sample for entry in filled]}, {}, [len(rows)])
        columns: dict[Key, Any] = {}
        kinds: dict[Key, ValueType | None] = {}
        for name, key, kind in _named(schema):
            columns[key] = [_value(entry.sample, name) for entry in filled]
            if name in rows.mixture.mapped:
                columns[key] = _collated(filled, name, columns[key])
            elif kind and not any(_is_unlike(value, kind) for value in columns[key]):
                columns[key], kinds[key] = rows.column(key, kind), kind
                for row, entry in enumerate(filled):
                    if entry.window is not rows:
                        columns[key][row] = entry.window.column(key, kind)[entry.row]
        return cls(schema.form, columns, _dtypes(kinds), [len(rows)])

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


def _is_unlike(value: Any, kind: ValueType) -> bool:
    """Tell whether an array lacks its column's shape or dtype, which another format's index may hide."""
    return type(value) is np.ndarray and (value.shape, value.dtype) != (kind.shape, kind.dtype)


def _named(schema: Schema) -> list[tuple[Key, Key, ValueType | None]]:
    """Return each column's name in a sample, which in a tuple is its place, with its key and its kind."""
    names: Sequence[Key] = range(len(schema.columns)) if schema.form == "tuple" else schema.keys
    return [(name, key, kind) for name, (key, kind) in zip(names, schema.columns.items())]


def _value(sample: Any, name: Any) -> Any:
    if name is None:
        return sample
    if isinstance(sample, Mapping):
        return sample.get(name)
    return sample[name] if name < len(sample) else None


def _dtypes(kinds: Mapping[Key, ValueType | None]) -> dict[Key, str]:
    return {key: kind.name for key, kind in kinds.items() if kind and kind.kind == "tensor"}


def _collated(filled: Sequence[Filled], name: Key, values: list[Any]) -> Any:
    """Return a column that a function has made, as `collate` would. An error names the odd sample.

    But sequences of unequal lengths, or values with None among them, are a list, as they are when stored.
    """
    try:
        return collate_column(values)
    except OptionError:
        sequences = all(getattr(value, "ndim", 0) == 1 for value in values)
        if sequences or any(value is None for value in values):
            return values
        place, how = odd_one(values, f"[{name!r}]") or (0, f"sample[{name!r}] is of several types")
        raise OptionError(
            f"{filled[place].window.name_of(filled[place].row)}: {how}. Have the column's function make them "
            "alike, or give a collate_fn that pads them."
        ) from None
