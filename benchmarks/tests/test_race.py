"""The search for the fastest setting spares the slow ones, and never compares an estimate."""

import math

from benchmarks import cells, programme
from benchmarks.cases import Case
from benchmarks.race import Memory, race
from benchmarks.results import Record, Results


def peer(layout, task="local", library="litdata"):
    return Case(library, task, "text", layout)


def by_key(rates):
    return {case.key: rate for case, rate in rates.items()}


def run_race(rates, record, trial_rates=None, remembered=None):
    """Race cases whose rates are given; a rate of None fails. Return the number of runs of each."""

    def run(case, cap):
        if rates[case] is None:
            return {"error": "ValueError: no"}
        rate = rates[case] if cap is None else (trial_rates or {}).get(case, rates[case])
        return {"rate": float(rate), "whole": cap is None}

    race(list(rates), record, run, 3, Memory(by_key(remembered or {}), 1.5))
    return [len(record.runs.get(case.key, [])) for case in rates]


def test_a_clear_loser_gets_a_trial_a_near_one_a_whole_run_and_the_winner_all():
    record = Record()
    rates = {peer("slow"): 10, peer("near"): 90, peer("fast"): 100}
    assert run_race(rates, record) == [1, 2, 4]
    best = record.best(rates)
    assert (best.case, best.whole_runs) == (peer("fast"), 3)


def test_misleading_trials_do_not_pick_the_winner():
    record = Record()
    rates = {peer("sprinter"): 90, peer("stayer"): 100}
    run_race(rates, record, trial_rates={peer("sprinter"): 500, peer("stayer"): 80})
    best = record.best(rates)
    assert (best.case, best.rate, best.whole_runs) == (peer("stayer"), 100, 3)


def test_a_failed_setting_is_not_tried_again():
    assert run_race({peer("broken"): None, peer("sound"): 1}, Record()) == [1, 3]


def test_a_setting_that_loses_without_the_delay_is_not_run_with_it():
    rates = {peer("slow", "delayed"): 9, peer("fast", "delayed"): 50}
    assert run_race(rates, Record(), remembered={peer("slow", "s3"): 10, peer("fast", "s3"): 100}) == [0, 4]


def test_settings_that_were_far_slower_are_left_out_but_each_peer_keeps_its_best():
    kept = {peer("fast"): 100, peer("near"): 80, peer("best", library="mosaic"): 5}
    slower = {peer("slow"): 40, peer("broken"): 0, peer("worst", library="mosaic"): 1}
    cases, rates = [*kept, *slower, peer("new")], by_key(kept | slower)
    assert Memory(rates, 1.5).shortlist(cases) == [*kept, peer("new")]
    assert Memory(rates, 1).shortlist(cases) == [peer("fast"), peer("best", library="mosaic"), peer("new")]
    assert Memory(rates, math.inf).shortlist(cases) == cases


def test_settings_that_all_failed_before_are_tried_again():
    broken = {peer("one"): 0, peer("other"): 0}
    assert Memory(by_key(broken), 1.5).shortlist(list(broken)) == list(broken)


class CountingBench:
    """litdata is fastest on its layout for tokens, and on threads."""

    def __init__(self):
        self.runs, self.remembered = [], {}
        self.remember = self.remembered.update

    def versions(self, libraries):
        return dict.fromkeys(libraries, "1")

    def run(self, case, cap):
        self.runs.append((case, cap))
        return {"rate": 9.0 if case.threads and case.layout == "tokens-plain" else 1.0, "whole": cap is None}


def test_the_libraries_take_turns_and_rows_share_the_runs_of_a_peer():
    bench, chosen = CountingBench(), cells.select(["local,uncompressed/tokens"])
    records = dict(programme.measure(chosen, bench, runs=2, margin=1.5))
    whole = [f"{case.library} {case.layout}" for case, cap in bench.runs if cap is None]
    first_row = ["streamfmt zstd", "release zstd", "litdata tokens-plain", "decoding zstd"]
    assert whole == 2 * [*first_row, "streamfmt plain", "release plain", "decoding plain"]
    for cell, record in records.items():
        best = record.best(cell.cases)
        assert (best.case.threads, best.whole_runs) == (2, 2)
        results = Results(1, cells={cell.name: record})
        assert programme.is_complete(cell, results, 2)
        assert not programme.is_complete(cell, results, 3)


def test_a_later_benchmark_goes_straight_to_the_best_setting():
    bench, chosen = CountingBench(), cells.select(["local/tokens/litdata"])
    list(programme.measure(chosen, bench, runs=1, margin=1.5))
    assert len(bench.runs) == 7
    bench.runs.clear()
    list(programme.measure(chosen, bench, runs=1, margin=1.5))
    assert bench.runs == [(Case("litdata", "local", "tokens", "tokens-plain", threads=2), None)]
