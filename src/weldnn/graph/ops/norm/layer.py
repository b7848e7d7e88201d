"""Layer normalization along the last axis, and its gradient."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.core.activation import Activation
from weldnn.core.arrays import Array, Shape
from weldnn.graph.ir import Node, Value
from weldnn.graph.lowering import KernelOp, Lowering
from weldnn.graph.ops.sweep import read_vectors
from weldnn.kernels.norm.rows import layer_norm_gradient_steps, layer_norm_step
from weldnn.reference.elementwise import activate, activation_gradient
from weldnn.runtime import Region
from weldnn.runtime.regions import viewed


@dataclass(frozen=True)
class LayerNorm(KernelOp):
    """Inputs: x, scale, shift. Outputs: y, and each row's mean and inverse deviation."""

    epsilon: float
    activation: Activation | None = None

    label = "layer norm"

    def shapes(self, x: Shape, *vectors: Shape | None) -> Sequence[Shape]:
        return [x, (*x[:-1], 2)]

    def evaluate(self, x: Array, scale: Array | None, shift: Array | None) -> Sequence[Array]:
        with np.errstate(all="ignore"):
            mean = x.mean(-1, np.float64, keepdims=True)
            inverse = (np.square(x - mean).mean(-1, keepdims=True) + self.epsilon) ** -0.5
            y = (x - mean) * inverse * (1 if scale is None else scale)
        y = activate(y if shift is None else y + shift, self.activation)
        return [y, np.concatenate([mean, inverse], -1)]

    def lower(self, plan: Lowering, node: Node) -> None:
        src, vectors = _read_rows(plan, node.operands[0]), read_vectors(plan, node.inputs[1:])
        dst, statistics = (_write_rows(plan, value) for value in node.outputs)
        step = layer_norm_step(
            src, vectors, dst, statistics, self.epsilon, self.activation, plan.target
        )
        plan.emit(node, self.label, [step], flops=8 * dst.size)


@dataclass(frozen=True)
class LayerNormGradient(KernelOp):
    """Inputs: dy, x, scale, shift, statistics, an addend of dx.

    Outputs: dx; and dscale and dshift, joined. Only an activation needs the shift.
    """

    activation: Activation | None = None

    label = "layer norm gradient"

    def shapes(self, dy: Shape, *others: Shape | None) -> Sequence[Shape]:
        return [dy, (2 * dy[-1],)]

    def evaluate(self, dy: Array, x: Array, *others: Any) -> Sequence[Array]:
        scale, shift, statistics, add = others
        mean, inverse = np.split(statistics.astype(np.float64), 2, -1)
        normal = (x - mean) * inverse
        if self.activation:
            y = normal * (1 if scale is None else scale) + (0 if shift is None else shift)
            dy = activation_gradient(dy, y, self.activation)
        scaled = dy if scale is None else dy * scale.astype(np.float64)
        level, slope = (
            term.mean(-1, np.float64, keepdims=True) for term in (scaled, scaled * normal)
        )
        dx = (scaled - level - normal * slope) * inverse
        sums = [term.reshape(-1, dy.shape[-1]).sum(0, np.float64) for term in (dy * normal, dy)]
        return [dx if add is None else dx + add, np.concatenate(sums)]

    def lower(self, plan: Lowering, node: Node) -> None:
        dy, x, scale, shift, *rest = (value and _read_rows(plan, value) for value in node.inputs)
        operands = dy, x, scale and scale[0], shift and shift[0], *rest
        dx, vectors = _write_rows(plan, node.output), plan.write(node.outputs[1], [0])
        steps = layer_norm_gradient_steps(operands, dx, vectors, self.activation, plan.target)
        plan.emit(node, self.label, steps, flops=12 * dx.size)


def _read_rows(plan: Lowering, value: Value) -> Region:
    return _as_rows(plan.read_as(value, range(len(value.shape))))


def _write_rows(plan: Lowering, value: Value) -> Region:
    return _as_rows(plan.write(value, range(len(value.shape))))


def _as_rows(region: Region) -> Region:
    return viewed(region, math.prod(region.shape[:-1]), region.shape[-1])
