"""What weldnn needs of an operating system."""

import ctypes
import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

Thread = ctypes.c_void_p
"""A native thread's handle, which is null unless the thread has started and is not yet joined."""


class Function(NamedTuple):
    name: str
    last_arguments: tuple[int, ...] = ()


class NativeCalls(NamedTuple):
    """The functions that generated code calls, with the arguments of their POSIX namesakes."""

    mutex_lock: Function
    mutex_unlock: Function
    cond_wait: Function
    cond_signal: Function
    sched_yield: Function
    clock: int | None
    """The monotonic clock of `clock_gettime`, or None for the performance counter."""
    ask_for_huge_pages: Function | None = None
    """It takes a page's address and a count of bytes."""


class Linking(NamedTuple):
    """How LLVM must write an object, and what loads that into this process."""

    llvm_linker: Literal["JITLink", "RuntimeDyld"] | None = None
    """The one that loads it, where `jit/linker.py` does not."""
    triple_suffix: str = ""
    relocation: str = "pic"
    code_model: str = "small"


class System(ABC):
    name_in_triples: ClassVar[str]
    calls: ClassVar[NativeCalls]
    linking: ClassVar[Linking] = Linking()
    libc: ctypes.CDLL

    def allowed_cpus(self) -> int:
        """The hardware threads that this process may run on."""
        return sum(self.cpus_by_core())

    def usable_cpus(self) -> int:
        """The hardware threads that this process may keep busy."""
        return math.ceil(min(sum(self.cpus_by_core()), self.cpu_quota()))

    def usable_cores(self) -> int:
        """The physical cores that this process may keep busy."""
        return math.ceil(min(len(self.cpus_by_core()), self.cpu_quota()))

    def cpu_quota(self) -> float:
        return math.inf

    def triple(self) -> str | None:
        """LLVM's name for this process's architecture and system, or None if LLVM must say."""
        return None

    def make_executable(self, address: int, nbytes: int) -> None:
        """Make pages executable and no longer writable. With an `llvm_linker`, nothing calls it."""
        raise NotImplementedError

    def request_amx(self) -> bool:
        """Ask for permission to use AMX's registers, and return whether it was granted."""
        return False

    @abstractmethod
    def cpus_by_core(self) -> list[int]:
        """For each physical core that this process may run on, the hardware threads it may use."""

    @abstractmethod
    def cache_sizes(self) -> dict[int, int]:
        """Bytes of data cache by level, for the levels that the system reports."""

    @abstractmethod
    def processor_name(self) -> str: ...

    @abstractmethod
    def arm_features(self) -> set[str]:
        """Which of `dotprod` and `bf16` a 64-bit Arm processor has. LLVM does not report them."""

    @abstractmethod
    def start_threads(self, threads: Sequence[Thread], code: int, arguments: Sequence[int]) -> None:
        """Run native code once for each argument. A thread that the system refuses stays null."""

    @abstractmethod
    def join_thread(self, thread: Thread) -> None: ...

    @abstractmethod
    def prepare_waiting(self, mutex: int, condition: int) -> None:
        """Set up a mutex and a condition variable in zeroed memory at these addresses."""

    @abstractmethod
    def register_at_fork(self, **handlers: Callable[[], object]) -> None:
        """As `os.register_at_fork`."""

    @abstractmethod
    def map_pages(self, nbytes: int, *, huge: bool) -> mmap.mmap:
        """Private, zeroed memory. With `huge`, it is on huge pages if those are available."""

    def keep_pages_small(self, pages: mmap.mmap, start: int) -> None:  # noqa: B027
        """Exempt the bytes from `start` on from huge pages."""

    @abstractmethod
    def cache_folder(self) -> str:
        """The usual place for this user's disk cache. It may start with a tilde."""

    @abstractmethod
    def user(self) -> str:
        """A name or number that identifies the current user, for folder names."""

    @abstractmethod
    def is_open_to_others(self, path: Path) -> bool:
        """Whether another user owns this file or folder, or may write to it."""
