"""What the classifiers and regressors share: their rows, their labels and `post_transform`."""

from collections.abc import Callable, Sequence

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.dtype import INT64
from weldnn.core.errors import ModelError, check_choice

_WINITZKI = 0.147  # the constant in Winitzki's approximation of the inverse error function
_LEAST_SCORE = 1e-7  # SOFTMAX_ZERO takes smaller ones for zero


def as_rows(x: Array) -> Array:
    if x.ndim not in {1, 2}:
        raise ModelError(f"it takes a vector or a matrix, got shape {x.shape}")
    return np.atleast_2d(x)


def as_labels(numbers: Sequence[int], names: Sequence[str]) -> Array:
    return np.array(names, object) if names else np.array(numbers, INT64)


def first_best(scores: Array) -> Array:
    """The column of each row's largest score. As in ONNX Runtime, NaN wins only in column 0."""
    best = np.where(np.isnan(scores), -np.inf, scores).argmax(1)
    return np.where(np.isnan(scores[:, 0]), 0, best)


def logistic(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _softmax(x: Array, counted: Array | bool = True) -> Array:
    powers = np.exp(x - x.max(1, keepdims=True)) * counted
    return np.asarray(powers / powers.sum(1, keepdims=True))


def _probit(p: Array) -> Array:
    log = np.log(4 * p * (1 - p))
    middle = 2 / (np.pi * _WINITZKI) + log / 2
    size = np.sqrt(2 * (np.sqrt(middle**2 - log / _WINITZKI) - middle))
    return np.asarray(np.copysign(size, p - 0.5))


TRANSFORMS: dict[str, Callable[[Array], Array]] = {
    "NONE": lambda x: x,
    "SOFTMAX": _softmax,
    "LOGISTIC": logistic,
    "SOFTMAX_ZERO": lambda x: _softmax(x, abs(x) > _LEAST_SCORE),
    "PROBIT": _probit,
}
"""In the order in which TreeEnsemble numbers them."""


def transformed(scores: Array, post_transform: str) -> Array:
    """Apply `post_transform`. A single column of scores is changed only by PROBIT."""
    check_choice("post_transform", post_transform, TRANSFORMS)
    is_lone = scores.shape[1] == 1 and post_transform != "PROBIT"
    return scores if is_lone else TRANSFORMS[post_transform](scores)


def both_classes(score: Array, post_transform: str, *, is_probability: bool) -> Array:
    """The two columns of a binary classifier, from the column of its second class."""
    if post_transform == "PROBIT":
        return _probit(np.hstack([1 - score, score]))
    if post_transform == "LOGISTIC":
        return logistic(np.hstack([-score, score]))
    return np.hstack([1 - score if is_probability else -score, score])
