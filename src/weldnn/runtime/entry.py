"""The one native entry, which runs a phase of a plan from sizes and slots to a status.

A plan's words are a `Header`, a `PhaseWords` for each phase, and the steps' records and arguments.
After those come the rows of its arithmetic on sizes, and then its patches: pairs of an open word's
position and its row. A copy for given sizes has the rows' results in place of the last two.
"""

from typing import NamedTuple

from weldnn.core.sizes.trace import Opcode
from weldnn.jit import I64, Kernel, Value, View, maximum, minimum, select
from weldnn.jit.system import nanoseconds, standard_float_state
from weldnn.runtime import executor
from weldnn.runtime.steps import RECORD, Table

DONE, WRONG_SIZES, BAD_DATA = 0, -1, -2
"""The statuses. A positive one says that it has paused, and how many steps are done."""


class Header(NamedTuple):
    """The position of each of a plan's first words. Each is a count."""

    words: int = 0
    """Up to the rows."""
    rows: int = 1
    patches: int = 2
    faults: int = 3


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


HEADER, PHASE, CALL = Header(), PhaseWords(), Call()


def run_phase(k: Kernel, call_address: Value) -> Value:
    call = View.at(call_address, I64)
    plan, sizes = call[CALL.words].follow(I64), call[CALL.sizes].follow(I64)
    words, status = k.var(plan.address), k.var(DONE)
    with k.when(sizes.address.differs(0)):
        sized = call[CALL.sized_words].follow(I64)
        words.value, status.value = sized.address, _fit_to_sizes(k, plan, sizes, sized)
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
        _copy(k, saved, arena, call[CALL.saved_bytes].scalar() // 8)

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


def _fit_to_sizes(k: Kernel, plan: View, sizes: View, sized: View) -> Value:
    """Returns `WRONG_SIZES` if they fail a guard."""
    length, rows, patches = (plan[field].scalar() for field in HEADER[:3])
    results, row, is_wrong = sized[length:], k.var(0), k.var(0)
    with k.repeat() as leave_if:
        leave_if((row.value >= rows) | (is_wrong.value > 0))
        result, fails = _evaluate(k, plan[length + 3 * row.value :], sizes, results)
        results[row.value].store(result)
        row.value, is_wrong.value = row.value + 1, fails
    with k.when(is_wrong.value.equals(0)):
        _copy(k, plan, sized, length)
        pairs = plan[length + 3 * rows :]
        for pair in k.loop(0, 2 * patches, 2):
            sized[pairs[pair].scalar()].store(results[pairs[pair + 1].scalar()].scalar())
    return select(is_wrong.value > 0, WRONG_SIZES, DONE)


def _evaluate(k: Kernel, row: View, sizes: View, results: View) -> tuple[Value, Value]:
    """A row's result, and 1 if it is a guard that fails."""
    code, first, second = (row[field].scalar() for field in range(3))
    result, fails = k.var(first), k.var(0)
    with k.when(code.equals(Opcode.SYMBOL)):
        result.value = sizes[first].scalar()
    with k.when(code > Opcode.SYMBOL):
        a, b = results[first].scalar(), results[second].scalar()
        with k.when(code.equals(Opcode.DIVIDE) | code.equals(Opcode.MODULO)):  # b > 0, by a guard
            quotient = select(a < 0, -((b - 1 - a) // b), a // b)
            result.value = select(code.equals(Opcode.DIVIDE), quotient, a - quotient * b)
        for wanted, number in {
            Opcode.ADD: a + b,
            Opcode.SUBTRACT: a - b,
            Opcode.MULTIPLY: a * b,
            Opcode.MINIMUM: minimum(a, b),
            Opcode.MAXIMUM: maximum(a, b),
        }.items():
            result.value = select(code.equals(wanted), number, result.value)
        for wanted, holds in {
            Opcode.IS_LESS: a < b,
            Opcode.IS_NO_LESS: a >= b,
            Opcode.IS_EQUAL: a.equals(b),
            Opcode.IS_UNEQUAL: a.differs(b),
        }.items():
            fails.value |= (code.equals(wanted) & ~holds).to(I64)
    return result.value, fails.value


def _copy(k: Kernel, src: View, dst: View, words: Value) -> None:
    for first in k.loop(0, words - words % 8, 8):
        dst[first].store(src[first].load(lanes=8))
    for word in k.loop(words - words % 8, words):
        dst[word].store(src[word].scalar())
