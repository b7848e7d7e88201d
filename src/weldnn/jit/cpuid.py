"""What an x86 processor says about itself. LLVM knows too, but takes far longer to load."""

import ctypes

from weldnn.jit.compiler import load_routine

_EAX, _EBX, _ECX, _EDX = range(4)
EXTENDED_LEAVES = 0x80000000
OSXSAVE = 27
_YMM, _ZMM, _TILES = 0x6, 0xE6, 0x60000
FEATURES = {
    # LLVM's name: leaf, subleaf, register, bit, and the registers that the system has to save
    "fma": (1, 0, _ECX, 12, _YMM),
    "movbe": (1, 0, _ECX, 22, 0),
    "f16c": (1, 0, _ECX, 29, _YMM),
    "bmi": (7, 0, _EBX, 3, 0),
    "avx2": (7, 0, _EBX, 5, _YMM),
    "bmi2": (7, 0, _EBX, 8, 0),
    "avx512f": (7, 0, _EBX, 16, _ZMM),
    "avx512dq": (7, 0, _EBX, 17, _ZMM),
    "avx512cd": (7, 0, _EBX, 28, _ZMM),
    "avx512bw": (7, 0, _EBX, 30, _ZMM),
    "avx512vl": (7, 0, _EBX, 31, _ZMM),
    "avx512vnni": (7, 0, _ECX, 11, _ZMM),
    "amx-bf16": (7, 0, _EDX, 22, _TILES),
    "amx-tile": (7, 0, _EDX, 24, _TILES),
    "amx-int8": (7, 0, _EDX, 25, _TILES),
    "avxvnni": (7, 1, _EAX, 4, _YMM),
    "avx512bf16": (7, 1, _EAX, 5, _ZMM),
    "lzcnt": (EXTENDED_LEAVES + 1, 0, _ECX, 5, 0),
    "sse4a": (EXTENDED_LEAVES + 1, 0, _ECX, 6, 0),
}
_ZEN_1_AND_2, _ZEN_3_AND_4 = 0x17, 0x19  # AMD's families
_FIRST_ZEN_2 = 0x30  # model


def features() -> set[str]:
    """Those that weldnn can use, and that both the processor and the system support."""
    leaves = {leaf: _cpuid(*leaf) for leaf in {place[:2] for place in FEATURES.values()}}
    saved = 0
    if leaves[1, 0][_ECX] >> OSXSAVE & 1:
        saved = load_routine("weldnn.jit.system", "read_xcr0").function(ctypes.c_int64)()
    return {
        name
        for name, (leaf, subleaf, register, bit, state) in FEATURES.items()
        if leaves[leaf, subleaf][register] >> bit & 1 and saved & state == state
    }


def halved_instruction_set() -> str | None:
    """The one whose vectors this processor executes in two halves, as Zen 1 and Zen 4 do."""
    signature = _cpuid(1)[_EAX]
    family = (signature >> 8 & 0xF) + (signature >> 20 & 0xFF)
    model = signature >> 12 & 0xF0 | signature >> 4 & 0xF
    if family == _ZEN_1_AND_2 and model < _FIRST_ZEN_2:
        return "avx2"
    return "avx512" if family == _ZEN_3_AND_4 and "avx512f" in features() else None


def _cpuid(leaf: int, subleaf: int = 0) -> list[int]:
    """EAX, EBX, ECX and EDX, or zeros for a leaf past the processor's last."""
    registers, number = (ctypes.c_uint32 * 4)(), ctypes.c_int64
    code = load_routine("weldnn.jit.system", "read_cpuid")
    read = code.function(None, number, number, ctypes.c_void_p)
    read(leaf & EXTENDED_LEAVES, 0, registers)
    if leaf > registers[_EAX]:
        return [0] * 4
    read(leaf, subleaf, registers)
    return [*registers]
