"""The kernel language, and the only package that talks to LLVM.

A kernel is a Python function that runs once, to write the machine code. Python's own `for` and
`if` act at that time: they unroll and specialize. `k.loop` and `k.when` act when the kernel runs.
"""

from weldnn.jit.kernel import Kernel, Tile, Variable
from weldnn.jit.values import (
    F32,
    F64,
    I32,
    I64,
    U8,
    U16,
    Index,
    Value,
    constant,
    fma,
    maximum,
    minimum,
    select,
)
from weldnn.jit.vectors import pack_mask, reduce_lanes, shuffle, transpose, unpack_mask
from weldnn.jit.views import View

__all__ = [
    "F32",
    "F64",
    "I32",
    "I64",
    "U8",
    "U16",
    "Index",
    "Kernel",
    "Tile",
    "Value",
    "Variable",
    "View",
    "constant",
    "fma",
    "maximum",
    "minimum",
    "pack_mask",
    "reduce_lanes",
    "select",
    "shuffle",
    "transpose",
    "unpack_mask",
]
