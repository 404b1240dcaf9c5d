"""How workers start and end, seen from outside."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.launch import with_root
from tests.support.optimizing import Calls, read, run, script, square, wait_for

UNGUARDED = """
import dataclasses, sys
import streamfmt as sf

@dataclasses.dataclass
class Point:
    x: int

print("top")
offset = 10
heavy = lambda: sorted({"torch", "s3fs"} & set(sys.modules))
sf.optimize(lambda p: [p.x + offset, *heavy()], map(Point, range(5)), sys.argv[1], 2, progress=False)
print(heavy())
"""

BY_PATH = """
import importlib.util, sys
import streamfmt as sf

spec = importlib.util.spec_from_file_location("nowhere_on_the_path", sys.argv[2])
module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
sf.optimize(module.double, range(3), sys.argv[1], 1, progress=False)
"""

STUCK = """
calls = Calls({calls!r})
def stuck(n):
    calls.note(n)
    {work}
sf.optimize(stuck, range(2), url, 2, **options)
"""


def python(*args, cwd):
    env = with_root()
    return subprocess.run(
        [sys.executable, *args], cwd=cwd, env=env, text=True, capture_output=True, check=True
    )


def have_ended(pids):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(alive, pids))


@pytest.mark.parametrize("how", [["job.py"], ["-c", UNGUARDED]], ids=["script", "command"])
def test_a_main_module_with_no_guard_runs_once_and_no_process_loads_torch(tmp_path, how):
    (tmp_path / "job.py").write_text(UNGUARDED)
    result = python(*how, "data", cwd=tmp_path)
    assert (result.stdout, result.stderr) == ("top\n[]\n", "")
    assert read(tmp_path / "data") == [[10], [11], [12], [13], [14]]


def test_a_function_of_a_module_that_no_import_finds_is_sent_along(tmp_path):
    (tmp_path / "code.txt.py").write_text("def double(n):\n    return 2 * n\n")
    python("-c", BY_PATH, "data", "code.txt.py", cwd=tmp_path)
    assert read(tmp_path / "data") == [0, 2, 4]


def test_a_run_leaves_no_process_or_descriptor(tmp_path):
    calls, this = Calls(tmp_path / "calls"), psutil.Process()
    before = this.num_fds()
    run(calls.note, range(10), tmp_path / "data", 2)
    assert not any(map(psutil.pid_exists, calls.processes))
    assert this.num_fds() <= before


def test_fn_can_print_and_leave_a_file_open(tmp_path, capfd):
    files = []

    def chatty(n):
        files.append(open(tmp_path / "log", "a"))  # noqa: SIM115
        files[-1].write("written")
        print("from a worker")
        return square(n)

    run(chatty, [1], tmp_path / "data", 1)
    assert capfd.readouterr().out == "from a worker\n"
    assert (tmp_path / "log").read_text() == "written"


def test_workers_die_with_a_parent_that_is_killed(tmp_path):
    calls = Calls(tmp_path / "calls")
    # On Linux even a worker that never lets go of the GIL.
    work = "sum(range(10**12))" if sys.platform == "linux" else "time.sleep(600)"
    with script(STUCK.format(calls=str(calls.path), work=work), tmp_path / "data") as parent:
        wait_for(lambda: len(calls.processes) == 2)
        parent.kill()
        wait_for(lambda: have_ended(calls.processes), 30)


def test_ctrl_c_stops_the_workers_with_one_traceback(tmp_path):
    calls = Calls(tmp_path / "calls")
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    code += STUCK.format(calls=str(calls.path), work="time.sleep(600)")
    with script(code, tmp_path / "data", stderr=subprocess.PIPE, process_group=0) as parent:
        wait_for(lambda: len(calls.processes) == 2)
        os.killpg(parent.pid, signal.SIGINT)
        errors = parent.communicate(timeout=60)[1]
    assert errors.count("Traceback") == 1
    assert errors.endswith("KeyboardInterrupt\n")
    assert have_ended(calls.processes)
    assert not [path for path in (tmp_path / "data").rglob("*") if path.is_file()]
