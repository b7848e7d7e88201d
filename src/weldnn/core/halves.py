"""The 16-bit floats. They are apart from the other types since ml_dtypes is slow to import."""

from typing import Any

import ml_dtypes
import numpy as np

BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
"""For storage, and for the operands of products. Kernels widen it to compute."""
HALVES: frozenset[np.dtype[Any]] = frozenset({np.dtype(np.float16), BFLOAT16})
"""A model's tensors of these types are float32 in its graph."""
