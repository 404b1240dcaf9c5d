"""Maps each epoch's positions to the slots of an interleaving, with `run_length` positions in a slot."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from streamfmt.order.interleave import Interleaving, Share
from streamfmt.order.permutation import STRIDE, Ints
from streamfmt.order.weights import Schedule, Weights


class Runs:
    """Which source, and which of its draws, is at each position of epochs of `length` samples.

    Every epoch starts a new run, so its last run may be short.
    """

    def __init__(self, schedule: Schedule, run_length: int, length: int) -> None:
        self._run_length = run_length
        self._slots = -(-length // run_length)  # in an epoch
        self._shortfall = self._slots * run_length - length
        # Weights change at the next run. Where several keys fall in one run, the last counts.
        phases = {
            start // length * self._slots - (-(start % length) // run_length): weights
            for start, weights in schedule
        }
        self._interleaving = Interleaving(list(phases.items()))
        self._sources = len(schedule[0][1])
        self._last_runs = (0, np.zeros(self._sources, np.int64))

    def weights_at(self, epoch: int, position: int) -> Weights:
        """Return the weights that hold at a position."""
        return self._interleaving.weights_at(epoch * self._slots + position // self._run_length)

    def shares(self, epoch: int, positions: Ints) -> Iterator[Share]:
        """Yield the sources of some positions."""
        if self._run_length == 1:
            yield from self._interleaving.shares(positions + epoch * self._slots)
            return
        slots, offsets = np.divmod(positions, self._run_length)
        surplus = self._surplus(epoch)
        for source, rows, runs in self._interleaving.shares(slots + epoch * self._slots):
            yield Share(source, rows, runs * self._run_length + offsets[rows] + surplus[source])

    def counts(self, epoch: int, positions: Ints) -> Ints:
        """Return each source's draws before each position: shape (sources, positions)."""
        slots, offsets = np.divmod(positions, self._run_length)
        slots += epoch * self._slots
        runs = self._interleaving.counts(slots)
        counts = runs * self._run_length + self._surplus(epoch)[:, None]
        if offsets.any():
            counts += (self._interleaving.counts(slots + 1) - runs) * offsets
        return counts

    def _surplus(self, epoch: int) -> Ints:
        """Return each source's draws in earlier epochs, minus the draws that it would have had in full runs.

        It is 0 or negative, since an epoch's last run may be short.
        """
        known, last_runs = self._last_runs  # how many of the first `known` epochs each source ended
        if self._shortfall and known != epoch:
            last_runs = last_runs.copy()
            low, high = sorted((known, epoch))
            for start in range(low, high, STRIDE):
                ends = (np.arange(start, min(start + STRIDE, high)) + 1) * self._slots - 1
                for share in self._interleaving.shares(ends):
                    last_runs[share.source] += len(share.rows) if epoch > known else -len(share.rows)
            self._last_runs = (epoch, last_runs)
        return -self._shortfall * last_runs


class RunsThenTails(Runs):
    """Epochs of every sample once: all full runs, interleaved, and then what is left of each source.

    A short run in mid-epoch would put every later run out of line with the steps.
    """

    def __init__(self, lengths: Sequence[int], run_length: int) -> None:
        self._lengths = np.array(lengths, np.int64)
        self._tails = self._lengths % run_length
        self._body = sum(lengths) - int(self._tails.sum())
        self._tail_starts = self._body + np.cumsum(self._tails) - self._tails
        runs = tuple(length // run_length for length in lengths)
        super().__init__([(0, runs)], run_length, max(self._body, run_length))

    def weights_at(self, epoch: int, position: int) -> Weights:
        return tuple(self._lengths.tolist())

    def shares(self, epoch: int, positions: Ints) -> Iterator[Share]:
        body, tail = np.flatnonzero(positions < self._body), np.flatnonzero(positions >= self._body)
        for source, rows, draws in super().shares(epoch, positions[body]):
            yield Share(source, body[rows], draws)
        sources = np.searchsorted(self._tail_starts, positions[tail], "right") - 1
        for source in np.unique(sources).tolist():
            rows = tail[sources == source]
            first = (epoch + 1) * self._lengths[source] - self._tails[source]
            yield Share(source, rows, first + positions[rows] - self._tail_starts[source])

    def counts(self, epoch: int, positions: Ints) -> Ints:
        tails: Ints = np.clip(positions - self._tail_starts[:, None], 0, self._tails[:, None])
        if not self._body:
            return self._surplus(epoch)[:, None] + tails
        return super().counts(epoch, np.minimum(positions, self._body)) + tails

    def _surplus(self, epoch: int) -> Ints:
        return self._tails * epoch
