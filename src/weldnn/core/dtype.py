"""Element types. They are NumPy's, and `jit.Type.of` gives each one's form in a kernel."""

import importlib
from typing import TYPE_CHECKING, Any

import numpy as np

from weldnn.core.concurrency.imports import import_whole

if TYPE_CHECKING:
    from weldnn.core.halves import BFLOAT16 as BFLOAT16
    from weldnn.core.halves import HALVES as HALVES
else:

    def __getattr__(name: str) -> Any:
        """Modules that a saved plan needs import these two names only where they are used."""
        if name in {"BFLOAT16", "HALVES"}:
            return getattr(importlib.import_module("weldnn.core.halves"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


DType = np.dtype[Any]

FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
INT8, INT16, INT32, INT64 = map(np.dtype, ("i1", "i2", "i4", "i8"))
UINT8, UINT16, BOOL = map(np.dtype, ("u1", "u2", "?"))

FLOATS: frozenset[DType] = frozenset({FLOAT32, FLOAT64})
INTEGERS: frozenset[DType] = frozenset(
    np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)
)
BYTES: frozenset[DType] = frozenset({INT8, UINT8})
NUMBERS = FLOATS | INTEGERS
COMPUTED: frozenset[DType] = NUMBERS | {BOOL}
"""The types that a graph's values can have."""


def bfloat16() -> DType:
    """`BFLOAT16`, for modules that do not import it."""
    dtype: DType = import_whole("weldnn.core.halves").BFLOAT16
    return dtype


def lowest(dtype: DType) -> float:
    """The least value of a type, which for floats is -inf."""
    return np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf
