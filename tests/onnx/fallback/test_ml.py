"""The operators of ai.onnx.ml, beside ONNX Runtime."""

from itertools import product

import numpy as np
import pytest
from onnx import helper, numpy_helper

import weldnn
from tests.onnx.fallback.differential import (
    BATCH,
    agree,
    assert_same,
    emptied,
    fallback_results,
    load,
    model_of,
    rng,
    seeded,  # noqa: F401
    texts,
)
from tests.onnx_models import session

_tables = np.random.default_rng(2)
X = _tables.integers(-3, 4, (BATCH, 3)).astype(np.float32)
MANY = _tables.integers(-3, 4, (60, 3)).astype(np.float32)
HOLES = np.where(_tables.random(MANY.shape) < 0.2, np.nan, MANY)
TYPES = ["float32", "float64", "int32", "int64"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
TESTS = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]


def node(operator, inputs=("x",), **attributes):
    outputs = ["label", "y"] if operator.endswith("Classifier") else ["y"]
    return helper.make_node(operator, inputs, outputs, domain="ai.onnx.ml", **attributes)


def numbers(*shape, low=-1.0, high=1.0):
    return rng.uniform(low, high, shape).ravel().tolist()


def agree_on_tables(operator, *tables, dtype="float32", opset=3, **attributes):
    """Also on a few rows, and on none."""
    nodes, few = [node(operator, **attributes)], {"x": X.astype(dtype)}
    tables = [x for x in tables or (MANY, HOLES) if dtype[0] == "f" or not np.isnan(x).any()]
    agree(nodes, few, opset, *({"x": x.astype(dtype)} for x in tables), tolerance=1e-4)
    model = load(model_of(nodes, few, opset))
    empty = fallback_results(model, {"x": emptied(few["x"])})
    for y, full in zip(empty, model.run(None, few), strict=True):
        assert_same(y, emptied(full))


@pytest.mark.parametrize("dtype", TYPES)
def test_preparing_features(dtype):
    for norm in "L1", "L2", "MAX":
        agree_on_tables("Normalizer", MANY, HOLES, 0 * X, dtype=dtype, norm=norm)
    agree_on_tables("Scaler", dtype=dtype, offset=[0.5, 1.0, 2.0], scale=[0.3, 2.0, 1.0])
    agree_on_tables("Scaler", dtype=dtype, offset=[0.5], scale=[0.3])
    if dtype != "int32":
        agree_on_tables("OneHotEncoder", MANY, MANY / 2, dtype=dtype, cats_int64s=[2, -1, 0])
    feeds = {"x": X.astype(dtype), "i": np.array([[2], [0]])}
    agree([node("ArrayFeatureExtractor", "xi")], feeds, 1, feeds | {"x": feeds["x"][0]})
    feeds = {"a": X.astype(dtype), "b": X.astype(dtype)}
    joined = [node("FeatureVectorizer", "ab", inputdimensions=[2, 4])]
    agree(joined, feeds, 1, {name: x[0] for name, x in feeds.items()})


def test_missing_features():
    agree_on_tables("Imputer", imputed_value_floats=[7.0, 8, 9], replaced_value_float=np.nan)
    agree_on_tables("Imputer", imputed_value_floats=[7.0], replaced_value_float=-1.0)
    agree_on_tables("Imputer", dtype="int64", imputed_value_int64s=[7], replaced_value_int64=2)
    agree_on_tables("Binarizer", MANY, threshold=1.0)


def test_labels():
    words = {"x": texts("b", "", "é", "a")}
    strings = {"keys_strings": ["a", "é"]}
    agree([node("LabelEncoder", **strings, values_int64s=[4, 2**40])], words, 2)
    agree([node("LabelEncoder", **strings, values_strings=["x", "y"])], words, 2)
    agree([node("OneHotEncoder", cats_strings=["a", "b"])], words, 1)
    keys = {"keys_floats": [1.0, np.nan, -2.0]}
    agree_on_tables("LabelEncoder", MANY, opset=2, **keys, values_strings=[*"abc"])
    agree_on_tables("LabelEncoder", opset=4, **keys, values_floats=[4.0, 5, 6])
    tensors = {"keys": [1.0, 1.0, np.nan], "values": [7, 8, 9], "default": [3]}
    attributes = {f"{n}_tensor": numpy_helper.from_array(np.array(x)) for n, x in tensors.items()}
    agree_on_tables("LabelEncoder", dtype="float64", opset=4, **attributes)


def test_rows_become_maps():
    for names in labels(3, "classlabels_int64s"):
        model = model_of([node("ZipMap", **names)], {"x": X}, 1)
        assert weldnn.load(model, strict=True)(X) == session(model).run(None, {"x": X})[0]


def test_a_map_becomes_a_row():
    model = model_of([node("DictVectorizer", string_vocabulary=["a", "b", "c"])], {}, 1)
    kind = helper.make_map_type_proto(8, helper.make_tensor_type_proto(1, []))
    model.graph.input.append(helper.make_value_info("x", kind))
    model.graph.output[0].type.CopyFrom(helper.make_tensor_type_proto(1, None))
    feeds = {"x": {"c": 2.5, "a": 1.0, "z": 3.0}}
    assert_same(load(model).run(None, feeds)[0], session(model).run(None, feeds)[0])


@pytest.mark.parametrize(
    ("operator", "attributes", "message"),
    [
        ("Binarizer", {}, "holds NaN"),
        ("OneHotEncoder", {"cats_int64s": [1], "zeros": 0}, "is in no category"),
        ("Normalizer", {"norm": "L3"}, "norm must be"),
    ],
)
def test_bad_features_are_named(operator, attributes, message):
    with pytest.raises(weldnn.ModelError, match=message):
        load(model_of([node(operator, **attributes)], {"x": HOLES}, 1))(HOLES)


def labels(classes, key="classlabels_ints"):
    yield {key: [*range(10, 10 + classes)]}
    yield {"classlabels_strings": [*"pqrs"[:classes]]}


@pytest.mark.parametrize("transform", TRANSFORMS[:-1])
@pytest.mark.parametrize(("scores", "classes"), [(1, 2), (2, 2), (3, 3)])
def test_linear_models(scores, classes, transform):
    weights = {"coefficients": numbers(scores, 3), "intercepts": numbers(scores)}
    weights["post_transform"] = transform
    agree_on_tables("LinearRegressor", targets=scores, **weights)
    for dtype, names in zip(("float32", "int64"), labels(classes), strict=True):
        agree_on_tables("LinearClassifier", dtype=dtype, **weights, **names)


def test_a_linear_model_without_intercepts_and_with_probit():
    agree_on_tables("LinearRegressor", coefficients=numbers(3))
    small = {"coefficients": numbers(2, 3, low=-0.02, high=0.02), "intercepts": [0.25, 0.75]}
    agree_on_tables("LinearRegressor", MANY, targets=2, post_transform="PROBIT", **small)


@pytest.mark.parametrize("kind", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vector_regression(kind):
    machine = {"kernel_type": kind, "kernel_params": [0.3, 0.5, 3.0], "rho": [0.2]}
    vectors = {"n_supports": 4, "support_vectors": numbers(4, 3), "coefficients": numbers(4)}
    agree_on_tables("SVMRegressor", **machine, **vectors)
    agree_on_tables("SVMRegressor", MANY, **machine, **vectors, one_class=1)
    agree_on_tables("SVMRegressor", **machine, coefficients=numbers(3))


@pytest.mark.parametrize("transform", TRANSFORMS[:3])
@pytest.mark.parametrize(
    ("classes", "form"), [*product([2, 3, 4], ["votes", "probabilities"]), (3, "linear")]
)
def test_support_vector_classes(classes, form, transform):
    pairs, counts = classes * (classes - 1) // 2, [2, 1, 3, 2][:classes]
    machine = {"kernel_type": "RBF", "kernel_params": [0.1, 0, 0], "post_transform": transform}
    machine |= {"rho": numbers(pairs, low=-0.1, high=0.1), "coefficients": numbers(classes, 3)}
    if form != "linear":
        machine |= {"vectors_per_class": counts, "support_vectors": numbers(sum(counts), 3)}
        machine["coefficients"] = [-0.5, *numbers(classes - 1, sum(counts))[1:]]
    if form == "probabilities":
        machine |= {"prob_a": numbers(pairs, low=-4, high=-2), "prob_b": numbers(pairs)}
    for dtype, names in zip(("float32", "float64"), labels(classes), strict=True):
        agree_on_tables("SVMClassifier", MANY, dtype=dtype, **machine, **names)


def forest(kind, targets, low=-1.0, each=1):
    """Four trees of three branches, and one that is a leaf. A leaf scores `each` of the targets."""
    trees, ids = [*np.arange(4).repeat(7).tolist(), 4], [*range(7)] * 4 + [0]
    is_branch = [tree < 4 and i < 3 for tree, i in zip(trees, ids, strict=True)]
    leaves = [(t, i) for t, i, branch in zip(trees, ids, is_branch, strict=True) if not branch]
    return {
        "nodes_treeids": trees,
        "nodes_nodeids": ids,
        "nodes_modes": [TESTS[n % 6] if b else "LEAF" for n, b in enumerate(is_branch)],
        "nodes_featureids": rng.integers(0, 3, 29).tolist(),
        "nodes_values": rng.integers(-1, 2, 29).astype(float).tolist(),
        "nodes_truenodeids": [(2 * i + 1) * b for i, b in zip(ids, is_branch, strict=True)],
        "nodes_falsenodeids": [(2 * i + 2) * b for i, b in zip(ids, is_branch, strict=True)],
        "nodes_missing_value_tracks_true": rng.integers(0, 2, 29).tolist(),
        f"{kind}_treeids": [tree for tree, _ in leaves for _ in range(each)],
        f"{kind}_nodeids": [i for _, i in leaves for _ in range(each)],
        f"{kind}_ids": [int(t) for _ in leaves for t in rng.permutation(targets)[:each]],
        f"{kind}_weights": numbers(len(leaves), each, low=low / 5, high=0.2),
    }


@pytest.mark.parametrize("transform", TRANSFORMS[:3])
@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("targets", [1, 3])
def test_regression_trees(targets, aggregate, transform):
    trees = forest("target", targets) | {"n_targets": targets, "aggregate_function": aggregate}
    agree_on_tables("TreeEnsembleRegressor", **trees, post_transform=transform)
    trees |= forest("target", targets, each=targets)
    del trees["nodes_missing_value_tracks_true"]
    agree_on_tables("TreeEnsembleRegressor", dtype="float64", **trees, base_values=numbers(targets))


def test_trees_with_thresholds_in_float64():
    trees = forest("target", 1)
    for name in "nodes_values", "target_weights":
        trees[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(trees.pop(name)) + 1e-12)
    agree_on_tables("TreeEnsembleRegressor", dtype="float64", n_targets=1, **trees)


@pytest.mark.parametrize("transform", TRANSFORMS[:4])
@pytest.mark.parametrize("low", [0.0, -1.0])
@pytest.mark.parametrize(
    ("classes", "scored", "each", "bases"),
    [(2, 1, 1, 0), (2, 1, 1, 1), (3, 3, 3, 0), (4, 4, 1, 0), (4, 4, 1, 4)],
)
def test_classification_trees(classes, scored, each, bases, low, transform):
    trees = forest("class", scored, low, each) | {"post_transform": transform}
    if bases:
        trees["base_values"] = numbers(bases, low=-0.2, high=0.2)
    for dtype, names in zip(
        ("float32", "int64"), labels(classes, "classlabels_int64s"), strict=True
    ):
        agree_on_tables("TreeEnsembleClassifier", dtype=dtype, **trees, **names)


def newer_trees(dtype):
    tensors = {
        "nodes_modes": np.uint8([6, 0, 6, 3, 5]),
        "nodes_splits": np.array([0, 1, 0, -1, 2], dtype),
        "membership_values": np.array([0, 2, np.nan, -1, 0, 3, np.nan], dtype),
        "leaf_weights": np.array(numbers(7), dtype),
    }
    return dict(
        **{name: numpy_helper.from_array(x) for name, x in tensors.items()},
        tree_roots=[0, 3],
        nodes_featureids=[0, 1, 2, 1, 0],
        nodes_truenodeids=[1, 0, 2, 4, 5],
        nodes_trueleafs=[0, 1, 1, 0, 1],
        nodes_falsenodeids=[2, 1, 3, 4, 6],
        nodes_falseleafs=[0, 1, 1, 1, 1],
        nodes_missing_value_tracks_true=[0, 1, 1, 0, 0],
        leaf_targetids=[0, 1, 0, 1, 0, 1, 0],
        n_targets=2,
    )


@pytest.mark.parametrize("dtype", TYPES[:2])
@pytest.mark.parametrize(("aggregate", "transform"), [(0, 0), (1, 0), (2, 0), (3, 0), (1, 3)])
def test_the_newer_trees_with_sets_that_hold_zero(aggregate, transform, dtype):
    trees = newer_trees(dtype) | {"aggregate_function": aggregate, "post_transform": transform}
    agree_on_tables("TreeEnsemble", dtype=dtype, opset=5, **trees)


def test_the_newer_trees_number_their_transforms_as_the_standard_does():
    """ONNX Runtime swaps the two."""
    trees = newer_trees("float32")
    plain, softmax, logistic = (
        load(model_of([node("TreeEnsemble", post_transform=n, **trees)], {"x": X}, 5))(X)
        for n in range(3)
    )
    assert_same(softmax, np.exp(plain) / np.exp(plain).sum(1, keepdims=True))
    assert_same(logistic, 1 / (1 + np.exp(-plain)))


def test_two_classes_that_both_have_scores():
    """ONNX Runtime labels every row 1 here, whatever the labels are."""
    trees = forest("class", 2, 0.0, each=2) | {"classlabels_int64s": [10, 11]}
    source = model_of([node("TreeEnsembleClassifier", **trees)], {"x": MANY}, 3)
    (label, y), (_, expected) = load(source)(MANY), session(source).run(None, {"x": MANY})
    assert_same(y, expected)
    assert_same(label, 10 + expected.argmax(1))


@pytest.mark.parametrize(("child", "message"), [(0, "has a cycle"), (9, "tree 0 has no node 9")])
def test_a_damaged_tree_is_named(child, message):
    trees = forest("target", 1)
    trees["nodes_truenodeids"][0] = trees["nodes_falsenodeids"][0] = child
    with pytest.raises(weldnn.ModelError, match=message):
        load(model_of([node("TreeEnsembleRegressor", n_targets=1, **trees)], {"x": X}, 3))(X)
