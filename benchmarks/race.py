"""Finds the fastest of many settings without running the slow ones in full.

The setting with the most promise runs next, until the one with the most promise has all its whole runs.
A trial gets the benefit of the doubt, so only a clear loser goes without a whole run.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from benchmarks.cases import PEERS, Case, easier
from benchmarks.job import Figures
from benchmarks.results import Record

TRIAL_SECONDS = 0.75
DOUBT_AFTER_TRIAL = 1.25
#: An earlier benchmark may have run under another load.
DOUBT_OF_MEMORY = 1.5

#: Takes a case, and the seconds after which to cut it short.
Run = Callable[[Case, float | None], Figures]


def shortlist(cases: Sequence[Case], remembered: Mapping[str, float]) -> list[Case]:
    """Return the peers' settings that are new or were near the fastest, and each peer's own best.

    `remembered` has the rates of earlier benchmarks by `Case.key`, and 0 for a failure.
    """
    known = sorted((case for case in cases if case.key in remembered), key=lambda case: remembered[case.key])
    if not known or not remembered[known[-1].key]:
        return list(cases)
    near = remembered[known[-1].key] / DOUBT_OF_MEMORY
    # A far slower peer is shown without a delay or a small cache only.
    bests = {} if any(map(easier, cases)) else {case.library: case for case in known}
    return [case for case in cases if remembered.get(case.key, math.inf) >= near or case in bests.values()]


def _promise(case: Case, record: Record, remembered: Mapping[str, float]) -> float:
    if standing := record.standing(case):
        return standing.rate * (1 if standing.whole_runs else DOUBT_AFTER_TRIAL)
    bound = easier(case)
    if bound and case.library in PEERS and case.key not in remembered:
        return remembered.get(bound.key, math.inf) * DOUBT_OF_MEMORY
    return math.inf


def race(cases: Sequence[Case], record: Record, run: Run, runs: int, remembered: Mapping[str, float]) -> None:
    """Add runs to `record` until the fastest case has `runs` whole ones."""
    while alive := [case for case in cases if not record.failed(case)]:
        case = max(alive, key=lambda one: _promise(one, record, remembered))
        standing = record.standing(case)
        if standing and standing.whole_runs >= runs:
            return
        trial = standing is None and case.library in PEERS and len(alive) > 1
        record.add(case, run(case, TRIAL_SECONDS if trial else None))
