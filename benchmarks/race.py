"""Finds the fastest of many settings without running the slow ones in full.

The setting with the most promise runs next, until the one with the most promise has all its whole runs.
A trial gets the benefit of the doubt, so only a clear loser goes without a whole run.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from benchmarks.cases import OURS, Case, easier
from benchmarks.job import Figures
from benchmarks.results import Results

TRIAL_SECONDS = 1.0
DOUBT_AFTER_TRIAL = 1.25


def _promise(case: Case, results: Results) -> float:
    if results.failed(case):
        return 0
    if (standing := results.standing(case)) is None:
        bound = easier(case)
        return _promise(bound, results) if bound and results.standing(bound) else math.inf
    return standing.rate * (1 if standing.whole_runs else DOUBT_AFTER_TRIAL)


def race(
    cases: list[Case], results: Results, run: Callable[[Case, float | None], Figures], runs: int | None = None
) -> None:
    """Add runs to `results` until the fastest case has `runs`, or all. `run` takes a case and a time cap."""
    while alive := [case for case in cases if not results.failed(case)]:
        case = max(alive, key=lambda one: _promise(one, results))
        standing = results.standing(case)
        if standing and standing.whole_runs >= (runs or results.runs):
            return
        trial = standing is None and case.library != OURS and len(alive) > 1
        results.add(case, run(case, TRIAL_SECONDS if trial else None))
