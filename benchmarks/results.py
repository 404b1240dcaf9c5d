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
from typing import Any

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
class Record:
    """The runs of one cell, and what they ran on."""

    machine: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    runs: dict[str, list[Figures]] = field(default_factory=dict)  # by Case.key
    in_turns: bool = True  # whether the libraries took turns, run by run

    def add(self, case: Case, figures: Figures) -> None:
        rounded = {name: float(f"{x:.5g}") if isinstance(x, float) else x for name, x in figures.items()}
        self.runs.setdefault(case.key, []).append(rounded)

    def failed(self, case: Case) -> bool:
        return any("error" in run for run in self.runs.get(case.key, []))

    def standing(self, case: Case) -> Standing | None:
        """Return the case's medians, or None if it was not run or a run of it failed."""
        runs = self.runs.get(case.key)
        if not runs or self.failed(case):
            return None
        whole = [run for run in runs if run["whole"]]
        runs = whole or runs
        medians = {name: statistics.median(run[name] for run in runs) for name in runs[0] if name != "whole"}
        return Standing(case, medians, len(whole))

    def best(self, cases: Iterable[Case]) -> Standing | None:
        """Return the standing of the fastest of the cases."""
        return max(filter(None, map(self.standing, cases)), key=lambda one: one.rate, default=None)

    def updated(self, newer: Record) -> Record:
        """Return `newer`, with the runs of the libraries that it lacks, if those ran on the same machine."""
        if newer.machine != self.machine:
            return newer
        kept = {key: runs for key, runs in self.runs.items() if library_of(key) not in newer.versions}
        return Record(self.machine, self.versions | newer.versions, kept | newer.runs, in_turns=not kept)


def library_of(key: str) -> str:
    return key.partition("/")[0]


@dataclass
class Results:
    scale: float
    sizes: dict[str, int] = field(default_factory=dict)  # by Case.dataset
    cells: dict[str, Record] = field(default_factory=dict)  # by Cell.name

    @classmethod
    def load(cls, path: Path) -> Results:
        saved = json.loads(path.read_text())
        cells = {name: Record(**cell) for name, cell in saved["cells"].items()}
        return cls(saved["scale"], saved["sizes"], cells)

    def save(self, path: Path) -> None:
        save_json(dataclasses.asdict(self), path)

    def record(self, row: str, workload: str) -> Record:
        return self.cells.get(f"{row}/{workload}", Record())

    def update(self, name: str, record: Record) -> None:
        self.cells[name] = self.cells.get(name, Record()).updated(record)


def save_json(content: Any, path: Path) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(content, indent=1) + "\n")
    partial.replace(path)


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    cores = len(os.sched_getaffinity(0))
    return f"{next(names, platform.machine())}, {cores} cores, {memory:.0f} GiB of memory, Linux"
