"""The tables compare with the fastest peer, show a loss as a loss, and keep what was not measured again."""

import re
from pathlib import Path

import pytest

from benchmarks import cells, markdown, page, publish, report
from benchmarks.cases import Case
from benchmarks.results import Record, Results

ROOT = Path(__file__).parents[2]
OURS, RELEASE = Case("streamfmt", "local", "arrays"), Case("release", "local", "arrays")
LANCE, LIMIT = Case("lance", "local", "arrays", "plain"), Case("decoding", "local", "arrays")


def make_record(rates, machine="one machine", version="1"):
    record = Record(machine, {case.library: version for case in rates})
    for case, runs in rates.items():
        for rate in runs:
            record.add(case, {"rate": float(rate), "first_batch": 0.1, "whole": True})
    return record


def tables(rates):
    return report.tables(Results(1, cells={"local/arrays": make_record(rates)}))


def test_ratios_are_of_medians_and_to_the_fastest_peer_the_release_and_the_limit():
    slower = Case("litdata", "local", "arrays", "zstd")
    shown = tables(
        {OURS: [1, 6000, 99000], slower: [10] * 3, LANCE: [1, 1000, 9000], RELEASE: [4000], LIMIT: [8000]}
    )
    assert re.findall(r"no workers \| (\S+) ", shown) == ["6.00×", "1.50×"]
    assert "| 8,000 (75%) |" in shown


def test_a_near_loss_is_not_rounded_up():
    assert "| **0.99×** |" in tables({OURS: [999], LANCE: [1000]})


def test_a_failed_run_is_listed_and_voids_its_case():
    record = make_record({OURS: [123000]})
    record.add(OURS, {"error": "ValueError: 2 samples were missed"})
    shown = report.tables(Results(1, cells={"local/arrays": record}))
    assert "2 samples were missed" in shown
    assert "123,000" not in shown


def test_a_library_that_runs_again_alone_stands_beside_the_others_with_a_note():
    results = Results(1, cells={"local/arrays": make_record({OURS: [1], LANCE: [10]})})
    assert "without taking turns" not in report.tables(results)
    results.update("local/arrays", make_record({OURS: [20]}))
    assert "| 2.00× |" in report.tables(results)
    assert "Measured without taking turns: local/arrays." in report.tables(results)


def test_no_ratio_joins_two_machines():
    results = Results(1, cells={"local/arrays": make_record({OURS: [1], LANCE: [10]})})
    results.update("local/arrays", make_record({OURS: [20]}, "another machine"))
    assert list(results.cells["local/arrays"].runs) == [OURS.key]


@pytest.mark.parametrize("runs", [3, 5])
def test_publishing_replaces_only_the_cells_that_were_measured_in_full(tmp_path, runs):
    published = Results(1)
    [text] = cells.select(["local/text"])
    first = {"local/text": make_record({case: [2] * runs for case in text.cases})}
    assert publish.merge(published, Results(1, cells=first)) == []
    new = {
        "local/arrays": make_record({OURS: [7] * runs, LANCE: [1] * runs}, version="99"),
        "local/text": make_record({case: [1] for case in text.cases}),
    }
    assert publish.merge(published, Results(1, cells=new)) == ["local/text"]
    published.save(tmp_path / "results.json")
    merged = Results.load(tmp_path / "results.json")
    assert merged.cells == first | {"local/arrays": new["local/arrays"]}
    assert "Measured with streamfmt 99, lance 99: local/arrays." in page.results_section(merged)
    assert "| local, no workers | 7.00× | 1.00× | – |" in page.headline(merged)


def test_the_page_shows_rates_and_losses_and_leaves_out_the_release_and_the_limits():
    record = make_record({OURS: [900], LANCE: [1000], RELEASE: [450], LIMIT: [8000]})
    shown = page.results_section(Results(1, cells={"local/arrays": record}))
    assert "| 900<br>1,000 lance |" in shown
    assert "- local, zstd, no workers: arrays, **0.90×** (lance: plain, 0 workers)." in shown
    assert not re.search("release|450|8,000", shown)


def test_filling_the_page_replaces_only_the_earlier_tables():
    text = (ROOT / "docs" / "benchmarks.md").read_text()
    filled = markdown.fill(text, "results", "second")
    assert markdown.fill(markdown.fill(text, "results", "first"), "results", "second") == filled
    assert filled.endswith(text.split("<!-- results: end -->")[1])
    with pytest.raises(SystemExit, match="needs the lines"):
        markdown.fill("# No marks", "results", "tables")
