"""Decides which inputs share a chunk, from their samples' sizes alone, so that any schedule agrees."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streamfmt.writing.optimize.parts import InputFailure, InputSpan, PackedPart
from streamfmt.writing.settings import Settings

_LARGE_BYTES = 32 << 20

# The share of a bundle that may stay empty so that it ends between two inputs.
_SLACK = 1 / 16
_MAX_CHUNKS = 64

# Tiny samples cost more memory and time than their bytes say.
_MAX_ROWS = 1 << 20


def large_bytes(settings: Settings) -> int:
    """Return the size from which samples are worth a chunk of their own."""
    return max(_LARGE_BYTES, settings.chunk_bytes // 2)


class Slice(NamedTuple):
    """The rows from `start` to `stop` of a payload that has `rows` in all."""

    payload: Any
    rows: int
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class Bundle(InputSpan):
    """Whole inputs, whose rows begin a chunk and fill one or a few."""

    slices: list[Slice]
    size: int


class Bundler:
    """Takes the parts in the order of their inputs, and regroups them."""

    def __init__(self, settings: Settings) -> None:
        #: The first input that has not been seen.
        self.position = 0
        self._chunk_bytes = settings.chunk_bytes
        self._chunk_rows = settings.chunk_size or _MAX_ROWS
        self._exact = settings.chunk_size is not None
        self._large = large_bytes(settings)
        self._start = self._digest = self._rows = self._size = 0
        self._slices: list[Slice] = []
        self._failures: list[InputFailure] = []

    def add(self, part: PackedPart) -> list[Bundle]:
        """Take the next part, and return the bundles that are now full."""
        entries = part.entries
        rows = np.concatenate([[0], entries["rows"].cumsum()])  # [entries + 1]
        sizes = np.concatenate([[0], np.maximum(entries["size"], entries["rows"]).cumsum()])
        self._failures += part.failures
        full = []
        low = 0
        while low < len(entries):
            if self._is_full(int(rows[low + 1] - rows[low]), int(sizes[low + 1] - sizes[low])):
                full.append(self._close(int(entries["position"][low]), int(entries["digest"][low])))
            # Take at once all the inputs that fit into the open chunk, and at least one.
            chunks = max(1, math.ceil(self._fill()))
            high = max(
                low + 1,
                min(
                    _fitting(rows, low, chunks * self._chunk_rows - self._rows),
                    _fitting(sizes, low, chunks * self._chunk_bytes - self._size),
                ),
            )
            self._take(part, part.first + int(rows[low]), part.first + int(rows[high]))
            self._size += int(sizes[high] - sizes[low])
            low = high
        self.position, self._digest = part.stop, part.digest
        return full

    def flush(self) -> list[Bundle]:
        """Return the open bundle, if it has any inputs."""
        return [self._close(self.position, self._digest)] if self.position > self._start else []

    def skip(self, stored: InputSpan) -> list[Bundle]:
        """Pass over inputs that have chunks of their own, and return the bundle that they end."""
        ended = self.flush()
        self.position = self._start = stored.stop
        return ended

    def _fill(self, rows: int = 0, size: int = 0) -> float:
        """Return how many chunks the open bundle fills, with these rows added."""
        return max((self._rows + rows) / self._chunk_rows, (self._size + size) / self._chunk_bytes)

    def _is_full(self, rows: int, size: int) -> bool:
        fill = self._fill()
        if not self._rows or self._fill(rows, size) <= math.ceil(fill):
            return False
        # Whoever gives chunk_size expects just that many samples, so wait for an input that ends a chunk.
        counted = self._exact and fill > self._size / self._chunk_bytes
        slack = 0 if counted else fill * _SLACK
        return math.ceil(fill) - fill <= slack or self._size >= self._large or fill > _MAX_CHUNKS

    def _take(self, part: PackedPart, start: int, stop: int) -> None:
        self._rows += stop - start
        if start > part.first and self._slices:  # the last slice is of this part too
            start = self._slices.pop().start
        self._slices.append(Slice(part.payload, part.payload_rows, start, stop))

    def _close(self, stop: int, digest: int) -> Bundle:
        failures = [failure for failure in self._failures if failure.position < stop]
        bundle = Bundle(self._start, stop, digest, failures, self._slices, self._size)
        self._start, self._rows, self._size = stop, 0, 0
        self._slices, self._failures = [], self._failures[len(failures) :]
        return bundle


def _fitting(totals: Any, low: int, room: int) -> int:
    """Return the end of the longest run of inputs from `low` that fits into `room`."""
    return int(totals.searchsorted(min(totals[-1].item(), totals[low].item() + room), "right")) - 1
