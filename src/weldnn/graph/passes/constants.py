"""Computes with a graph's constants, and judges whether folding them would keep the answer.

Each result is worked out once for all the plans of a model.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.sizes.symbolic import is_open
from weldnn.core.stored.derivations import derived
from weldnn.graph.ir import Graph, Node, Value, constant_value
from weldnn.graph.ops.elementwise import BatchNorm
from weldnn.graph.passes.rewrite import Values, rewrite

Derive = Callable[
    [Hashable, Sequence[Array | None], Callable[[], Sequence[Array]]], Sequence[Array]
]
"""`Lowering.derive`, which remembers."""

MOST_CANCELLED = 32
"""Terms may be so many times the result that they leave. Its error then stays under 2e-5."""
_LARGEST_GAIN = 2.0**32  # leaves weights and sums most of float32's range


class Constants:
    """A value that only a run will know passes each test, unless the test says otherwise."""

    def __init__(self, derive: Derive = lambda _, __, make: make()) -> None:
        self._derive = derive

    def fold(self, graph: Graph) -> Graph:
        """The graph with constants in place of the nodes that read only constants."""
        return rewrite(graph, lambda _, node: self.compute(node))

    def compute(self, node: Node) -> Values | None:
        """The node's outputs as constants, if they can be computed now."""
        if [value for value in node.inputs if value and value.data is None]:
            return None
        if not node.op.is_foldable or is_open(node.op):
            return None
        arrays = [value.data if value else None for value in node.inputs]
        results = self._derive(node.op, arrays, partial(_evaluate, node, arrays))
        pairs = zip(node.outputs, results, strict=True)
        return tuple(Value(value.shape, value.dtype, value.name, data) for value, data in pairs)

    def apply(self, function: Callable[..., Array], *values: Value) -> Value:
        """A function of constants, for what no operation can express."""
        arrays = [value.data for value in values]
        (result,) = self._derive(function, arrays, lambda: [derived(function, *arrays)])
        return constant_value(result, values[0].name)

    def largest(self, value: Value | None) -> float:
        return self._measure(_largest, [value]) or 0.0

    def is_tame_gain(self, gain: Value | None) -> bool:
        """Weights that take it in neither overflow nor all vanish."""
        largest = self.largest(gain)
        return largest == 0 or 1 / _LARGEST_GAIN <= largest <= _LARGEST_GAIN

    def only_counts(self, weight: Value) -> bool:
        """Its sums are exact on whole numbers, which they would not be with a gain."""
        return bool(self._measure(_is_of_ones, [weight]))

    def may_fold_norm(self, norm: Node, bias: Value | None) -> bool:
        """A norm subtracts its mean before it scales. Folded, it scales the rounding errors too."""
        assert isinstance(norm.op, BatchNorm)
        excess = self._measure(_norm_excess, [*norm.inputs[1:], bias], norm.op.epsilon)
        return norm.op.epsilon >= _LARGEST_GAIN**-2 if excess is None else excess <= MOST_CANCELLED

    def _measure(
        self, function: Callable[..., float], values: Sequence[Value | None], *numbers: float
    ) -> float | None:
        if any(value and value.data is None for value in values):
            return None
        arrays = [value.data if value else None for value in values]

        def make() -> list[Array]:
            with np.errstate(all="ignore"):
                return [np.array(function(*arrays, *numbers))]

        return float(self._derive((function, numbers), arrays, make)[0])


def _evaluate(node: Node, arrays: list[Array | None]) -> list[Array]:
    results = zip(derived(node.op.evaluate, *arrays), node.outputs, strict=True)
    with np.errstate(over="ignore"):
        return [derived(np.asarray, result, value.dtype) for result, value in results]


def _largest(array: Array | None) -> float:
    """NaN if there is one, which then fails every comparison."""
    return 0.0 if array is None else float(np.abs(array).max(initial=0))


def _is_of_ones(weight: Array) -> bool:
    parts = weight[:1], weight  # the first filter spares reading an ordinary weight
    return all(((part == 0) | (abs(part) == 1)).all() for part in parts) and bool(weight.any())


def _norm_excess(
    scale: Array, shift: Array, mean: Array, variance: Array, bias: Array | None, epsilon: float
) -> float:
    """How many times larger the scaled mean is than the norm's results."""
    offset = mean if bias is None else mean - bias
    results = _largest(np.hypot(scale, shift)) or math.inf
    return _largest(offset * scale / np.sqrt(variance + epsilon)) / results
