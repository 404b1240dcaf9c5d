"""A container's CPU quota."""

import pytest

from streamfmt.processes.cores import cpu_quota

V1 = "3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/\n"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "max 100000\n"}, None),
        ("0::/pod/own\n", {"pod/cpu.max": "50000 100000\n", "pod/own/cpu.max": "400000 100000\n"}, 1),
        (V1, {"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_the_tightest_quota_counts_rounded_up(tmp_path, membership, files, cores):
    assert cpu_quota(tmp_path) is None
    texts = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": own for name, own in files.items()}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == cores
