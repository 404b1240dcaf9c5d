"""The description of one run, as it is handed to a library."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from benchmarks.workloads import BATCH_SIZES

Figures = dict[str, Any]  # what a run measured, or its "error"


@dataclass(frozen=True)
class Job:
    action: str  # a function of benchmarks.measure
    workload: str
    layout: str
    url: str
    raw: str
    scratch: str  # an empty folder, for the cache
    length: int  # samples in an epoch
    timeout: float  # seconds after which the run has failed
    workers: int = 0
    times: int = 1
    threads: int = 0
    prefetch: int = 0
    cap: float | None = None  # seconds after which the run is cut short
    endpoint: str | None = None
    cache_limit: int | None = None

    @property
    def batch_size(self) -> int:
        return BATCH_SIZES[self.workload]
