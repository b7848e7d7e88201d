"""Asks the processor for its features, and Linux for the cores that a process may use."""

from weldnn.core.system.linux import AMX_REQUEST, ARM_FEATURES
from weldnn.core.target import Target
from weldnn.exporter.interface import Errno
from weldnn.exporter.native.common import FailIf
from weldnn.exporter.targets import needed_features
from weldnn.jit import I32, I64, U8, Index, Kernel, Value, View, cpuid, maximum, minimum, select
from weldnn.jit.host import AMX_FEATURES
from weldnn.jit.system import call_c, read_cpuid, read_xcr0
from weldnn.jit.values import as_value

_MOST_CPUS = 8192
_SIBLINGS = "/sys/devices/system/cpu/cpu%ld/topology/thread_siblings_list"
_CGROUP = "/sys/fs/cgroup"  # in a container, this is its own group


def require_features(k: Kernel, target: Target, fail_if: FailIf) -> None:
    names = needed_features(target)
    if not target.is_x86:
        for word, bit in map(ARM_FEATURES.__getitem__, names):
            fail_if((call_c(I64, "getauxval", word) >> bit & 1).equals(0), Errno.ENOTSUP)
        return
    registers = k.local(4, element=I32)

    def ask(leaf: int, subleaf: int = 0) -> list[Value]:
        read_cpuid(k, as_value(leaf), as_value(subleaf), registers.address)
        return [registers[n].scalar().to(I64) & 0xFFFFFFFF for n in range(4)]

    needs, states = [cpuid.FEATURES[name] for name in names], 0
    for leaf, subleaf in sorted({need[:2] for need in needs}):
        fail_if(ask(leaf & cpuid.EXTENDED_LEAVES)[0] < leaf, Errno.ENOTSUP)
        answer = ask(leaf, subleaf)
        for *place, register, bit, state in needs:
            if place == [leaf, subleaf]:
                fail_if((answer[register] >> bit & 1).equals(0), Errno.ENOTSUP)
                states |= state
    if states:
        fail_if((ask(1)[2] >> cpuid.OSXSAVE & 1).equals(0), Errno.ENOTSUP)
        fail_if((read_xcr0(k) & states).differs(states), Errno.ENOTSUP)
    if AMX_FEATURES & {*names}:
        fail_if(call_c(I64, "syscall", *AMX_REQUEST).differs(0), Errno.ENOTSUP)


def thread_count(k: Kernel, wanted: Value) -> Value:
    """`wanted`, up to the allowed CPUs. For 0 it is the physical cores, up to the CPU quota."""
    allowed, is_counted = k.local(_MOST_CPUS // 64, element=I64), k.local(_MOST_CPUS, element=U8)
    call_c(I64, "memset", allowed, 0, _MOST_CPUS // 8)
    call_c(I64, "memset", is_counted, 0, _MOST_CPUS)
    call_c(I32, "sched_getaffinity", 0, _MOST_CPUS // 8, allowed)
    count, path = k.var(0), k.local(2 * len(_SIBLINGS), element=U8)
    for cpu in k.loop(_MOST_CPUS):
        with k.when((allowed[cpu // 64].scalar() >> cpu % 64 & 1).differs(0)):
            core = k.var(cpu)
            with k.when(wanted.equals(0)):
                call_c(I32, "snprintf", path, path.shape[0], _SIBLINGS, cpu)
                core.value = _read_numbers(k, path, default=cpu)[0] % _MOST_CPUS
            count.value += 1 - is_counted[core.value].scalar().to(I64)
            is_counted[core.value].store(1)
    limit = k.var(wanted)
    with k.when(wanted.equals(0)):
        limit.value = _cpu_quota(k)
    return maximum(minimum(count.value, limit.value), 1)


def _cpu_quota(k: Kernel) -> Value:
    """In whole CPUs, from the one file of cgroup v2 or the two of v1."""
    quota, period = _read_numbers(k, f"{_CGROUP}/cpu.max", default=0)
    quota = _read_numbers(k, f"{_CGROUP}/cpu/cpu.cfs_quota_us", default=quota)[0]
    period = maximum(_read_numbers(k, f"{_CGROUP}/cpu/cpu.cfs_period_us", default=period)[0], 1)
    return select(quota > 0, (quota + period - 1) // period, _MOST_CPUS)


def _read_numbers(k: Kernel, path: View | str, default: Index) -> tuple[Value, Value]:
    """The two numbers at the start of a file, with `default` for any that is not there."""
    numbers, file = k.local(2, element=I64), call_c(I64, "fopen", path, "re")
    numbers[0].store(default)
    numbers[1].store(default)
    with k.when(file.differs(0)):
        call_c(I32, "fscanf", file, "%ld %ld", numbers[0], numbers[1])
        call_c(I32, "fclose", file)
    return numbers[0].scalar(), numbers[1].scalar()
