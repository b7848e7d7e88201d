"""The native side of the thread pool: how the caller shares a step, and the workers' loop.

For each step a thread owns a contiguous range of the items, so that it meets the data that it wrote
in the step before. It takes from the front of its own range, and then steals from the back of the
others'. A step ends when its items are done, not when every thread has reported, so a worker that
is asleep or descheduled holds nobody up.

The caller announces a step in one word, from which each thread's range follows. A thread's mailbox
holds what is left of its range, its count of finished work, and its means to sleep. The threads
form a tree: sleepers are woken down it, and finished work is reported up it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from weldnn.jit import I64, Index, Kernel, Value, View, constant, maximum, minimum, select
from weldnn.jit.system import (
    atomic_add,
    atomic_load,
    atomic_store,
    call_system,
    compare_and_swap,
    nanoseconds,
    native_calls,
    pause,
    standard_float_state,
)
from weldnn.runtime.steps import Subroutine
from weldnn.runtime.team_words import (
    ANNOUNCEMENT,
    ASLEEP,
    CALL,
    CLAIMS,
    CONDITION,
    EXECUTE,
    HAS_LEADER,
    MAILBOX,
    MAILBOXES,
    MUTEX,
    PATIENCE,
    POOL,
    RANGE,
    REPORTS,
    RESULT,
    RUN_FRAME,
    SERVE,
    STEP,
    STOPPING,
    THREAD_NUMBER,
    THREADS,
    TICKETS,
)
from weldnn.runtime.words import RECORD, Table

_CHILDREN = 4
# An announcement is a step's serial number over the count of threads that share it. A range is a
# serial number over its back and front. Under an older number it stands for an untouched range.
_SERIAL_SHIFT, _BACK_SHIFT = 16, 8
_THREAD_CLAIMS = 2**_BACK_SHIFT - 1

_SPIN_DURING_RUN = 2_000_000  # nanoseconds
_SPIN_AFTER_RUN = 100_000
_SPIN_BEFORE_YIELDING = 50_000


SCRATCH_BYTES, FRAME = len(Table), len(Table) + 1
"""A run's frame holds its tables of addresses, and then the size of each thread's scratch."""


@contextmanager
def leading(k: Kernel, pool: View) -> Iterator[View]:
    """Yield the pool to run steps on, or a null one if another caller has it.

    Afterwards its workers soon sleep.
    """
    own = k.var(0)
    with k.when(pool.address.differs(0)):
        is_free = compare_and_swap(pool[HAS_LEADER], constant(0), constant(1))
        own.value = select(is_free, pool.address, 0)
    yield View.at(own.value, I64)
    with k.when(own.value.differs(0)):
        atomic_store(pool[PATIENCE], _SPIN_AFTER_RUN)
        atomic_store(pool[HAS_LEADER], 0)


def run_step(k: Kernel, pool: View, frame: View, record: View) -> None:
    """With the pool's threads, if there is a pool and the step is worth sharing."""
    items = record[RECORD.items].scalar()
    for shared in k.branch(pool.address.differs(0) & (items > record[RECORD.grain].scalar())):
        if shared:
            _share(k, pool, frame, record)
        else:
            _run_items(k, frame, record, 0, items, 0, 0)


def serve(k: Kernel, ticket_address: Value) -> None:
    """A worker's whole life. Its ticket holds the pool's address and its own number."""
    ticket = View.at(ticket_address, I64)
    pool, thread = View.at(ticket[0].scalar(), I64), ticket[1].scalar()
    served, latest = k.var(0), k.var(0)

    def is_wanted() -> Value:
        latest.value = atomic_load(pool[ANNOUNCEMENT])
        is_new = latest.value.differs(served.value) & (thread < _sharers(latest.value))
        return is_new | atomic_load(pool[STOPPING]).differs(0)

    with standard_float_state(k), k.repeat() as leave_if:
        _wait_until(k, pool, thread, is_wanted)
        leave_if(atomic_load(pool[STOPPING]).differs(0))
        served.value = latest.value
        step = _Step(pool, served.value, atomic_load(pool[CLAIMS]))
        _work(k, step, thread, lambda: ~step.is_latest())


def dismiss(k: Kernel, pool_address: Value) -> None:
    pool = View.at(pool_address, I64)
    atomic_add(pool[STOPPING], 1)
    for thread in k.loop(1, pool[THREADS].scalar()):
        _wake(k, pool, thread)


def join_region(k: Kernel, words_address: Value) -> None:
    """What every thread of an OpenMP region does: the first runs the steps, and others serve it."""
    words = View.at(words_address, I64)
    thread = k.call(words[THREAD_NUMBER].scalar()) & 0xFFFFFFFF
    for leads in k.branch(thread.equals(0)):
        if leads:
            words[RESULT].store(k.call(words[EXECUTE].scalar(), words[CALL].scalar()))
            dismiss(k, words[POOL].scalar())
        else:
            k.call(words[SERVE].scalar(), words[TICKETS].scalar() + 16 * (thread - 1))


def _mailbox(pool: View, thread: Index) -> View:
    return pool.shifted(MAILBOXES + MAILBOX * thread)


def _sharers(announcement: Value) -> Value:
    sharers: Value = announcement & (2**_SERIAL_SHIFT - 1)
    return sharers


class _Step(NamedTuple):
    """A step as one thread heard of it. The items are taken in `claims` nearly equal parts."""

    pool: View
    announcement: Value
    claims: Value

    @property
    def sharers(self) -> Value:
        return _sharers(self.announcement)

    def is_latest(self) -> Value:
        return atomic_load(self.pool[ANNOUNCEMENT]).equals(self.announcement)

    def first_claim(self, thread: Index) -> Value:
        return self.claims * thread // self.sharers

    def claims_of(self, thread: Index) -> Value:
        return self.first_claim(thread + 1) - self.first_claim(thread)

    def children(self, thread: Index) -> tuple[Index, Value]:
        first = _CHILDREN * thread + 1
        return first, maximum(minimum(self.sharers, first + _CHILDREN), first)

    def reports_due(self, thread: Index) -> Value:
        """One for each claim of this thread, and one for each child."""
        first, end = self.children(thread)
        return self.claims_of(thread) + (end - first)


def _grains(record: View) -> Value:
    grain = record[RECORD.grain].scalar()
    return (record[RECORD.items].scalar() + grain - 1) // grain


def _share(k: Kernel, pool: View, frame: View, record: View) -> None:
    """Announce a step, work on it, and wait for its end."""
    grains, reports = _grains(record), _mailbox(pool, 0)[REPORTS]
    sharers = minimum(pool[THREADS].scalar(), grains)
    previous = pool[ANNOUNCEMENT].scalar()
    announcement = previous - _sharers(previous) + 2**_SERIAL_SHIFT + sharers
    step = _Step(pool, announcement, minimum(grains, sharers * _THREAD_CLAIMS))
    atomic_store(reports, 0)
    pool[STEP].store(record.address)
    pool[RUN_FRAME].store(frame.address)
    atomic_store(pool[CLAIMS], step.claims)
    atomic_store(pool[PATIENCE], _SPIN_DURING_RUN)
    atomic_add(
        pool[ANNOUNCEMENT], announcement - previous
    )  # unlike a store, before all that follows
    due = step.reports_due(0)

    def has_ended() -> Value:
        return atomic_load(reports).equals(due)

    _work(k, step, 0, has_ended)
    _wait_until(k, pool, 0, has_ended)


def _work(k: Kernel, step: _Step, thread: Index, has_ended: Callable[[], Value]) -> None:
    """The search for others' work stops with the step, so it only fills time spent waiting."""
    for child in k.loop(*step.children(thread)):
        _wake(k, step.pool, child)
    distance = k.var(0)
    with k.repeat() as leave_if:
        _drain(k, step, (thread + distance.value) % step.sharers, thread)
        distance.value += 1
        leave_if(distance.value.equals(step.sharers) | has_ended())


def _drain(k: Kernel, step: _Step, owner: Value, thread: Index) -> None:
    """Run what is left of one thread's range, a third at a time."""
    word, finished, own = _mailbox(step.pool, owner)[RANGE], k.var(0), owner.equals(thread)
    serial, offset = step.announcement - step.sharers, step.first_claim(owner)
    untouched = serial | step.claims_of(owner) << _BACK_SHIFT
    with k.repeat() as leave_if:
        found = atomic_load(word)
        bounds = select((found - serial).within(2**_SERIAL_SHIFT), found, untouched)
        front, back = bounds & _THREAD_CLAIMS, bounds >> _BACK_SHIFT & _THREAD_CLAIMS
        # A step leaves its number in all its ranges, so one that has ended offers nothing here.
        leave_if((front >= back) | ~step.is_latest())
        count = (back - front + 2) // 3
        rest = select(own, bounds + count, bounds - (count << _BACK_SHIFT))
        with k.when(compare_and_swap(word, found, rest)):
            first, resumes = offset + select(own, front, back - count), own & (finished.value > 0)
            _run_claims(k, step, first, count, thread, resumes)
            finished.value += count
    with k.when(finished.value > 0):
        _report(k, step, owner, finished.value)


def _run_claims(
    k: Kernel, step: _Step, first: Value, count: Value, thread: Index, resumes: Value
) -> None:
    # Read only now: the step cannot change while these claims are unfinished.
    frame, record = (View.at(step.pool[word].scalar(), I64) for word in (RUN_FRAME, STEP))
    grains, grain = _grains(record), record[RECORD.grain].scalar()
    begin, end = (grains * claim // step.claims * grain for claim in (first, first + count))
    end = minimum(end, record[RECORD.items].scalar())
    _run_items(k, frame, record, begin, end, thread, resumes.to(I64))


def _report(k: Kernel, step: _Step, owner: Value, claims: Value) -> None:
    """Whoever finishes a thread's share reports that to its parent. The root's ends the step."""
    thread, amount = k.var(owner), k.var(claims)
    with k.repeat() as leave_if:
        reports, due = _mailbox(step.pool, thread.value)[REPORTS], step.reports_due(thread.value)
        leave_if((atomic_add(reports, amount.value) + amount.value).differs(due))
        with k.when(thread.value.equals(0)):
            _wake(k, step.pool, 0)
        leave_if(thread.value.equals(0))
        atomic_store(reports, 0)
        thread.value, amount.value = (thread.value - 1) // _CHILDREN, 1


def _run_items(
    k: Kernel, frame: View, record: View, begin: Index, end: Value, thread: Index, resumes: Index
) -> None:
    scratch = frame[Table.CALL].follow(I64).scalar() + frame[SCRATCH_BYTES].scalar() * thread
    Subroutine(k, record, frame.address, scratch + resumes).run_in_its_float_state(begin, end)


def _wait_until(k: Kernel, pool: View, thread: Index, is_ready: Callable[[], Value]) -> None:
    """Spin, then yield the core, then sleep. Whoever makes it ready must `_wake` the thread."""
    mailbox, calls, since = _mailbox(pool, thread), native_calls(k), nanoseconds(k)
    with k.repeat() as leave_if:
        leave_if(is_ready())
        pause(k)
        waited = nanoseconds(k) - since
        with k.when(waited > _SPIN_BEFORE_YIELDING):  # the awaited thread may want this very core
            call_system(calls.sched_yield)
        with k.when(waited > atomic_load(pool[PATIENCE])):
            call_system(calls.mutex_lock, mailbox[MUTEX])
            atomic_add(mailbox[ASLEEP], 1)
            with k.when(~is_ready()):
                call_system(calls.cond_wait, mailbox[CONDITION], mailbox[MUTEX])
            atomic_store(mailbox[ASLEEP], 0)
            call_system(calls.mutex_unlock, mailbox[MUTEX])


def _wake(k: Kernel, pool: View, thread: Index) -> None:
    mailbox, calls = _mailbox(pool, thread), native_calls(k)
    with k.when(atomic_load(mailbox[ASLEEP]).differs(0)):
        call_system(calls.mutex_lock, mailbox[MUTEX])
        atomic_store(
            mailbox[ASLEEP], 0
        )  # so that one that is slow to get a core is woken only once
        call_system(calls.mutex_unlock, mailbox[MUTEX])
        call_system(calls.cond_signal, mailbox[CONDITION])
