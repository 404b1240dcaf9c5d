"""Renders what users read: the results in docs/benchmarks.md, and the README's table."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks import report
from benchmarks.cases import MAIN_WORKLOADS, OURS, PEERS, ROWS
from benchmarks.markdown import ABSENT, milliseconds, table, times
from benchmarks.report import Contest
from benchmarks.results import Results

_HEADLINE_ROWS = {"local": "local, no workers", "workers": "local, 2 workers", "s3": "cold S3"}
_HEADLINE_NAMES = {"tokens": "token rows", "packed": "packed tokens", "jpeg": "JPEG files"}


def _rates(contest: Contest) -> str:
    ours, rival = contest.best(OURS), contest.best(*contest.row.rivals)
    if not (ours and rival):
        return ABSENT
    return f"{report.rate(ours)}<br>{report.rate(rival)} {rival.case.library}"


def _losses(results: Results) -> Iterator[str]:
    """Yield a line for each row with a lower rate than the fastest peer's, and one on first batches."""
    delays = []
    for row in ROWS:
        lost = []
        for workload in row.workloads:
            contest = Contest(results, row, workload)
            ours, rival = contest.best(OURS), contest.best(*row.rivals)
            if not (ours and rival):
                continue
            if ours.rate < rival.rate:
                setting = f"{rival.case.library}: {rival.case.layout}, {rival.case.concurrency}"
                lost.append(f"{workload}, {times(ours.rate / rival.rate)} ({setting})")
            if row.reads and row.rivals == PEERS:
                delays.append(ours.figures["first_batch"] - rival.figures["first_batch"])
        if lost:
            yield f"- {row.title}: {'; '.join(lost)}."
    if later := [delay for delay in delays if delay > 0]:
        yield (
            f"- The first batch comes later than the fastest peer's in {len(later)} of {len(delays)} reads, "
            f"by at most {milliseconds(max(later))}."
        )


def results_section(results: Results) -> str:
    """Return the ratios, the rates and the losses. An earlier release and the limits are left out."""
    sections = {
        "### Times the fastest peer\n\nA ratio is rounded down, and a loss is in bold.": report.grid(
            results, report.rival_ratio
        ),
        "### Samples a second\n\nstreamfmt above, and the fastest peer below.": report.grid(results, _rates),
        "### Where streamfmt loses": "\n".join(_losses(results)),
        "### Stored size": report.sizes(results),
        "### A slow link": report.slow_link(results, (OURS,)),
        report.GROWTH_HEAD: report.growth(results),
        "### Settings that failed": report.failures(results, (OURS, *PEERS)),
    }
    return report.document(results, sections, (OURS, *PEERS))


def headline(results: Results) -> str:
    """Return the README's table of ratios to the fastest peer."""
    lines = [
        [_HEADLINE_ROWS[row.name], *(report.rival_ratio(Contest(results, row, w)) for w in MAIN_WORKLOADS)]
        for row in ROWS
        if row.name in _HEADLINE_ROWS
    ]
    return table(["", *(_HEADLINE_NAMES.get(name, name) for name in MAIN_WORKLOADS)], lines)
