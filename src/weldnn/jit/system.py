"""What native code needs of the machine: atomics, the C library, the floating-point state."""

from collections.abc import Iterator
from contextlib import contextmanager

from weldnn.core.system import system_of
from weldnn.core.system.base import Function, NativeCalls
from weldnn.jit.kernel import Kernel
from weldnn.jit.linker import BLOCK_START
from weldnn.jit.listing import current
from weldnn.jit.types import BOOL, I32, I64, Type
from weldnn.jit.values import Index, Value, as_value, compute, constant, intrinsic
from weldnn.jit.views import View

_X86_STANDARD = 0x1F80  # round to nearest, and mask all exceptions
_X86_FLUSHING = 0x8040  # treat denormal results and inputs as zero
_ARM_FLUSHING = 1 << 24


def atomic_load(word: View) -> Value:
    return compute(I64, f"load atomic i64, {word.pointer} seq_cst, align 8")


def atomic_store(word: View, value: Index) -> None:
    current().do(f"store atomic {as_value(value)}, {word.pointer} release, align 8")


def atomic_add(word: View, amount: Index) -> Value:
    """Add `amount` to `word`, and return its previous value."""
    return compute(I64, f"atomicrmw add {word.pointer}, {as_value(amount)} seq_cst")


def compare_and_swap(word: View, old: Value, new: Value) -> Value:
    outcome = current().compute(f"cmpxchg {word.pointer}, {old}, {new} seq_cst seq_cst")
    return compute(BOOL, f"extractvalue {{i64, i1}} {outcome}, 1")


def native_calls(k: Kernel) -> NativeCalls:
    return system_of(k.target.triple).calls


def call_system(function: Function, *arguments: Index | View) -> None:
    given = (*arguments, *function.last_arguments)
    values = [a.address if isinstance(a, View) else as_value(a) for a in given]
    intrinsic(function.name, I32, *values)


def call_c(result: Type, name: str, *arguments: Index | View | str) -> Value:
    """Call a function of Linux's C library, variadic or not. `result` is I32 for an int, or I64.

    Arguments are integers, addresses or strings. The result comes as an I64.
    """
    listing, values = current(), []
    for argument in arguments:
        if isinstance(argument, str):
            argument = c_string(argument)
        values.append(str(argument.address if isinstance(argument, View) else as_value(argument)))
    listing.declarations[f"declare {result} @{name}(...)"] = None
    return compute(result, f"call {result} (...) @{name}({', '.join(values)})").to(I64)


def c_string(text: str) -> Value:
    """The address of a constant copy of `text`, in UTF-8 and with a zero at its end."""
    listing, data = current(), text.encode() + b"\0"
    name, escaped = listing.fresh("@text"), "".join(f"\\{byte:02x}" for byte in data)
    listing.declarations[f'{name} = private constant [{len(data)} x i8] c"{escaped}"'] = None
    return compute(I64, f"ptrtoint ptr {name} to i64")


def in_block(offset: Index) -> View:
    """The words that start `offset` bytes into the block that `linker.py` puts this function in."""
    current().declarations[f"@{BLOCK_START} = external hidden constant i8"] = None
    return View.at(compute(I64, f"ptrtoint ptr @{BLOCK_START} to i64") + offset, I64)


def nanoseconds(k: Kernel) -> Value:
    words, clock = k.local(2, element=I64), native_calls(k).clock
    if clock is not None:
        call_system(Function("clock_gettime"), clock, words)
        return words[0].scalar() * 10**9 + words[1].scalar()
    call_system(Function("QueryPerformanceCounter"), words[0])
    call_system(Function("QueryPerformanceFrequency"), words[1])
    ticks, rate = words[0].scalar(), words[1].scalar()
    return ticks // rate * 10**9 + ticks % rate * 10**9 // rate  # in two parts, to avoid overflow


def read_cpuid(k: Kernel, leaf: Value, subleaf: Value, address: Value) -> None:
    """Store the EAX, EBX, ECX and EDX that x86's `cpuid` gives."""
    four, registers = "{i32, i32, i32, i32}", '"={ax},={bx},={cx},={dx},0,2"'
    call = f'call {four} asm sideeffect "cpuid", {registers}({leaf.to(I32)}, {subleaf.to(I32)})'
    current().do(f"store {four} {current().compute(call)}, {View.at(address, I32).pointer}")


def read_xcr0(k: Kernel) -> Value:
    """The mask of the x86 registers that the system saves. Reading it takes OSXSAVE."""
    low = 'call i32 asm sideeffect "xgetbv", "={ax},{cx},~{dx}"(i32 0)'
    return compute(I32, low).to(I64)


def pause(k: Kernel) -> None:
    """Tell the processor that this is a spin loop."""
    if k.target.is_x86:
        intrinsic("llvm.x86.sse2.pause", None)
    else:
        intrinsic("llvm.aarch64.hint", None, constant(1, I32))


@contextmanager
def standard_float_state(k: Kernel) -> Iterator[None]:
    """Run the body with IEEE's default arithmetic, and then restore the thread's own state."""
    if k.target.is_x86:
        saved = k.local(1, element=I32)
        intrinsic("llvm.x86.sse.stmxcsr", None, saved.pointer)
        _set_float_state(k, flushing=False)
        yield
        intrinsic("llvm.x86.sse.ldmxcsr", None, saved.pointer)
    else:
        state = intrinsic("llvm.aarch64.get.fpcr", I64)
        _set_float_state(k, flushing=False)
        yield
        intrinsic("llvm.aarch64.set.fpcr", None, state)


@contextmanager
def flushing_denormals(k: Kernel, condition: Value) -> Iterator[None]:
    """If `condition` holds, run the body with denormals as zero, then set IEEE's default state."""
    with k.when(condition):
        _set_float_state(k, flushing=True)
    yield
    with k.when(condition):
        _set_float_state(k, flushing=False)


def _set_float_state(k: Kernel, *, flushing: bool) -> None:
    if k.target.is_x86:
        state = k.local(1, element=I32)
        state.store(_X86_STANDARD | _X86_FLUSHING * flushing)
        intrinsic("llvm.x86.sse.ldmxcsr", None, state.pointer)
    else:
        intrinsic("llvm.aarch64.set.fpcr", None, constant(_ARM_FLUSHING * flushing))
