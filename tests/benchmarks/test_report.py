"""The tables compare with the fastest peer, and show a miss as a miss."""

from pathlib import Path

import pytest

from benchmarks import report
from benchmarks.cases import Case
from benchmarks.results import Results


def local_arrays_line(our_rates):
    results = Results(scale=1, runs=3)
    rates = {
        Case("streamfmt", "local", "arrays"): our_rates,
        Case("litdata", "local", "arrays", "zstd"): [10, 10, 10],
        Case("lance", "local", "arrays", "plain"): [1, 1000, 9000],
    }
    for case, runs in rates.items():
        for rate in runs:
            results.add(case, {"rate": float(rate), "first_batch": 0.1, "whole": True})
    return next(line for line in report.tables(results).splitlines() if line.startswith("| local, zstd, no"))


def test_the_ratio_is_of_medians_and_to_the_fastest_peer():
    assert "| 6.00× (5×, met) |" in local_arrays_line([1, 6000, 99000])


def test_a_near_miss_is_not_rounded_up():
    assert "| 4.99× (5×, **missed**) |" in local_arrays_line([4999] * 3)


def test_a_failed_run_is_listed_and_voids_its_case():
    results, case = Results(scale=1, runs=3), Case("streamfmt", "local", "text")
    results.add(case, {"rate": 123000.0, "first_batch": 0.1, "whole": True})
    results.add(case, {"error": "ValueError: 2 samples were missed"})
    tables = report.tables(results)
    assert "2 samples were missed" in tables
    assert "123,000" not in tables


def test_filling_the_page_replaces_only_the_earlier_tables():
    page = (Path(__file__).parents[2] / "docs" / "benchmarks.md").read_text()
    assert report.fill(report.fill(page, "first\n"), "second\n") == report.fill(page, "second\n")
    assert report.fill(page, "").endswith(page.split(report.END)[1])
    with pytest.raises(SystemExit, match="needs the lines"):
        report.fill("# No marks", "tables")
