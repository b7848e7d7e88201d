"""The one native entry, which runs a phase of a plan from sizes and slots to a status.

After the header that `sizing.py` describes, a plan's words have a `PhaseWords` for each phase, and
then the steps' records and arguments.
"""

from weldnn.jit import I64, Kernel, Value, View, minimum, select
from weldnn.jit.system import nanoseconds, standard_float_state
from weldnn.runtime import executor
from weldnn.runtime.sizing import copy_words, fit_to_sizes
from weldnn.runtime.words import BAD_DATA, CALL, DONE, HEADER, PHASE, RECORD, WRONG_SIZES, Table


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
        with k.when(saved.address.differs(arena.address)):
            copy_words(k, saved, arena, call[CALL.saved_bytes].scalar() // 8)

    frame = k.local(executor.FRAME, element=I64)
    frame[Table.CALL].store(call[CALL.scratch].address)
    for table in Table.CODE, Table.CONSTANTS, Table.PREPARED:
        frame[table].store(call[getattr(CALL, table.name.lower())].scalar())
    frame[executor.SCRATCH_BYTES].store(call[CALL.scratch_bytes].scalar())
    wanted, timestamps = call[CALL.team].follow(I64), call[CALL.timestamps].follow(I64)
    started, status = nanoseconds(k), k.var(DONE)
    clock = k.var(started)
    with standard_float_state(k), executor.leading(k, wanted) as team, k.repeat() as leave_if:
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
