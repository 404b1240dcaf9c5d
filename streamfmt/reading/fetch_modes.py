"""Decides whether a remote block is worth downloading whole, or whether its rows are fetched by range."""

from __future__ import annotations

import math
import time
import weakref

from streamfmt.cache import Cache
from streamfmt.format.contents import Contents
from streamfmt.reading import downloads, plan
from streamfmt.reading.forecast import Forecast, TableState
from streamfmt.reading.plan import BlockRequest

# Rows whose blocks would take longer than this to arrive are fetched by range.
_LATE_SECONDS = 1.0

# In random access, this many reads in a row from one block look like a scan.
_SCAN_READS = 4

# The datasets that this process has read by index. They compete for room in their caches.
_randomly_accessed: weakref.WeakValueDictionary[int, RandomAccess] = weakref.WeakValueDictionary()


class RandomAccess:
    """Watches the reads by index of one dataset, for which no forecast says what is needed next."""

    def __init__(self, contents: Contents, cache: Cache) -> None:
        self._contents, self._cache = contents, cache
        self._streak = (-1, 0)  # the block of the latest reads, and their number

    def fits(self, memory: int) -> bool:
        """Tell whether the cache can hold every dataset that this process reads by index.

        If it cannot, whole blocks would evict each other. Where the cache cannot be written, they must fit in
        `memory` bytes instead.
        """
        _randomly_accessed[id(self)] = self
        datasets = (
            reference() for reference in _randomly_accessed.valuerefs()
        )  # a copy, which no thread can disturb
        sizes = {
            dataset._contents.fingerprint: dataset._contents.stored_bytes
            for dataset in datasets
            if dataset is not None and dataset._cache.folder == self._cache.folder
        }
        limit = self._cache.limit
        return sum(sizes.values()) < (limit if self._cache.is_writable else min(limit, memory))

    def is_scan(self, requests: list[BlockRequest]) -> bool:
        """Count a read, and tell whether the latest ones have kept to one block."""
        block, reads = self._streak
        reads = reads + 1 if block == requests[0].number else 1
        self._streak = requests[-1].number, reads
        return reads >= _SCAN_READS


def is_behind(contents: Contents, state: TableState, forecast: Forecast | None) -> bool:
    """Tell whether the blocks that are being downloaded will be late, although the link is fast enough.

    Only then does it help to fetch their rows by range.
    """
    if forecast is None or forecast.demand == math.inf:
        return False
    sizes = contents.blocks["size"]
    done = int(sizes[[number for number, future in state.downloads.items() if future.done()]].sum())
    pending = int(sizes[list(state.downloads)].sum()) - done
    # This is the highest rate possible: it supposes that all the bytes in flight arrive just now.
    rate = (state.arrived + done + downloads.IN_FLIGHT_BYTES) / (time.monotonic() - state.busy_since + 1e-6)
    return pending > _LATE_SECONDS * rate and forecast.demand < rate


def wants_few_rows(contents: Contents, request: BlockRequest) -> bool:
    """Tell whether a request is for so little of its block that ranges would be much quicker."""
    rows = int(contents.blocks["rows"][request.number])
    return len(request.items) <= min(plan.MANY_RANGES, rows / 4)
