"""The processor, and the cores and memory that this process may use within a container's limits."""

import contextlib
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
CPUINFO = Path("/proc/cpuinfo")
SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")
# The limit, the use, and memory.stat's name for the file cache that can be dropped.
MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),  # cgroup v2
    ("memory.high", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),  # v1
)


def available_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)  # Linux only
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    for group in _groups("cpu"):
        words = _words(group / "cpu.max")
        words = words or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():  # no limit is "max", or -1
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return cores


def available_memory_bytes() -> int:
    free = psutil.virtual_memory().available
    for group in _groups("memory"):
        words = _words(group / "memory.stat")
        statistics = dict(zip(words[::2], words[1::2], strict=False))
        for limit_file, use_file, cache in MEMORY_FILES:
            limit = "".join(_words(group / limit_file))
            if limit.isdigit():
                used = int("".join(_words(group / use_file)) or 0) - int(statistics.get(cache, 0))
                free = min(free, int(limit) - used)
    return max(free, 0)


def cpu_name() -> str:
    names = [line.partition(":")[2] for line in _lines(CPUINFO) if line.startswith("model name")]
    return " ".join(names[0].split()) if names else platform.processor() or platform.machine()


def cpu_wait_seconds() -> float:
    """How long this thread has been ready to run while others had the cores. Linux only."""
    words = _words(SCHEDULER_STATISTICS)
    return int(words[1]) / 1e9 if words else 0.0


def _groups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it. A limit on any of them holds."""
    for line in _lines(MEMBERSHIP):
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = CGROUPS / controller if controllers else CGROUPS
            own = Path(name.lstrip("/"))
            yield from (root / part for part in (own, *own.parents))


def _words(file: Path) -> list[str]:
    return " ".join(_lines(file)).split()


def _lines(file: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return file.read_text().splitlines()
    return []
