"""What the operating system says about processors and caches."""

import math
import os
from contextlib import suppress
from pathlib import Path

from weldnn.core.target import KIB


def usable_cores() -> int:
    """The cores this process may keep busy: its affinity mask, capped by its cgroup's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(cores or 1, cpu_quota())))


def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest CPU quota, in cores, on this process's cgroup or a parent of it."""
    quotas = [math.inf]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                mount, group = root / "sys/fs/cgroup" / controllers, Path(name.lstrip("/"))
                quotas += [_quota_of(mount / folder) for folder in (group, *group.parents)]
    return min(quotas)


def _quota_of(group: Path) -> float:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, v1
        with suppress(OSError):
            quota, period = " ".join((group / name).read_text() for name in files).split()
            if quota not in {"max", "-1"}:
                return int(quota) / int(period)
    return math.inf


def cache_sizes() -> dict[int, int]:
    """Bytes of data cache by level, for the levels that the system reports."""
    sizes = {}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError):
            if (cache / "type").read_text().strip() != "Instruction":
                size = (cache / "size").read_text().strip().removesuffix("K")
                sizes[int((cache / "level").read_text())] = int(size) * KIB
    return sizes
