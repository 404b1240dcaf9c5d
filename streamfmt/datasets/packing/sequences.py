"""What a packed sequence holds: its columns, their padding, and the numbers that tell its documents apart."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt.datasets.columnar import columns
from streamfmt.datasets.packing.spans import Dtype, FetchedSpans
from streamfmt.datasets.view import View
from streamfmt.format.rows import Key
from streamfmt.format.types import ValueType
from streamfmt.order.permutation import Ints
from streamfmt.reading import Column, ranges

POSITIONS, MASK, SEGMENTS, LABELS = "position_ids", "attention_mask", "segment_ids", "labels"


class Packing(NamedTuple):
    """The checked options of a packed view."""

    #: The stored column of each packed one. The first holds the tokens.
    keys: Mapping[str, Key]
    #: Of every column of a sequence.
    dtypes: Mapping[str, Dtype]
    #: Of each packed column.
    pad_values: Mapping[str, float]
    seq_len: int
    drop_last: bool
    #: The rule for long documents if they are kept whole, and None if they are joined and cut.
    overflow: str | None
    boundary_token: int | None

    def fingerprint_items(self, documents: View) -> list[Any]:
        """Return what tells this packing of some documents from every other view of them."""
        name, key = next(iter(self.keys.items()))
        rule = [self.drop_last] if self.overflow is None else ["whole", self.overflow]
        return ["pack", name, self.seq_len, *rule, *columns.order_marks(documents, key)]


class FetchedSequences:
    """The fetched tokens of some sequences. Gathering pads them, and adds the columns that are not stored."""

    def __init__(
        self,
        packing: Packing,
        names: Sequence[Key],
        fetched: Sequence[FetchedSpans],
        real: Ints,
        counts: Ints,
        lengths: NDArray[Any],
    ) -> None:
        """A sequence has `real` tokens before its padding, from `counts` documents that give it `lengths`."""
        self._packing, self._names, self._fetched = packing, names, fetched
        self._real, self._lengths = real, lengths
        self._first_documents = np.concatenate([[0], counts.cumsum()])
        width = packing.seq_len * sum(dtype.itemsize for dtype in packing.dtypes.values())
        self.sizes = np.maximum(sum(part.sizes for part in fetched), width)

    def gather(self, start: int, stop: int) -> dict[Key, Column]:
        packing, real = self._packing, self._real[start:stop]
        dtypes, seq_len = packing.dtypes, packing.seq_len
        arrays: dict[Key, NDArray[Any]] = {}
        for fetched in self._fetched:
            arrays.update(fetched.gather(start, stop, dtypes).items())
        lengths = self._lengths[self._first_documents[start] : self._first_documents[stop]].astype(np.int64)
        # Here tokens are counted through all the sequences, without the padding.
        heads, ends = lengths.cumsum() - lengths, real.cumsum()
        if packing.boundary_token is not None:
            tokens = arrays[next(iter(packing.keys))]
            heads = np.union1d(heads, np.flatnonzero(tokens == packing.boundary_token) + 1)
        heads = heads[heads < ends[-1]]
        owners = ends.searchsorted(heads, "right")
        offsets = heads - (ends - real)[owners]
        # And from here on with it. Padding begins as a part of the document before it.
        lengths = np.diff(owners * seq_len + offsets, append=len(real) * seq_len)
        padding = ranges(np.arange(len(real)) * seq_len + real, seq_len - real)
        for name, pad_value in packing.pad_values.items():
            arrays[name] = _padded(arrays[name], dtypes[name], real, seq_len)
            if len(padding):
                arrays[name][padding] = pad_value
        positions = offsets.astype(dtypes[POSITIONS]).repeat(lengths).reshape(-1, seq_len)
        np.subtract(np.arange(seq_len, dtype=positions.dtype), positions, out=positions)
        made = {POSITIONS: positions.reshape(-1)}
        if packing.overflow is not None:
            numbers = np.arange(1, len(owners) + 1) - owners.searchsorted(owners)
            made[SEGMENTS] = numbers.astype(dtypes[SEGMENTS]).repeat(lengths)
        if MASK in dtypes:
            made[MASK] = np.ones(positions.size, dtypes[MASK])
        for name, array in made.items():
            array[padding] = 0
            arrays[name] = array
        return {name: _column(arrays[name].reshape(-1, seq_len)) for name in self._names}


def _padded(data: NDArray[Any], dtype: Dtype, real: Ints, seq_len: int) -> NDArray[Any]:
    """Return the elements as `dtype`, with room left after the `real` ones of each sequence."""
    if len(data) == len(real) * seq_len:
        return data.astype(dtype, copy=False)
    padded = np.empty(len(real) * seq_len, dtype)
    # One copy takes all the sequences up to the next that is padded.
    lasts = np.flatnonzero(real < seq_len)
    cuts = itertools.pairwise([0, *real.cumsum()[lasts].tolist(), len(data)])
    for place, (start, stop) in zip([0, *((lasts + 1) * seq_len).tolist()], cuts):
        padded[place : place + stop - start] = data[start:stop]
    return padded


def _column(array: NDArray[Any]) -> Column:
    rows = array.view(np.uint8)
    return Column(
        rows, np.full(len(rows), rows.shape[1]), [ValueType("array", array.dtype.str, array.shape[1:])]
    )
