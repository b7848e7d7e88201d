"""The native code that frameworks' handlers share: finding a routine, and running it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from weldnn.framework.native.words import ENTRIES, ENTRY, MUTEX, PAIRS, ROUTINE
from weldnn.jit import I64, Kernel, Value, View, select
from weldnn.jit.system import atomic_load, call_system, native_calls
from weldnn.runtime.memory import HUGE_PAGE
from weldnn.runtime.sizing import copy_words


@contextmanager
def locking(k: Kernel, registry: View) -> Iterator[None]:
    """Routines run one at a time, each on all threads. So they can share memory, and keep state."""
    call_system(native_calls(k).mutex_lock, registry[MUTEX])
    yield
    call_system(native_calls(k).mutex_unlock, registry[MUTEX])


def find_routine(k: Kernel, registry: View, key: Value) -> Value:
    """The address of its words, or 0."""
    found = k.var(0)
    for pair in k.loop(PAIRS, PAIRS + 2 * atomic_load(registry[ENTRIES]), 2):
        with k.when(atomic_load(registry[pair]).equals(key)):
            found.value = registry[pair + 1].scalar()
    return found.value


class Result(NamedTuple):
    number: Value
    nbytes: Value
    rank: Value
    sizes: Value
    """Their address."""


def results_of(k: Kernel, routine: View) -> Iterator[Result]:
    """Loop over them."""
    cursor = k.var(routine[ROUTINE.results].scalar())
    for number in k.loop(routine[ROUTINE.result_count].scalar()):
        form = View.at(cursor.value, I64)
        yield (result := Result(number, form[0].scalar(), form[1].scalar(), form[2].address))
        cursor.value = form[2 + result.rank].address


def run_routine(k: Kernel, registry: View, routine: View, may_have_changed: Value) -> None:
    """Run it on the buffers that it lists, after preparing its weights if they have changed."""
    buffers, bindings = (routine[word].follow(I64) for word in (ROUTINE.buffers, ROUTINE.bindings))
    for pair in k.loop(0, 2 * routine[ROUTINE.binding_count].scalar(), 2):
        bindings[pair + 1].follow(I64).store(buffers[bindings[pair].scalar()].scalar())
    _ask_for_huge_pages(k, routine, buffers[routine[ROUTINE.operand_count].scalar() :])
    entry = registry[ENTRY].scalar()
    with k.when(may_have_changed):
        k.call(entry, routine[ROUTINE.digesting].scalar())
        now, then = (routine[w].follow(I64) for w in (ROUTINE.digests, ROUTINE.prepared_digests))
        count, changes = routine[ROUTINE.digest_count].scalar(), k.var(0)
        for word in k.loop(count):
            changes.value |= select(now[word].scalar().differs(then[word].scalar()), 1, 0)
        with k.when(changes.value.differs(0)):
            k.call(entry, routine[ROUTINE.preparing].scalar())
            copy_words(k, now, then, count)
    k.call(entry, routine[ROUTINE.running].scalar())


def _ask_for_huge_pages(k: Kernel, routine: View, results: View) -> None:
    """XLA maps its memory anew for each step, and small pages then take longer than the kernels."""
    if ask := native_calls(k).ask_for_huge_pages:
        for result in results_of(k, routine):
            start = results[result.number].scalar()
            first, end = (start + HUGE_PAGE - 1) & -HUGE_PAGE, (start + result.nbytes) & -HUGE_PAGE
            with k.when(first < end):
                call_system(ask, first, end - first)
