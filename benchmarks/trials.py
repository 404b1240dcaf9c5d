"""What the separate benchmarks share: taking turns, a new process, and its memory."""

from __future__ import annotations

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")


def take_turns(ways: Mapping[str, Callable[[], Result]], runs: int) -> dict[str, list[Result]]:
    """Return each way's results. They run in turns, so that a machine's drift falls on all alike."""
    results: dict[str, list[Result]] = {name: [] for name in ways}
    for _ in range(runs):
        for name, way in ways.items():
            results[name].append(way())
    return results


def medians(ways: Mapping[str, Callable[[], float]], runs: int) -> dict[str, float]:
    """Return the median of each way's results, from runs in turns."""
    return {name: statistics.median(results) for name, results in take_turns(ways, runs).items()}


def epoch_rate(loader: Iterable[Any], key: str) -> float:
    """Read one epoch, and return its samples a second, counted in the column `key`."""
    began = time.perf_counter()
    return sum(len(batch[key]) for batch in loader) / (time.perf_counter() - began)


def in_new_process(function: Callable[..., Result], *arguments: Any, start: str = "spawn") -> Result:
    """Return the result of a call in a new interpreter, or with `start="fork"` in a copy of this one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        return pool.submit(function, *arguments).result()


def resident_bytes(peak: bool = False) -> int:
    """Return this process's resident memory, now or at its peak. getrusage would count the parent's too."""
    field = "VmHWM" if peak else "VmRSS"
    [kibibytes] = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
