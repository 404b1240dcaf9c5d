"""Renders results as the Markdown tables of docs/benchmarks.md."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from benchmarks import cases
from benchmarks.cases import GROWTH, LIBRARIES, MAIN_WORKLOADS, OURS, PEERS, ROWS, STORED_WORKLOADS, Row
from benchmarks.results import Results, Standing

START, END = "<!-- results: start -->", "<!-- results: end -->"
ABSENT = "–"
GROWTH_TOLERANCE = 0.2
LATER_EPOCH_BATCHES = 5


@dataclass(frozen=True)
class Contest:
    """Each library's best setting in one cell of a row."""

    results: Results
    row: Row
    workload: str

    def best(self, *libraries: str) -> Standing | None:
        return self.results.best(c for name in libraries for c in cases.cases(self.row, self.workload, name))

    @property
    def ratio(self) -> float | None:
        ours, peer = self.best(OURS), self.best(*PEERS)
        return ours.rate / peer.rate if ours and peer else None

    @property
    def met(self) -> bool:
        return (self.ratio or 0) >= self.row.targets[self.workload]


def _table(header: Iterable[str], lines: Iterable[Iterable[str]]) -> str:
    names = list(header)
    return "\n".join(f"| {' | '.join(line)} |" for line in [names, ["---"] * len(names), *lines])


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def _times(ratio: float) -> str:
    """Round down, so that a ratio just short of its target never reads as the target."""
    digits = 2 if ratio < 10 else 1
    return f"{math.floor(ratio * 10**digits + 1e-9) / 10**digits:.{digits}f}×"


def _rate(standing: Standing | None, results: Results) -> str:
    if standing is None:
        return ABSENT
    return f"{'~' if standing.whole_runs < results.runs else ''}{float(f'{standing.rate:.3g}'):,.0f}"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.{0 if seconds >= 0.01 else 2}f} ms"


def _megabytes(size: float | None) -> str:
    return ABSENT if size is None else f"{size / 1e6:,.1f} MB"


def _ratio(contest: Contest) -> str:
    if contest.ratio is None:
        return ABSENT
    target = f"{contest.row.targets[contest.workload]:g}×"
    return f"{_times(contest.ratio)} ({target}, {_verdict(contest.met)})"


def _ratios(results: Results) -> str:
    lines = []
    for row in ROWS:
        shown = {"jpeg" if workload == "decoded" else workload: workload for workload in row.targets}
        contests = {column: _ratio(Contest(results, row, workload)) for column, workload in shown.items()}
        lines.append([row.title, *(contests.get(column, "") for column in (*MAIN_WORKLOADS, "wide"))])
    return _table(["", *MAIN_WORKLOADS, "wide"], lines)


def _setting(standing: Standing | None, row: Row) -> str:
    if standing is None:
        return ABSENT
    case = standing.case
    parts = [] if case.library == OURS else [case.library, case.layout]
    return ", ".join([*parts, f"{case.workers} workers"] if len(row.workers) > 1 else parts)


def _details(contest: Contest) -> Iterator[tuple[str, str]]:
    results, row = contest.results, contest.row
    ours, peer = contest.best(OURS), contest.best(*PEERS)
    yield "", contest.workload
    for library in LIBRARIES:
        if cases.cases(row, contest.workload, library):
            yield library, _rate(contest.best(library), results)
    yield "fastest peer", _setting(peer, row)
    if len(row.workers) > 1:
        yield "streamfmt's setting", _setting(ours, row)
    if row.reads and row.layout == "zstd" and contest.workload in MAIN_WORKLOADS:
        limit = results.standing(cases.limit_case(contest.workload))
        yield "share of the limit", f"{ours.rate / limit.rate:.0%}" if ours and limit else ABSENT
    if row.reads:
        for name, one in (("first batch", ours), ("the peer's first batch", peer)):
            yield name, _milliseconds(one.figures["first_batch"]) if one else ABSENT


def _rates(results: Results, row: Row) -> str:
    lines = [dict(_details(Contest(results, row, workload))) for workload in row.targets]
    return _table(lines[0], (line.values() for line in lines))


def _limits(results: Results) -> str:
    limits = (_rate(results.standing(cases.limit_case(workload)), results) for workload in MAIN_WORKLOADS)
    return _table(MAIN_WORKLOADS, [limits])


def _sizes(results: Results) -> str:
    lines = []
    for workload, target in cases.SIZE_TARGETS.items():
        sizes = {case.library: results.sizes.get(case.dataset) for case in cases.size_cases(workload)}
        ours, mosaic = sizes[OURS], sizes["mosaic"]
        ratio = ABSENT
        if ours and mosaic:
            ratio = f"{ours / mosaic:.3f}× (at most {target:g}×, {_verdict(ours / mosaic <= target)})"
        lines.append([workload, *map(_megabytes, sizes.values()), ratio])
    names = (f"{case.library}, {case.layout}" for case in cases.size_cases("text"))
    return _table(["", *names, "streamfmt to mosaic"], lines)


def _growth_line(results: Results, workload: str) -> Iterator[str]:
    small, large, small_memory, large_memory = map(results.standing, cases.growth_cases(workload))
    yield from (workload, _rate(small, results), _rate(large, results))
    if small and large:
        kept = large.rate / small.rate
        yield f"{kept - 1:+.0%} ({_verdict(kept >= 1 - GROWTH_TOLERANCE)})"
    else:
        yield ABSENT
    memories = [one.figures["private"] if one else None for one in (small_memory, large_memory)]
    yield from map(_megabytes, memories)
    if memories[0] and memories[1]:
        grown = memories[1] / memories[0]
        yield f"{grown - 1:+.0%} ({_verdict(grown <= 1 + GROWTH_TOLERANCE)})"
    else:
        yield ABSENT


def _growth(results: Results) -> str:
    header = ["", "rate", f"at {GROWTH}×", "change", "a worker's memory", f"at {GROWTH}×", "change"]
    return _table(header, (_growth_line(results, workload) for workload in STORED_WORKLOADS))


def _epochs(results: Results) -> str:
    lines = []
    for workload in STORED_WORKLOADS:
        line = [ABSENT] * 3
        if standing := results.standing(cases.epochs_case(workload)):
            first, ordinary = standing.figures["later_first"], standing.figures["ordinary"]
            verdict = _verdict(first <= LATER_EPOCH_BATCHES * ordinary)
            ratio = f"{first / ordinary:.1f}× (at most {LATER_EPOCH_BATCHES}×, {verdict})"
            line = [_milliseconds(first), _milliseconds(ordinary), ratio]
        lines.append([workload, *line])
    return _table(["", "first batch of a later epoch", "an ordinary batch", "ratio"], lines)


def _failures(results: Results) -> Iterator[str]:
    for key, runs in results.cases.items():
        for run in runs:
            if "error" in run:
                yield f"- `{key}`: {' '.join(run['error'].split())}"


def tables(results: Results) -> str:
    """Return all the tables, under third-level headings."""
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    scale = "" if results.scale == 1 else f" **The workloads are cut to {results.scale:g} of their size.**"
    parts = [
        f"Machine: {results.machine}.{scale}\n\nVersions: {versions}.",
        "### Times the fastest peer\n\nThe target is in brackets. A ratio is rounded down.",
        _ratios(results),
        f"### Samples a second\n\nEach library's best setting, as the median of {results.runs} whole runs. "
        "A `~` marks a slower library that got fewer runs, or only a trial that was cut short. "
        f"A `{ABSENT}` was not run.",
        *(f"#### {row.title}\n\n{_rates(results, row)}" for row in ROWS),
        f"#### The limit: only decoding streamfmt's frames, on one core\n\n{_limits(results)}",
        f"### Stored size\n\n{_sizes(results)}",
        f"### At {GROWTH} times the size",
        f"The target is a change for the worse of at most {GROWTH_TOLERANCE:.0%}.",
        _growth(results),
        f"### Later epochs, with 2 persistent workers\n\n{_epochs(results)}",
    ]
    if failures := "\n".join(_failures(results)):
        parts.append(f"### Settings that failed\n\n{failures}")
    return "\n\n".join(parts) + "\n"


def fill(page: str, content: str) -> str:
    """Return `page` with `content` in place of what stands between its two marks."""
    head, _, rest = page.partition(START)
    _, end, tail = rest.partition(END)
    if not end:
        raise SystemExit(f"The page needs the lines {START} and {END}, to put the tables between.")
    return f"{head}{START}\n\n{content}\n{END}{tail}"
