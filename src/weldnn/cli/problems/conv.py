"""A convolution, or one of its gradients, as a network runs it: channels-last, weights packed."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from weldnn.core.arrays import Array, Shape, check_size
from weldnn.core.conv import ConvProblem, parse_conv
from weldnn.core.dtype import FLOAT32, DType
from weldnn.core.errors import ArgumentError
from weldnn.graph.ir import Graph, Op, Value, constant_value
from weldnn.graph.lowering import channels_last
from weldnn.graph.ops.conv import Conv, ConvTranspose
from weldnn.graph.ops.conv_backward import WeightGradient
from weldnn.graph.plan.planner import load_graph
from weldnn.runtime.regions import strides_in_order

KINDS = ("conv", "conv_transpose", "conv_backward_weight")


class ConvReplay:
    """A convolution's problem string on seeded data. Shapes are the forward convolution's."""

    precision: DType = FLOAT32

    def __init__(self, text: str) -> None:
        self.kind, _, words = text.partition(" ")
        self.problem = _parse(f"conv {words}", may_crop=self.kind == "conv_transpose")
        self.flops = self.problem.flops
        check_size("x", self.problem.input_shape)
        check_size("weight", self.problem.weight_shape)

    def __str__(self) -> str:
        return self.problem.named(self.kind)

    def images(self) -> dict[str, Array]:
        """The operands that are passed with each call."""
        x, y = self.problem.input_shape, self.problem.output_shape
        if self.kind == "conv_backward_weight":
            shapes = {"dy": y, "x": x}
        else:
            source, result = (x, y) if self.kind == "conv" else (y, x)
            shapes = {"x": source} | ({"add": result} if self.problem.has_add else {})
        random = np.random.default_rng(0)
        return {name: _channels_last_noise(random, shape) for name, shape in shapes.items()}

    def parameters(self) -> dict[str, Array]:
        """The weight and the bias, scaled so that results are near 1, where activations bend."""
        problem, random = self.problem, np.random.default_rng(1)
        if self.kind == "conv_backward_weight":
            return {}
        weight = random.standard_normal(problem.weight_shape, np.float32)
        weight /= math.sqrt(weight[0].size)
        channels = problem.out_channels if self.kind == "conv" else problem.in_channels
        bias = {"bias": random.standard_normal(channels, np.float32)} if problem.has_bias else {}
        return {"weight": weight, **bias}

    def prepare(self, disabled: frozenset[str]) -> Callable[[], Sequence[Array]]:
        graph, images = self._graph()
        order = channels_last(self.problem.window.rank + 2)
        strides = [strides_in_order(image.shape, order) for image in images]
        result = [strides_in_order(graph.outputs[0].shape, order)]
        program = load_graph(graph, disabled=disabled, input_strides=strides, output_strides=result)
        return partial(program.run, *images)

    def expected(self) -> dict[str, Array]:
        graph, images = self._graph()
        return {graph.outputs[0].name: graph.evaluate(*images)[graph.outputs[0]]}

    def _graph(self) -> tuple[Graph, list[Array]]:
        problem, images = self.problem, self.images()
        values = {name: Value(image.shape, FLOAT32, name) for name, image in images.items()}
        graph = Graph([*values.values()])
        values |= {name: constant_value(data) for name, data in self.parameters().items()}
        if self.kind == "conv_backward_weight":
            op: Op = WeightGradient(problem.window, problem.groups, precision=self.precision)
            graph.outputs = [graph.add(op, *graph.inputs, name="dweight")]
        else:
            layer = Conv if self.kind == "conv" else ConvTranspose
            op = layer(problem.window, problem.groups, problem.activation, precision=self.precision)
            operands = map(values.get, ["x", "weight", "bias", "add"])
            graph.outputs = [graph.add(op, *operands, name="y")]
        return graph, [*images.values()]


def _parse(text: str, may_crop: bool) -> ConvProblem:
    """Parse a problem. With `may_crop`, negative padding after an axis is output padding."""
    padding = re.search(r"padding=((?:\d+:-?\d+x?)+)(?!\S)", text)
    if not (may_crop and padding and "-" in padding[1]):
        return parse_conv(text)
    problem = parse_conv(text.replace(padding[1], re.sub(r"-\d+", "0", padding[1])))
    after = [*map(int, re.findall(r":(-?\d+)", padding[1]))]
    window = problem.window._replace(after=tuple(after * (problem.window.rank // len(after))))
    if min(window.output, default=0) < 1:
        raise ArgumentError(f"the padding {padding[1]} leaves nothing of {problem.input_shape}")
    return problem._replace(window=window)


def _channels_last_noise(random: np.random.Generator, shape: Shape) -> Array:
    stored = random.standard_normal((shape[0], *shape[2:], shape[1]), np.float32)
    return np.moveaxis(stored, -1, 1)
