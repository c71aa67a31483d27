"""What this process may use of its machine, within any container's quotas."""

import contextlib
import ctypes
import math
import os
import platform
from pathlib import Path

import psutil

from headlong.runner.topology import read_cores

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Physical cores: two threads on one core only compete for its vector units."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    cores = len(read_cores())
    quota, _, period = _read(_CGROUP / "cpu.max").partition(" ")
    return min(cores, math.ceil(int(quota) / int(period))) if quota.isdigit() else cores


def available_memory() -> int:
    available: int = psutil.virtual_memory().available
    limit = _read(_CGROUP / "memory.max")
    return min(available, int(limit) - psutil.Process().memory_info().rss) if limit.isdigit() else available


def trim_heap() -> None:
    """Returns freed memory to the system. glibc would keep hundreds of megabytes of loading's temporaries."""
    with contextlib.suppress(AttributeError, OSError):  # other C libraries have no such call
        ctypes.CDLL(None).malloc_trim(0)


def processor_name() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
