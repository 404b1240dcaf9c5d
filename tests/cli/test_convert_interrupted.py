"""`streamfmt convert` as a real process that is stopped in mid-run, while a download is held back."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

import streamfmt as sf
from streamfmt.storage.store import Store

FILES = 70


@pytest.fixture
def run(s3, proxy, tmp_path):
    """Starts the command on files that it reads through the proxy."""
    store = Store(s3.url, s3.options)
    for number in range(FILES):
        store.write(f"{number:02}.jsonl", b'{"n": %d}' % number)
    command = [sys.executable, "-m", "streamfmt_cli.main", "convert", s3.url, tmp_path / "out", "--workers=1"]
    command += [f"--storage-option={key}={value}" for key, value in proxy.options.items()]
    started = []

    def start(*options):
        started.append(subprocess.Popen([*command, *options], stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def interrupt(run, proxy, out, number):
    """Signal a run that has saved some work and cannot finish. Return its status and what it said."""
    proxy.fault = lambda request: "stall" if request.path.endswith(f"/{FILES - 1}.jsonl") else None
    process = run()
    while not (any(request.fault for request in proxy.log) and list(out.glob("runs/*.record"))):
        assert process.poll() is None
        time.sleep(0.05)
    workers = psutil.Process(process.pid).children()
    process.send_signal(number)
    _, said = process.communicate()  # the workers hold the pipe too, so they have ended
    assert workers and not (out / "index.json").exists()
    proxy.fault = None
    proxy.reset()
    return process.returncode, said


def test_ctrl_c_stops_cleanly_and_the_same_command_continues(run, proxy, tmp_path):
    status, said = interrupt(run, proxy, tmp_path / "out", signal.SIGINT)
    assert (status, said) == (130, "\nInterrupted.\nRun the same command to continue.\n")
    assert run().wait() == 0
    assert [sample["n"] for sample in sf.StreamingDataset(tmp_path / "out")] == list(range(FILES))
    fetched = {request.path.rpartition("/")[2] for request in proxy.log}
    assert "69.jsonl" in fetched and "01.jsonl" not in fetched


def test_a_killed_run_is_not_continued_on_a_changed_file(run, proxy, s3, tmp_path):
    interrupt(run, proxy, tmp_path / "out", signal.SIGKILL)
    Store(s3.url, s3.options).write("01.jsonl", b'{"n": 9}')
    _, said = run().communicate()
    assert "01.jsonl" in said and "--restart" in said and len(said.splitlines()) == 1
    assert run("--restart").wait() == 0
    assert [sample["n"] for sample in sf.StreamingDataset(tmp_path / "out")[:3]] == [0, 9, 2]
