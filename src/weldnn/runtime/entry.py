"""The one native entry, which runs a phase of a plan from sizes and slots to a status.

After the header that `sizing.py` describes, a plan's words have a `PhaseWords` for each phase, and
then the steps' records and arguments.
"""

from typing import NamedTuple

from weldnn.jit import I64, Kernel, Value, View, minimum, select
from weldnn.jit.system import nanoseconds, standard_float_state
from weldnn.runtime import executor
from weldnn.runtime.sizing import HEADER, copy_words, fit_to_sizes
from weldnn.runtime.steps import RECORD, Table

DONE, WRONG_SIZES, BAD_DATA = 0, -1, -2
"""The statuses. A positive one says that it has paused, and how many steps are done."""


class PhaseWords(NamedTuple):
    first_record: int = 0
    steps: int = 1


class Call(NamedTuple):
    """The position of each of the entry's arguments. The addresses of the slots follow."""

    words: int = 0
    """The plan's, or their copy for the sizes at hand."""
    code: int = 1
    constants: int = 2
    prepared: int = 3
    """These three are tables of addresses."""
    sizes: int = 4
    sized_words: int = 5
    """With sizes, a copy for them is made here first, and that is run."""
    phase: int = 6
    first_step: int = 7
    last_step: int = 8
    """Not included. It may lie past the phase's end."""
    team: int = 9
    timestamps: int = 10
    time_slice: int = 11
    """In nanoseconds. It pauses after the first step that ends later."""
    saved_arena: int = 12
    saved_bytes: int = 13
    """So much of that is first copied into the arena, which lets a backward phase run again."""
    scratch_bytes: int = 14
    scratch: int = 15
    arena: int = 16
    faults: int = 17
    """Two words for each kind: whether a kernel met such data, and the number at fault."""


PHASE, CALL = PhaseWords(), Call()


def run_phase(k: Kernel, call_address: Value) -> Value:
    call = View.at(call_address, I64)
    plan, sizes = call[CALL.words].follow(I64), call[CALL.sizes].follow(I64)
    words, status = k.var(plan.address), k.var(DONE)
    with k.when(sizes.address.differs(0)):
        sized = call[CALL.sized_words].follow(I64)
        words.value, status.value = (
            sized.address,
            select(fit_to_sizes(k, plan, sizes, sized), DONE, WRONG_SIZES),
        )
    with k.when(status.value.equals(DONE)):
        status.value = _run_steps(k, call, View.at(words.value, I64))
    return status.value


def _run_steps(k: Kernel, call: View, words: View) -> Value:
    phase = words[len(HEADER) + call[CALL.phase].scalar() * len(PHASE) :]
    records, faults = words[phase[PHASE.first_record].scalar() :], call[CALL.faults].follow(I64)
    done = k.var(call[CALL.first_step].scalar())
    end = minimum(call[CALL.last_step].scalar(), phase[PHASE.steps].scalar())
    fault_words = select(end > 0, 2 * words[HEADER.faults].scalar(), 0)
    with k.when(done.value.equals(0)):
        for word in k.loop(fault_words):
            faults[word].store(0)
        saved, arena = (call[field].follow(I64) for field in (CALL.saved_arena, CALL.arena))
        copy_words(k, saved, arena, call[CALL.saved_bytes].scalar() // 8)

    frame = k.local(executor.FRAME, element=I64)
    frame[Table.CALL].store(call[CALL.scratch].address)
    for table in Table.CODE, Table.CONSTANTS, Table.PREPARED:
        frame[table].store(call[getattr(CALL, table.name.lower())].scalar())
    frame[executor.SCRATCH_BYTES].store(call[CALL.scratch_bytes].scalar())
    team, timestamps = call[CALL.team].follow(I64), call[CALL.timestamps].follow(I64)
    started, status = nanoseconds(k), k.var(DONE)
    clock = k.var(started)
    with standard_float_state(k), executor.leading(k, team), k.repeat() as leave_if:
        leave_if((done.value >= end) | (status.value > 0))
        record = records[done.value * len(RECORD) :]
        executor.run_step(k, team, frame, record)
        now = nanoseconds(k)
        with k.when(timestamps.address.differs(0)):
            timestamps[done.value].store(now - clock.value)
        clock.value, done.value = now, done.value + 1
        is_late = (now - started > call[CALL.time_slice].scalar()) & (done.value < end)
        status.value = select(is_late | (record[RECORD.pauses].scalar() > 0), done.value, DONE)
    for word in k.loop(0, select(status.value > 0, 0, fault_words), 2):
        status.value = select(faults[word].scalar().differs(0), BAD_DATA, status.value)
    return status.value
