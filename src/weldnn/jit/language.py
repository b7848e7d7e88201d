"""The names of the kernel language, which `weldnn.jit` exports."""

# ruff: noqa: F401
# mypy: implicit-reexport

from weldnn.jit.kernel import Accumulators, Kernel, Variable
from weldnn.jit.types import BF16, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Type
from weldnn.jit.values import Index, Value, constant, fma, maximum, minimum, select
from weldnn.jit.vectors import pack_mask, reduce_lanes, shuffle, transpose, unpack_mask
from weldnn.jit.views import View
