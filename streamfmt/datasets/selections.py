"""Which samples a view keeps, block by block. Integers in, integers out."""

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
        """Return where these samples stand among all the samples of the blocks."""
        return indices

    def firsts(self) -> Ints | None:
        """Return the first row kept of each block, if what is kept of each is one run, in stored order."""
        return np.zeros(len(self.layout.sizes), np.int64)

    def slice(self, chosen: range) -> Selection:
        """Return the samples in a range."""
        if chosen.step < 0 or self.layout.arrangement is not None:
            return self.pick(np.arange(chosen.start, chosen.stop, chosen.step))
        starts, step = self.layout.starts, chosen.step
        # [blocks + 1]: how many of the chosen samples lie before each block
        before = np.clip(-((chosen.start - starts) // step), 0, len(chosen))
        return _Portion(self, chosen.start + before[:-1] * step - starts[:-1], np.diff(before), step)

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
        line, key = self._shuffled_blocks(seed), derive("split rows", seed)
        used, parts = np.zeros_like(sizes), []
        for count in counts:
            ends = np.cumsum((sizes - used)[line])
            own = np.zeros_like(sizes)
            own[line] = np.diff(_scale(ends, count), prepend=0)
            parts.append(self._portion(used, own, key))
            used = used + own
        return parts

    def split_blocks(self, counts: Sequence[int], seed: int) -> list[Selection]:
        """Return disjoint parts of whole, random blocks, near to these sizes. There must be enough blocks."""
        sizes = self.layout.sizes
        line = self._shuffled_blocks(seed)
        middles = np.cumsum(sizes[line]) - (sizes[line] + 1) // 2
        begin, parts = 0, []
        for number, target in enumerate(np.cumsum(counts).tolist()):
            # Every part that should have samples gets a block.
            owed = sum(count > 0 for count in counts[number + 1 :])
            end = max(begin + (counts[number] > 0), min(int(middles.searchsorted(target)), len(line) - owed))
            own = np.zeros_like(sizes)
            own[line[begin:end]] = sizes[line[begin:end]]
            parts.append(self._portion(np.zeros_like(sizes), own, None))
            begin = end
        return parts

    def _shuffled_blocks(self, seed: int) -> Ints:
        # Empty blocks take no part, so an append does not change the split of a slice that ends before it.
        blocks = np.flatnonzero(self.layout.sizes)
        return blocks[permute(np.arange(len(blocks)), len(blocks), derive("split blocks", seed))]

    def _portion(self, firsts: Ints, sizes: Ints, key: int | None) -> Selection:
        portion = _Portion(self, firsts, sizes, 1, key)
        if self.layout.arrangement is None:
            return portion
        return self.pick(np.sort(self.layout.arrangement[portion.places(np.arange(portion.layout.length))]))


class _Portion(Selection):
    """Of each of the parent's blocks, `sizes` rows from `firsts` in steps, perhaps after a shuffle."""

    def __init__(
        self, parent: Selection, firsts: Ints, sizes: Ints, step: int, key: int | None = None
    ) -> None:
        super().__init__(Layout(sizes))
        firsts = firsts.astype(np.int64, copy=False)
        if isinstance(parent, _Portion) and key is None:  # so that slices of slices never pile up
            firsts, step = parent._firsts + firsts * parent._step, step * parent._step
            key, parent = parent._key, parent._parent
        self._parent: Selection = parent
        self._firsts: Ints = firsts
        self._step: int = step
        self._key: int | None = key

    def places(self, indices: Ints) -> Ints:
        """Return where these samples stand in the parent's block order."""
        blocks, parent = self.layout.blocks_of(indices), self._parent.layout
        rows = self._firsts[blocks] + (indices - self.layout.starts[blocks]) * self._step
        if self._key is not None:
            rows = permute(rows, parent.sizes[blocks], subkeys(self._key, blocks))
        return parent.starts[blocks] + rows

    def take(self, indices: Ints) -> Ints:
        return self._parent.take(self.places(indices))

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
    near = (ends * (count / total)).astype(np.int64)
    # Both products wrap around alike, and their true difference is small.
    return near + (ends * count - near * total) // total
