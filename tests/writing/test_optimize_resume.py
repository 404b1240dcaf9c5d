"""Runs that are interrupted and continued, and runs that share a folder."""

import contextlib
import dataclasses
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from streamfmt.errors import ExistsError, NotFoundError, StateError
from streamfmt.writing.optimize import bundles, journal, runs, schedule
from streamfmt.writing.optimize.inputs import InputStream
from streamfmt.writing.skipped import Skipped
from tests.support.optimizing import (
    ROOT,
    Calls,
    contents_of,
    journal_files,
    layout,
    read,
    run,
    script,
    square,
    store_of,
    uneven,
    wait_for,
)

STOPS_AT_600 = """
def fn(n):
    time.sleep(600 * (n >= 600))
    return uneven(n)
sf.optimize(fn, range(1000), url, 2, chunk_size={chunk_size}, **options)
"""

DIES_AFTER_COMMIT = """
from streamfmt.writing.optimize.journal import Journal
Journal.finish = lambda self: os.kill(os.getpid(), 9)
sf.optimize(square, range(50), url, 0, mode={mode!r}, **options)
"""


class Stop(Exception):
    pass


def interrupt(fn, inputs, place, at, **options):
    """Run until the input `at`, which fails."""

    def failing(n):
        if n == at:
            raise Stop
        return fn(n)

    with pytest.raises(Stop):
        run(failing, inputs, place, **options)


def counting(fn, seen):
    return lambda n: seen.append(n) or fn(n)


def recorded(place):
    """Return the inputs whose work a journal holds."""
    records = [spans for found in runs.list_runs(store_of(place)) for spans in found.records().values()]
    return {n for spans in records for span in spans for n in range(span.start, span.stop)}


@pytest.mark.parametrize("chunk_size", [100, None], ids=["in chunks", "before the first chunk"])
def test_a_killed_run_keeps_its_finished_work(place, tmp_path, chunk_size):
    with script(STOPS_AT_600.format(chunk_size=chunk_size), place):
        done = wait_for(lambda: len(done := recorded(place)) >= 300 and done)
    with pytest.raises(NotFoundError):
        read(place)
    secret = (place.options or {}).get("secret", "no secret").encode()
    assert not any(secret in store_of(place).read(name) for name in journal_files(place) if "tmp" not in name)
    with pytest.raises(StateError, match="it had 1,000 inputs, and now there are 999"):
        run(uneven, range(999), place, resume=True, chunk_size=chunk_size)
    with pytest.raises(StateError, match=f"chunk_size was {chunk_size}, and is now 7"):
        run(uneven, range(1000), place, resume=True, chunk_size=7)

    seen = []
    assert run(counting(uneven, seen), range(1000), place, resume=True, chunk_size=chunk_size).samples == 1500
    assert not done & set(seen)
    run(uneven, range(1000), tmp_path / "unbroken", chunk_size=chunk_size)
    assert layout(place) == layout(tmp_path / "unbroken")
    assert contents_of(place).files() == contents_of(tmp_path / "unbroken").files()
    assert read(place) == [sample for n in range(1000) for sample in uneven(n)]
    assert journal_files(place) == []


@pytest.mark.parametrize("seed", range(10))
def test_any_interruptions_and_lost_records_give_the_unbroken_result(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(bundles, "_LARGE_BYTES", 1000)
    monkeypatch.setattr(schedule, "_MAX_INPUTS", rng.choice([3, 100]))
    monkeypatch.setattr(journal, "_SAVE_SECONDS", (0, rng.choice([0, 1])))
    counts = [rng.choice([0, 1, 1, 4, 4, 4, 4, 45]) for _ in range(80)]
    options = {"chunk_bytes": 1000, "block_bytes": 400, "chunk_size": rng.choice([None, 30]), "resume": True}

    def fn(n):
        yield from [Skipped(f"in {n}")] * (n % 9 == 0)
        yield from range(n, n + counts[n])

    url, unbroken = f"memory://resumed/{seed}", f"memory://unbroken/{seed}"
    expected = run(fn, range(80), unbroken, **options)
    for at in sorted(rng.sample(range(80), 3)):
        if at not in recorded(url):
            interrupt(fn, iter(range(80)), url, at, num_workers=rng.randrange(3), **options)
        for name in journal_files(url):
            if name.endswith(".record") and rng.random() < 0.2:
                store_of(url).delete(name)
    done, seen = recorded(url), []
    assert run(counting(fn, seen), iter(range(80)), url, rng.randrange(3), **options) == expected
    assert sorted(seen) == sorted(set(range(80)) - done)
    assert layout(url) == layout(unbroken)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (range(1, 101), {}, "its first input differed"),
        ([*range(99), 0], {}, "some of its inputs differed"),
        (iter([0, 1, 5, *range(3, 100)]), {}, r"some of its first \d+ inputs differed"),
        (iter(range(20)), {}, "more inputs than the 20"),
        (range(100), {"compression": None}, r"compression was 'zstd:\d', and is now None"),
        (range(100), {"mode": "overwrite"}, "mode was 'create', and is now 'overwrite'"),
        (range(100), {"metadata": {"a": 1}}, r"metadata was \{\}"),
        (range(100), {"identity": {"sizes": [1, 3]}}, r"identity\['sizes'\]\[1\] was 2, and is now 3"),
    ],
)
def test_a_resume_that_differs_is_refused_and_loses_nothing(tmp_path, inputs, options, message):
    first = {"identity": {"sizes": (1, 2)}, "chunk_size": 25}
    interrupt(square, range(100), tmp_path, 60, **first)
    with pytest.raises(StateError, match=f"{message}.*resume=False"):
        run(square, inputs, tmp_path, resume=True, **{**first, **options})
    seen = []
    run(counting(square, seen), list(range(100)), tmp_path, resume=True, **first)
    assert seen == list(range(60, 100))
    assert read(tmp_path) == list(map(square, range(100)))


def test_a_resume_may_begin_to_skip_and_may_not_stop(tmp_path):
    texts = ["1", "x", "3", "4"]
    with pytest.raises(ValueError, match="input 1"):
        run(int, texts, tmp_path)

    def ctrl_c_at_the_last(text):
        if text == "4":
            raise KeyboardInterrupt
        return int(text)

    with pytest.raises(KeyboardInterrupt):
        run(ctrl_c_at_the_last, texts, tmp_path, resume=True, on_error="skip")
    with pytest.raises(StateError, match='on_error was "skip", and left out input 1'):
        run(int, texts, tmp_path, resume=True)
    report = run(int, texts, tmp_path, resume=True, on_error="skip")
    assert ([failure.input for failure in report.failures], read(tmp_path)) == (["x"], [1, 3, 4])


def test_without_resume_a_run_starts_afresh_and_clears_the_old_journal(tmp_path):
    interrupt(square, range(100), tmp_path, 60)
    run(abs, range(10), tmp_path)
    assert (read(tmp_path), journal_files(tmp_path)) == (list(range(10)), [])
    with pytest.raises(ExistsError):
        run(abs, range(10), tmp_path, resume=True)


def test_an_append_leaves_the_journal_of_another_append(tmp_path):
    interrupt(abs, range(10), tmp_path, 6, mode="append")
    run(abs, [100], tmp_path, mode="append")
    seen = []
    run(counting(abs, seen), range(10), tmp_path, mode="append", resume=True)
    assert (seen, read(tmp_path)) == ([6, 7, 8, 9], [100, *range(10)])


@pytest.mark.parametrize("mode", ["create", "append"])
def test_a_run_killed_after_its_commit_does_not_commit_again(tmp_path, mode):
    with script(DIES_AFTER_COMMIT.format(mode=mode), tmp_path) as process:
        assert process.wait() == -9
    run(square, [99], tmp_path, mode="append")
    report = run(square, range(50), tmp_path, mode=mode, resume=True)
    assert (report.samples, report.version) == (50, 1)
    assert read(tmp_path) == list(map(square, [*range(50), 99]))
    assert journal_files(tmp_path) == []


@pytest.mark.parametrize("folder", ["chunks", "dictionaries", "runs"])
def test_work_whose_files_are_gone_or_damaged_is_done_again(tmp_path, folder):
    interrupt(uneven, range(1000), tmp_path, 900, chunk_size=400)
    path = next((tmp_path / folder).glob("*.record" if folder == "runs" else "*"))
    path.write_bytes(path.read_bytes()[:-1]) if folder == "runs" else path.unlink()
    run(uneven, range(1000), tmp_path, chunk_size=400, resume=True)
    assert read(tmp_path) == [sample for n in range(1000) for sample in uneven(n)]


def test_old_chunks_are_in_use_once_their_run_is_resumed_and_are_checked_before_the_commit(tmp_path):
    interrupt(square, range(100), tmp_path, 60, chunk_size=25)
    chunks = {f"chunks/{path.name}" for path in (tmp_path / "chunks").iterdir()}
    for path in tmp_path.rglob("*"):
        os.utime(path, (1e9, 1e9))
    yesterday = time.time() - 86400
    assert runs.files_in_use(store_of(tmp_path), yesterday) == set()

    def delete_a_chunk(n):
        if n == 99:
            assert runs.files_in_use(store_of(tmp_path), yesterday) > chunks
            (tmp_path / min(chunks)).unlink()
        return square(n)

    with pytest.raises(StateError, match="was deleted during the run"):
        run(delete_a_chunk, range(100), tmp_path, chunk_size=25, resume=True)
    run(square, range(100), tmp_path, chunk_size=25, resume=True)
    assert read(tmp_path) == list(map(square, range(100)))


@pytest.mark.parametrize("second", [range(50, 100), range(50)], ids=["other inputs", "the same inputs"])
def test_appends_that_run_at_once_both_land(place, monkeypatch, second):
    monkeypatch.setattr(runs, "HEARTBEAT_SECONDS", 0.1)
    started, other_done = threading.Event(), threading.Event()

    def held(n):
        if n == 40:
            started.set()
            other_done.wait(120)
        return n

    options = {"mode": "append", "resume": True, "chunk_size": 10}
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(run, held, range(50), place, **options)
        started.wait(120)
        try:
            assert run(abs, second, place, **options).version == 1
            assert recorded(place)
        finally:
            other_done.set()
        assert first.result().version == 2
    assert (read(place), journal_files(place)) == ([*second, *range(50)], [])


def test_two_processes_append_at_once(place, tmp_path):
    run(abs, range(100), place)
    calls = Calls(tmp_path / "calls")
    code = (
        "calls = Calls({!r})\n"
        "def meet(n): calls.note(n); wait_for(lambda: len(calls.processes) == 2); return n\n"
        "sf.optimize(meet, {}, url, 0, mode='append', **options)"
    )
    with contextlib.ExitStack() as stack:
        codes = [code.format(str(calls.path), range(start, start + 50)) for start in (100, 150)]
        processes = [stack.enter_context(script(code, place)) for code in codes]
        assert [process.wait() for process in processes] == [0, 0]
    assert sorted(read(place)) == list(range(200))


def test_a_run_of_another_machine_is_taken_over_once_its_heartbeat_has_stood_still(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "_SILENT_SECONDS", 0.3)
    interrupt(square, range(10), tmp_path, 6)
    (heartbeat,) = tmp_path.glob("runs/*.pulse")
    heartbeat.write_bytes(runs.pack_fields({"machine": "elsewhere", "pid": 1, "time": 0, "stopped": False}))
    seen = []
    run(counting(square, seen), range(10), tmp_path, resume=True)
    assert seen == [6, 7, 8, 9]


@dataclasses.dataclass
class Piece:
    path: Path
    tags: set
    weights: np.ndarray


def awkward_inputs():
    loop = []
    loop.append(loop)
    return [Piece(Path("a"), {"x", "y", "z", "w"}, np.arange(3)), 2**80, lambda: 0, loop, range(4), 1j]


def test_inputs_hash_alike_in_every_process_and_differ_by_value():
    code = f"from {__name__} import *; print(InputStream(awkward_inputs()).describe()['all'])"
    env = {**os.environ, "PYTHONHASHSEED": "1"}
    other = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=env, text=True)
    inputs = awkward_inputs()
    assert InputStream(inputs).describe()["all"] == other.strip()
    inputs[0].weights[2] = 9
    assert InputStream(inputs).describe()["all"] != other.strip()
