"""Copies many runs of bytes out of many buffers at once, mostly in one call of NumPy and without the GIL."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamfmt.format import frames
from streamfmt.format.frames import Data
from streamfmt.order.permutation import Ints
from streamfmt.storage.files import OpenFile, read_parts

Bytes = NDArray[np.uint8]

_LARGEST_SLOT = 512
_ZEROS = np.zeros(_LARGEST_SLOT, np.uint8)


class Buffer(NamedTuple):
    """A map, a bytes object or an open file. Its slices are `bytes`."""

    owner: Any
    #: Where it lies in memory, and how much of it. A file has no bytes there.
    address: int
    size: int

    @classmethod
    def of(cls, owner: Any) -> Buffer:
        """Return the buffer of an object, which must never change its size."""
        if isinstance(owner, OpenFile):
            return cls(owner, 0, 0)
        return cls(owner, np.frombuffer(owner, np.uint8).__array_interface__["data"][0], len(owner))


class Buffers:
    """Some buffers, which stay alive as long as this does.

    Its methods take runs of bytes as three arrays: each run's buffer number, its start and its size.
    """

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        owners, addresses, sizes = zip(*buffers)
        self._owners = np.fromiter(owners, object, len(owners))
        self._addresses, self._sizes = np.array(addresses, np.int64), np.array(sizes, np.int64)

    def slices(self, numbers: Ints, starts: Ints, sizes: Ints) -> Iterable[Data]:
        """Return each run as `bytes` of its own. Those in files are read as they are asked for."""
        owners = self._owners[numbers].tolist()
        if not all(isinstance(owner, OpenFile) for owner in owners):
            return frames.slices(owners, starts, sizes)
        # With no Python between the reads, threads seldom wait for each other's turn at the GIL.
        return read_parts(owners, starts.tolist(), sizes.tolist())

    def rows(self, numbers: Ints, starts: Ints, width: int) -> Bytes:
        """Return [runs, width]: runs of one size."""
        if (starts + width > self._sizes[numbers]).any():
            found = self.slices(numbers, starts, np.full(len(starts), width))
            # A file may have been cut short, which the checksums then show.
            return frames.join([bytes(run).ljust(width) for run in found]).reshape(-1, width)
        return _read(self._addresses[numbers] + starts, width).reshape(-1, width)

    def padded(self, numbers: Ints, starts: Ints, sizes: Ints, gap: int) -> tuple[Bytes, Ints]:
        """Return the runs in one array, with at least `gap` spare bytes before each, and where each starts.

        NumPy copies only items of one size. So each run is copied in equal slots, and the last slot takes
        whatever follows the run, if its buffer has that many more bytes.
        """
        slot = int(np.clip(1 << (int(sizes.mean()) // 4).bit_length(), 32, _LARGEST_SLOT))
        counts = (sizes + gap + slot - 1) // slot
        ends = counts.cumsum() + 1  # an empty slot comes first
        places = (ends - counts) * slot
        near_end = np.flatnonzero(starts + counts * slot > self._sizes[numbers])
        addresses = np.arange(0, ends[-1] * slot, slot)
        addresses[1:] += (self._addresses[numbers] + starts - places).repeat(counts)
        # Slots must not reach past a buffer, so a run near its end is zeros at first, and is copied below.
        addresses[0] = zeros = Buffer.of(_ZEROS).address
        for row in near_end.tolist():
            addresses[ends[row] - counts[row] : ends[row]] = zeros
        copied = _read(addresses, slot)
        for place, data in zip(
            places[near_end].tolist(), self.slices(numbers[near_end], starts[near_end], sizes[near_end])
        ):
            copied.data[place : place + len(data)] = data
        return copied, places


def _read(addresses: Ints, size: int) -> Bytes:
    """Return the `size` bytes at each address, joined. All of them must lie in buffers that are alive."""
    copied: Bytes = _memory(size)[addresses - 1].view(np.uint8)
    return copied


class _Memory:
    """Describes the whole address space to NumPy, for `_memory`."""

    def __init__(self, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (1, True),  # NumPy takes the address 0 for none
            "typestr": f"|V{size}",
            "shape": ((2**63 - 1) // size,),
            "strides": (1,),
        }


@functools.lru_cache(maxsize=256)
def _memory(size: int) -> NDArray[np.void]:
    """Return all of this process's memory, as items of that size of which one starts at every byte."""
    return np.asarray(_Memory(size))
