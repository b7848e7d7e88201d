"""Operators along a sequence."""

from weldnn.onnx.operators.sequence import attention, fourier, recurrent  # noqa: F401
