"""A batch normalization or its gradient, in the layout that the problem names."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from weldnn.api.functions.batch_norm import batch_norm, batch_norm_backward
from weldnn.api.tensor import Tensor
from weldnn.core.arrays import Array
from weldnn.core.errors import ArgumentError
from weldnn.core.norm import NormProblem
from weldnn.reference import norm
from weldnn.reference.elementwise import activate

_KINK = 1e-3  # within this distance of an activation's corner, rounding decides the gradient


class Operands(NamedTuple):
    x: Array
    scale: Array | None
    shift: Array | None
    mean: Array | None
    variance: Array | None
    add: Array | None


class NormReplay:
    flops = 0

    def __init__(self, text: str) -> None:
        try:
            self.problem = NormProblem.parse(text)
        except ValueError as error:  # also that of a malformed number
            raise ArgumentError(error) from error
        if 0 in self.problem.shape:
            raise ArgumentError(f"there is nothing to replay in an empty tensor: {text}")

    def __str__(self) -> str:
        return str(self.problem)

    def operands(self) -> Operands:
        problem, random = self.problem, np.random.default_rng(0)
        vectors = random.uniform(0.5, 1.5, (4, problem.shape[1])).astype(np.float32)
        present = problem.scale, problem.shift, *[problem.global_statistics] * 2
        scale, shift, mean, variance = (v if present[i] else None for i, v in enumerate(vectors))
        x = random.standard_normal(problem.shape, np.float32)
        add = random.standard_normal(problem.shape, np.float32) if problem.add else None
        return Operands(x, scale, shift, mean, variance, add)

    def dy(self) -> Array:
        dy = np.random.default_rng(1).standard_normal(self.problem.shape, np.float32)
        return np.where(np.isclose(self._slope(-_KINK), self._slope(_KINK)), dy, 0)

    def prepare(self, disabled: frozenset[str]) -> Callable[[], Sequence[Any]]:
        problem, (x, *vectors, add) = self.problem, self.operands()
        stored = Tensor(x, problem.layout)
        forward = partial(
            batch_norm,
            stored,
            *vectors,
            epsilon=problem.epsilon,
            add=None if add is None else Tensor(add, problem.layout),
            activation=problem.activation,
        )
        if not problem.backward:
            return lambda: forward()[:1]
        saved = forward()
        backward = partial(
            batch_norm_backward,
            Tensor(self.dy(), problem.layout),
            stored,
            vectors[0],
            saved.mean,
            saved.variance,
            epsilon=problem.epsilon,
            use_global_stats=problem.global_statistics,
            workspace=saved.workspace,
        )
        return lambda: backward()[:3]

    def expected(self) -> dict[str, Array]:
        problem, given = self.problem, self.operands()
        if not problem.backward:
            return {"y": activate(self._normalized(), problem.activation)}
        gradients = norm.batch_norm_backward(
            self.dy() * self._slope(_KINK),
            given.x,
            given.scale,
            *_statistics(given),
            problem.epsilon,
            problem.global_statistics,
        )
        return dict(zip(("dx", "dscale", "dshift"), gradients, strict=True))

    def _normalized(self) -> Array:
        x, scale, shift, *_, add = given = self.operands()
        return norm.batch_norm(x, scale, shift, *_statistics(given), self.problem.epsilon, add)

    def _slope(self, step: float) -> Array:
        z, activation = self._normalized(), self.problem.activation
        return np.asarray((activate(z + step, activation) - activate(z, activation)) / step)


def _statistics(given: Operands) -> tuple[Array, Array]:
    if given.mean is None or given.variance is None:
        return norm.statistics(given.x)
    return given.mean, given.variance
