"""The process's one pool of native threads: how many, and when they start and stop."""

import atexit
import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count

import numpy as np

from weldnn.core.system import system
from weldnn.core.system.base import Thread
from weldnn.core.window import whole_number
from weldnn.jit.code import Code
from weldnn.jit.compiler import load_routine
from weldnn.runtime import team_words
from weldnn.runtime.memory import Pages

MAX_THREADS = 1024
_EXECUTOR = "weldnn.runtime.executor"

_limit = ContextVar("limit", default=MAX_THREADS)


Execute = Callable[[bytes], int]


def worker_code() -> Code:
    return load_routine(_EXECUTOR, "serve")


class Team:
    """The words that some threads share in order to serve runs. The caller counts as the first.

    It serves one run at a time, which holds `lock`.
    """

    def __init__(self, threads: int) -> None:
        self.serve = worker_code()
        length = team_words.MAILBOXES + threads * team_words.MAILBOX
        self._block = Pages(8 * length)
        self.address, self.threads, self.lock = self._block.address, threads, threading.RLock()
        self.words = (ctypes.c_int64 * length).from_address(self.address)
        self.words[team_words.THREADS], self.is_busy = threads, False
        for mailbox in range(team_words.MAILBOXES, length, team_words.MAILBOX):
            start = self.address + 8 * mailbox
            system.prepare_waiting(start + 8 * team_words.MUTEX, start + 8 * team_words.CONDITION)
        self.tickets = np.array([(self.address, thread) for thread in range(1, threads)], np.int64)

    def run(self, execute: Execute, call: bytes) -> int:
        return execute(call)


class Workers(Team):
    """Threads that Python knows nothing of. `stop` finishes what an interrupt left half done."""

    def __init__(self, threads: int) -> None:
        super().__init__(min(threads, system.allowed_cpus()))  # more would only wait for each other
        self._dismiss = load_routine(_EXECUTOR, "dismiss").function(None, ctypes.c_void_p)
        self._handles = [Thread() for _ in self.tickets]
        self._have_started = False

    def run(self, execute: Execute, call: bytes) -> int:
        """The caller does the share of any worker that is missing, or that the system refuses."""
        try:
            self.is_busy = True
            if not self._have_started and pool.employs(self):
                self.start()
            return execute(call)
        finally:
            self.is_busy = False

    def start(self) -> None:
        self.stop()
        self.words[team_words.STOPPING] = 0
        tickets = [ticket.ctypes.data for ticket in self.tickets]
        system.start_threads(self._handles, self.serve.address, tickets)
        self._have_started = True

    def stop(self) -> None:
        self._have_started = False
        self._dismiss(self.address)
        for handle in filter(None, self._handles):
            system.join_thread(handle)


class Pool:
    """Teams by size, so that the threads which a run leaves out can sleep or serve another."""

    def __init__(self) -> None:
        self._chosen: int | None = None
        self._turns = count()
        self.forget_workers()

    def forget_workers(self) -> None:
        """A forked child has none of the threads, perhaps held locks, and its own cores."""
        self._threads = self._chosen
        self._teams: dict[tuple[int, int], Workers] = {}

    @property
    def threads(self) -> int:
        if self._threads is None:
            setting = os.environ.get("WELDNN_NUM_THREADS", "").strip()
            wanted = int(setting) if setting.isdecimal() else setting or system.usable_cores()
            self._threads = _checked("WELDNN_NUM_THREADS", wanted)
        return self._threads

    def resize(self, threads: int) -> None:
        before, self._threads, self._chosen = self._threads, threads, threads
        if threads != before:
            self.stop()

    def allowed_threads(self) -> int:
        return min(self._threads or self.threads, _limit.get())

    def team(self) -> Workers:
        """An idle team, of as many as fit in the pool side by side, or else one to wait for."""
        total = self.threads
        threads = min(total, _limit.get())
        for number in range(total // threads):
            if not (team := self._team(threads, number)).is_busy:
                return team
        return self._team(threads, next(self._turns) % (total // threads))

    def _team(self, threads: int, number: int) -> Workers:
        key = threads, number
        return self._teams.get(key) or self._teams.setdefault(key, Workers(threads))

    def employs(self, team: Workers) -> bool:
        """Another thread may have stopped or shrunk the pool since a run chose its team."""
        return team.threads <= self.threads and team in [*self._teams.values()]

    def stop(self) -> None:
        for key, team in self._teams.copy().items():
            with team.lock:
                team.stop()
                if self._teams.get(key) is team:
                    del self._teams[key]


def _checked(name: str, value: object) -> int:
    return whole_number(name, value, least=1, most=MAX_THREADS)


pool = Pool()
system.register_at_fork(after_in_child=pool.forget_workers)
atexit.register(pool.resize, 1)  # one thread, so that nothing starts the workers again


@contextmanager
def limiting(threads: int) -> Iterator[None]:
    """Plan for and run on at most so many threads, in this context alone."""
    token = _limit.set(min(threads, _limit.get()))
    try:
        yield
    finally:
        _limit.reset(token)


def set_num_threads(n: int) -> None:
    """Use `n` threads from now on, the calling one included. Results keep the same bits."""
    pool.resize(_checked("n", n))


def get_num_threads() -> int:
    """The number of threads in use: by default, the physical cores that this process may use."""
    return pool.threads
