"""Reductions over any axes, which include global pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import BOOL, DType
from weldnn.core.errors import ArgumentError, ArgumentTypeError, check_choice
from weldnn.core.expression import Expression, Operand, call
from weldnn.core.stored.derivations import derived
from weldnn.graph.ir import Node
from weldnn.graph.lowering import KernelOp, Lowering
from weldnn.graph.ops.elementwise import aligned, leading_order
from weldnn.graph.ops.movement import broadcast_shape, order_like
from weldnn.kernels.reduce.axes import reduce_steps, reducer_for
from weldnn.kernels.reduce.extremes import extremes_steps
from weldnn.reference.elementwise import evaluate, result_type
from weldnn.runtime import temporary
from weldnn.runtime.regions import viewed

_FUNCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
_ITSELF = Operand(0)


@dataclass(frozen=True)
class Reduce(KernelOp):
    """Reduces a formula of inputs that broadcast together. The axes stay, with size 1."""

    function: str
    axes: Shape
    expression: Expression = _ITSELF

    @property
    def label(self) -> str:
        formula = "" if self.expression == _ITSELF else f" of {self.expression}"
        return f"reduce {self.function}{formula}"

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        check_choice("function", self.function, _FUNCTIONS)
        shape = broadcast_shape(*operands)
        if len(set(self.axes).intersection(range(len(shape)))) != len(self.axes):
            raise ArgumentError(f"axes must be distinct axes of shape {shape}, got {self.axes}")
        return [tuple(1 if axis in self.axes else size for axis, size in enumerate(shape))]

    def dtypes(self, *operands: DType) -> Sequence[DType]:
        dtype = result_type(self.expression, operands)
        if dtype == BOOL and self.function not in {"max", "min"}:
            raise ArgumentTypeError(f"{self.label} does not take bool")
        return [dtype]

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        """Integers wrap, and their mean rounds toward zero."""
        terms = evaluate(self.expression, operands)
        _, identity, dtype = reducer_for(self.function, terms.dtype)
        reduce = partial(_FUNCTIONS[self.function].reduce, keepdims=True, initial=identity)
        with np.errstate(all="ignore"):
            result = derived(reduce, terms, self.axes, dtype)
        if self.function == "mean":
            count = np.array(math.prod(terms.shape[axis] for axis in self.axes), dtype)
            result = evaluate(call("divide", 2), [result, count])
        return [derived(np.asarray, result, terms.dtype)]

    def lower(self, plan: Lowering, node: Node) -> None:
        shape = broadcast_shape(*(value.shape for value in node.operands))
        order = leading_order(plan, node.operands, shape)
        operands = [
            aligned(plan, value, shape, order).broadcast_to(shape).transpose(*order)
            for value in node.operands
        ]
        dst = plan.write(node.output, sorted(order, key=lambda a: node.output.shape[a] > 1))
        steps = reduce_steps(self.function, self.expression, operands, dst.transpose(*order))
        plan.emit(node, self.label, steps, flops=math.prod(shape))


@dataclass(frozen=True)
class Extremes(KernelOp):
    """The least and the greatest of a tensor's elements and zero. Only the greatest keeps NaN."""

    def shapes(self, x: Shape) -> Sequence[Shape]:
        return [(), ()]

    def evaluate(self, x: Array) -> Sequence[Array]:
        return [np.asarray(f.reduce(x, axis=None, initial=0)) for f in (np.fmin, np.maximum)]

    def lower(self, plan: Lowering, node: Node) -> None:
        (x,), both = node.operands, temporary([2], node.output.dtype)
        order = order_like(plan.read(x))
        src = plan.read_as(x, order, dense=True).transpose(*order)
        for position, value in enumerate(node.outputs):
            plan.bind(value, both[position])
        steps = extremes_steps(viewed(src, src.size), both)
        plan.emit(node, self.label, steps, flops=2 * src.size)
