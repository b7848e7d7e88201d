"""Losses and optimizers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.dtype import FLOAT64
from weldnn.core.errors import ModelError, check_choice
from weldnn.graph.ops.softmax import Softmax


def likelihood_loss(
    logs: Array,
    target: Array,
    weight: Array | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> Array:
    check_choice("reduction", reduction, ("mean", "none", "sum"))
    if logs.ndim < 2 or target.shape != (len(logs), *logs.shape[2:]):
        raise ModelError(f"the targets {target.shape} do not fit the scores {logs.shape}")
    is_counted = target != ignore_index
    classes = np.where(is_counted, target, 0)
    weights = np.where(is_counted, 1.0 if weight is None else weight[classes].astype(FLOAT64), 0)
    picked = np.take_along_axis(logs, classes[:, None], 1)[:, 0].astype(FLOAT64)
    losses = np.where(is_counted, -picked * weights, 0)
    if reduction == "none":
        return losses
    return np.asarray(losses.sum() / (weights.sum() if reduction == "mean" else 1))


def cross_entropy_loss(scores: Array, *others: Any, **options: Any) -> tuple[Array, Array]:
    (logs,) = Softmax(1, log=True).evaluate(scores.astype(FLOAT64))
    return likelihood_loss(logs, *others, **options), logs


def _update_each(
    update: Callable[..., tuple[Array, ...]], tensors: tuple[Array, ...], roles: int
) -> list[Array]:
    """Apply `update` to each weight with its gradient and its state.

    Inputs and results are grouped by role: all the weights, all the gradients, and so on.
    """
    count, extra = divmod(len(tensors), roles)
    if extra:
        raise ModelError(f"it needs {roles} tensors for each weight, got {len(tensors)} in all")
    updated = [
        [np.asarray(y, tensors[index].dtype) for y in update(*tensors[index::count])]
        for index in range(count)
    ]
    return [y for role in zip(*updated, strict=True) for y in role]


def adagrad(
    rate: Array,
    step: Array,
    *tensors: Array,
    decay_factor: float,
    epsilon: float,
    norm_coefficient: float,
) -> list[Array]:
    def update(x: Array, gradient: Array, squares: Array) -> tuple[Array, ...]:
        gradient = gradient + norm_coefficient * x
        squares = squares + gradient**2
        return x - rate / (1 + step * decay_factor) * gradient / (squares**0.5 + epsilon), squares

    return _update_each(update, tensors, 3)


def adam(
    rate: Array,
    step: Array,
    *tensors: Array,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> list[Array]:
    corrected = rate * (1 - beta**step) ** 0.5 / (1 - alpha**step) if step > 0 else rate

    def update(x: Array, gradient: Array, mean: Array, squares: Array) -> tuple[Array, ...]:
        gradient = gradient + norm_coefficient * x
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient**2
        x = x - corrected * mean / (squares**0.5 + epsilon)
        return (1 - norm_coefficient_post) * x, mean, squares

    return _update_each(update, tensors, 4)


def momentum(
    rate: Array,
    step: Array,
    *tensors: Array,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Array]:
    check_choice("mode", mode, ("nesterov", "standard"))

    def update(x: Array, gradient: Array, velocity: Array) -> tuple[Array, ...]:
        gradient = gradient + norm_coefficient * x
        velocity = alpha * velocity + (beta if step > 0 else 1) * gradient
        direction = gradient + alpha * velocity if mode == "nesterov" else velocity
        return x - rate * direction, velocity

    return _update_each(update, tensors, 3)
