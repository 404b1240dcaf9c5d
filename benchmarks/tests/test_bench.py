"""The harness stores and reads small made-up workloads with streamfmt, in real processes."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import streamfmt as sf
from benchmarks import cases, slow_link
from benchmarks.bench import Bench
from benchmarks.cases import Case

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark runs on Linux only")


def save_arrays(raw, count):
    raw.mkdir(exist_ok=True)
    np.save(raw / "images.npy", np.random.default_rng(0).integers(4, size=(count, 28, 28), dtype=np.uint8))
    np.save(raw / "labels.npy", np.arange(count) % 10)


def test_sound_runs_give_rates_and_a_dataset_that_lacks_samples_gives_an_error(tmp_path):
    save_arrays(tmp_path / "raw", 600)
    read = Case("streamfmt", "local", "arrays")
    with Bench(tmp_path, tmp_path / "peers") as bench:
        for case in (read, Case("streamfmt", "write", "arrays"), Case("decoding", "local", "arrays")):
            figures = bench.run(case)
            assert figures.get("whole"), figures
            assert figures["rate"] > 0
        stored = tmp_path / "datasets" / read.dataset
        shutil.rmtree(stored)
        with sf.Writer(stored) as writer:
            writer.write_batch({"id": list(range(598))})
        assert bench.run(read) == {"error": "ValueError: 2 samples were missed"}


def test_the_release_is_imported_from_its_own_source(tmp_path):
    package = shutil.copytree(Path(sf.__file__).parent, tmp_path / "abc123" / "streamfmt")
    with (package / "__init__.py").open("a") as file:
        file.write("__version__ = 'earlier'\n")
    with Bench(tmp_path, tmp_path / "peers", package.parent) as bench:
        assert bench.versions(["release"])["release"] == "earlier at abc123"


@pytest.mark.skipif(not shutil.which("minio"), reason="needs MinIO")
def test_the_slow_link_counts_the_bytes_that_a_trainer_needs_and_that_are_downloaded(tmp_path):
    (tmp_path / "raw" / "jpeg").mkdir(parents=True)
    for number in range(100):
        (tmp_path / "raw" / "jpeg" / f"{number}.jpg").write_bytes(np.random.default_rng(number).bytes(5000))
    with Bench(tmp_path, tmp_path / "peers") as bench:
        figures = slow_link.train(bench, cases.slow_link_case("streamfmt"), None)
    assert figures.get("whole"), figures
    assert figures["needed"] == 315 * 5000
    assert figures["downloaded"] > 100 * 5000  # The files repeat, which compression may find.
    assert figures["first_batch"] > cases.DELAY_SECONDS


def test_two_benchmarks_cannot_share_a_folder(tmp_path):
    with Bench(tmp_path, tmp_path), pytest.raises(SystemExit, match="Another benchmark"):
        Bench(tmp_path, tmp_path)
