"""Every example runs as its docstring says, and learns."""

import gzip
import re
import subprocess
import sys

import numpy as np
import pytest

import streamfmt as sf
from tests.support.launch import ROOT, torchrun

EXAMPLES = ROOT / "examples"


def python(script, *arguments, cwd):
    command = [sys.executable, EXAMPLES / script, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def last_score(output):
    accuracy, count = re.findall(r"accuracy ([\d.]+) on (\d+) samples", output)[-1]
    return float(accuracy), int(count)


@pytest.mark.parametrize("trainer", ["lightning", "accelerate", "transformers"])
def test_a_trainer_example_learns_on_two_ranks_and_counts_each_sample_once(trainer, tmp_path):
    accuracy, count = last_score(torchrun(EXAMPLES / f"train_{trainer}.py", tmp_path, cwd=tmp_path))
    assert accuracy > 0.9
    assert count == 201


def test_the_torchrun_example_learns_and_resumes_on_another_number_of_ranks(tmp_path):
    accuracy, count = last_score(torchrun(EXAMPLES / "train_torchrun.py", tmp_path, cwd=tmp_path))
    assert accuracy > 0.9
    assert count == 201
    output = torchrun(EXAMPLES / "train_torchrun.py", tmp_path, ranks=1, cwd=tmp_path)
    assert "resumes with 10 steps left" in output
    assert last_score(output) == (accuracy, count)


def test_the_language_model_learns_from_both_corpora(tmp_path):
    output = torchrun(EXAMPLES / "language_model.py", tmp_path, "--steps=40", cwd=tmp_path)
    losses = list(map(float, re.findall(r"loss ([\d.]+)", output)))
    assert losses[-1] < losses[0] - 0.5
    counts = {int(step): int(n) for step, n in re.findall(r"step +(\d+):.*'code': (\d+), 'prose'", output)}
    assert counts[20] > 2 * (counts[40] - counts[20]) > 0


def test_the_demo_shows_an_exact_resume_and_leaves_nothing_behind(tmp_path):
    output = python("demo.py", cwd=tmp_path)
    assert "samples drawn {'code': 4200, 'prose': 1800}" in output
    assert "batches: 200 of 200 are identical" in output
    assert "final weights: identical" in output
    assert "Warning" not in output
    assert not list(tmp_path.iterdir())


def test_the_image_example_converts_to_s3_and_learns_through_a_small_cache(tmp_path, s3):
    random = np.random.default_rng(0)
    for prefix, count in [("train", 1000), ("t10k", 100)]:
        labels = np.arange(count, dtype=np.uint8) % 10
        images = random.integers(0, 30, (count, 28, 28), np.uint8)
        images[np.arange(count), 2 * labels] = 255
        for kind, header, array in [("images-idx3", 16, images), ("labels-idx1", 8, labels)]:
            data = gzip.compress(bytes(header) + array.tobytes())
            (tmp_path / f"{prefix}-{kind}-ubyte.gz").write_bytes(data)
    options = [f"--source={tmp_path}", "--max-cache-size=256KiB", "--epochs=3"]
    output = python("fashion_mnist.py", s3.url, *options, cwd=tmp_path)
    assert float(re.search(r"test accuracy: ([\d.]+)% of 100 images", output)[1]) > 90
    stored = sf.StreamingDataset(f"{s3.url}/train", storage_options=s3.options)
    assert (len(stored), len(stored.metadata["classes"])) == (1000, 10)


def test_the_classifier_learns_from_random_crops_on_s3(tmp_path, s3):
    accuracy, count = last_score(python("image_classifier.py", s3.url, cwd=tmp_path))
    assert accuracy > 0.9
    assert count == 60
