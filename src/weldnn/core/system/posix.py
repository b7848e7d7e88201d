"""What Linux and macOS share."""

import ctypes
import mmap
import os
import signal
import stat
from collections.abc import Callable, Sequence
from pathlib import Path

from weldnn.core.system.base import Function, NativeCalls, System, Thread

_SIGSET_BYTES = 128
_pointer = ctypes.c_void_p


def pthread_calls(clock: int) -> NativeCalls:
    return NativeCalls(
        mutex_lock=Function("pthread_mutex_lock"),
        mutex_unlock=Function("pthread_mutex_unlock"),
        cond_wait=Function("pthread_cond_wait"),
        cond_signal=Function("pthread_cond_signal"),
        sched_yield=Function("sched_yield"),
        clock=clock,
    )


class Posix(System):
    def __init__(self) -> None:
        self.libc = ctypes.CDLL(None, use_errno=True)

    def start_threads(self, threads: Sequence[Thread], code: int, arguments: Sequence[int]) -> None:
        faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}
        mask, create = ctypes.create_string_buffer(_SIGSET_BYTES), self.libc.pthread_create
        self.libc.pthread_sigmask(signal.SIG_BLOCK, None, mask)
        try:
            # New threads inherit this mask, so that signals go to the program's own threads.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
            for thread, argument in zip(threads, arguments, strict=True):
                if create(ctypes.byref(thread), None, _pointer(code), _pointer(argument)):
                    thread.value = None
        finally:
            # Call libc directly: an interrupt could abort the Python wrapper in `signal`.
            self.libc.pthread_sigmask(signal.SIG_SETMASK, mask, None)

    def join_thread(self, thread: Thread) -> None:
        try:
            self.libc.pthread_join(thread, None)
        finally:
            thread.value = None

    def prepare_waiting(self, mutex: int, condition: int) -> None:
        self.libc.pthread_mutex_init(_pointer(mutex), None)
        self.libc.pthread_cond_init(_pointer(condition), None)

    def register_at_fork(self, **handlers: Callable[[], object]) -> None:
        os.register_at_fork(**handlers)

    def map_pages(self, nbytes: int, *, huge: bool) -> mmap.mmap:
        return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)

    def user(self) -> str:
        return str(os.getuid())

    def is_open_to_others(self, path: Path) -> bool:
        status = path.stat()
        return status.st_uid != os.getuid() or bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))
