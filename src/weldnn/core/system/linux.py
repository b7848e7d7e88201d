"""Linux, which describes processors, caches and quotas in /proc and /sys."""

import ctypes
import math
import mmap
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePath

from weldnn.core.system.base import Function, Thread
from weldnn.core.system.posix import Posix, pthread_calls
from weldnn.core.target import KIB

_MADV_HUGEPAGE = 14
_CLOCK_MONOTONIC = 1
_AT_HWCAP, _AT_HWCAP2 = 16, 26
ARM_FEATURES = {"dotprod": (_AT_HWCAP, 20), "bf16": (_AT_HWCAP2, 14)}
"""Each one's word of `getauxval`, and its bit."""
AMX_REQUEST = 158, 0x1023, 18
"""The system call `arch_prctl`, with ARCH_REQ_XCOMP_PERM for AMX's tile data."""
_CPUS = Path("/sys/devices/system/cpu")
_PINNING_VARIABLES = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}


class Linux(Posix):
    name_in_triples = "linux"
    calls = pthread_calls(_CLOCK_MONOTONIC)._replace(
        ask_for_huge_pages=Function("madvise", (_MADV_HUGEPAGE,))
    )

    def cpus_by_core(self) -> list[int]:
        cpus = _cpus_before_openmp() or os.sched_getaffinity(0)
        cores = [_read_once(_CPUS / f"cpu{n}/topology/thread_siblings_list") or n for n in cpus]
        return [*Counter(cores).values()]

    def cpu_quota(self) -> float:
        return cgroup_quota()

    def cache_sizes(self) -> dict[int, int]:
        sizes = {}
        for folder in (_CPUS / "cpu0/cache").glob("index*"):
            with suppress(OSError):
                if (folder / "type").read_text().strip() != "Instruction":
                    size = (folder / "size").read_text().strip().removesuffix("K")
                    sizes[int((folder / "level").read_text())] = int(size) * KIB
        return sizes

    def processor_name(self) -> str:
        found = re.search(r"model name\s*: (.+)", _read(Path("/proc/cpuinfo")))
        return found[1] if found else os.uname().machine

    def arm_features(self) -> set[str]:
        read = self.libc.getauxval
        return {name for name, (word, bit) in ARM_FEATURES.items() if read(word) >> bit & 1}

    def cache_folder(self) -> str:
        return f"{os.environ.get('XDG_CACHE_HOME', '').strip() or '~/.cache'}/weldnn"

    def triple(self) -> str:
        return f"{os.uname().machine}-unknown-linux-gnu"

    def make_executable(self, address: int, nbytes: int) -> None:
        """On Arm, Linux also brings the instruction cache up to date for pages that are new."""
        pages = ctypes.c_void_p(address), ctypes.c_size_t(nbytes)
        if self.libc.mprotect(*pages, mmap.PROT_READ | mmap.PROT_EXEC):
            error = ctypes.get_errno()
            raise OSError(error, f"cannot make generated code executable: {os.strerror(error)}")

    def request_amx(self) -> bool:
        """Linux kills a process that uses AMX without this request."""
        return not self.libc.syscall(*AMX_REQUEST)

    def start_threads(self, threads: Sequence[Thread], code: int, arguments: Sequence[int]) -> None:
        super().start_threads(threads, code, arguments)
        if cpus := _cpus_before_openmp():
            bits = sum(1 << cpu for cpu in cpus).to_bytes(max(cpus) // 8 + 1, "little")
            for thread in filter(None, threads):
                self.libc.pthread_setaffinity_np(thread, ctypes.c_size_t(len(bits)), bits)

    def map_pages(self, nbytes: int, *, huge: bool) -> mmap.mmap:
        pages = super().map_pages(nbytes, huge=huge)
        if huge:
            with suppress(AttributeError, OSError):  # a system without huge pages is only slower
                pages.madvise(mmap.MADV_HUGEPAGE)
        return pages

    def keep_pages_small(self, pages: mmap.mmap, start: int) -> None:
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_NOHUGEPAGE, start, len(pages) - start)


def _cpus_before_openmp() -> set[int]:
    """If an OpenMP runtime has pinned this thread to its first place, the CPUs of all its places.

    GNU's does that as soon as it is loaded, and threads that start later inherit the pin.
    """
    cpus: set[int] = set()
    if any(map(os.environ.get, _PINNING_VARIABLES)):
        loaded = re.findall(
            r"/.*/lib[gi]?omp[^/\n]*$", _read(Path("/proc/self/maps")), re.MULTILINE
        )
        for path in dict.fromkeys(loaded):
            places = _openmp_places(path)
            if places and places[0] == os.sched_getaffinity(0):
                cpus.update(*places)
    return cpus


def _openmp_places(path: str) -> list[set[int]]:
    places = []
    with suppress(OSError, AttributeError):  # no runtime, or one from before OpenMP 4.5
        runtime = ctypes.CDLL(path, os.RTLD_NOLOAD)
        for place in range(runtime.omp_get_num_places()):
            cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
            runtime.omp_get_place_proc_ids(place, cpus)
            places.append(set(cpus))
    return places


def cgroup_quota(root: Path = Path("/")) -> float:
    """The tightest CPU quota, in cores, on this process's cgroup or a parent of it."""
    quotas = [math.inf]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            for top, mount in _cgroup_mounts(root, "cgroup" if controllers else "cgroup2"):
                # A container's mount starts at its own group, whatever the host calls that.
                path = PurePath(name)
                group = path.relative_to(top) if path.is_relative_to(top) else PurePath()
                quotas += [_quota_of(mount / folder) for folder in (group, *group.parents)]
    return min(quotas)


def _cgroup_mounts(root: Path, wanted: str) -> Iterator[tuple[str, Path]]:
    """The group at the top of each mount that may hold CPU quotas, and the mount point."""
    for line in _read(root / "proc/self/mountinfo").splitlines():
        if f" - {wanted} " not in line:
            continue
        fields = [re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), f) for f in line.split(" ")]
        if wanted == "cgroup2" or "cpu" in fields[-1].split(","):
            yield fields[3], root / fields[4].lstrip("/")


def _read(path: Path) -> str:
    """The file's text, or "" if it cannot be read."""
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""


_read_once = cache(_read)


def _quota_of(group: Path) -> float:
    files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # one of cgroup v2, or two of v1
    match " ".join(_read(group / name) for name in files).split():
        case [quota, period] if quota not in {"max", "-1"}:
            return int(quota) / int(period)
    return math.inf
