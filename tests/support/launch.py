"""Runs a script under real torchrun on loopback, as one node or several."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

from testbed.servers import free_port

ROOT = Path(__file__).parents[2]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class LaunchError(AssertionError):
    """A rank failed, or the job ran out of time. The message holds all its output."""


def with_root():
    """Return the environment of a process that can import `tests.support`."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path}


def torchrun(script, *arguments, ranks=2, nodes=1, env=None, node_envs=None, timeout=240, cwd=None):
    """Run `script` on `nodes` nodes of `ranks` ranks each, and return all that they printed.

    `env` adds variables for every node. `node_envs` is a list with a dict for each node, and sets their
    number. The script calls `init_process_group("gloo")` itself, and can import `tests.support`.
    """
    node_envs = node_envs or [{}] * nodes
    shared = {
        **with_root(),
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "OMP_NUM_THREADS": "1",
        **(env or {}),
    }
    options = [f"--nnodes={len(node_envs)}", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    options += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    # The launcher is a fork, which has torch loaded already. It starts the ranks as new interpreters.
    from torch.distributed.run import main

    def launch(node, own, log):
        os.environ.update({name: str(value) for name, value in (shared | own).items()})
        os.chdir(cwd or ".")
        for descriptor, file in enumerate([os.open(os.devnull, os.O_RDONLY), log.fileno(), log.fileno()]):
            os.dup2(file, descriptor)
        sys.stdout = sys.stderr = log
        main([*options, f"--node-rank={node}", str(script), *map(str, arguments)])

    with tempfile.TemporaryFile("a+", errors="replace") as log:
        launchers = []
        try:
            for node, own in enumerate(node_envs):
                launcher = multiprocessing.get_context("fork").Process(target=launch, args=(node, own, log))
                launcher.start()
                launchers.append(launcher)
            failure = _wait(launchers, timeout)
        finally:
            for launcher in launchers:
                if launcher.is_alive():
                    _kill_family(launcher.pid)
                launcher.join()
        log.seek(0)
        output = log.read()
    if failure:
        raise LaunchError(f"torchrun {script} {failure}:\n{output}")
    return output


def kill_tree(process):
    """SIGKILL a Popen and all its descendants, whatever their process groups."""
    if process.poll() is None:
        _kill_family(process.pid)
    process.wait()


def _kill_family(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        head = psutil.Process(pid)
        for member in [head, *head.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


def _wait(launchers, timeout):
    """Return what went wrong, as soon as anything does, or None once all have succeeded."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        codes = [launcher.exitcode for launcher in launchers]
        if any(codes):
            return f"failed, with the exit codes {codes}"
        if None not in codes:
            return None
        time.sleep(0.05)
    return f"did not finish in {timeout} s"
