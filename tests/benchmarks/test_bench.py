"""The harness stores and reads a small made-up workload with streamfmt, in real processes."""

import sys

import numpy as np
import pytest

from benchmarks import cases
from benchmarks.bench import Bench
from benchmarks.cases import Case
from benchmarks.results import Results

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark runs on Linux only")


def save_arrays(raw, count):
    raw.mkdir(exist_ok=True)
    np.save(raw / "images.npy", np.random.default_rng(0).integers(4, size=(count, 28, 28), dtype=np.uint8))
    np.save(raw / "labels.npy", np.arange(count) % 10)


def test_sound_runs_give_rates_and_a_dataset_that_lacks_samples_gives_an_error(tmp_path):
    save_arrays(tmp_path / "raw", 600)
    read = Case("streamfmt", "local", "arrays")
    with Bench(tmp_path, tmp_path / "peers", Results(scale=1, runs=1)) as bench:
        for case in (read, Case("streamfmt", "write", "arrays"), cases.limit_case("arrays")):
            figures = bench.run(case)
            assert figures.get("whole"), figures
            assert figures["rate"] > 0
        save_arrays(tmp_path / "raw", 602)
        assert bench.run(read) == {"error": "ValueError: 2 samples were missed"}


def test_two_benchmarks_cannot_share_a_folder(tmp_path):
    results = Results(scale=1, runs=1)
    with Bench(tmp_path, tmp_path, results), pytest.raises(SystemExit, match="Another benchmark"):
        Bench(tmp_path, tmp_path, results)
