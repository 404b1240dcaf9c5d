"""The examples that batch by a computed column run, and learn."""

import re
import runpy
import sys

from tests.support.launch import ROOT


def output_of(script, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    return capsys.readouterr().out


def test_speech_is_batched_with_little_padding(tmp_path, monkeypatch, capsys):
    output = output_of("speech_by_seconds.py", monkeypatch, capsys, tmp_path, "--recordings=150")
    assert float(re.search(r"([\d.]+)% of the frames were real", output)[1]) > 90
    assert "accuracy 1.000 on 15 samples" in output


def test_latents_of_three_shapes_are_each_trained_on_once_an_epoch(tmp_path, monkeypatch, capsys):
    output = output_of("bucketed_latents.py", monkeypatch, capsys, tmp_path, "--pictures=100")
    losses = list(map(float, re.findall(r"loss ([\d.]+)", output)))
    assert losses[-1] < 0.7 * losses[0]
    counts = re.search(r"'10 x 6': (\d+), '6 x 10': (\d+), '8 x 8': (\d+)", output).groups()
    assert sum(map(int, counts)) == 100
