import os

import pytest

from headlong.runner import machine
from headlong.runner.machine import Core

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="control groups are Linux's")
V1 = "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a"


def pretend(monkeypatch, folder, membership, files):
    for name, text in {"self": membership, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_CGROUP", folder)
    monkeypatch.setattr(machine, "_MEMBERSHIP", folder / "self")
    monkeypatch.setattr(machine, "read_cores", lambda: [Core(0, (cpu, 8 + cpu)) for cpu in range(8)])


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1200000 100000"}, 8),
        ("0::/slice/service", {"slice/cpu.max": "200000 100000", "slice/service/cpu.max": "400000 100000"}, 2),
        (V1, {"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000}, 1),
        (V1, {"cpu/docker/a/cpu.cfs_quota_us": -1, "cpu/docker/a/cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_threads_default_to_the_physical_cores_within_any_quota(monkeypatch, tmp_path, membership, files, cores):
    pretend(monkeypatch, tmp_path, membership, files)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/memory.max": 1000, "a/memory.current": 900, "a/memory.stat": "anon 700\ninactive_file 200"}),
        (V1, {"memory/memory.limit_in_bytes": 1000, "memory/memory.usage_in_bytes": 700}),
    ],
)
def test_memory_is_what_the_whole_group_has_left(monkeypatch, tmp_path, membership, files):
    pretend(monkeypatch, tmp_path, membership, files)
    assert machine.available_memory() == 300
