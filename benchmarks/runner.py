"""A process that imports one library once, then forks a fresh child for each job on its standard input."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import json
import os
import select
import signal
import sys
import traceback
from types import ModuleType
from typing import NoReturn

from benchmarks import measure
from benchmarks.job import Figures, Job

EXIT_SECONDS = 1

# What torch's workers and PIL would otherwise import on the clock.
COMMON_IMPORTS = (
    "torch.utils.data",
    "multiprocessing.popen_fork",
    "multiprocessing.queues",
    "multiprocessing.resource_sharer",
    "multiprocessing.sharedctypes",
    "multiprocessing.synchronize",
    "numpy.random",
    "PIL.JpegImagePlugin",
)


def _child(library: ModuleType, job: Job, pipe: int) -> NoReturn:
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    before = set(sys.modules)
    try:
        figures = getattr(measure, job.action)(library, job)
    except BaseException as error:  # noqa: BLE001 - whatever a library raises is its result
        traceback.print_exc()
        # An error from a torch worker has its whole traceback for a message.
        figures = {"error": traceback.format_exception_only(error)[-1].strip().splitlines()[-1][:300]}
    figures["imported"] = [name for name in list(sys.modules) if name not in before]
    os.write(pipe, json.dumps(figures).encode() + b"\n")
    atexit._run_exitfuncs()  # mosaic frees its named shared memory here.
    os._exit(0)


def _run(library: ModuleType, job: Job) -> Figures:
    source, sink = os.pipe()
    if not (pid := os.fork()):
        _child(library, job, sink)
    os.close(sink)
    ended = os.pidfd_open(pid)
    try:
        with open(source) as answer:
            ready, _, _ = select.select([source, ended], [], [], job.timeout)
            if not ready:
                return {"error": f"no result in {job.timeout:.0f} s"}
            if source not in ready or not (line := answer.readline()):
                return {"error": "the process died"}
        select.select([ended], [], [], EXIT_SECONDS)
        return dict(json.loads(line))
    finally:
        # Workers that a cut run left behind would slow the next run.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(ended)


def _import_ahead(names: list[str]) -> bool:
    """Import what a run imported lazily, so that no later run pays for it. Return whether there was any."""
    count = len(sys.modules)
    for name in names:
        with contextlib.suppress(ImportError):  # Some entries of sys.modules are made by hand.
            importlib.import_module(name)
    return len(sys.modules) > count


def main(module: str) -> None:
    """Answer each line of JSON with one. What the libraries print goes to standard error."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that a running child is ended too
    for name in COMMON_IMPORTS:
        importlib.import_module(name)
    library = importlib.import_module(module)
    print(json.dumps({"version": library.VERSION}), file=answers)
    for line in sys.stdin:
        figures = _run(library, Job(**json.loads(line)))
        figures["imported"] = _import_ahead(figures.get("imported", []))
        print(json.dumps(figures), file=answers)


if __name__ == "__main__":
    main(sys.argv[1])
