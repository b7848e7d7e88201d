"""Calls functions on PyTorch's tensors, through the bridge of the `torch.compile` backend."""

from collections.abc import Sequence
from functools import partial
from itertools import repeat
from typing import Any

import keras
import torch

from weldnn.core.arrays import Shape
from weldnn.core.concurrency.lru import LruCache
from weldnn.framework.function import TensorFunction
from weldnn.framework.segment import OpenGraph, Segment
from weldnn.runtime.regions import dense_strides
from weldnn.torch import bridge

_MOST_SHAPES = 16

hidden_from_compilers = torch.compiler.disable


def why_not(inputs: Sequence[Any]) -> str | None:
    """Why Keras has to run everything at this moment, or None."""
    if keras.distribution.distribution() is not None:
        return "a distribution is set"
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "a function transform or forward-mode differentiation is active"
    if torch.is_autocast_enabled("cpu"):
        return "PyTorch's own autocast is active"
    is_plain = all(type(x) in {torch.Tensor, torch.nn.Parameter} and x.is_cpu for x in inputs)
    is_dense = is_plain and all(x.layout is torch.strided and not x.is_nested for x in inputs)
    return None if is_dense else "an input is not a dense tensor on the CPU"


class Bridge:
    def __init__(self, function: TensorFunction) -> None:
        self._function, self._activations = function, len(function.open_axes)
        self._bridges, self._segments = (LruCache(_MOST_SHAPES, 1, lambda _: 0) for _ in range(2))

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        given, weights = inputs[: self._activations], inputs[self._activations :]
        learning = torch.is_grad_enabled() and tuple(x.requires_grad for x in inputs)
        key = tuple(x.shape for x in given), learning
        own = self._bridges.get(key, lambda: self._make([tuple(x.shape) for x in inputs]))
        return own.run(*given, *map(torch.Tensor.contiguous, weights))

    def _make(self, shapes: Sequence[Shape]) -> bridge.Bridge:
        function = self._function
        segment = self._segments.get(
            function.resized(shapes, repeat(-1)), lambda: self._segment(shapes)
        )
        results: Any = function.output_shapes(shapes)
        eager = partial(bridge.Eager, function.plain, ())
        sized = bridge.Sized(function.open_sizes(shapes), shapes)
        strides = [*map(dense_strides, results)]
        return bridge.Bridge(segment, range(self._activations), strides, False, eager, sized)

    def _segment(self, shapes: Sequence[Shape]) -> Segment:
        """It serves all shapes that differ from these only on the open axes."""
        function = self._function
        graph, opened = function.build(shapes), [i for i, x in enumerate(function.open_axes) if x]
        open_graph = OpenGraph(
            lambda sizes: function.build(function.resized(shapes, sizes)), opened
        )
        strides, weights = [dense_strides(y.shape) for y in graph.outputs], [*function.weights]
        return Segment(graph, strides, weights, function.state, open_graph=open_graph)
