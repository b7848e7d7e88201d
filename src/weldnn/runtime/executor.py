"""The native side of the thread pool: the caller's loop over steps, and the workers' loop.

For each step the caller deals every thread a contiguous range of items, so that a thread meets
the data that it wrote in the step before. A thread takes from the front of its own range and then
from the back of the others'. A step ends when its items are done, not when every thread has
reported, so a worker that is asleep or descheduled holds nobody up.
"""

from typing import NamedTuple

from weldnn.jit import I64, Index, Kernel, Value, View, minimum, select
from weldnn.jit.system import (
    atomic_add,
    atomic_load,
    atomic_store,
    compare_and_swap,
    flushing_denormals,
    libc,
    nanoseconds,
    pause,
)
from weldnn.runtime.steps import RECORD

LINE = 16
"""Words in a pair of cache lines, which processors fetch together."""

# The pool's shared words. Those that different threads write lie in different lines.
EPOCH, STEP, CALL, PATIENCE, STOPPING, THREADS = range(6)
UNFINISHED, SLEEPERS, MUTEX, CONDITION, RANGES = range(LINE, 6 * LINE, LINE)

_SPIN_DURING_RUN = 2_000_000  # nanoseconds
_SPIN_AFTER_RUN = 100_000
_SPIN_BEFORE_YIELDING = 50_000
_TIME_SLICE = 250_000_000  # then Python gets a turn, to notice Ctrl-C
_HALF = 32  # a range is its front in the low half of a word, and its back in the high half


class Call(NamedTuple):
    """The position of each field in the description of a run. The buffers' addresses follow."""

    pool: int = 0
    first_record: int = 1
    end_of_records: int = 2
    scratch: int = 3
    scratch_bytes: int = 4
    timestamps: int = 5


_CALL = Call()


def execute(k: Kernel, call_address: Value) -> Value:
    """Run steps until they or the time slice end. Returns the address of the next record."""
    call = View.at(call_address, I64)
    pool_address, first, end, _, _, timestamps = (call[field].scalar() for field in _CALL)
    pool, has_pool = View.at(pool_address, I64), pool_address.differs(0)
    cursor, started = k.var(first), nanoseconds(k)
    clock = k.var(started)
    with flushing_denormals(k), k.repeat() as leave_if:
        leave_if((cursor.value >= end) | (clock.value - started > _TIME_SLICE))
        record = View.at(cursor.value, I64)
        items = record[RECORD.items].scalar()
        for shared in k.branch(has_pool & (items > record[RECORD.grain].scalar())):
            if shared:
                _publish(k, pool, call, record)
                _work(k, pool, 0)
                _await_completion(k, pool)
            else:
                _run_items(k, call, record, 0, items, 0)
        now = nanoseconds(k)
        with k.when(timestamps.differs(0)):
            step = (cursor.value - first) // (8 * len(RECORD))
            View.at(timestamps, I64)[step].store(now - clock.value)
        clock.value = now
        cursor.value += 8 * len(RECORD)
    with k.when(has_pool):
        atomic_store(pool[PATIENCE], _SPIN_AFTER_RUN)
    return cursor.value


def serve(k: Kernel, seat_address: Value) -> None:
    """A worker's whole life. Its seat holds the pool's address and its own number."""
    seat = View.at(seat_address, I64)
    pool, thread = View.at(seat[0].scalar(), I64), seat[1].scalar()
    with flushing_denormals(k), k.repeat() as leave_if:
        epoch = atomic_load(pool[EPOCH])
        leave_if(atomic_load(pool[STOPPING]).differs(0))
        _work(k, pool, thread)
        _await_next_epoch(k, pool, epoch)


def dismiss(k: Kernel, pool_address: Value) -> None:
    pool = View.at(pool_address, I64)
    atomic_store(pool[STOPPING], 1)
    _announce(k, pool)


def _publish(k: Kernel, pool: View, call: View, record: View) -> None:
    grain, threads = record[RECORD.grain].scalar(), pool[THREADS].scalar()
    claims = (record[RECORD.items].scalar() + grain - 1) // grain
    pool[STEP].store(record.address)
    pool[CALL].store(call.address)
    atomic_store(pool[PATIENCE], _SPIN_DURING_RUN)
    atomic_store(pool[UNFINISHED], claims)
    for thread in k.loop(threads):
        front, back = claims * thread // threads, claims * (thread + 1) // threads
        atomic_store(pool[RANGES + thread * LINE], front | back << _HALF)
    _announce(k, pool)


def _announce(k: Kernel, pool: View) -> None:
    atomic_add(pool[EPOCH], 1)
    with k.when(atomic_load(pool[SLEEPERS]) > 0):
        libc("pthread_mutex_lock", pool[MUTEX])
        libc("pthread_cond_broadcast", pool[CONDITION])
        libc("pthread_mutex_unlock", pool[MUTEX])


def _work(k: Kernel, pool: View, thread: Index) -> None:
    threads, finished = pool[THREADS].scalar(), k.var(0)
    for distance in k.loop(threads):
        claims = pool[RANGES + (thread + distance) % threads * LINE]
        with k.repeat() as leave_if:
            bounds = atomic_load(claims)
            front, back = bounds & (2**_HALF - 1), bounds >> _HALF
            leave_if(front >= back)
            count, own = (back - front + 2) // 3, distance.equals(0)
            rest = select(own, bounds + count, bounds - (count << _HALF))
            with k.when(compare_and_swap(claims, bounds, rest)):
                # Read only now: the step cannot change while this claim is unfinished.
                call, record = (View.at(pool[word].scalar(), I64) for word in (CALL, STEP))
                first, grain = select(own, front, back - count), record[RECORD.grain].scalar()
                end = minimum((first + count) * grain, record[RECORD.items].scalar())
                _run_items(k, call, record, first * grain, end, thread)
                finished.value += count
    with k.when(finished.value > 0):
        atomic_add(pool[UNFINISHED], -finished.value)


def _run_items(
    k: Kernel, call: View, record: View, begin: Index, end: Value, thread: Index
) -> None:
    scratch = call[_CALL.scratch].scalar() + call[_CALL.scratch_bytes].scalar() * thread
    code, arguments = record[RECORD.code].scalar(), record[RECORD.arguments].scalar()
    with k.when(end > begin):
        k.call(code, arguments, call[len(_CALL)].address, begin, end, scratch)


def _await_completion(k: Kernel, pool: View) -> None:
    since = nanoseconds(k)
    with k.repeat() as leave_if:
        leave_if(atomic_load(pool[UNFINISHED]).equals(0))
        with k.when(_spin(k, since) > _SPIN_DURING_RUN):
            libc("usleep", 50)


def _await_next_epoch(k: Kernel, pool: View, epoch: Value) -> None:
    since = nanoseconds(k)
    with k.repeat() as leave_if:
        leave_if(atomic_load(pool[EPOCH]).differs(epoch))
        with k.when(_spin(k, since) > atomic_load(pool[PATIENCE])):
            libc("pthread_mutex_lock", pool[MUTEX])
            atomic_add(pool[SLEEPERS], 1)
            with k.when(atomic_load(pool[EPOCH]).equals(epoch)):
                libc("pthread_cond_wait", pool[CONDITION], pool[MUTEX])
            atomic_add(pool[SLEEPERS], -1)
            libc("pthread_mutex_unlock", pool[MUTEX])


def _spin(k: Kernel, since: Value) -> Value:
    """One turn of a wait, whose length so far is returned."""
    pause(k)
    waited = nanoseconds(k) - since
    with k.when(waited > _SPIN_BEFORE_YIELDING):  # the awaited thread may want this very core
        libc("sched_yield")
    return waited
