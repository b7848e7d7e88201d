"""Einsum, as transposes, reductions and matrix products."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from weldnn.core.dtype import FLOAT32
from weldnn.core.errors import ArgumentError
from weldnn.core.expression import call
from weldnn.graph.compose.layers import Layers
from weldnn.graph.ir import Value

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Factor(NamedTuple):
    """An operand or a partial product, with the equation's label for each axis."""

    value: Value
    labels: Sequence[str]
    """The axes under an ellipsis are numbered from its end."""

    def arranged(self, g: Layers, *groups: Sequence[str]) -> Value:
        """The value with one axis for each group of labels. A label that it lacks has size 1."""
        sizes = dict(zip(self.labels, self.value.shape, strict=True))
        order = [self.labels.index(label) for group in groups for label in group if label in sizes]
        moved = self.value if order == sorted(order) else g.transpose(self.value, order)
        return g.reshape(moved, (math.prod(sizes.get(n, 1) for n in group) for group in groups))


def einsum(g: Layers, equation: str, *operands: Value) -> Value:
    """`np.einsum`. It multiplies from the left, and sums each label as early as it can."""
    inputs, result = _parse(equation, [len(x.shape) for x in operands])
    sizes: dict[str, int] = {}
    factors = []
    for x, labels in zip(operands, inputs, strict=True):
        axes = [(label, n) for label, n in zip(labels, x.shape, strict=True) if n != 1]
        for label, n in zip(labels, x.shape, strict=True):
            if (n != 1 or label in dict(axes)) and sizes.setdefault(label, n) != n:
                raise ArgumentError(
                    f"in {equation!r}, {label!r} is both {sizes[label]} and {n} long"
                )
        squeezed = _Factor(g.reshape(x, (n for _, n in axes)), [label for label, _ in axes])
        factors.append(_diagonal(g, squeezed))
    product, *others = factors
    while others:
        factor = others.pop(0)
        later = {*result, *(label for other in others for label in other.labels)}
        a = _sum(g, product, {*later, *factor.labels})
        b = _sum(g, factor, {*later, *product.labels})
        product = _contract(g, a, b, later, sizes)
    return _sum(g, product, {*result}).arranged(g, *_singletons(result))


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    def labels(term: str, rank: int | None, spread: int = 0) -> list[str]:
        if match := _TERM.fullmatch(term):
            head, dots, tail = match.groups("")
            spread = spread if rank is None else rank - len(head + tail)
            if spread >= 0 and (dots or not spread or rank is None):
                return [*head, *(f"...{n}" for n in range(spread * bool(dots), 0, -1)), *tail]
        raise ArgumentError(f"{term!r} in {equation!r} does not fit operands of ranks {[*ranks]}")

    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(terms := left.split(",")) != len(ranks):
        raise ArgumentError(f"{equation!r} must have a term for each of {len(ranks)} operands")
    inputs = [*map(labels, terms, ranks)]
    every = [label for term in inputs for label in term]
    if not arrow:
        right = "..." + "".join(sorted(n for n in every if n.isalpha() and every.count(n) == 1))
    result = labels(right, None, len({label for label in every if not label.isalpha()}))
    if len({*result}.intersection(every)) < len(result):
        raise ArgumentError(f"the result of {equation!r} must have distinct labels of its operands")
    return inputs, result


def _singletons(labels: Sequence[str]) -> list[list[str]]:
    return [[label] for label in labels]


def _diagonal(g: Layers, factor: _Factor) -> _Factor:
    """The factor's diagonal along each repeated label, as a strided slice."""
    x, labels = factor
    for second, label in enumerate(labels):
        if (first := labels.index(label)) < second:
            rest, n = [a for a in range(len(labels)) if a not in {first, second}], x.shape[first]
            x = g.narrow(g.flatten(g.transpose(x, (*rest, first, second)), -2), -1, step=n + 1)
            return _diagonal(g, _Factor(x, [*(labels[a] for a in rest), label]))
    return factor


def _sum(g: Layers, factor: _Factor, kept: set[str]) -> _Factor:
    x, labels = factor
    if not (axes := tuple(axis for axis, label in enumerate(labels) if label not in kept)):
        return factor
    return _Factor(g.reduce("sum", axes, x, keepdims=False), [n for n in labels if n in kept])


def _contract(g: Layers, a: _Factor, b: _Factor, kept: set[str], sizes: dict[str, int]) -> _Factor:
    if a.value.data is not None:  # a weight is packed once if it is on the right
        a, b = b, a
    batch = [label for label in a.labels if label in b.labels and label in kept]
    summed = [label for label in a.labels if label not in kept]
    rows, columns = ([n for n in p.labels if n not in q.labels] for p, q in ((a, b), (b, a)))
    if summed and a.value.dtype == FLOAT32 and ((rows and columns) or not batch):
        left = a.arranged(g, *_singletons(batch), rows, summed)
        y = g.matmul(left, b.arranged(g, *_singletons(batch), summed, columns))
        labels = batch + rows + columns
    else:
        every = [*a.labels, *columns]
        operands = [factor.arranged(g, *_singletons(every)) for factor in (a, b)]
        if summed:
            y = g.reduce("sum", map(every.index, summed), *operands, of=call("multiply", 2))
        else:
            y = g.apply("multiply", *operands)
        labels = [label for label in every if label in kept]
    return _Factor(g.reshape(y, (sizes[label] for label in labels)), labels)
