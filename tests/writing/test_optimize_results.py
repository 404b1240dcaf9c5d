"""What `optimize` writes, and that no schedule changes it."""

import itertools
import multiprocessing
import random
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest

import streamfmt as sf
from streamfmt.errors import ExistsError, OptionError
from streamfmt.processes import pickling
from streamfmt.writing.optimize import bundles, jobs, schedule
from tests.support.optimizing import (
    Calls,
    chunk_rows,
    contents_of,
    journal_files,
    layout,
    read,
    run,
    square,
    store_of,
    uneven,
    wait_for,
)

SMALL = {"chunk_bytes": "64KiB", "block_bytes": "16KiB"}


def test_the_result_is_in_input_order_whatever_the_worker_count(place, tmp_path):
    run(uneven, range(1000), tmp_path / "alone", **SMALL)
    expected = [sample for n in range(1000) for sample in uneven(n)]
    for version, workers in enumerate([1, 3, 8] if place.options is None else [3], 1):
        report = run(uneven, range(1000), place, workers, mode="overwrite", **SMALL)
        assert (report.samples, report.version, report.failures) == (1500, version, [])
        assert read(place) == expected
        assert layout(place) == layout(tmp_path / "alone")
        assert contents_of(place).files() == contents_of(tmp_path / "alone").files()
    assert contents_of(place).dictionaries
    assert journal_files(place) == []


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_an_executor_gives_the_same_result_and_stays_open(tmp_path, kind):
    run(uneven, range(500), tmp_path / "alone", **SMALL)
    spawn = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(3) if kind == "threads" else ProcessPoolExecutor(2, spawn) as executor:
        run(lambda n: uneven(n), range(500), tmp_path / "data", None, executor=executor, **SMALL)
        assert executor.submit(abs, -1).result() == 1
    assert layout(tmp_path / "data") == layout(tmp_path / "alone")


@pytest.mark.parametrize("seed", range(8))
def test_no_size_of_task_shows_in_the_result(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(bundles, "_LARGE_BYTES", rng.choice([3000, 1 << 20]))
    options = {"chunk_bytes": rng.choice([500, 4000, 1 << 20]), "chunk_size": rng.choice([None, 7, 50])}
    inputs = [
        [rng.randbytes(rng.randrange(90)) for _ in range(rng.choice([0, 1, 1, 5, 80]))] for _ in range(40)
    ]
    layouts = []
    for attempt in range(3):
        monkeypatch.setattr(schedule, "_MAX_INPUTS", rng.choice([1, 3, 100]))
        monkeypatch.setattr(jobs, "PART_BYTES", rng.choice([1, 2000, 1 << 20]))
        monkeypatch.setattr(jobs, "_RUN_BYTES", rng.choice([1, 300, 1 << 20]))
        url = f"memory://schedules/{seed}/{attempt}"
        run(iter, inputs, url, rng.randrange(4), block_bytes=400, **options)
        layouts.append(layout(url))
        assert read(url) == list(itertools.chain(*inputs))
    assert layouts[0] == layouts[1] == layouts[2]
    assert max(layouts[0][2]) <= (options["chunk_size"] or 1 << 20)


def test_samples_of_every_form_are_stored_as_the_writer_stores_them(tmp_path):
    samples = [
        {},
        {"a": 1},
        {"a": "\ud800", "b": np.ones((2, 3))},
        (1, None),
        [1, 2],
        b"",
        None,
        2**70,
        (),
    ] * 50
    with sf.Writer(tmp_path / "written") as writer:
        for sample in samples:
            writer.write(sample)
    run(lambda sample: iter([sample]), samples, tmp_path / "data")
    assert contents_of(tmp_path / "data").files() == contents_of(tmp_path / "written").files()


def test_many_small_inputs_fill_their_chunks_and_blocks(tmp_path):
    run(lambda n: bytes(128), range(5000), tmp_path, 3, **SMALL)
    assert chunk_rows(tmp_path) == [512] * 9 + [392]
    assert layout(tmp_path)[1] == [128] * 39 + [8]


@pytest.mark.parametrize("each", [1, 3, 11])
def test_chunk_size_holds_and_chunks_are_full_however_many_samples_an_input_has(tmp_path, each):
    run(lambda n: iter([n] * each), range(330 // each), tmp_path, chunk_size=10)
    assert chunk_rows(tmp_path) == [10] * 33


def test_tiny_samples_fill_a_chunk_by_their_number(tmp_path, monkeypatch):
    monkeypatch.setattr(bundles, "_MAX_ROWS", 100)
    run(lambda n: iter([n] * 3), range(100), tmp_path)
    assert chunk_rows(tmp_path) == [99, 99, 99, 3]


def test_a_few_slow_inputs_use_every_worker(tmp_path):
    calls = Calls(tmp_path / "calls")

    def meet(n):
        calls.note(n)
        wait_for(lambda: len(calls.processes) == 3)
        return n

    run(meet, range(3), tmp_path / "data", 3)
    assert read(tmp_path / "data") == [0, 1, 2]


def test_large_values_survive_the_reuse_of_the_memory_that_they_wait_in(place):
    def noise(number):
        rng = random.Random(number)
        return {"id": number, "data": rng.randbytes(rng.choice([0, 9, 70_000, 400_000]))}

    run(noise, range(600), place, 2, chunk_bytes="3MiB")
    assert read(place) == list(map(noise, range(600)))


def test_rows_of_any_size_pass_between_workers(tmp_path):
    def images(count):
        return (np.full(1 << 20, k, np.uint8) for k in range(count))

    counts = [1, 3, 40, 0, 2, 9]  # the third input is stored by the worker that runs it
    run(images, counts, tmp_path, 2)
    assert chunk_rows(tmp_path) == [4, 40, 11]
    assert [(len(a), a.min(), a.max()) for a in read(tmp_path)] == [
        (1 << 20, k, k) for count in counts for k in range(count)
    ]


@pytest.mark.parametrize(
    ("fn", "inputs"),
    [
        (lambda count: (bytes(1 << 18) for _ in range(count)), lambda: [1600]),
        (lambda data: data, lambda: (bytes(1 << 18) for _ in range(1600))),
        (len, lambda: (bytes(1 << 18) for _ in range(1600))),
    ],
    ids=["one long generator", "many samples", "large inputs"],
)
def test_memory_does_not_follow_the_size_of_the_job(tmp_path, fn, inputs):
    tracemalloc.start()
    try:
        assert run(fn, inputs(), tmp_path, chunk_bytes="8MiB").samples == 1600
        assert tracemalloc.get_traced_memory()[1] < 100 << 20  # of 400 MiB
    finally:
        tracemalloc.stop()


def test_a_slow_input_holds_back_the_reading_of_later_ones(monkeypatch):
    monkeypatch.setattr(schedule, "_MAX_WAITING", 8)
    monkeypatch.setattr(schedule, "_MAX_INPUTS", 10)
    drawn, seen = [], []

    def first_is_slow(n):
        if n == 0:
            with pytest.raises(TimeoutError):
                wait_for(lambda: len(drawn) > 200, 0.5)
            seen.append(len(drawn))
        return n

    assert run(first_is_slow, (drawn.append(n) or n for n in range(2000)), "memory://held", 2).samples == 2000
    assert seen[0] <= 200


@pytest.mark.parametrize("inputs", [[], iter([]), range(5)], ids=["list", "iterator", "all dropped"])
def test_no_samples_make_an_empty_dataset(tmp_path, inputs):
    assert run(lambda n: None, inputs, tmp_path).samples == 0
    assert read(tmp_path) == []


def test_dropping_a_long_run_of_inputs_leaves_a_valid_dataset(place):
    run(lambda n: None if 100 <= n < 900 else n, range(1000), place, 2)
    assert read(place) == [*range(100), *range(900, 1000)]


def test_modes_and_metadata_are_the_writers(tmp_path):
    run(square, range(3), tmp_path, metadata={"a": 1})
    with pytest.raises(ExistsError, match="append"):
        run(square, range(3), tmp_path)
    report = run(square, range(3, 5), tmp_path, mode="append", metadata={"b": 2})
    assert (report.samples, report.version) == (2, 2)
    assert read(tmp_path) == list(map(square, range(5)))
    assert sf.StreamingDataset(tmp_path).metadata == {"a": 1, "b": 2}
    assert journal_files(tmp_path) == []


def test_registered_codecs_reach_the_workers(tmp_path):
    sf.register_codec("fraction", Fraction, lambda value: str(value), Fraction)
    run(lambda n: Fraction(n, 7), range(3), tmp_path, 1)
    assert read(tmp_path) == [0, Fraction(1, 7), Fraction(2, 7)]


def test_a_row_of_a_tensor_is_sent_without_the_rest():
    torch = pytest.importorskip("torch")
    rows = torch.arange(1 << 20).reshape(1024, -1)
    sent = pickling.dumps(rows[5], "An input", "")
    assert len(sent) < 2 * rows[5].nbytes
    assert torch.equal(pickling.loads(sent, "an input"), rows[5])


def test_progress_shows_the_count_the_rate_and_the_time_left(tmp_path, capsys):
    run(uneven, iter(range(100)), tmp_path, progress=True)
    last = capsys.readouterr().err.split("\r")[-1]
    assert all(words in last for words in ["100/100", "<00:00", "inputs/s", "150 samples"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunk_byte": 1}, "Did you mean 'chunk_bytes'"),
        ({"workers": 1}, "Did you mean 'num_workers'"),
        ({"num_workers": -1}, "num_workers=-1"),
        ({"executor": "dask"}, "concurrent.futures.Executor"),
        ({"executor": "ray", "num_workers": 0}, "Leave out"),
        ({"executor": "ray", "url": "memory://data"}, "Other processes cannot write"),
        ({"on_error": "ignore"}, "'raise', 'skip'"),
        ({"resume": "no"}, "resume='no'"),
        ({"identity": {1, 2}}, "identity cannot be stored"),
        ({"compression": "gzip"}, "compression='gzip'"),
        ({"fn": [1]}, "cannot be called"),
        ({"inputs": "images/"}, "Give a list of inputs"),
        ({"inputs": {1, 2}}, "sorted"),
        ({"inputs": 5}, "cannot be iterated"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        sf.optimize(**{"fn": square, "inputs": range(3), "url": tmp_path, **options})
    assert not any(tmp_path.iterdir())


def test_only_the_dataset_is_left(tmp_path):
    run(uneven, range(500), tmp_path, **SMALL)
    stored = {
        entry.name
        for folder in ("chunks", "dictionaries", "runs")
        for entry in store_of(tmp_path).list(folder)
    }
    assert stored == set(contents_of(tmp_path).files())
