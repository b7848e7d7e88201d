"""The vocabulary in which front ends and gradient rules build graphs."""

from weldnn.graph.compose.attention import AttentionLayers, ScoreMask
from weldnn.graph.compose.basics import (
    SQUARE,
    axes_from,
    axes_of,
    axis_of,
    inferred_shape,
    shared_constant,
)
from weldnn.graph.compose.einsum import einsum
from weldnn.graph.compose.layers import Layers, image_size, kernel_size
from weldnn.graph.compose.norms import Norms
from weldnn.graph.ir import Graph, Value

__all__ = [
    "SQUARE",
    "Composer",
    "ScoreMask",
    "axes_from",
    "axes_of",
    "axis_of",
    "image_size",
    "inferred_shape",
    "kernel_size",
    "reshape",
    "shared_constant",
]


class Composer(Layers, Norms, AttentionLayers):
    """Appends operations to a graph. Each method adds a few nodes and returns their result."""

    einsum = einsum


def reshape(graph: Graph, x: Value, *shape: int) -> Value:
    """`Composer.reshape`, for a pass that needs nothing else of it."""
    return Composer(graph).reshape(x, shape)
