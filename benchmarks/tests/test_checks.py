"""A run counts only if it delivered each sample once, and `--only` picks what it names."""

import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks import cells, workloads
from benchmarks.__main__ import main
from benchmarks.cases import ROWS


@pytest.mark.parametrize(
    ("seen", "whole", "message"),
    [
        ([0, 1], True, "1 samples were missed"),
        ([0, 0], False, "repeated"),
        ([0, 1, 7], True, "not in the dataset"),
    ],
)
def test_a_wrong_epoch_is_refused(seen, whole, message):
    with pytest.raises(ValueError, match=message):
        workloads.check(np.array(seen), np.arange(3), whole)


def test_patterns_pick_rows_workloads_and_libraries():
    chosen = cells.select(["local,s3/te*/streamfmt"])
    assert [cell.name for cell in chosen] == ["local/text", "s3/text"]
    assert {case.library for cell in chosen for case in cell.cases} == {"streamfmt"}
    assert {"s3", "dicts"} < {cell.row for cell in cells.select(["reads"])} < {row.name for row in ROWS}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "locl"], "matches nothing"),
        (["--only", "local/text/release"], "Give --release"),
        (["--report"], "Run without --report"),
        (["--report", "--scale", "0.5"], "only full-size"),
    ],
)
def test_a_mistaken_command_is_refused_before_any_work(tmp_path, arguments, message):
    outcome = CliRunner().invoke(main, ["--work", str(tmp_path), *arguments])
    assert outcome.exit_code == 2
    assert message in outcome.output
    assert not list(tmp_path.iterdir())
