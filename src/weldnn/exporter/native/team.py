"""Starts and ends a model's threads, which run the pool's own loop.

After the team's words comes a ticket for each thread: what `serve` reads, and the thread's handle.
"""

from weldnn.exporter.native.layout import MODEL, Contents
from weldnn.jit import I32, I64, Kernel, Value, View, select
from weldnn.jit.system import call_c, in_block
from weldnn.runtime.team_words import CONDITION, LINE, MAILBOX, MAILBOXES, MUTEX, THREADS

_TEAM, _NUMBER, _HANDLE = range(3)
_FAULTS = 4, 7, 8, 11  # SIGILL, SIGBUS, SIGFPE and SIGSEGV
_SET_MASK, _SIGSET_WORDS = 2, 16


def start_team(k: Kernel, contents: Contents, model: View) -> None:
    """The caller does the share of any thread that the system refuses."""
    threads = model[MODEL.threads].scalar()
    nbytes = 8 * (MAILBOXES + threads * (MAILBOX + LINE))
    team = View.at(call_c(I64, "aligned_alloc", 8 * LINE, nbytes), I64)
    with k.when(team.address.differs(0)):
        call_c(I64, "memset", team, 0, nbytes)
        team[THREADS].store(threads)
        for thread in k.loop(threads):
            mailbox = team[MAILBOXES + thread * MAILBOX :]
            call_c(I32, "pthread_mutex_init", mailbox[MUTEX], 0)
            call_c(I32, "pthread_cond_init", mailbox[CONDITION], 0)
        # New threads inherit this mask, so that signals go to the program's own threads.
        blocked, before = (k.local(_SIGSET_WORDS, element=I64) for _ in range(2))
        call_c(I32, "sigfillset", blocked)
        for signal in _FAULTS:
            call_c(I32, "sigdelset", blocked, signal)
        call_c(I32, "pthread_sigmask", _SET_MASK, blocked, before)
        for thread in k.loop(1, threads):
            ticket, serve = _ticket(team, thread), in_block(contents.serve)
            ticket[_TEAM].store(team.address)
            ticket[_NUMBER].store(thread)
            with k.when(
                call_c(I32, "pthread_create", ticket[_HANDLE], 0, serve, ticket).differs(0)
            ):
                ticket[_HANDLE].store(0)
        call_c(I32, "pthread_sigmask", _SET_MASK, before, 0)
        model[MODEL.team].store(team.address)
        model[MODEL.process].store(call_c(I32, "getpid"))


def live_team(model: View) -> View:
    """The model's team, or null if it has none in this process."""
    is_here = call_c(I32, "getpid").equals(model[MODEL.process].scalar())
    return View.at(select(is_here, model[MODEL.team].scalar(), 0), I64)


def end_team(k: Kernel, contents: Contents, model: View) -> None:
    team = live_team(model)
    with k.when(team.address.differs(0)):
        k.call(in_block(contents.dismiss).address, team.address)
        for thread in k.loop(1, team[THREADS].scalar()):
            handle = _ticket(team, thread)[_HANDLE].scalar()
            with k.when(handle.differs(0)):
                call_c(I32, "pthread_join", handle, 0)
    call_c(I32, "free", model[MODEL.team].scalar())


def _ticket(team: View, thread: Value) -> View:
    return team[MAILBOXES + team[THREADS].scalar() * MAILBOX + thread * LINE :]
