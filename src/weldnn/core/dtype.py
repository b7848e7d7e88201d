"""Element types. They are NumPy's, and `jit.Type.of` gives each one's form in a kernel."""

from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
"""For storage, and for the operands of products. Kernels widen it to compute."""
INT8, INT16, INT32, INT64 = map(np.dtype, ("i1", "i2", "i4", "i8"))
UINT8, UINT16, BOOL = map(np.dtype, ("u1", "u2", "?"))

HALVES: frozenset[DType] = frozenset({np.dtype(np.float16), BFLOAT16})
"""The 16-bit floats. A model's tensors of these types are float32 in its graph."""
FLOATS: frozenset[DType] = frozenset({FLOAT32, FLOAT64})
INTEGERS: frozenset[DType] = frozenset(
    np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)
)
BYTES: frozenset[DType] = frozenset({INT8, UINT8})
NUMBERS = FLOATS | INTEGERS
COMPUTED: frozenset[DType] = NUMBERS | {BOOL}
"""The types that a graph's values can have."""


def lowest(dtype: DType) -> float:
    """The least value of a type, which for floats is -inf."""
    return np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf
