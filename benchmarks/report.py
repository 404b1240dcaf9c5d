"""Renders results as the Markdown tables of docs/benchmarks.md."""

from __future__ import annotations

import math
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
    MAIN_WORKLOADS,
    OURS,
    PEERS,
    RELEASE,
    ROWS,
    STORED_WORKLOADS,
    Row,
)
from benchmarks.results import Record, Results, Standing, library_of

START, END = "<!-- results: start -->", "<!-- results: end -->"
ABSENT = "–"

_TITLES = {
    RELEASE: "the release",
    JSON_TEXT: "JSON text",
    DECODING: "two-core limit",
    DOWNLOAD: "plain download",
}
_VERSIONED = ("Python", "torch", OURS, RELEASE, *PEERS)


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


def _table(header: Iterable[str], lines: Iterable[Iterable[str]]) -> str:
    names = list(header)
    return "\n".join(f"| {' | '.join(line)} |" for line in [names, ["---"] * len(names), *lines])


def _filled_table(lines: list[dict[str, str]]) -> str:
    """Return a table of lines with the same keys, without the columns that are empty."""
    names = [name for name in lines[0] if any(line[name] != ABSENT for line in lines)]
    return _table(names, ([line[name] for name in names] for line in lines))


def _times(ratio: float | None) -> str:
    """Round down, so that a loss never reads as a tie."""
    if ratio is None:
        return ABSENT
    digits = 2 if ratio < 10 else 1
    text = f"{math.floor(ratio * 10**digits + 1e-9) / 10**digits:.{digits}f}×"
    return f"**{text}**" if ratio < 1 else text


def _rate(standing: Standing | None) -> str:
    if standing is None:
        return ABSENT
    return f"{'' if standing.whole_runs else '~'}{float(f'{standing.rate:.3g}'):,.0f}"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.{0 if seconds >= 0.01 else 2}f} ms"


def _megabytes(size: float | None) -> str:
    return ABSENT if size is None else f"{size / 1e6:,.1f} MB"


def _change(before: float | None, after: float | None) -> str:
    return f"{after / before - 1:+.0%}" if before and after else ABSENT


def _ratios(results: Results, rivals: Callable[[Row], tuple[str, ...]]) -> str:
    lines = []
    for row in ROWS:
        ratios = {
            "jpeg" if workload == "decoded" else workload: Contest(results, row, workload).ratio(*rivals(row))
            for workload in row.workloads
        }
        if any(ratios.values()):
            columns = (*MAIN_WORKLOADS, "wide", "chat")
            lines.append([row.title, *(_times(ratios[name]) if name in ratios else "" for name in columns)])
    return _table(["", *MAIN_WORKLOADS, "wide", "chat"], lines) if lines else ""


def _details(contest: Contest) -> Iterator[tuple[str, str]]:
    row = contest.row
    ours, rival = contest.best(OURS), contest.best(*row.rivals)
    yield "", contest.workload
    for library in (OURS, RELEASE, *row.rivals):
        yield _TITLES.get(library, library), _rate(contest.best(library))
    for limit in (DECODING, DOWNLOAD):
        share = contest.ratio(limit)
        yield _TITLES[limit], f"{_rate(contest.best(limit))} ({share:.0%})" if share else ABSENT
    if row.rivals == PEERS:
        case = rival.case if rival else None
        yield "fastest peer", f"{case.library}, {case.layout}, {case.concurrency}" if case else ABSENT
    if len(row.workers) > 1:
        yield "streamfmt's workers", str(ours.case.workers) if ours else ABSENT
    if row.reads:
        yield "first batch", _milliseconds(ours.figures["first_batch"]) if ours else ABSENT
        yield "the other's first batch", _milliseconds(rival.figures["first_batch"]) if rival else ABSENT
    yield "runs", str(min((one.whole_runs for one in (ours, rival) if one), default=ABSENT))


def _rates(results: Results, row: Row) -> str:
    contests = [Contest(results, row, workload) for workload in row.workloads]
    lines = [dict(_details(contest)) for contest in contests if contest.record.runs]
    return _filled_table(lines) if lines else ""


def slow_link(results: Results) -> str:
    lines = []
    for library in (OURS, RELEASE):
        if standing := results.record("slow-link", "photos").standing(cases.slow_link_case(library)):
            figures = standing.figures
            waits = [f"{figures[name]:.2f} s" for name in ("first_batch", "longest_wait", "later_waits")]
            downloaded, needed = figures["downloaded"], figures["needed"]
            sizes = [_megabytes(needed), f"{_megabytes(downloaded)} ({downloaded / needed:.2f}×)"]
            lines.append(
                [_TITLES.get(library, library), *waits, *sizes, str(standing.whole_runs or "cut short")]
            )
    header = ["", "first batch", "longest later wait", "all later waits", "needed", "downloaded", "runs"]
    return _table(header, lines) if lines else ""


def _sizes(results: Results) -> str:
    lines = []
    for workload in STORED_WORKLOADS:
        sizes = {case.library: results.sizes.get(case.dataset) for case in cases.size_cases(workload)}
        if (ours := sizes[OURS]) and (mosaic := sizes["mosaic"]):
            lines.append([workload, *map(_megabytes, sizes.values()), f"{ours / mosaic:.3f}×"])
    names = (f"{case.library}, {case.layout}" for case in cases.size_cases("text"))
    return _table(["", *names, "streamfmt to mosaic"], lines) if lines else ""


def _growth(results: Results) -> str:
    lines = []
    for workload in STORED_WORKLOADS:
        standings = list(map(results.record("growth", workload).standing, cases.growth_cases(workload)))
        rates = [one.rate if one else None for one in standings[:2]]
        memories = [one.figures["private"] if one else None for one in standings[2:]]
        if any(standings):
            rate_part = [*map(_rate, standings[:2]), _change(*rates)]
            lines.append([workload, *rate_part, *map(_megabytes, memories), _change(*memories)])
    header = ["", "rate", f"at {GROWTH}×", "change", "a worker's memory", f"at {GROWTH}×", "change"]
    return _table(header, lines) if lines else ""


def _epochs(results: Results) -> str:
    lines = []
    for workload in STORED_WORKLOADS:
        if standing := results.record("epochs", workload).standing(cases.epochs_case(workload)):
            first, ordinary = standing.figures["later_first"], standing.figures["ordinary"]
            lines.append(
                [workload, _milliseconds(first), _milliseconds(ordinary), f"{first / ordinary:.1f}×"]
            )
    return _table(["", "first batch of a later epoch", "an ordinary batch", "ratio"], lines) if lines else ""


def _failures(results: Results) -> str:
    failures = (
        f"- `{key}`: {' '.join(run['error'].split())}"
        for record in results.cells.values()
        for key, runs in record.runs.items()
        for run in runs
        if "error" in run
    )
    return "\n".join(dict.fromkeys(failures))


def _usual_setup(results: Results) -> Record:
    """Return the machine that most cells ran on, and the versions that most of those had."""
    records = list(results.cells.values())
    machine = statistics.mode([record.machine for record in records] or [""])
    versions = [record.versions for record in records if record.machine == machine]
    found = {name: [each[name] for each in versions if name in each] for name in _VERSIONED}
    return Record(machine, {name: statistics.mode(all_) for name, all_ in found.items() if all_})


def _departures(results: Results, row: str) -> Iterator[str]:
    """Say which of a row's cells were measured otherwise than the page's head says."""
    usual, by_note = _usual_setup(results), defaultdict(list)
    for name, record in results.cells.items():
        if name.startswith(f"{row}/"):
            ran = {"Python", "torch", *map(library_of, record.runs)} & set(_VERSIONED)
            others = [
                f"{n} {v}" for n, v in record.versions.items() if n in ran and v != usual.versions.get(n)
            ]
            parts = [
                f"on {record.machine}" if record.machine != usual.machine else "",
                f"with {', '.join(others)}" if others else "",
                "" if record.in_turns else "without taking turns",
            ]
            by_note["; ".join(filter(None, parts))].append(name.partition("/")[2])
    return (f"Measured {note}: {', '.join(workloads)}." for note, workloads in by_note.items() if note)


def _sections(results: Results) -> Iterator[tuple[str, str, str]]:
    """Yield each section's head, its table, which may be empty, and the name of the row that it shows."""
    yield (
        "### Times the fastest peer\n\nA ratio is rounded down, and a loss is in bold.",
        _ratios(results, lambda row: row.rivals),
        "",
    )
    yield "### Times the release", _ratios(results, lambda _: (RELEASE,)), ""
    yield (
        "### Samples a second",
        "Each library's best setting, as a median. `runs` counts the whole runs of streamfmt and of the "
        "fastest other library; a slower one gets fewer. A `~` marks an estimate from a trial that was cut "
        f"short, and a `{ABSENT}` was not run. The share that streamfmt reaches of a limit is in brackets.",
        "",
    )
    for row in ROWS:
        yield f"#### {row.title}", _rates(results, row), row.name
    yield "### A slow link", slow_link(results), "slow-link"
    yield "### Stored size", _sizes(results), ""
    yield f"### At {GROWTH} times the size", _growth(results), "growth"
    yield "### Later epochs, with 2 persistent workers", _epochs(results), "epochs"
    yield "### Settings that failed", _failures(results), ""


def tables(results: Results) -> str:
    """Return the tables of all that was measured, under third-level headings."""
    usual = _usual_setup(results)
    versions = ", ".join(f"{name} {version}" for name, version in usual.versions.items())
    scale = "" if results.scale == 1 else f" **The workloads are cut to {results.scale:g} of their size.**"
    parts = [f"Machine: {usual.machine}.{scale}", f"Versions: {versions}."]
    for head, table, row in _sections(results):
        if table:
            parts += [head, table, *_departures(results, row)]
    return "\n\n".join(parts) + "\n"


def fill(page: str, content: str) -> str:
    """Return `page` with `content` in place of what stands between its two marks."""
    head, _, rest = page.partition(START)
    _, end, tail = rest.partition(END)
    if not end:
        raise SystemExit(f"The page needs the lines {START} and {END}, to put the tables between.")
    return f"{head}{START}\n\n{content}\n{END}{tail}"
