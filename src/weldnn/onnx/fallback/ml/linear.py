"""Linear models and support vector machines."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.dtype import FLOAT64
from weldnn.core.errors import check_choice
from weldnn.onnx.fallback.ml.scores import (
    as_labels,
    as_rows,
    both_classes,
    first_best,
    logistic,
    transformed,
)
from weldnn.onnx.size_guard import guard_size

Floats = Sequence[float]
_LEAST_PROBABILITY = 1e-7
_MOST_SWEEPS, _TOLERANCE = 100, 0.005  # LIBSVM's, with which these models were fitted


def _products(x: Array, weights: Floats, count: int = -1) -> Array:
    """The dot product of each row of `x` with each of the `count` vectors in `weights`."""
    rows = as_rows(x).astype(FLOAT64)
    vectors = np.reshape(weights, (count, rows.shape[1]))
    guard_size([len(rows), len(vectors)])
    return np.asarray(rows @ vectors.T)


def linear_regressor(
    x: Array, *, coefficients: Floats, post_transform: str, targets: int, intercepts: Floats = ()
) -> Array:
    return transformed(_products(x, coefficients, targets) + (intercepts or 0), post_transform)


def linear_classifier(
    x: Array,
    *,
    coefficients: Floats,
    multi_class: int,
    post_transform: str,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    intercepts: Floats = (),
) -> tuple[Array, Array]:
    labels = as_labels(classlabels_ints, classlabels_strings)
    scores = _products(x, coefficients, len(intercepts) or -1) + (intercepts or 0)
    if scores.shape[1] > 1:
        return labels[first_best(scores)], transformed(scores, post_transform)
    is_positive = (scores[:, 0] > 0).astype(int)
    if len(labels) == 2:
        return labels[is_positive], both_classes(scores, post_transform, is_probability=True)
    labels = as_labels([0, 1], ["0", "1"] if classlabels_strings else [])
    return labels[is_positive], transformed(scores, post_transform)


def _similarities(x: Array, vectors: Floats, count: int, kind: str, parameters: Floats) -> Array:
    """The SVM's kernel function, for each row of `x` and each support vector."""
    check_choice("kernel_type", kind, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    gamma, offset, degree = parameters or (0, 0, 0)
    products = _products(x, vectors, count)
    if kind == "RBF":
        rows = as_rows(x).astype(FLOAT64)
        distances = [((rows - v) ** 2).sum(1) for v in np.reshape(vectors, (count, -1))]
        return np.asarray(np.exp(-gamma * np.stack(distances, 1)))
    if kind == "POLY":
        return np.asarray((gamma * products + offset) ** degree)
    return np.tanh(gamma * products + offset) if kind == "SIGMOID" else products


def svm_regressor(
    x: Array,
    *,
    coefficients: Floats,
    kernel_type: str,
    n_supports: int,
    one_class: int,
    post_transform: str,
    rho: Floats,
    kernel_params: Floats = (),
    support_vectors: Floats = (),
) -> Array:
    if n_supports:
        x = _similarities(x, support_vectors, n_supports, kernel_type, kernel_params)
    y = _products(x, coefficients, 1) + rho[0]
    return np.where(y > 0, 1.0, -1.0) if one_class else y


def svm_classifier(
    x: Array,
    *,
    coefficients: Floats,
    kernel_type: str,
    post_transform: str,
    rho: Floats,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_params: Floats = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Sequence[int] = (),
) -> tuple[Array, Array]:
    """With support vectors, each pair of classes has a score, and votes for one of the two."""
    labels = as_labels(classlabels_ints, classlabels_strings)
    classes, count = len(labels), sum(vectors_per_class)
    if not count:
        scores = _products(x, coefficients, classes) + rho[0]
        return labels[first_best(scores)], transformed(scores, post_transform)
    similarities = _similarities(x, support_vectors, count, kernel_type, kernel_params)
    guard_size([len(similarities) + 1, classes, classes])
    weights = np.reshape(coefficients, (classes - 1, count))
    ends = np.cumsum([0, *vectors_per_class])
    own = [*map(slice, ends[:-1], ends[1:])]
    by_pair, votes = [], np.zeros((len(similarities), classes))
    for (i, j), offset in zip(combinations(range(classes), 2), rho, strict=True):
        score = similarities[:, own[i]] @ weights[j - 1, own[i]] + offset
        score += similarities[:, own[j]] @ weights[i, own[j]]
        votes[np.arange(len(votes)), np.where(score > 0, i, j)] += 1
        by_pair.append(score)
    scores = np.stack(by_pair, 1)
    if prob_a:
        scores = _class_probabilities(logistic(-(scores * prob_a + prob_b)), classes)
    elif classes == 2:
        scores = both_classes(scores, post_transform, is_probability=post_transform != "NONE")
        return labels[votes.argmax(1)], scores
    return labels[votes.argmax(1)], transformed(scores, post_transform)


def _class_probabilities(pairwise: Array, classes: int) -> Array:
    """Each class's probability, from those of each pair of classes.

    This is the second method of Wu, Lin and Weng: minimize pᵀQp subject to Σp = 1.
    """
    wins, (first, second) = np.zeros((len(pairwise), classes, classes)), np.triu_indices(classes, 1)
    wins[:, first, second] = pairwise.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    wins[:, second, first] = 1 - wins[:, first, second]
    q = np.eye(classes) * (wins**2).sum(1, keepdims=True) - wins * wins.mT
    p = np.full(wins.shape[:2], 1 / classes)

    def residuals() -> Array:
        gradient = (q @ p[..., None])[..., 0]
        return np.asarray((p * gradient).sum(1, keepdims=True) - gradient)

    for _ in range(_MOST_SWEEPS):
        if not (goes_on := abs(residuals()).max(1) >= _TOLERANCE / classes).any():
            break
        for k in range(classes):
            p[:, k] += goes_on * residuals()[:, k] / q[:, k, k]
            p /= p.sum(1, keepdims=True)
    return np.where(np.isnan(q).any((1, 2))[:, None], np.nan, p)
