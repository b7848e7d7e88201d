"""For each operation, the nodes that turn its result's gradient into those of its inputs."""

import math
from collections.abc import Container, Sequence
from functools import singledispatch

import numpy as np

from weldnn.core.errors import WeldnnError
from weldnn.core.expression import Apply, Expression, Operand, interpret, substitute
from weldnn.core.window import Window
from weldnn.graph.derivatives import add, chain_rule, is_differentiable, multiply, subtract
from weldnn.graph.ir import Graph, Node, Op, Value, constant_value
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.conv_backward import BiasGradient, ConvTranspose, WeightGradient
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.matmul import MatMul
from weldnn.graph.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose
from weldnn.graph.ops.norm import Normalize, add_norm_gradients
from weldnn.graph.ops.pool import Pool
from weldnn.graph.ops.pool_backward import MaxPoolWithChoices, PoolGradient
from weldnn.graph.ops.reduce import Reduce
from weldnn.graph.ops.resample import Resampling
from weldnn.graph.ops.resample_backward import ResampleGradient
from weldnn.graph.ops.softmax import Softmax

Gradients = Sequence[Value | None]
_A, _B, _C = map(Operand, range(3))


class NoGradientError(WeldnnError):
    """An operation, or this form of it, has no rule."""


class Tape:
    """The graph that is being extended, and the sum so far of each value's gradient."""

    def __init__(self, graph: Graph, active: Container[Value]) -> None:
        self.graph, self.name = graph, ""
        self._active = active
        self._sums: dict[Value, Value] = {}

    def emit(self, op: Op, *inputs: Value | None) -> Value:
        return self.graph.add(op, *inputs, name=self.name)

    def formula(self, expression: Expression, *operands: Value) -> Value:
        """An elementwise node that reads only the operands that its expression names."""
        named: list[list[int]] = [[i] for i in range(len(operands))]
        used = [*dict.fromkeys(interpret(expression, named, lambda _: [], _joined))]
        if isinstance(expression, Operand):
            return operands[expression.position]
        terms = [Operand(used.index(i)) if i in used else 0.0 for i in range(len(operands))]
        return self.emit(Elementwise(substitute(expression, terms)), *(operands[i] for i in used))

    def accumulate(self, value: Value, gradient: Value) -> None:
        """Add `gradient`, first summed over the axes along which `value` was broadcast."""
        if value not in self._active:
            return
        if gradient.shape != value.shape:
            shape = (1,) * (len(gradient.shape) - len(value.shape)) + value.shape
            axes = tuple(i for i, size in enumerate(gradient.shape) if size != shape[i])
            gradient = self.emit(Reduce("sum", axes), gradient) if axes else gradient
            gradient = self.emit(Reshape(value.shape), gradient)
        earlier = self._sums.get(value)
        self._sums[value] = self.formula(add(_A, _B), earlier, gradient) if earlier else gradient

    def take(self, value: Value) -> Value | None:
        """Remove the sum so far: it is complete, or the caller's next term will include it."""
        return self._sums.pop(value, None)


def _joined(_: object, *parts: list[int]) -> list[int]:
    return [position for part in parts for position in part]


@singledispatch
def pull_back(op: Op, node: Node, dy: Value, tape: Tape) -> Gradients:
    """A gradient for each input, from the first. Those that nobody wants are dropped later."""
    raise NoGradientError(f"{op.label} has no gradient")


@pull_back.register
def _conv(op: Conv, node: Node, dy: Value, tape: Tape) -> Gradients:
    (x, weight), gain = node.operands[:2], (*node.inputs, None, None, None)[4]
    if op.activation:
        raise NoGradientError("a convolution with an activation has no gradient")
    column = gain and tape.emit(Reshape((*gain.shape, *[1] * (len(weight.shape) - 1))), gain)
    scaled = tape.formula(multiply(_A, _B), weight, column) if column else weight
    dx = tape.emit(ConvTranspose(op.window, op.groups), dy, scaled, None, tape.take(x))
    dscaled, dbias = (
        tape.emit(WeightGradient(op.window, op.groups), dy, x),
        tape.emit(BiasGradient(), dy),
    )
    if not (gain and column):
        return dx, dscaled, dbias, dy
    # A folded norm's gradient comes from the weights', so the unscaled result is never needed.
    products = Reduce("sum", tuple(range(1, len(weight.shape))), multiply(_A, _B))
    dgain = tape.emit(Reshape(gain.shape), tape.emit(products, dscaled, weight))
    return dx, tape.formula(multiply(_A, _B), dscaled, column), dbias, dy, dgain


@pull_back.register
def _conv_transpose(op: ConvTranspose, node: Node, dy: Value, tape: Tape) -> Gradients:
    x, weight = node.operands[:2]
    window = _without_cropping(op.window)
    if op.activation or any(node.inputs[4:]) or window.output != x.shape[2:]:
        raise NoGradientError(f"this {op.label} has no gradient")
    dx = tape.emit(Conv(window, op.groups), dy, weight)
    dweight = tape.emit(WeightGradient(window, op.groups), x, dy)
    return dx, dweight, tape.emit(BiasGradient(), dy), dy


def _without_cropping(window: Window) -> Window:
    return window._replace(after=tuple(max(cells, 0) for cells in window.after))


@pull_back.register
def _matmul(op: MatMul, node: Node, dy: Value, tape: Tape) -> Gradients:
    def turned(x: Value) -> Value:
        *batch, rows, columns = range(len(x.shape))
        return tape.emit(Transpose((*batch, columns, rows)), x)

    a, b = node.operands
    return tape.emit(op, dy, turned(b)), tape.emit(op, turned(a), dy)


@pull_back.register
def _normalize(op: Normalize, node: Node, dy: Value, tape: Tape) -> Gradients:
    return add_norm_gradients(tape.graph, node, dy)


@pull_back.register
def _max_pool(op: MaxPoolWithChoices, node: Node, dy: Value, tape: Tape) -> Gradients:
    return [tape.emit(PoolGradient(op.window), dy, node.outputs[1])]


@pull_back.register
def _average_pool(op: Pool, node: Node, dy: Value, tape: Tape) -> Gradients:
    return [tape.emit(PoolGradient(op.window, op.counted), dy)]


@pull_back.register
def _elementwise(op: Elementwise, node: Node, dy: Value, tape: Tape) -> Gradients:
    if not is_differentiable(op.expression):
        raise NoGradientError(f"{op.label} has no gradient")
    operands = node.operands
    g, y = Operand(len(operands)), Operand(len(operands) + 1)
    for position, term in chain_rule(op.expression, g, y):
        tape.accumulate(operands[position], tape.formula(term, *operands, dy, node.output))
    return ()


@pull_back.register
def _reduce(op: Reduce, node: Node, dy: Value, tape: Tape) -> Gradients:
    x = node.operands[0]
    if op.function not in {"sum", "mean"} or op.expression != _A:
        raise NoGradientError(f"{op.label} has no gradient")
    if op.function == "mean":
        share = np.array(1 / math.prod(x.shape[axis] for axis in op.axes), np.float32)
        dy = tape.formula(multiply(_A, _B), dy, constant_value(share))
    return [tape.emit(Expand(x.shape), dy)]


@pull_back.register
def _softmax(op: Softmax, node: Node, dy: Value, tape: Tape) -> Gradients:
    y = node.output
    if op.log:
        total = tape.emit(Reduce("sum", (op.axis,)), dy)
        return [tape.formula(subtract(_A, multiply(Apply("exp", (_B,)), _C)), dy, y, total)]
    total = tape.emit(Reduce("sum", (op.axis,), multiply(_A, _B)), dy, y)
    return [tape.formula(multiply(_B, subtract(_A, _C)), dy, y, total)]


@pull_back.register
def _resample(op: Resampling, node: Node, dy: Value, tape: Tape) -> Gradients:
    return [tape.emit(ResampleGradient(op, node.operands[0].shape), dy)]


@pull_back.register
def _reshape(op: Reshape, node: Node, dy: Value, tape: Tape) -> Gradients:
    return [tape.emit(Reshape(node.operands[0].shape), dy)]


@pull_back.register
def _transpose(op: Transpose, node: Node, dy: Value, tape: Tape) -> Gradients:
    return [tape.emit(Transpose(tuple(map(op.axes.index, range(len(op.axes))))), dy)]


@pull_back.register
def _expand(op: Expand, node: Node, dy: Value, tape: Tape) -> Gradients:
    return [dy]


@pull_back.register
def _slice(op: Slice, node: Node, dy: Value, tape: Tape) -> Gradients:
    shape = node.operands[0].shape
    kept = [range(size)[part] for size, part in zip(shape, op.key, strict=True)]
    if any(cells.step != 1 for cells in kept):
        raise NoGradientError("a slice with steps has no gradient")
    after = tuple(size - cells.stop for size, cells in zip(shape, kept, strict=True))
    return [tape.emit(Pad(tuple(cells.start for cells in kept), after), dy)]


@pull_back.register
def _pad(op: Pad, node: Node, dy: Value, tape: Tape) -> Gradients:
    spans = zip(op.before, node.operands[0].shape, strict=True)
    return [tape.emit(Slice(tuple((start, start + size, 1) for start, size in spans)), dy)]


@pull_back.register
def _concat(op: Concat, node: Node, dy: Value, tape: Tape) -> Gradients:
    return [tape.emit(slice_along(op.axis, len(dy.shape), *span), dy) for _, span in op.spans(node)]


def slice_along(axis: int, rank: int, start: int | None, stop: int | None, step: int = 1) -> Slice:
    return Slice(tuple((start, stop, step) if i == axis else (None, None, 1) for i in range(rank)))
