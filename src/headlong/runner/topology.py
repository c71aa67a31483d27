"""Which processors a rank and its NUMA shards get, of those that the process may use."""

import os
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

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
    """No part spans two nodes if each node can have the same number of parts. Too few cores are shared."""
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
    """In the kernel's form, such as 0-3,8."""
    try:
        runs = [run.split("-") for run in path.read_text().strip().split(",") if run]
    except OSError:
        return set()
    return {cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1)}
