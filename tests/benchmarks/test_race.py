"""The search for the fastest setting spares the slow ones, and never compares an estimate."""

from benchmarks.cases import Case
from benchmarks.programme import Cell, measure
from benchmarks.race import race
from benchmarks.results import Results


def peer(layout, task="local"):
    return Case("litdata", task, "text", layout)


def run_race(rates, results, trial_rates=None):
    """Race cases whose rates are given; a rate of None fails. Return the number of runs of each."""

    def run(case, cap):
        if rates[case] is None:
            return {"error": "ValueError: no"}
        rate = rates[case] if cap is None else (trial_rates or {}).get(case, rates[case])
        return {"rate": float(rate), "whole": cap is None}

    race(list(rates), results, run)
    return [len(results.cases.get(case.key, [])) for case in rates]


def test_a_clear_loser_gets_a_trial_a_near_one_a_whole_run_and_the_winner_all():
    results = Results(scale=1, runs=3)
    rates = {peer("slow"): 10, peer("near"): 90, peer("fast"): 100}
    assert run_race(rates, results) == [1, 2, 4]
    best = results.best(rates)
    assert (best.case, best.whole_runs) == (peer("fast"), 3)


def test_misleading_trials_do_not_pick_the_winner():
    results = Results(scale=1, runs=3)
    rates = {peer("sprinter"): 90, peer("stayer"): 100}
    run_race(rates, results, trial_rates={peer("sprinter"): 500, peer("stayer"): 80})
    best = results.best(rates)
    assert (best.case, best.rate, best.whole_runs) == (peer("stayer"), 100, 3)


def test_a_failed_setting_is_not_tried_again():
    assert run_race({peer("broken"): None, peer("sound"): 1}, Results(scale=1, runs=3)) == [1, 3]


def test_a_setting_that_loses_without_the_delay_is_not_run_with_it():
    results = Results(scale=1, runs=3)
    run_race({peer("slow", "s3"): 10, peer("fast", "s3"): 100}, results)
    assert run_race({peer("slow", "delayed"): 9, peer("fast", "delayed"): 50}, results) == [0, 4]


def test_saved_runs_are_continued(tmp_path):
    results = Results(scale=1, runs=1)
    run_race({peer("only"): 5}, results)
    results.save(tmp_path / "results.json")
    resumed = Results.load(tmp_path / "results.json")
    resumed.runs = 3
    assert run_race({peer("only"): 7}, resumed) == [3]
    assert [run["rate"] for run in resumed.cases[peer("only").key]] == [5, 7, 7]


def test_libraries_that_write_take_turns():
    class Bench:
        def run(self, case, cap):
            order.append(case.library)
            return {"rate": 1.0, "whole": True}

    order, libraries = [], ["streamfmt", "litdata"]
    cell = Cell("write", "text", [[Case(name, "write", "text", "zstd")] for name in libraries])
    measure([cell], Bench(), Results(scale=1, runs=3), lambda: None)
    assert order == 3 * libraries
