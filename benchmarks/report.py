"""Renders all that was measured as Markdown tables, for the command to print."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from benchmarks import cases
from benchmarks.cases import (
    DECODING,
    DOWNLOAD,
    GROWTH,
    JSON_TEXT,
    LIBRARIES,
    MAIN_WORKLOADS,
    OURS,
    PEERS,
    RELEASE,
    ROWS,
    STORED_WORKLOADS,
    Row,
)
from benchmarks.markdown import ABSENT, megabytes, milliseconds, table, times
from benchmarks.results import Record, Results, Standing, library_of

GROWTH_HEAD = f"### At {GROWTH} times the size"

_TITLES = {
    RELEASE: "the release",
    JSON_TEXT: "JSON text",
    DECODING: "two-core limit",
    DOWNLOAD: "plain download",
}
_COLUMNS = (*MAIN_WORKLOADS, "wide", "chat")


@dataclass(frozen=True)
class Contest:
    """Each library's best setting in one cell of a row."""

    results: Results
    row: Row
    workload: str

    @property
    def record(self) -> Record:
        return self.results.record(self.row.name, self.workload)

    def best(self, *libraries: str) -> Standing | None:
        return self.record.best(c for name in libraries for c in cases.cases(self.row, self.workload, name))

    def ratio(self, *libraries: str) -> float | None:
        """Return streamfmt's rate over that of the fastest of the libraries."""
        ours, other = self.best(OURS), self.best(*libraries)
        return ours.rate / other.rate if ours and other else None


def _filled_table(lines: list[dict[str, str]]) -> str:
    """Return a table of lines with the same keys, without the columns that are empty."""
    names = [name for name in lines[0] if any(line[name] != ABSENT for line in lines)]
    return table(names, ([line[name] for name in names] for line in lines))


def rate(standing: Standing | None) -> str:
    if standing is None:
        return ABSENT
    return f"{'' if standing.whole_runs else '~'}{float(f'{standing.rate:.3g}'):,.0f}"


def _change(before: float | None, after: float | None) -> str:
    return f"{after / before - 1:+.0%}" if before and after else ABSENT


def rival_ratio(contest: Contest) -> str:
    return times(contest.ratio(*contest.row.rivals))


def grid(results: Results, describe: Callable[[Contest], str]) -> str:
    """Return a table with a line for each row that was measured, and a column for each workload."""
    lines = []
    for row in ROWS:
        cells = {workload: describe(Contest(results, row, workload)) for workload in row.workloads}
        if any(cell != ABSENT for cell in cells.values()):
            lines.append([row.title, *(cells.get(name, "") for name in _COLUMNS)])
    return table(["", *_COLUMNS], lines)


def _details(contest: Contest) -> Iterator[tuple[str, str]]:
    row = contest.row
    ours, rival = contest.best(OURS), contest.best(*row.rivals)
    yield "", contest.workload
    for library in (OURS, RELEASE, *row.rivals):
        yield _TITLES.get(library, library), rate(contest.best(library))
    for limit in (DECODING, DOWNLOAD):
        share = contest.ratio(limit)
        yield _TITLES[limit], f"{rate(contest.best(limit))} ({share:.0%})" if share else ABSENT
    if row.rivals == PEERS:
        case = rival.case if rival else None
        yield "fastest peer", f"{case.library}, {case.layout}, {case.concurrency}" if case else ABSENT
    if len(row.workers) > 1:
        yield "streamfmt's workers", str(ours.case.workers) if ours else ABSENT
    if row.reads:
        yield "first batch", milliseconds(ours.figures["first_batch"]) if ours else ABSENT
        yield "the other's first batch", milliseconds(rival.figures["first_batch"]) if rival else ABSENT
    yield "runs", str(min((one.whole_runs for one in (ours, rival) if one), default=ABSENT))


def _rates(results: Results, row: Row) -> str:
    contests = [Contest(results, row, workload) for workload in row.workloads]
    lines = [dict(_details(contest)) for contest in contests if contest.record.runs]
    return _filled_table(lines) if lines else ""


def slow_link(results: Results, libraries: Iterable[str] = (OURS, RELEASE)) -> str:
    lines = []
    for library in libraries:
        if standing := results.record("slow-link", "photos").standing(cases.slow_link_case(library)):
            figures = standing.figures
            waits = [f"{figures[name]:.2f} s" for name in ("first_batch", "longest_wait", "later_waits")]
            downloaded, needed = figures["downloaded"], figures["needed"]
            amounts = [megabytes(needed), f"{megabytes(downloaded)} ({downloaded / needed:.2f}×)"]
            lines.append(
                [_TITLES.get(library, library), *waits, *amounts, str(standing.whole_runs or "cut short")]
            )
    header = ["", "first batch", "longest later wait", "all later waits", "needed", "downloaded", "runs"]
    return table(header, lines)


def sizes(results: Results) -> str:
    lines = []
    for workload in STORED_WORKLOADS:
        stored = {case.library: results.sizes.get(case.dataset) for case in cases.size_cases(workload)}
        if (ours := stored[OURS]) and (mosaic := stored["mosaic"]):
            lines.append([workload, *map(megabytes, stored.values()), f"{ours / mosaic:.3f}×"])
    names = (f"{case.library}, {case.layout}" for case in cases.size_cases("text"))
    return table(["", *names, "streamfmt to mosaic"], lines)


def growth(results: Results) -> str:
    lines = []
    for workload in STORED_WORKLOADS:
        standings = list(map(results.record("growth", workload).standing, cases.growth_cases(workload)))
        rates = [one.rate if one else None for one in standings[:2]]
        memories = [one.figures["private"] if one else None for one in standings[2:]]
        if any(standings):
            rate_part = [*map(rate, standings[:2]), _change(*rates)]
            lines.append([workload, *rate_part, *map(megabytes, memories), _change(*memories)])
    header = ["", "rate", f"at {GROWTH}×", "change", "a worker's memory", f"at {GROWTH}×", "change"]
    return table(header, lines)


def _epochs(results: Results) -> str:
    lines = []
    for workload in STORED_WORKLOADS:
        if standing := results.record("epochs", workload).standing(cases.epochs_case(workload)):
            first, ordinary = standing.figures["later_first"], standing.figures["ordinary"]
            lines.append([workload, milliseconds(first), milliseconds(ordinary), f"{first / ordinary:.1f}×"])
    return table(["", "first batch of a later epoch", "an ordinary batch", "ratio"], lines)


def failures(results: Results, libraries: tuple[str, ...]) -> str:
    lines = (
        f"- `{key}`: {' '.join(run['error'].split())}"
        for record in results.cells.values()
        for key, runs in record.runs.items()
        for run in runs
        if "error" in run and library_of(key) in libraries
    )
    return "\n".join(dict.fromkeys(lines))


def _usual_setup(results: Results, programs: tuple[str, ...]) -> Record:
    """Return the machine that most cells ran on, and the versions that most of those had."""
    records = list(results.cells.values())
    machine = statistics.mode([record.machine for record in records] or [""])
    versions = [record.versions for record in records if record.machine == machine]
    found = {name: [each[name] for each in versions if name in each] for name in programs}
    return Record(machine, {name: statistics.mode(all_) for name, all_ in found.items() if all_})


def _departures(results: Results, usual: Record, programs: tuple[str, ...]) -> Iterator[str]:
    """Say which cells were measured otherwise than the `usual` way."""
    by_note = defaultdict(list)
    for name, record in results.cells.items():
        ran = {"Python", "torch", *map(library_of, record.runs)} & set(programs)
        others = [f"{n} {v}" for n, v in record.versions.items() if n in ran and v != usual.versions.get(n)]
        parts = [
            f"on {record.machine}" if record.machine != usual.machine else "",
            f"with {', '.join(others)}" if others else "",
            "" if record.in_turns else "without taking turns",
        ]
        by_note["; ".join(filter(None, parts))].append(name)
    return (f"Measured {note}: {', '.join(names)}." for note, names in by_note.items() if note)


def document(results: Results, sections: dict[str, str], libraries: tuple[str, ...]) -> str:
    """Return the machine and the libraries' versions, and then each section that is not empty."""
    programs = ("Python", "torch", *libraries)
    usual = _usual_setup(results, programs)
    versions = ", ".join(f"{name} {version}" for name, version in usual.versions.items())
    scale = "" if results.scale == 1 else f" **The workloads are cut to {results.scale:g} of their size.**"
    parts = [f"Machine: {usual.machine}.{scale}", f"Versions: {versions}."]
    parts += _departures(results, usual, programs)
    parts += [f"{head}\n\n{body}" for head, body in sections.items() if body]
    return "\n\n".join(parts) + "\n"


def tables(results: Results) -> str:
    """Return the tables of all that was measured, under third-level headings."""
    sections = {
        "### Times the fastest peer": grid(results, rival_ratio),
        "### Times the release": grid(results, lambda contest: times(contest.ratio(RELEASE))),
        "### Samples a second": (
            "Each library's best setting, as a median. `runs` counts the whole runs of streamfmt and of the "
            "fastest other library; a slower one gets fewer. A `~` marks an estimate from a trial that was "
            f"cut short, and a `{ABSENT}` was not run. The share that streamfmt reaches of a limit is in "
            "brackets."
        ),
        **{f"#### {row.title}": _rates(results, row) for row in ROWS},
        "### A slow link": slow_link(results),
        "### Stored size": sizes(results),
        GROWTH_HEAD: growth(results),
        "### Later epochs, with 2 persistent workers": _epochs(results),
        "### Settings that failed": failures(results, LIBRARIES),
    }
    return document(results, sections, (OURS, RELEASE, *PEERS))
