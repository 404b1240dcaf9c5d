"""The pre-training example learns on, through changes of the sources, the cluster and seq_len."""

import re
import subprocess
import sys

from tests.support.launch import ROOT, torchrun

SCRIPT = ROOT / "examples/pretraining.py"


def test_the_run_goes_on_from_two_ranks_to_one(tmp_path):
    output = torchrun(SCRIPT, tmp_path, "--steps=5", "--until=1", cwd=tmp_path)
    command = [sys.executable, SCRIPT, tmp_path, "--steps=5"]
    output += subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    stages = re.findall(r"stage \d, step +(\d+): loss ([\d.]+), (.*), rank 0 has seen (.*)", output)
    steps, losses, shapes, seen = zip(*stages)
    assert steps == ("5", "10", "15")
    assert shapes == ("2 x (8, 64)", "1 x (16, 64)", "1 x (16, 128)")
    assert [re.findall("[a-z]+", own) for own in seen] == [["code", "prose"], *[["code", "comments"]] * 2]
    assert float(losses[2]) < float(losses[0]) - 0.3
