"""Puts the pieces of a fetch together, in the order of delivery."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from streamfmt.foreign.fetching import Piece
from streamfmt.format.rows import Key
from streamfmt.order.permutation import Ints
from streamfmt.reading import Column


class CopiedRows:
    """Rows that were copied out of their shards. It is a `Fetched`."""

    def __init__(self, pieces: Sequence[Piece], keys: Sequence[Key]) -> None:
        items = np.concatenate([piece.items for piece in pieces])
        order = np.empty_like(items)
        order[items] = np.arange(len(items))
        self.columns = {key: _join([piece.columns[key] for piece in pieces], order) for key in keys}
        self.sizes: Ints = sum((own.lengths for own in self.columns.values()), np.zeros_like(items))

    def gather(self, start: int, stop: int) -> dict[Key, Column]:
        """Return the columns of some of the rows."""
        return {
            key: Column(
                data[start:stop].copy(),
                lengths[start:stop],
                types,
                None if tags is None else tags[start:stop],
            )
            for key, (data, lengths, types, tags) in self.columns.items()
        }


def _join(parts: Sequence[Column], order: Ints) -> Any:
    lengths = np.concatenate([part.lengths for part in parts])[order]
    tag_of = {kind: tag for tag, kind in enumerate(dict.fromkeys(k for part in parts for k in part.types))}
    types, tags = list(tag_of), None
    if len(types) > 1:
        renumbered = []
        for part in parts:
            own = np.array([tag_of[kind] for kind in part.types])
            renumbered.append(own.repeat(len(part.lengths)) if part.tags is None else own[part.tags])
        used, tags = np.unique(np.concatenate(renumbered)[order], return_inverse=True)
        types, tags = [types[tag] for tag in used.tolist()], tags if len(used) > 1 else None
    if all(isinstance(part.data, np.ndarray) for part in parts) and lengths.min() == lengths.max():
        return Column(np.concatenate([part.data for part in parts])[order], lengths, types, tags)
    listed = list(itertools.chain.from_iterable(part.data for part in parts))
    return Column(list(map(listed.__getitem__, order.tolist())), lengths, types, tags)
