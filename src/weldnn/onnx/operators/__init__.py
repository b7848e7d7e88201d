"""Translations of ONNX's operators into the graph's. Importing a module registers its own."""

from weldnn.onnx.operators import layers, movement, pointwise, reductions, sampling, shapes, windows

__all__ = ["layers", "movement", "pointwise", "reductions", "sampling", "shapes", "windows"]
