"""Whole programs that exit, are interrupted or are killed while their workers run."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import pytest
import torch

from tests.support.launch import kill_tree, with_root
from tests.support.loading import running, store, wait_until

PRELUDE = """
import os, sys, threading, time
import torch
import streamfmt as sf

def hang_after_first(samples):
    if samples[0] >= 2:
        threading.Event().wait()
    return os.getpid()

def start(**options):
    dataset = sf.StreamingDataset("data")
    batches = iter(sf.StreamingDataLoader(dataset, 1, collate_fn=hang_after_first, **options))
    print(next(batches), next(batches), end=" ")
    return batches
"""


@pytest.fixture
def run(tmp_path):
    """Starts a program in a folder that has the dataset "data"."""
    store(tmp_path / "data", range(100))

    def run(code, *, as_file=True):
        (tmp_path / "train.py").write_text(code := PRELUDE + textwrap.dedent(code))
        process = subprocess.Popen(
            [sys.executable, *(["train.py"] if as_file else ["-c", code])],
            cwd=tmp_path,
            env=with_root(),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        stack.enter_context(process)
        stack.callback(kill_tree, process)
        return process

    with contextlib.ExitStack() as stack:
        yield run


def test_workers_end_when_the_training_process_is_killed(run):
    process = run("""
        if __name__ == "__main__":
            import multiprocessing
            multiprocessing.set_forkserver_preload(["streamfmt.loader.loader"])
            passes = [start(num_workers=2, multiprocessing_context=way) for way in ("forkserver", "fork")]
            bystander = os.fork()
            if bystander:
                print(bystander, flush=True)
            time.sleep(300)
    """)
    *workers, bystander = map(int, process.stdout.readline().split())
    try:
        assert len(running(workers)) == 4
        process.kill()
        wait_until(lambda: not running(workers))
    finally:
        for pid in running([*workers, bystander]):
            os.kill(pid, signal.SIGKILL)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker ends on a thread of its own")
def test_a_worker_that_holds_the_gil_ends_when_the_training_process_is_killed(run):
    process = run("""
        import ctypes

        def hold_the_gil(_):
            print(os.getpid(), flush=True)
            ctypes.PyDLL(None).sleep(300)

        dataset = sf.StreamingDataset("data", transform=hold_the_gil)
        list(sf.StreamingDataLoader(dataset, num_workers=1, multiprocessing_context="fork"))
    """)
    worker = int(process.stdout.readline())
    try:
        process.kill()
        wait_until(lambda: not running([worker]), 20)
    finally:
        for pid in running([worker]):
            os.kill(pid, signal.SIGKILL)


def test_workers_outlast_a_sigterm_that_the_training_process_handles(run):
    process = run("""
        import multiprocessing, signal

        def slowly(number):
            time.sleep(0.3 * (number == 50))
            return number

        def begin(way):
            dataset = sf.StreamingDataset("data", transform=slowly)
            options = {"num_workers": 1, "prefetch_factor": 1, "persistent_workers": True}
            return sf.StreamingDataLoader(dataset, 10, multiprocessing_context=way, **options)

        if __name__ == "__main__":
            multiprocessing.set_forkserver_preload(["streamfmt.loader.loader"])
            caught = []
            signal.signal(signal.SIGTERM, lambda *_: caught.append(True))
            loaders = [begin(way) for way in ("forkserver", "fork", "spawn")]
            passes = [iter(loader) for loader in loaders]
            next(passes[0]), next(passes[1])
            threading.Timer(0.3, os.killpg, [0, signal.SIGTERM]).start()  # while the spawned worker imports
            next(passes[2])
            while not caught:
                time.sleep(0.01)
            print([len(list(rest)) for rest in passes], [len(list(loader)) for loader in loaders])
    """)
    assert (*process.communicate(), process.returncode) == ("[9, 9, 9] [10, 10, 10]\n", "", 0)


def test_ctrl_c_interrupts_the_training_process_alone(run):
    process = run("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        batches = start(num_workers=2, persistent_workers=True, multiprocessing_context="fork")
        os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))
        try:
            print(flush=True)
            next(batches)
        except KeyboardInterrupt:
            print("while waiting")
        try:
            start(num_workers=2, multiprocessing_context="fork")
        except KeyboardInterrupt:
            print("while forking")
    """)
    workers = list(map(int, process.stdout.readline().split()))
    os.killpg(process.pid, signal.SIGINT)
    assert (*process.communicate(), process.returncode) == ("while waiting\nwhile forking\n", "", 0)
    assert len(workers) == 2
    assert not running(workers)


def test_a_program_exits_quietly_with_passes_under_way(run, tmp_path):
    store(
        tmp_path / "ragged",
        (torch.zeros(1 + number % 5, 2, dtype=torch.bfloat16) for number in range(30_000)),
    )
    process = run("""
        hanging = start(num_workers=2, multiprocessing_context="fork")
        ragged = sf.StreamingDataset("ragged")
        busy = [
            iter(sf.StreamingDataLoader(ragged, 500, num_workers=count, multiprocessing_context="fork"))
            for count in (2, 0)
        ]
        for batches in busy * 8:
            next(batches)
    """)
    output, errors = process.communicate()
    assert (errors, process.returncode) == ("", 0)
    assert len(output.split()) == 2
    assert not running(map(int, output.split()))


def test_a_script_without_a_main_guard_is_told_to_add_one(run):
    process = run("""
        dataset = sf.StreamingDataset("data").select([0] * 100_000)  # more than a pipe holds
        list(sf.StreamingDataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))
    """)
    last_line = process.communicate()[1].splitlines()[-1]
    assert "WorkerError" in last_line
    assert 'if __name__ == "__main__"' in last_line


def test_a_notebooks_functions_and_classes_reach_a_spawned_worker(run):
    code = """
        class Batch:
            def __init__(self, samples):
                self.total = sum(samples)

        def double(number):
            return 2 * number

        dataset = sf.StreamingDataset("data", transform=double)
        [batch] = sf.StreamingDataLoader(
            dataset, 100, collate_fn=Batch, num_workers=1, multiprocessing_context="spawn"
        )
        print(type(batch) is Batch, batch.total)
    """
    assert run(code, as_file=False).communicate() == ("True 9900\n", "")
