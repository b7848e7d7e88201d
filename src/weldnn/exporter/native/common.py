"""What an object's functions share: failing early, reading tables, and calling the entry."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from weldnn.exporter.native.layout import Contents, Table
from weldnn.jit import I32, I64, Index, Kernel, Value, Variable, View, select
from weldnn.jit.system import call_c, in_block
from weldnn.runtime.words import CALL

READ, WRITE = 1, 2
PRIVATE, ANONYMOUS, MAP_FAILED = 0x2, 0x20, -1
_HUGE_PAGES = 14
"""Linux's constants for `mmap` and `madvise`, which are the same on x86-64 and on Arm."""
_UNLIMITED = 2**62

FailIf = Callable[[Value, Index], None]


@contextmanager
def fallible(k: Kernel, error: Variable) -> Iterator[FailIf]:
    """Yield a function that, on a condition, sets `error` and skips the rest of the body."""
    with k.repeat() as leave_if:

        def fail_if(condition: Value, code: Index) -> None:
            error.value = select(condition, code, error.value)
            leave_if(condition)

        yield fail_if
        leave_if(k.var(0).value.equals(0))


def c_int(parameter: Value) -> Value:
    """A parameter of type `int`, whose register may have anything in its upper half."""
    return parameter.to(I32).to(I64)


def errno() -> View:
    return View.at(call_c(I64, "__errno_location"), I32)


def rows_of(table: Table) -> View:
    return replace(
        in_block(table.offset), shape=(table.rows, table.width), strides=(table.width, 1)
    )


def prefer_huge_pages(address: Value, nbytes: Index) -> None:
    """A system without them refuses, and is only slower."""
    call_c(I32, "madvise", address, nbytes, _HUGE_PAGES)


def new_call(k: Kernel, slots: int = 0, **fields: Index | View) -> View:
    """The entry's arguments, to run the forward phase to its end. Those not given are zero."""
    call = k.local(len(CALL) + slots, element=I64)
    fields = {"last_step": _UNLIMITED, "time_slice": _UNLIMITED, **fields}
    for name, position in CALL._asdict().items():
        value = fields.pop(name, 0)
        call[position].store(value.address if isinstance(value, View) else value)
    assert not fields
    return call


def enter(k: Kernel, contents: Contents, call: View) -> Value:
    """Call `run_phase`, and return its status."""
    return k.call(in_block(contents.run_phase).address, call.address)
