"""Operators without a kernel, which run in NumPy between graphs of kernels."""

import pickle
import warnings

import numpy as np
import pytest

import weldnn
from tests.onnx_models import agree, parse
from tests.support import signed

pytestmark = pytest.mark.filterwarnings("ignore:weldnn runs some nodes")
rng = np.random.default_rng(0)


def sandwich():
    body = """a = Conv(x, w) [wave] s = ReverseSequence<batch_axis=0, time_axis=1>(a, steps)
        k = CenterCropPad<axes=[2, 3]>(s, cell)
        b = Conv(k, w) y = Add(b, a)"""
    weights = {"w": signed(rng, 8, 8, 1, 1), "steps": [5], "cell": [1, 1]}
    return parse("(float[n, 8, h, w] x) => (float[] y)", body, 18, **weights)


def test_kernels_run_on_both_sides_of_a_fallback():
    feeds = [{"x": signed(rng, 1, 8, 4, width)} for width in (4, 9, 4)]
    model = agree(sandwich(), *feeds, strict=False)
    assert [len(part.fallbacks) for part in model._parts(feeds[0])] == [2, 0]
    text = model.explain()
    assert "fallback: node 'wave' (ReverseSequence) runs in NumPy: no kernel" in text
    assert text.index("\n2  a ") < text.index("fallback") < text.index("  b ")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(**feeds[1]), model(**feeds[1]))


def test_there_is_one_warning_and_it_comes_at_load():
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = weldnn.load(sandwich())
        assert len(caught) == 1
        for width in (3, 4):
            model(np.ones((1, 8, 2, width)))
    (warning,) = caught
    assert "CenterCropPad, ReverseSequence" in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.parametrize(
    ("inputs", "body", "reason"),
    [
        ("float[2, 2] x", "y = Det(x)", "no kernel for this operator"),
        ("double[2] x", "y = Elu(x)", "no kernel for float64"),
        ("float[4] x", "p, y = Dropout(x)", "its second output"),
    ],
)
def test_strict_refuses_at_load(inputs, body, reason):
    with pytest.raises(weldnn.ModelError, match=f"^node .*{reason}, and strict=True refuses"):
        weldnn.load(parse(f"({inputs}) => (float[] y)", body, 18), strict=True)


def test_what_only_a_shape_reveals_is_reported_when_planning():
    model = parse("(float[] x) => (float[] y)", "y = Conv(x, w)", w=np.ones((1,) * 6, np.float32))
    x = signed(rng, 1, 1, 2, 2, 2, 2)
    with pytest.raises(weldnn.ModelError, match="4 spatial axes, and strict=True"):
        weldnn.load(model, strict=True)(x)
    with pytest.warns(UserWarning, match="slow: Conv"):
        np.testing.assert_array_equal(weldnn.load(model)(x), x)


def test_shapes_that_depend_on_the_data():
    model = parse(
        "(float[1, n, 4] corners, float[1, 1, n] logits) => (float[] boxes, int64[] count)",
        """
        scores = Sigmoid(logits)
        chosen = NonMaxSuppression(corners, scores, most, overlap, least)
        found = Gather<axis=1>(chosen, last)
        picks = Unique(found)
        kept = Gather<axis=1>(corners, picks)
        count = Shape(picks)
        form = Concat<axis=0>(count, four)
        rows = Reshape<allowzero=1>(kept, form)
        boxes = Mul(rows, scale)
        """,
        most=[20],
        overlap=[0.3],
        least=[0.6],
        last=2,
        four=[4],
        scale=640.0,
    )
    corners = rng.random((1, 30, 4), np.float32)
    feeds = [{"corners": corners, "logits": signed(rng, 1, 1, 30) + s} for s in (0, 2, -9, 0, -1)]
    loaded = agree(model, *feeds, strict=False)
    counts = {loaded(**feed)[1].item() for feed in feeds}
    assert 0 in counts
    assert len(counts) > 2


def test_an_if_on_a_computed_condition():
    body = """total = ReduceSum<keepdims=0>(x) c = Greater(total, zero) y = If(c) <
        then_branch = a () => (float[] t) { t = Sqrt(x) },
        else_branch = b () => (float[] e) { e = Abs(x) }>"""
    model = parse("(float[2] x) => (float[] y)", body, zero=0.0)
    agree(model, *({"x": np.float32(x)} for x in ([4, 9], [-4, -9], [1, 4])), strict=False)


def test_sequences_pass_between_fallbacks():
    body = "r = Relu(x) parts = SplitToSequence(r) p = SequenceAt(parts, one) y = Neg(p)"
    model = parse("(float[3, 2] x) => (float[] y)", body, one=1)
    agree(model, {"x": signed(rng, 3, 2)}, strict=False)


ROIS = {"boxes": np.float64([[1, 1, 4, 3]]), "images": [1]}
ROI_ALIGN = """d = Cast<to=11>(x) r = RoiAlign<output_height=2, output_width=2>(d, boxes, images)
    y = Cast<to=1>(r)"""
MISREAD_BY_THE_PACKAGE = [
    (11, ROI_ALIGN, ROIS),
    (16, ROI_ALIGN, ROIS),
    (11, "d = Cast<to=11>(x) s = Softmax<axis=0>(d) y = Cast<to=1>(s)", {}),
    (9, "d = Cast<to=11>(x) s = LogSoftmax(d) y = Cast<to=1>(s)", {}),
    (
        9,
        "d = Cast<to=11>(x) n = BatchNormalization(d, v, v, v, v) y = Cast<to=1>(n)",
        {"v": rng.random(3)},
    ),
    (7, "y = BatchNormalization<spatial=0>(x, v, v, v, v)", {"v": rng.random((3, 5, 6), "f")}),
]


@pytest.mark.parametrize(("opset", "body", "weights"), MISREAD_BY_THE_PACKAGE)
def test_a_fallback_means_what_the_models_opset_says(opset, body, weights):
    model = parse("(float[2, 3, 5, 6] x) => (float[] y)", body, opset, **weights)
    agree(model, {"x": signed(rng, 2, 3, 5, 6)}, strict=False)


def test_a_max_pool_over_four_axes_with_its_indices():
    body = "y, at = MaxPool<kernel_shape=[1, 1, 1, 2], pads=[0, 0, 0, 1, 0, 0, 0, 0]>(x)"
    model = weldnn.load(parse("(float[1, 1, 1, 1, 1, 3] x) => (float[] y, int64[] at)", body))
    results = model(np.float32([-1, -3, -2]).reshape(1, 1, 1, 1, 1, 3))
    assert [result.ravel().tolist() for result in results] == [[-1, -1, -2], [0, 0, 2]]


def test_one_hot_strings_with_a_vector_for_their_depth():
    values = np.array(["off", "on"], object)
    model = parse("(int64[2] x) => (string[] y)", "y = OneHot(x, n, v)", n=[2], v=values)
    assert weldnn.load(model)([1, -2]).tolist() == [["off", "on"], ["on", "off"]]


def test_an_average_pool_of_doubles_counts_as_the_kernels_do():
    body = "y = AveragePool<kernel_shape=[9], strides=[9], ceil_mode=1, count_include_pad=1>(x)"
    for dtype in ("float", "double"):
        model = weldnn.load(parse(f"({dtype}[1, 1, 2] x) => ({dtype}[] y)", body))
        assert model([[[3, 6]]]).tolist() == [[[4.5]]]


def test_results_are_the_callers_own():
    signature = "(int64[2] x) => (int64[] same, int64[] viewed, float[] fixed, int64[] x)"
    body = "same = Identity(x) viewed = Unsqueeze(x, zero) fixed = Identity(c)"
    model, x = weldnn.load(parse(signature, body, zero=[0], c=[1.0, 2.0])), np.array([1, 2])
    for _ in range(2):
        for result in model(x):
            assert result.ravel().tolist() == [1, 2]
            result += 1
