"""Translations of ONNX's operators into the graph's. Importing a module registers its own."""

from weldnn.onnx.operators import (  # noqa: F401
    generators,
    indexing,
    layers,
    movement,
    pointwise,
    quantized,
    reductions,
    sampling,
    selection,
    sequence,
    shapes,
    warping,
    windows,
)
