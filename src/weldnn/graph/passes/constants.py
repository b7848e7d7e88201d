"""Constant folding, and the checks that a fold keeps the answer accurate.

Each result is computed once for all the plans of a model.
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
"""Calls its last argument, and caches the result by a key and the arrays' identities."""

MOST_CANCELLATION = 32
"""How many times larger than a sum its terms may be. Its error then stays under 2e-5."""
_LARGEST_GAIN = 2.0**32  # leaves weights and sums most of float32's range


class Constants:
    """Evaluates and inspects constants, through a cache."""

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
        """A NumPy function of constants, as a new constant."""
        arrays = [value.data for value in values]
        (result,) = self._derive(function, arrays, lambda: [derived(function, *arrays)])
        return constant_value(result, values[0].name)

    def largest_magnitude(self, value: Value | None) -> float:
        """The largest absolute value in a constant. It is 0 for any other value, and for None."""
        return self._measure(_largest, [value]) or 0.0

    def is_safe_gain(self, gain: Value | None) -> bool:
        """False for a constant that would make weights overflow, or all vanish."""
        largest = self.largest_magnitude(gain)
        return largest == 0 or 1 / _LARGEST_GAIN <= largest <= _LARGEST_GAIN

    def is_ternary(self, weight: Value) -> bool:
        """Whether it is a constant of 0 and ±1. A gain would spoil its exact sums of integers."""
        return bool(self._measure(_is_ternary, [weight]))

    def may_fold_norm(self, norm: Node, bias: Value | None) -> bool:
        """Whether the norm stays accurate if it is folded into weights and a bias.

        A norm subtracts its mean before it scales. Folded, it scales first, and must then cancel
        the scaled mean. If the statistics come with the run, only epsilon is checked.
        """
        assert isinstance(norm.op, BatchNorm)
        ratio = self._measure(_norm_cancellation, [*norm.inputs[1:], bias], norm.op.epsilon)
        return norm.op.epsilon >= _LARGEST_GAIN**-2 if ratio is None else ratio <= MOST_CANCELLATION

    def _measure(
        self, function: Callable[..., float], values: Sequence[Value | None], *numbers: float
    ) -> float | None:
        """A number computed from constants, or None if one of the values comes from the run."""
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
    """The largest magnitude. NaN if there is one, which then fails every comparison."""
    return 0.0 if array is None else float(np.abs(array).max(initial=0))


def _is_ternary(weight: Array) -> bool:
    parts = weight[:1], weight  # the first filter spares reading an ordinary weight
    return all(((part == 0) | (abs(part) == 1)).all() for part in parts) and bool(weight.any())


def _norm_cancellation(
    scale: Array, shift: Array, mean: Array, variance: Array, bias: Array | None, epsilon: float
) -> float:
    """How many times larger the scaled mean is than the norm's results."""
    offset = mean if bias is None else mean - bias
    results = _largest(np.hypot(scale, shift)) or math.inf
    return _largest(offset * scale / np.sqrt(variance + epsilon)) / results
