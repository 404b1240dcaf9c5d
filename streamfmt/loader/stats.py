"""What a loader has done so far, summed over its workers."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np

from streamfmt.datasets.mixture import Mixture
from streamfmt.loader.messages import BatchMessage
from streamfmt.loader.planner import Step

_SECONDS = ("wait_seconds", "download_seconds", "decode_seconds", "transform_seconds")
_COUNTS = ("batches", "samples", "skipped", "bytes_downloaded", "cache_hits", "cache_misses", "retries")

_log = logging.getLogger("streamfmt")


class Stats:
    """Running totals."""

    def __init__(self, mixture: Mixture) -> None:
        self._totals: dict[str, float] = {**dict.fromkeys(_SECONDS, 0.0), **dict.fromkeys(_COUNTS, 0)}
        self._labels = list(map(mixture.label, range(len(mixture.views))))
        self._by_source = np.zeros(len(mixture.views), np.int64)

    def count_message(self, message: BatchMessage) -> None:
        """Add what a reader counted, and log what it skipped."""
        for name, count in message.counts.items():
            self._totals[name] += count
        self._totals["skipped"] += len(message.skipped)
        for reason in message.skipped:
            _log.warning("Skipped: %s", reason)

    def count_step(self, step: Step, waited: float) -> None:
        """Add a batch that is being delivered."""
        self._totals["wait_seconds"] += waited
        self._totals["batches"] += 1
        self._totals["samples"] += len(step.sources)
        if len(self._labels) > 1:
            self._by_source += np.bincount(step.sources, minlength=len(self._labels))

    def report(self) -> dict[str, Any]:
        """Return the totals."""
        by_source = self._by_source.tolist() if len(self._labels) > 1 else [self._totals["samples"]]
        return {**self._totals, "samples_per_source": dict(zip(self._labels, by_source))}
