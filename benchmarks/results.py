"""Every run's figures, kept in one JSON file, and what they add up to."""

from __future__ import annotations

import dataclasses
import json
import os
import platform
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.job import Figures


@dataclass(frozen=True)
class Standing:
    """A case's medians: of its whole runs if it has any, else of the runs that were cut short."""

    case: Case
    figures: dict[str, float]
    whole_runs: int

    @property
    def rate(self) -> float:
        return self.figures["rate"]


@dataclass
class Results:
    scale: float
    runs: int  # whole runs behind each figure that is compared
    machine: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)  # by Case.dataset
    cases: dict[str, list[Figures]] = field(default_factory=dict)  # by Case.key

    @classmethod
    def load(cls, path: Path) -> Results:
        return cls(**json.loads(path.read_text()))

    def save(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n")
        partial.replace(path)

    def add(self, case: Case, figures: Figures) -> None:
        rounded = {name: float(f"{x:.5g}") if isinstance(x, float) else x for name, x in figures.items()}
        self.cases.setdefault(case.key, []).append(rounded)

    def failed(self, case: Case) -> bool:
        return any("error" in run for run in self.cases.get(case.key, []))

    def standing(self, case: Case) -> Standing | None:
        """Return the case's medians, or None if it was not run or a run of it failed."""
        runs = self.cases.get(case.key)
        if not runs or self.failed(case):
            return None
        whole = [run for run in runs if run["whole"]]
        runs = whole or runs
        medians = {name: statistics.median(run[name] for run in runs) for name in runs[0] if name != "whole"}
        return Standing(case, medians, len(whole))

    def best(self, cases: Iterable[Case]) -> Standing | None:
        """Return the standing of the fastest of the cases."""
        return max(filter(None, map(self.standing, cases)), key=lambda one: one.rate, default=None)


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    cores = len(os.sched_getaffinity(0))
    return f"{next(names, platform.machine())}, {cores} cores, {memory:.0f} GiB of memory, Linux"
