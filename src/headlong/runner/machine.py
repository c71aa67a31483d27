"""The cores and memory that this process may use under cgroups and rlimits, and their split among ranks and shards."""

import contextlib
import ctypes
import math
import os
import platform
import resource
from collections.abc import Iterator
from itertools import groupby, pairwise
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Physical cores: two threads on one core only compete for its vector units."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    quotas = [
        (
            _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        ).split()
        for group in _control_groups("cpu")
    ]
    limits = [math.ceil(int(quota[0]) / int(quota[1])) for quota in quotas if quota and quota[0].isdigit()]
    return min([len(read_cores()), *limits])


def available_memory() -> int:
    available: int = psutil.virtual_memory().available
    for group in _control_groups("memory"):
        for limit, usage, prefix in ("max", "current", ""), ("limit_in_bytes", "usage_in_bytes", "total_"):
            if (most := _read(group / f"memory.{limit}")).isdigit():
                stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
                droppable = sum(int(stats.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                available = min(available, int(most) - int(_read(group / f"memory.{usage}") or 0) + droppable)
    for kind, used in (resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data"):  # these count untouched pages too
        if (allowed := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            available = min(available, allowed - getattr(psutil.Process().memory_info(), used, 0))
    return max(0, available)


def trim_heap() -> None:
    """Returns freed memory to the system. glibc would keep hundreds of megabytes of loading's temporaries."""
    with contextlib.suppress(AttributeError, OSError):  # other C libraries have no such call
        ctypes.CDLL(None).malloc_trim(0)


def processor_name() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _control_groups(controller: str) -> Iterator[Path]:
    """The process's cgroup (v1 or v2) and all its ancestors. A container may see its own as the root."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = PurePosixPath(name.lstrip("/"))
            yield from (_CGROUP / (controllers and controller) / path for path in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


_SYSTEM = Path("/sys/devices/system")


class Core(NamedTuple):
    node: int
    cpus: tuple[int, ...]  # its hardware threads


def read_cores() -> list[Core]:
    """The physical cores within the process's cpuset, node by node."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    node_of = {
        cpu: int(path.parent.name[4:]) for path in _SYSTEM.glob("node/node*/cpulist") for cpu in _read_list(path)
    }
    siblings = {cpu: _read_list(_SYSTEM / f"cpu/cpu{cpu}/topology/thread_siblings_list") & allowed for cpu in allowed}
    return sorted({Core(node_of.get(cpu, 0), tuple(sorted(own | {cpu}))) for cpu, own in siblings.items()})


def count_nodes(cores: list[Core]) -> int:
    return len({core.node for core in cores})


def split_cores(cores: list[Core], count: int) -> list[list[Core]]:
    """Splits the cores. No part spans two NUMA nodes if `count` divides evenly among them. Too few are shared."""
    nodes = [list(own) for _, own in groupby(cores, key=lambda core: core.node)]
    if len(nodes) > 1 and count % len(nodes) == 0:
        return [part for node in nodes for part in split_cores(node, count // len(nodes))]
    return [
        cores[start : max(stop, start + 1)]
        for start, stop in pairwise(len(cores) * i // count for i in range(count + 1))
    ]


def cpus_of(cores: list[Core]) -> list[int]:
    return [cpu for core in cores for cpu in core.cpus]


def _read_list(path: Path) -> set[int]:
    """Reads a CPU list in Linux's format, such as 0-3,8."""
    try:
        runs = [run.split("-") for run in path.read_text().strip().split(",") if run]
    except OSError:
        return set()
    return {cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1)}
