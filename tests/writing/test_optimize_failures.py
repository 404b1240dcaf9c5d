"""Inputs that fail, workers that die, and stores that go down."""

import itertools
import json
import multiprocessing
import os
import signal
import threading
import time
import traceback
from concurrent.futures import ProcessPoolExecutor

import pytest

from streamfmt.errors import (
    InputError,
    NotFoundError,
    OptionError,
    SampleError,
    StorageError,
    UnsupportedValueError,
    WorkerError,
)
from streamfmt.writing import pipeline
from streamfmt.writing.optimize import bundles, jobs, schedule
from streamfmt.writing.skipped import Failure, Skipped
from tests.support.optimizing import contents_of, journal_files, layout, read, run, square, uneven


def test_an_error_names_its_input_and_keeps_its_type_and_traceback(place):
    def parse(text):
        return json.loads(text)

    run(square, [1], place)
    with pytest.raises(json.JSONDecodeError, match=r"input 37 \('\{oops'\): JSONDecodeError") as caught:
        run(parse, [*map(str, range(37)), "{oops", "38"], place, 2, mode="append")
    assert isinstance(caught.value, SampleError)
    assert "in parse" in "".join(traceback.format_exception(caught.value))
    assert read(place) == [square(1)]


def test_an_error_that_cannot_be_pickled_keeps_its_type(tmp_path):
    class Awkward(Exception):
        def __init__(self, code, text):
            super().__init__(f"{text} ({code})")
            self.code, self.lock = code, threading.Lock()

    def fail(n):
        raise Awkward(7, "no luck")

    with pytest.raises(Awkward, match=r"input 0 \(5\): Awkward: no luck \(7\)") as caught:
        run(fail, [5], tmp_path, 1)
    assert caught.value.code == 7
    assert journal_files(tmp_path) == []


def test_of_several_errors_the_first_in_order_is_raised():
    later_failed = threading.Event()

    def fail(n):
        if n == 0:
            later_failed.wait(60)
            time.sleep(0.05)
        later_failed.set()
        raise KeyError(n)

    with pytest.raises(KeyError, match="input 0"):
        run(fail, range(2), "memory://first-error", 2)


def test_a_stray_stop_iteration_is_an_error(tmp_path):
    with pytest.raises(SampleError, match=r"input 0 \(\[\]\): StopIteration"):
        run(lambda items: next(iter(items)), [[]], tmp_path)


def test_a_huge_input_is_named_briefly(tmp_path):
    with pytest.raises(ValueError, match="input 0") as caught:
        run(lambda data: json.loads("{"), [bytes(1 << 20)], tmp_path)
    assert len(str(caught.value)) < 600


@pytest.mark.parametrize(
    ("sample", "message"), [({"x": object()}, "key 'x': type object"), ({"k" * 2000: 1}, "the key 'kkk")]
)
def test_a_refused_sample_names_its_input(tmp_path, sample, message):
    with pytest.raises(UnsupportedValueError, match=rf"input 2 \(2\): {message}"):
        run(lambda n: sample if n == 2 else n, range(4), tmp_path)


def test_an_error_of_the_inputs_passes_unchanged_and_commits_nothing(tmp_path):
    error = InputError("line 3 is bad")

    def inputs():
        yield from range(3)
        raise error

    with pytest.raises(InputError) as caught:
        run(square, inputs(), tmp_path, on_error="skip")
    assert caught.value is error
    with pytest.raises(NotFoundError):
        read(tmp_path)


def test_skipping_reports_each_input_that_failed(tmp_path, caplog):
    report = run(int, ["1", "two", "3", None], tmp_path, 2, on_error="skip")
    assert read(tmp_path) == [1, 3]
    assert [failure.input for failure in report.failures] == ["two", None]
    assert report.failures[0].error.startswith("input 1 ('two'): ValueError: invalid literal")
    assert "Skipped input 3 (None): TypeError" in caplog.text


@pytest.mark.parametrize("before", [1, 30, 3000], ids=["held", "packed", "stored"])
def test_a_skipped_generator_leaves_none_of_its_samples(tmp_path, monkeypatch, before):
    monkeypatch.setattr(bundles, "_LARGE_BYTES", 5000)
    monkeypatch.setattr(jobs, "_RUN_BYTES", 200)

    def some(n):
        if n % 10 == 7:
            yield Skipped("this is taken back too")
            yield from itertools.repeat(-1, before)
            raise ValueError("too late")
        yield n

    report = run(some, range(30), tmp_path / "data", on_error="skip", chunk_bytes=5000)
    assert [failure.input for failure in report.failures] == [7, 17, 27]
    run(int, [n for n in range(30) if n % 10 != 7], tmp_path / "clean", chunk_bytes=5000)
    assert layout(tmp_path / "data") == layout(tmp_path / "clean")


def test_a_dictionary_that_a_skipped_input_trained_is_not_taken_for_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(bundles, "_LARGE_BYTES", 1000)
    monkeypatch.setattr(pipeline, "PILOT_BYTES", 30_000)
    texts = [sample for n in range(300) for sample in uneven(n)]

    def large(n):
        yield from texts if n in (5, 6) else ()
        if n == 5:
            raise ValueError("too late")

    monkeypatch.setattr(schedule, "_TASK_SECONDS", 1000)  # so that one task gets both
    run(large, iter(range(9)), tmp_path, on_error="skip", chunk_bytes=2000)
    assert contents_of(tmp_path).dictionaries
    assert read(tmp_path) == texts


def test_a_generator_reports_bad_records_and_goes_on(tmp_path):
    def records(text):
        yield None
        yield Skipped("line 2 is bad")
        try:
            yield object()
        except UnsupportedValueError:
            yield Skipped("line 3 is refused")
        yield len(text)

    report = run(records, ["short", "x" * 100_000], tmp_path)
    assert read(tmp_path) == [None, 5, None, 100_000]
    assert report.failures[:2] == [Failure("short", "line 2 is bad"), Failure("short", "line 3 is refused")]
    assert [len(failure.input) < 500 for failure in report.failures[2:]] == [True, True]


def _fork_and_die():
    worker, parent = os.getpid(), os.getppid()
    if os.fork() == 0:  # the child holds the worker's socket open until the run has noticed
        while os.path.exists(f"/proc/{worker}") and os.path.exists(f"/proc/{parent}"):
            time.sleep(0.05)
    os._exit(4)


@pytest.mark.parametrize(
    ("die", "reason"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "it was killed"),
        (lambda: exec("raise SystemExit(0)"), "it exited with status 0"),
        (_fork_and_die, "it exited with status 4"),
    ],
    ids=["killed", "exits", "leaves a child"],
)
def test_a_dead_worker_is_an_error_that_names_its_input(tmp_path, die, reason):
    with pytest.raises(WorkerError, match=rf"died while on input 613 \(613\): {reason}"):
        run(lambda n: die() if n == 613 else n, range(1000), tmp_path, 2, on_error="skip")
    with pytest.raises(NotFoundError):
        read(tmp_path)


def test_a_dead_worker_on_s3_commits_nothing(s3):
    with pytest.raises(WorkerError, match=r"input 13 \(13\)"):
        run(lambda n: os._exit(1) if n == 13 else n, range(20), s3, 1)
    with pytest.raises(NotFoundError):
        read(s3)


def test_a_broken_executor_is_an_error_that_names_its_inputs(tmp_path):
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with executor, pytest.raises(WorkerError, match=r"died while on input 0 \(3\)"):
        run(os._exit, [3], tmp_path, None, executor=executor)


def test_what_cannot_be_sent_to_a_worker_is_named(tmp_path):
    lock = threading.Lock()
    with pytest.raises(WorkerError, match=r"fn.* cannot be sent.*num_workers=0"):
        run(lambda n: lock.locked(), [1], tmp_path, 1)
    with pytest.raises(WorkerError, match="An input cannot be sent"):
        run(str, [lock], tmp_path, 1)
    assert journal_files(tmp_path) == []


def test_an_append_of_other_classes_is_refused_before_any_work(tmp_path):
    run(int, [0], tmp_path, metadata={"classes": ["cat"]})
    with pytest.raises(OptionError, match="would mean two things"):
        run(int, ["never reached"], tmp_path, mode="append", metadata={"classes": ["dog"]})


def test_a_failed_upload_is_never_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(bundles, "_LARGE_BYTES", 1000)
    (tmp_path / "chunks").touch()  # so that no chunk can be written
    with pytest.raises(StorageError, match="chunks"):
        run(lambda n: iter(range(n)), [5000], tmp_path, on_error="skip", chunk_bytes=1000)
    with pytest.raises(NotFoundError):
        read(tmp_path)


def test_a_flaky_store_changes_nothing(s3, proxy, tmp_path):
    requests = itertools.count()
    proxy.fault = lambda request: "reset" if next(requests) % 4 == 3 else None
    run(square, range(300), s3, storage_options=proxy.options, chunk_size=50)
    assert read(s3) == list(map(square, range(300)))
    assert journal_files(s3) == []
