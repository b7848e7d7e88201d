"""Calls functions on TensorFlow's tensors, through the operator of `weldnn.tf`."""

import warnings
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from weldnn.tf.bridge import Bridge, is_compiled_by_xla

__all__ = ["Bridge", "why_not"]

_UNDER_XLA = (
    "TensorFlow's XLA cannot take weldnn's operator: pass jit_compile=False, "
    "or use Keras's JAX back end"
)


def why_not(inputs: Sequence[Any]) -> str | None:
    """Why Keras has to run everything at this moment, or None."""
    if is_compiled_by_xla():
        warnings.warn(f"Keras runs this model itself. {_UNDER_XLA}", stacklevel=1)
        return _UNDER_XLA
    if tf.distribute.has_strategy():
        return "a distribution strategy is in use"
    is_dense = all(isinstance(x, tf.Tensor) and x.shape.rank is not None for x in inputs)
    return None if is_dense else "an input is not a dense tensor of known rank"
