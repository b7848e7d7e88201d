"""Ensembles of decision trees. All rows go down all trees together, a level at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.dtype import FLOAT32, FLOAT64, INT64
from weldnn.core.errors import ModelError, check_choice
from weldnn.onnx.fallback.ml.scores import (
    TRANSFORMS,
    as_labels,
    as_rows,
    both_classes,
    first_best,
    transformed,
)
from weldnn.onnx.size_guard import guard_size

# Both are in the order in which TreeEnsemble numbers them.
_TESTS = {
    "BRANCH_LEQ": np.less_equal,
    "BRANCH_LT": np.less,
    "BRANCH_GTE": np.greater_equal,
    "BRANCH_GT": np.greater,
    "BRANCH_EQ": np.equal,
    "BRANCH_NEQ": np.not_equal,
}
_AGGREGATES = {"AVERAGE": np.add, "SUM": np.add, "MIN": np.fmin, "MAX": np.fmax}
_MEMBER = len(_TESTS)
_PATHS_AT_ONCE = 2**16


@dataclass
class _Forest:
    """Trees as flat arrays. Branch nodes are numbered from 0, and leaves follow them.

    The fields from `features` to `missing_is_true` have an entry for each branch node.
    """

    roots: Array
    features: Array
    tests: Array
    thresholds: Array
    children: Array
    """For false and for true."""
    missing_is_true: Array
    members: Array
    """The (branch, member) pairs of set tests, as complex numbers so that `np.isin` finds them."""
    leaves: Array
    """For each weight, its leaf, in rising order. A leaf may have any number of weights."""
    targets: Array
    weights: Array

    def scores(self, x: Array, targets: int, aggregate: str) -> tuple[Array, Array]:
        """For each row and target, the score, and whether any leaf gave one."""
        check_choice("aggregate_function", aggregate, _AGGREGATES)
        x = as_rows(x).astype(FLOAT64 if x.dtype == FLOAT64 else FLOAT32)
        guard_size([len(x), targets])
        combine, step = _AGGREGATES[aggregate], max(_PATHS_AT_ONCE // len(self.roots), 1)
        scores = np.full((len(x), targets), 0.0 if combine is np.add else np.nan)
        is_scored = np.zeros(scores.shape, bool)
        for start in range(0, len(x), step):
            leaves = self._descend(x[start : start + step])
            first, end = self.leaves.searchsorted([leaves, leaves + 1])
            paths = np.arange(len(leaves)).repeat(end - first)
            entries = np.arange(len(paths)) + (end - (end - first).cumsum())[paths]
            cells = start + paths // len(self.roots), self.targets[entries]
            combine.at(scores, cells, self.weights[entries])
            is_scored[cells] = True
        trees = len(self.roots) if aggregate == "AVERAGE" else 1
        return np.where(is_scored, scores, 0) / trees, is_scored

    def _descend(self, x: Array) -> Array:
        """The leaf that each row reaches in each tree."""
        places, branches = np.tile(self.roots, len(x)), len(self.tests)
        paths = np.arange(len(places))
        for _ in range(branches + 1):
            if not (paths := paths[places[paths] < branches]).size:
                return places
            at = places[paths]
            values = x[paths // len(self.roots), self.features[at]]
            tests, thresholds = self.tests[at], self.thresholds[at].astype(x.dtype)
            is_true = np.isnan(values) & self.missing_is_true[at]
            for number, test in enumerate(_TESTS.values()):
                is_true |= (tests == number) & test(values, thresholds)
            if self.members.size:
                is_true |= np.isin(at + 1j * values.astype(FLOAT64), self.members)
            places[paths] = self.children[at, is_true.astype(int)]
        raise ModelError("one of its trees has a cycle")


def _reals(attributes: dict[str, Any], name: str) -> Array:
    return np.array(attributes.get(f"{name}_as_tensor", attributes.get(name, ())), FLOAT64).ravel()


def _forest_of_named_nodes(attributes: dict[str, Any], kind: str) -> _Forest:
    """Read the older operators' attributes, which identify a node by its tree and its id.

    `kind` is the prefix of the leaves' attributes: "target" or "class".
    """
    modes, trees = attributes["nodes_modes"], attributes["nodes_treeids"]
    for mode in set(modes):
        check_choice("nodes_modes", mode, ("LEAF", *_TESTS))
    is_leaf = np.array(modes) == "LEAF"
    branches, numbers = np.flatnonzero(~is_leaf), is_leaf.argsort(kind="stable").argsort().tolist()
    number_of = dict(
        zip(zip(trees, attributes["nodes_nodeids"], strict=True), numbers, strict=True)
    )

    def numbered(trees: Sequence[int], nodes: Sequence[int]) -> Array:
        try:
            return np.array([number_of[key] for key in zip(trees, nodes, strict=True)], INT64)
        except KeyError as error:
            raise ModelError("tree {} has no node {}".format(*error.args[0])) from None

    def of_branches(name: str) -> Any:
        return np.array(attributes.get(f"nodes_{name}") or [0] * len(modes))[branches]

    sides = (of_branches(f"{side}nodeids") for side in ("false", "true"))
    leaves = numbered(attributes[f"{kind}_treeids"], attributes[f"{kind}_nodeids"])
    order = leaves.argsort(kind="stable")
    return _Forest(
        np.array(numbers)[np.unique(trees, return_index=True)[1]],
        of_branches("featureids"),
        np.array([[*_TESTS].index(modes[branch]) for branch in branches]),
        _reals(attributes, "nodes_values")[branches],
        np.stack([numbered(of_branches("treeids"), side) for side in sides], 1),
        of_branches("missing_value_tracks_true") != 0,
        np.empty(0),
        leaves[order],
        np.array(attributes[f"{kind}_ids"])[order],
        _reals(attributes, f"{kind}_weights")[order],
    )


class TreeRegressor:
    def __init__(
        self, *, aggregate_function: str, n_targets: int, post_transform: str, **attributes: Any
    ) -> None:
        self._forest = _forest_of_named_nodes(attributes, "target")
        self._base = _reals(attributes, "base_values")
        self._aggregate, self._targets = aggregate_function, n_targets
        self._transform = post_transform

    def __call__(self, x: Array) -> Array:
        scores, _ = self._forest.scores(x, self._targets, self._aggregate)
        return transformed(scores + self._base if self._base.size else scores, self._transform)


class TreeClassifier:
    """TreeEnsembleClassifier. If a binary one has a single score, it is the second class's."""

    def __init__(
        self,
        *,
        post_transform: str,
        classlabels_int64s: Sequence[int] = (),
        classlabels_strings: Sequence[str] = (),
        **attributes: Any,
    ) -> None:
        self._forest = _forest_of_named_nodes(attributes, "class")
        self._base = _reals(attributes, "base_values")
        self._labels = as_labels(classlabels_int64s, classlabels_strings)
        self._transform = post_transform
        self._has_one_score = len(self._labels) <= 2 and len(set(attributes["class_ids"])) == 1
        self._is_probability = bool((self._forest.weights >= 0).all())

    def __call__(self, x: Array) -> tuple[Array, Array]:
        labels, base = self._labels, self._base
        scores, is_scored = self._forest.scores(x, max(len(labels), 2), "SUM")
        if not self._has_one_score:
            if base.size:
                scores, is_scored = scores + base, np.ones_like(is_scored)
            best = first_best(np.where(is_scored, scores, -np.inf))
            return labels[best], transformed(scores, self._transform)
        score = scores.sum(1, keepdims=True) + (base[-1] if base.size else 0)
        is_second = score[:, 0] > (0.5 if self._is_probability else 0)
        labels = labels if len(labels) == 2 else np.append(np.zeros(1, labels.dtype), labels)
        scores = both_classes(score, self._transform, is_probability=self._is_probability)
        return labels[is_second.astype(int)], scores


class TreeEnsemble:
    def __init__(
        self, *, aggregate_function: int, n_targets: int, post_transform: int, **attributes: Any
    ) -> None:
        def array(name: str) -> Array:
            return np.array(attributes[name]).ravel()

        tests, weights = array("nodes_modes"), array("leaf_weights").astype(FLOAT64)
        sides = [
            array(f"nodes_{side}nodeids") + len(tests) * array(f"nodes_{side}leafs")
            for side in ("false", "true")
        ]
        # NaN ends the members of each branch.
        members = np.array(attributes.get("membership_values", ()), FLOAT64)
        is_end, owners = np.isnan(members), np.flatnonzero(tests == _MEMBER)
        if is_end.sum() != len(owners) or tests.max(initial=0) > _MEMBER:
            raise ModelError("nodes_modes must be from 0 to 6, with a set of members for each 6")
        self._forest = _Forest(
            array("tree_roots"),
            array("nodes_featureids"),
            tests,
            array("nodes_splits"),
            np.stack(sides, 1),
            np.array(attributes.get("nodes_missing_value_tracks_true") or 0 * tests) != 0,
            owners[is_end.cumsum()[~is_end]] + 1j * members[~is_end],
            len(tests) + np.arange(len(weights)),
            array("leaf_targetids"),
            weights,
        )
        self._aggregate, self._targets = [*_AGGREGATES][aggregate_function], n_targets
        self._transform = [*TRANSFORMS][post_transform]

    def __call__(self, x: Array) -> Array:
        scores, _ = self._forest.scores(x, self._targets, self._aggregate)
        return transformed(scores, self._transform)
