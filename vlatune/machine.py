"""Report this machine's CPU, and the cores and memory that this process may use.

In a container, Linux control groups (cgroups) may allow much less than the machine has.
"""

import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")  # lists the cgroups that this process is in
CPUINFO = Path("/proc/cpuinfo")
SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")


class MemoryLimit(NamedTuple):
    """Where a cgroup states one limit on memory, and how much of it is in use."""

    limit_file: str
    usage_file: str
    cache_key: str  # the entry of memory.stat for file cache, which the kernel can reclaim


MEMORY_LIMITS = (
    MemoryLimit("memory.max", "memory.current", "inactive_file"),  # cgroup v2
    MemoryLimit("memory.high", "memory.current", "inactive_file"),  # cgroup v2
    MemoryLimit("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),  # v1
)


def available_cores() -> int:
    """Return the number of cores that this process's CPU affinity and cgroup quotas allow."""
    get_affinity = getattr(os, "sched_getaffinity", None)  # Linux only
    cores = len(get_affinity(0)) if get_affinity else os.cpu_count() or 1
    for cgroup in _cgroup_folders("cpu"):
        words = _read_words(cgroup / "cpu.max")
        if not words:  # cgroup v1 keeps the two numbers in separate files
            words = _read_words(cgroup / "cpu.cfs_quota_us")
            words += _read_words(cgroup / "cpu.cfs_period_us")
        if len(words) != 2:
            continue
        quota_us, period_us = words
        if quota_us.isdigit():  # "max" and "-1" mean that there is no quota
            cores = min(cores, math.ceil(int(quota_us) / int(period_us)))
    return cores


def available_memory_bytes() -> int:
    """Return how much more memory this process can use, on this machine and in its cgroups."""
    free_bytes = psutil.virtual_memory().available
    for cgroup in _cgroup_folders("memory"):
        words = _read_words(cgroup / "memory.stat")
        statistics = dict(zip(words[::2], words[1::2], strict=False))
        for source in MEMORY_LIMITS:
            limit = _read_text(cgroup / source.limit_file).strip()
            if not limit.isdigit():
                continue
            usage = int(_read_text(cgroup / source.usage_file).strip() or 0)
            reclaimable = int(statistics.get(source.cache_key, 0))
            free_bytes = min(free_bytes, int(limit) - (usage - reclaimable))
    return max(free_bytes, 0)


def cpu_name() -> str:
    """Return the CPU's model name, or its architecture where the model is unknown."""
    for line in _read_text(CPUINFO).splitlines():
        if line.startswith("model name"):
            _, _, name = line.partition(":")
            return " ".join(name.split())
    return platform.processor() or platform.machine()


def cpu_wait_seconds() -> float:
    """Return the total time that this thread has waited for a free core. This is 0 off Linux."""
    words = _read_words(SCHEDULER_STATISTICS)
    if not words:
        return 0.0
    waiting_ns = int(words[1])  # the file holds: time running, time waiting, time slices
    return waiting_ns / 1e9


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, whose limits all apply."""
    for line in _read_text(MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # cgroup v2 has one tree for all controllers
            root = CGROUPS
        elif controller in controllers.split(","):
            root = CGROUPS / controller
        else:
            continue
        cgroup = Path(name.lstrip("/"))
        yield root / cgroup
        for ancestor in cgroup.parents:
            yield root / ancestor


def _read_words(file: Path) -> list[str]:
    return _read_text(file).split()


def _read_text(file: Path) -> str:
    """Return the file's text, or "" if it cannot be read."""
    try:
        return file.read_text()
    except OSError:
        return ""
