"""Which rows of its table a view keeps, block by block. It is arithmetic on indices, and reads no data."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from streamfmt.order.lanes import Layout
from streamfmt.order.permutation import Ints, derive, permute, subkeys


class Selection:
    """All the samples of some blocks. A subclass keeps fewer, in the same blocks."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def take(self, indices: Ints) -> Ints:
        """Return the table's row for each of these indices."""
        return indices

    def firsts(self) -> Ints | None:
        """Return each block's first kept row, or None unless the kept rows of each are consecutive."""
        return np.zeros(len(self.layout.sizes), np.int64)

    def slice(self, chosen: range) -> Selection:
        """Return the samples in a range."""
        if chosen.step < 0 or self.layout.arrangement is not None:
            return self.pick(np.arange(chosen.start, chosen.stop, chosen.step))
        starts, step = self.layout.starts, chosen.step
        # [blocks + 1]: how many of the chosen samples lie before each block
        before = np.clip(-((chosen.start - starts) // step), 0, len(chosen))
        return _Strided(self, chosen.start + before[:-1] * step - starts[:-1], np.diff(before), step)

    def pick(self, indices: Ints) -> Selection:
        """Return the samples of a list, in its order."""
        blocks = self.layout.blocks_of(indices)
        in_order = (blocks[1:] >= blocks[:-1]).all()
        sizes = np.bincount(blocks, minlength=len(self.layout.sizes))
        return _Listed(
            Layout(sizes, None if in_order else np.argsort(blocks, kind="stable")), self.take(indices)
        )

    def split_samples(self, counts: Sequence[int], seed: int) -> list[Selection]:
        """Return disjoint random parts of exactly these sizes. Each block gives each part its share."""
        sizes = self.layout.sizes
        shuffled, key = self._shuffled_blocks(seed), derive("split rows", seed)
        used, parts = np.zeros_like(sizes), []
        for count in counts:
            ends = np.cumsum((sizes - used)[shuffled])
            part_sizes = np.zeros_like(sizes)
            part_sizes[shuffled] = np.diff(_scale(ends, count), prepend=0)
            parts.append(self._part(used, part_sizes, key))
            used = used + part_sizes
        return parts

    def split_blocks(self, counts: Sequence[int], seed: int) -> list[Selection]:
        """Return disjoint parts of whole, random blocks, near to these sizes. There must be enough blocks."""
        sizes = self.layout.sizes
        shuffled = self._shuffled_blocks(seed)
        middles = np.cumsum(sizes[shuffled]) - (sizes[shuffled] + 1) // 2
        begin, parts = 0, []
        for number, target in enumerate(np.cumsum(counts).tolist()):
            # Every part that should have samples gets a block.
            reserved = sum(1 for count in counts[number + 1 :] if count > 0)
            earliest_end = begin + 1 if counts[number] > 0 else begin
            end = max(earliest_end, min(int(middles.searchsorted(target)), len(shuffled) - reserved))
            part_sizes = np.zeros_like(sizes)
            part_sizes[shuffled[begin:end]] = sizes[shuffled[begin:end]]
            parts.append(self._part(np.zeros_like(sizes), part_sizes, None))
            begin = end
        return parts

    def _shuffled_blocks(self, seed: int) -> Ints:
        # Empty blocks take no part, so an append does not change the split of a slice that ends before it.
        blocks = np.flatnonzero(self.layout.sizes)
        return blocks[permute(np.arange(len(blocks)), len(blocks), derive("split blocks", seed))]

    def _part(self, firsts: Ints, sizes: Ints, key: int | None) -> Selection:
        part = _Strided(self, firsts, sizes, 1, key)
        if self.layout.arrangement is None:
            return part
        return self.pick(np.sort(self.layout.arrangement[part.parent_indices(np.arange(part.layout.length))]))


class _Strided(Selection):
    """Evenly spaced rows of each of the parent's blocks.

    Block b gives `sizes[b]` rows, from `firsts[b]` on and `step` apart. With a `key`, the rows of each block
    are shuffled first.
    """

    def __init__(
        self, parent: Selection, firsts: Ints, sizes: Ints, step: int, key: int | None = None
    ) -> None:
        super().__init__(Layout(sizes))
        firsts = firsts.astype(np.int64, copy=False)
        if isinstance(parent, _Strided) and key is None:  # so that slices of slices never pile up
            firsts, step = parent._firsts + firsts * parent._step, step * parent._step
            key, parent = parent._key, parent._parent
        self._parent: Selection = parent
        self._firsts: Ints = firsts
        self._step: int = step
        self._key: int | None = key

    def parent_indices(self, indices: Ints) -> Ints:
        """Return these samples' indices in the parent, counted block after block."""
        blocks, parent = self.layout.blocks_of(indices), self._parent.layout
        rows = self._firsts[blocks] + (indices - self.layout.starts[blocks]) * self._step
        if self._key is not None:
            rows = permute(rows, parent.sizes[blocks], subkeys(self._key, blocks))
        return parent.starts[blocks] + rows

    def take(self, indices: Ints) -> Ints:
        return self._parent.take(self.parent_indices(indices))

    def firsts(self) -> Ints | None:
        inherited = self._parent.firsts() if self._step == 1 and self._key is None else None
        return None if inherited is None else inherited + self._firsts


class _Listed(Selection):
    """Samples that are named one by one."""

    def __init__(self, layout: Layout, indices: Ints) -> None:
        super().__init__(layout)
        self._indices = indices

    def take(self, indices: Ints) -> Ints:
        return self._indices[indices]

    def firsts(self) -> Ints | None:
        return None


def _scale(ends: Ints, count: int) -> Ints:
    """Return floor(ends * count / ends[-1]) exactly, though the product may not fit 64 bits."""
    total = int(ends[-1]) if len(ends) else 0
    if not total:
        return ends
    estimate = (ends * (count / total)).astype(np.int64)
    # Both products wrap around alike, and their true difference is small.
    return estimate + (ends * count - estimate * total) // total
