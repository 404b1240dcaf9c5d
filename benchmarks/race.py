"""Finds the fastest of many settings without running the slow ones in full.

The setting with the most promise runs next, until the one with the most promise has all its whole runs.
A trial gets the benefit of the doubt, so only a clear loser goes without a whole run.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.cases import PEERS, Case, easier
from benchmarks.job import Figures
from benchmarks.results import Record

TRIAL_SECONDS = 0.75
DOUBT_AFTER_TRIAL = 1.25

#: Takes a case, and the seconds after which to cut it short.
Run = Callable[[Case, float | None], Figures]


@dataclass(frozen=True)
class Memory:
    """The rates of the peers' settings in earlier benchmarks, by `Case.key`. A failure has 0.

    Those may have run under another load, so a setting is taken to be up to `margin` times as fast now.
    """

    rates: Mapping[str, float]
    margin: float

    def shortlist(self, cases: Sequence[Case]) -> list[Case]:
        """Return the settings that are new or were near the fastest, and each peer's own best."""
        known = sorted(
            (case for case in cases if case.key in self.rates), key=lambda one: self.rates[one.key]
        )
        near = self.rates[known[-1].key] / self.margin if known else 0
        # A far slower peer is shown without a delay or a small cache only.
        bests = {} if any(map(easier, cases)) else {case.library: case for case in known}
        return [
            case for case in cases if self.rates.get(case.key, math.inf) >= near or case in bests.values()
        ]

    def bound(self, case: Case) -> float:
        """Return a rate that a new setting will not pass, from what it reached in an easier row."""
        other = easier(case)
        if other is None or case.key in self.rates:
            return math.inf
        return (self.rates.get(other.key) or math.inf) * self.margin


def _promise(case: Case, record: Record, memory: Memory) -> float:
    if standing := record.standing(case):
        return standing.rate * (1 if standing.whole_runs else DOUBT_AFTER_TRIAL)
    return memory.bound(case)


def race(cases: Sequence[Case], record: Record, run: Run, runs: int, memory: Memory) -> None:
    """Add runs to `record` until the fastest case has `runs` whole ones."""
    while alive := [case for case in cases if not record.failed(case)]:
        case = max(alive, key=lambda one: _promise(one, record, memory))
        standing = record.standing(case)
        if standing and standing.whole_runs >= runs:
            return
        trial = standing is None and case.library in PEERS and len(alive) > 1
        record.add(case, run(case, TRIAL_SECONDS if trial else None))
