"""macOS, which describes the processor through sysctl, and has no affinity masks."""

import ctypes
import sys

from weldnn.core.system.base import Linking
from weldnn.core.system.posix import Posix, pthread_calls

_CLOCK_UPTIME_RAW = 8  # CLOCK_MONOTONIC counts whole microseconds here


class MacOS(Posix):
    name_in_triples = "apple"
    linking = Linking(llvm_linker="JITLink")
    calls = pthread_calls(_CLOCK_UPTIME_RAW)

    def cpus_by_core(self) -> list[int]:
        cores = self._number("hw.physicalcpu")
        return [self._number("hw.logicalcpu") // cores] * cores

    def cache_sizes(self) -> dict[int, int]:
        names = {1: "hw.l1dcachesize", 2: "hw.l2cachesize", 3: "hw.l3cachesize"}
        return {level: size for level, name in names.items() if (size := self._number(name))}

    def processor_name(self) -> str:
        return self._sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()

    def cache_folder(self) -> str:
        return "~/Library/Caches/weldnn"

    def arm_features(self) -> set[str]:
        since_the_m1 = {"dotprod"}
        return since_the_m1 | ({"bf16"} if self._number("hw.optional.arm.FEAT_BF16") else set())

    def _number(self, name: str) -> int:
        return int.from_bytes(self._sysctl(name), sys.byteorder)

    def _sysctl(self, name: str) -> bytes:
        """The entry's value, or no bytes if this machine lacks it."""
        value = ctypes.create_string_buffer(256)
        size, no_new_value = ctypes.c_size_t(len(value)), (None, ctypes.c_size_t(0))
        failed = self.libc.sysctlbyname(name.encode(), value, ctypes.byref(size), *no_new_value)
        return b"" if failed else value.raw[: size.value]
