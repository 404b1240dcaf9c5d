"""Runs a script under real torchrun on loopback, as one node or several."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.servers import free_port

ROOT = Path(__file__).parents[2]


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
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        **(env or {}),
    }
    command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(node_envs)}"]
    command += [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command += ["--local-addr=127.0.0.1"]
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        launchers = []
        try:
            for node, own in enumerate(node_envs):
                launchers.append(
                    subprocess.Popen(
                        [*command, f"--node-rank={node}", str(script), *map(str, arguments)],
                        env={name: str(value) for name, value in (shared | own).items()},
                        cwd=cwd,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                    )
                )
            failure = _wait(launchers, timeout)
        finally:
            for launcher in launchers:
                kill_tree(launcher)
        log.seek(0)
        output = log.read()
    if failure:
        raise LaunchError(f"torchrun {script} {failure}:\n{output}")
    return output


def kill_tree(process):
    """SIGKILL a Popen and all its descendants. torchrun gives each rank a process group of its own."""
    if process.poll() is None:
        family = []
        with contextlib.suppress(psutil.NoSuchProcess):
            family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def _wait(launchers, timeout):
    """Return what went wrong, as soon as anything does, or None once all have succeeded."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        codes = [launcher.poll() for launcher in launchers]
        if any(codes):
            return f"failed, with the exit codes {codes}"
        if None not in codes:
            return None
        time.sleep(0.05)
    return f"did not finish in {timeout} s"
