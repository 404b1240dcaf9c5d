"""How many cores this process may keep busy."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path, PurePosixPath


def usable_cpus() -> int:
    """Return the number of processors that this process may use, within its container's CPU quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(count, cpu_quota(Path("/")) or count)


def cpu_quota(root: Path) -> int | None:
    """Return the tightest quota of this process's cgroup and those above it, in whole cores, or None."""
    try:
        memberships = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    except OSError:  # not Linux
        return None
    quotas = []
    for membership in memberships:
        controllers, _, path = membership.partition(":")[2].partition(":")
        if not controllers:  # cgroup v2
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            # A container may see only its own group, at the top. One with no quota says "max" or -1.
            with contextlib.suppress(OSError, ValueError):
                words = " ".join((mount / folder / name).read_text() for name in files).split()
                quota, period = map(int, words)
                if quota > 0:
                    quotas.append(-(-quota // period))
    return min(quotas, default=None)
