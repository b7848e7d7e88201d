"""Windows, through kernel32 and advapi32."""

import ctypes
import mmap
import os
import platform
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from weldnn.core.system.access_lists import lets_others_write, sid_at
from weldnn.core.system.base import Function, Linking, NativeCalls, System, Thread

_INFINITE = -1
_RELATION_CORE, _RELATION_CACHE = 0, 2
_INSTRUCTION_CACHE = 1
_ARM_DOT_PRODUCTS = 43
_OWNER_AND_ACCESS_LIST = 1 | 4
_TOKEN_QUERY, _TOKEN_USER = 8, 1
_pointer = ctypes.c_void_p


class Windows(System):
    name_in_triples = "windows"
    # llvmlite has only the older linker here. That takes ELF, in which Windows' calling convention
    # still holds, and may put code, constants and the system's functions any distance apart.
    linking = Linking(
        llvm_linker="RuntimeDyld", triple_suffix="-elf", relocation="static", code_model="large"
    )
    calls = NativeCalls(
        mutex_lock=Function("AcquireSRWLockExclusive"),
        mutex_unlock=Function("ReleaseSRWLockExclusive"),
        cond_wait=Function("SleepConditionVariableSRW", (_INFINITE, 0)),
        cond_signal=Function("WakeConditionVariable"),
        sched_yield=Function("SwitchToThread"),
        clock=None,
    )

    def __init__(self) -> None:
        self.libc, self._kernel32 = ctypes.CDLL("ucrtbase"), ctypes.CDLL("kernel32")
        self._advapi32 = ctypes.CDLL("advapi32")
        self._kernel32.CreateThread.restype = _pointer

    def cpus_by_core(self) -> list[int]:
        ours, all_, this_process = ctypes.c_size_t(), ctypes.c_size_t(), _pointer(-1)
        self._kernel32.GetProcessAffinityMask(this_process, ctypes.byref(ours), ctypes.byref(all_))
        cores = [struct.unpack_from("24xQH", r) for r in self._processor_records(_RELATION_CORE)]
        if ours.value != all_.value:  # a mask confines a process to one group, and those are alike
            cores = [(cpus & ours.value, group) for cpus, group in cores if group == 0]
        return [cpus.bit_count() for cpus, _ in cores if cpus]

    def cache_sizes(self) -> dict[int, int]:
        sizes: dict[int, int] = {}
        for record in self._processor_records(_RELATION_CACHE):
            level, size, kind = struct.unpack_from("B3xII", record)
            if size and kind != _INSTRUCTION_CACHE:
                sizes.setdefault(level, size)
        return sizes

    def processor_name(self) -> str:
        return platform.processor()

    def arm_features(self) -> set[str]:
        return {"dotprod"} if self._kernel32.IsProcessorFeaturePresent(_ARM_DOT_PRODUCTS) else set()

    def start_threads(self, threads: Sequence[Thread], code: int, arguments: Sequence[int]) -> None:
        create, usual_stack = self._kernel32.CreateThread, ctypes.c_size_t(0)
        for thread, argument in zip(threads, arguments, strict=True):
            thread.value = create(None, usual_stack, _pointer(code), _pointer(argument), 0, None)

    def join_thread(self, thread: Thread) -> None:
        self._kernel32.WaitForSingleObject(thread, _INFINITE)
        try:
            self._kernel32.CloseHandle(thread)
        finally:
            thread.value = None

    def prepare_waiting(self, mutex: int, condition: int) -> None:
        self._kernel32.InitializeSRWLock(_pointer(mutex))
        self._kernel32.InitializeConditionVariable(_pointer(condition))

    def register_at_fork(self, **handlers: Callable[[], object]) -> None:
        """Processes never fork here."""

    def map_pages(self, nbytes: int, *, huge: bool) -> mmap.mmap:
        return mmap.mmap(-1, nbytes)  # huge pages take a privilege that users lack

    def cache_folder(self) -> str:
        return os.environ.get("LOCALAPPDATA", r"~\AppData\Local") + r"\weldnn\weldnn\Cache"

    def user(self) -> str:
        return os.getlogin()

    def is_open_to_others(self, path: Path) -> bool:
        name, size = str(path.resolve()), ctypes.c_uint32()  # a link has an access list of its own
        describe = self._advapi32.GetFileSecurityW
        describe(name, _OWNER_AND_ACCESS_LIST, None, 0, ctypes.byref(size))
        descriptor = ctypes.create_string_buffer(size.value)
        if not describe(name, _OWNER_AND_ACCESS_LIST, descriptor, size, ctypes.byref(size)):
            raise PermissionError(f"Windows does not say who may write to {path}")
        return lets_others_write(descriptor.raw, self._user_sid)

    @cached_property
    def _user_sid(self) -> str:
        token, size, this_process = _pointer(), ctypes.c_uint32(), _pointer(-1)
        user = ctypes.create_string_buffer(256)  # a pointer to the identifier, which follows it
        self._advapi32.OpenProcessToken(this_process, _TOKEN_QUERY, ctypes.byref(token))
        describe = self._advapi32.GetTokenInformation
        is_known = describe(token, _TOKEN_USER, user, len(user), ctypes.byref(size))
        self._kernel32.CloseHandle(token)
        if not is_known:
            raise PermissionError("Windows does not say which user this process runs as")
        return sid_at(user.raw, struct.unpack_from("P", user)[0] - ctypes.addressof(user))

    def _processor_records(self, relation: int) -> Iterator[bytes]:
        """Each SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX of one kind, without its header."""
        describe, size = self._kernel32.GetLogicalProcessorInformationEx, ctypes.c_uint32()
        describe(relation, None, ctypes.byref(size))
        records = ctypes.create_string_buffer(size.value)
        describe(relation, records, ctypes.byref(size))
        rest = records.raw
        while rest:
            (length,) = struct.unpack_from("4xI", rest)
            yield rest[8:length]
            rest = rest[length:]
