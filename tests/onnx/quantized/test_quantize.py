"""`weldnn.quantize`, and the commands that write and check quantized models."""

import json
import math

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import weldnn
from tests.onnx_models import parse, session
from tests.quantized_models import multiplies_integers
from tests.support import needs_links
from weldnn.cli.main import main
from weldnn.graph.passes.quantized import requantization

RNG = np.random.default_rng(0)
SAMPLES = [*RNG.standard_normal((6, 1, 3, 12, 12), np.float32)]


def noise(*shape):
    return RNG.standard_normal(shape, np.float32) / np.float32(math.prod(shape[1:]) ** 0.5)


def network(opset=17):
    body = """
        [stem] a = Conv <pads = [1, 1, 1, 1]> (x, w1)
        b = BatchNormalization(a, gain, shift, shift, gain)
        c = Relu(b)
        p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
        [body] d = Conv <pads = [1, 1, 1, 1], group = 2> (p, w2, shift)
        e = Add(d, p)
        f = GlobalAveragePool(e)
        g = Flatten(f)
        [fc] h = Gemm <transB = 1> (g, w3, shift)
        [head] y = MatMul(h, w4)
    """
    weights = {
        "w1": noise(16, 3, 3, 3),
        "w2": noise(16, 8, 3, 3),
        "w3": noise(16, 16),
        "w4": noise(16, 5),
    }
    vectors = {"gain": 1 + abs(noise(16)), "shift": noise(16) / 4}
    return parse("(float[n, 3, 12, 12] x) => (float[n, 5] y)", body, opset, **weights, **vectors)


def report(model):
    return json.loads({entry.key: entry.value for entry in model.metadata_props}["weldnn.quantize"])


def distance(run, original, samples=SAMPLES):
    found, expected = (np.array([*map(f, samples)]) for f in (run, weldnn.load(original)))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@needs_links
def test_external_data_may_be_linked_as_in_a_download_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    settings = {"save_as_external_data": True, "location": "data", "size_threshold": 0}
    onnx.save(network(), blobs / "model.onnx", **settings)
    for name in "model.onnx", "data":
        (snapshot / name).symlink_to(blobs / name)
    linked, plain = (weldnn.quantize(f / "model.onnx", SAMPLES) for f in (snapshot, blobs))
    assert linked == plain


@pytest.mark.parametrize("opset", [11, 17])
def test_the_file_is_standard_and_close(opset, capsys):
    original = network(opset)
    before = original.SerializeToString()
    small = weldnn.quantize(original, iter(SAMPLES))
    assert original.SerializeToString() == before
    onnx.checker.check_model(small, full_check=True)
    assert "BatchNormalization" not in {node.op_type for node in small.graph.node}
    ours, theirs = weldnn.load(small, strict=True), session(small)
    assert report(small) == {
        "quantized": 4,
        "float32": [],
        "error": pytest.approx(distance(ours, original), 0.01),
    }
    assert 0 < report(small)["error"] < 0.02
    assert distance(lambda x: theirs.run(None, {"x": x})[0], original) < 0.02
    assert multiplies_integers(ours._parts({"x": SAMPLES[0]})[0].program.plan.entries)
    assert "Quantized 4 of 4 layers" in capsys.readouterr().err


def with_a_sensitive_head():
    """The head takes small differences of large numbers, and joins far larger results."""
    body = """
        [body] a = Conv(x, w1)
        [wide] b = Conv(x, w2)
        c = Add(x, offset)
        [head] d = Conv(c, w3)
        y = Concat <axis = 1> (a, b, d)
    """
    weights = {"w1": 1000 * noise(4, 3, 1, 1), "w2": noise(4, 3, 1, 1), "offset": 500.0}
    head = np.float32([1, -1, 0]).reshape(1, 3, 1, 1)
    return parse("(float[1, 3, 12, 12] x) => (float[1, 9, 12, 12] y)", body, w3=head, **weights)


@pytest.mark.parametrize(
    ("tolerance", "left"), [(0.05, ["head"]), (math.inf, []), (0, ["body", "wide", "head"])]
)
def test_layers_past_the_tolerance_stay_in_float32(tolerance, left):
    small = weldnn.quantize(with_a_sensitive_head(), SAMPLES, tolerance=tolerance, progress=False)
    assert report(small)["float32"] == left
    assert report(small)["error"] <= tolerance
    assert sum(
        tensor.data_type == onnx.TensorProto.INT8 for tensor in small.graph.initializer
    ) == 2 * (3 - len(left))


def test_results_of_a_choice_are_judged_before_it():
    body = "a = Conv(x, w) b = Less(a, zero) y = NonZero(b)"
    model = parse("(float[1, 3, 12, 12] x) => (int64[4, ?] y)", body, w=noise(4, 3, 1, 1), zero=0.0)
    found = report(weldnn.quantize(model, SAMPLES, progress=False))
    assert found["quantized"] == 1
    assert 0 < found["error"] < 0.05


def test_samples_come_in_any_form():
    model, stack = network(), np.concatenate(SAMPLES)
    forms = stack, [{"x": x} for x in SAMPLES], [(x.astype(float),) for x in SAMPLES]
    first, *others = (weldnn.quantize(model, form, progress=False) for form in (SAMPLES, *forms))
    assert all(other == first for other in others)


@pytest.mark.parametrize(
    ("samples", "options", "cause"),
    [
        ([], {}, "samples is empty"),
        ({"x": SAMPLES[0]}, {}, "must be a list"),
        ([{"z": SAMPLES[0]}], {}, "no input 'z'"),
        ([SAMPLES[0], SAMPLES[0] * np.nan], {}, "sample 1 makes 'x' infinite or NaN"),
        (SAMPLES, {"tolerance": math.nan}, "tolerance must be"),
    ],
)
def test_bad_arguments_are_named(samples, options, cause):
    with pytest.raises(weldnn.WeldnnError, match=cause):
        weldnn.quantize(network(), samples, **options)


def test_a_quantized_model_is_refused():
    with pytest.raises(weldnn.ModelError, match="no Conv, Gemm or MatMul with constant float32"):
        weldnn.quantize(weldnn.quantize(network(), SAMPLES, progress=False), SAMPLES)


OFFSET = [*500 + RNG.standard_normal((8, 1, 4), np.float32)]
CANCELLING = {"w": np.diag(np.float32([4, 3, 2, 1])), "d": np.float32([[1], [-1], [0], [0]])}


@pytest.mark.parametrize(
    ("outputs", "body"),
    [
        ("float[1, 4] z", "c = Constant <value_float = 500.0> () z = Sub(x, c)"),
        (
            "float[1, 1] z",
            """k = Constant <value_ints = [4]> () v, i = TopK(y, k)
            p = GatherElements <axis = 1> (x, i) z = MatMul(p, d)""",
        ),
        (
            "float[1, 1] z",
            """h = MatMul(x, d) c = Constant <value = bool {1}> ()
            z = If (c) <then_branch = a () => (float[1, 1] t) { t = Identity(h) },
                        else_branch = b () => (float[1, 1] e) { e = Neg(h) }>""",
        ),
        ("seq(float[1, 1]) z", "h = MatMul(x, d) z = SequenceConstruct(h)"),
    ],
    ids=["beside a layer", "after a choice", "through a branch", "in a sequence"],
)
@pytest.mark.filterwarnings("ignore:weldnn runs some nodes")
def test_no_output_escapes_the_tolerance(outputs, body):
    signature = f"(float[1, 4] x) => (float[1, 4] y, {outputs})"
    original = parse(signature, f"y = MatMul(x, w) {body}", **CANCELLING)
    small = weldnn.quantize(original, OFFSET, progress=False)
    found, expected = (
        np.array([engine.run(["z"], {"x": x}) for x in OFFSET])
        for engine in map(session, (small, original))
    )
    assert np.linalg.norm(found - expected) <= 0.05 * np.linalg.norm(expected)


def test_a_partly_quantized_file_can_be_finished():
    body = "y = MatMul(x, w) t = Transpose(d) z = Gemm <transB = 1> (x, t)"
    original = parse("(float[1, 4] x) => (float[1, 4] y, float[1, 1] z)", body, **CANCELLING)
    half = weldnn.quantize(original, OFFSET, progress=False)
    whole = weldnn.quantize(half, OFFSET, tolerance=math.inf, progress=False)
    onnx.checker.check_model(whole, full_check=True)
    assert [report(model)["float32"] for model in (half, whole)] == [["z"], []]


def test_a_bias_that_masks_its_output_still_does():
    weights = {"w": CANCELLING["w"], "b": np.float32([0, -np.inf, 1, 2])}
    original = parse("(float[1, 4] x) => (float[1, 4] y)", "y = Gemm(x, w, b)", **weights)
    small = weldnn.quantize(original, OFFSET, progress=False)
    assert report(small)["quantized"] == 1
    np.testing.assert_allclose(*(weldnn.load(m)(OFFSET[0]) for m in (small, original)), 0.01)


LOWEST = float(np.finfo(np.float32).min)


@pytest.mark.parametrize("filler", [-math.inf, LOWEST, -1e4])
@pytest.mark.parametrize(
    "selection",
    [
        "p = Pad(a, pads, filler) s = MaxPool <kernel_shape = [3, 3], strides = [2, 2]> (p)",
        """p = Pad(a, pads, filler) q = Transpose <perm = [0, 1, 3, 2]> (p)
        r = MaxPool <kernel_shape = [2, 2]> (q) s = MaxPool <kernel_shape = [2, 2]> (r)""",
        "p = Where(stripes, a, filler) s = MaxPool <kernel_shape = [1, 2]> (p)",
        "p = Where(stripes, a, filler) s = Slice(p, one, far, three, two)",
        """f = Add(a, filler) p = Concat <axis = 1> (a, f) s, unused = Split <axis = 1> (p)""",
    ],
    ids=["padding", "two pools", "masked pool", "slice", "split"],
)
def test_values_that_never_reach_a_layer_do_not_set_its_scale(selection, filler):
    constants = {"pads": [0, 0, 1, 1] * 2, "stripes": np.arange(12) % 2 == 1, "filler": filler}
    constants |= {"one": [1], "two": [2], "three": [3], "far": [99]}
    constants |= {"v": noise(8, 3, 1, 1), "w": noise(4, 8, 1, 1)}
    body = f"a = Conv(x, v) {selection} y = Conv(s, w)"
    original = parse("(float[1, 3, 12, 12] x) => (float[1, 4, ?, ?] y)", body, **constants)
    small = weldnn.quantize(original, SAMPLES, progress=False)
    assert report(small)["quantized"] == 2
    assert distance(weldnn.load(small, strict=True), original) < 0.03


def test_a_pool_of_ordinary_values_reads_bytes():
    small = weldnn.quantize(network(), SAMPLES, progress=False)
    (pool,) = (node for node in small.graph.node if node.op_type == "MaxPool")
    assert pool.input == ["c (rounded)"]


@pytest.mark.parametrize("tolerance", [0.05, math.inf])
@pytest.mark.parametrize("filler", [math.nan, -math.inf, LOWEST])
def test_a_layer_that_reads_masked_rows_stays_in_float32(filler, tolerance):
    body = """a = MatMul(x, v) b = Where(real, a, filler) [masked] c = MatMul(b, w)
        d = Where(real, c, zero) y = MatMul(d, w)"""
    constants = {"real": np.arange(12)[:, None] < 9, "filler": filler, "zero": 0.0}
    signature = "(float[1, 3, 12, 12] x) => (float[1, 3, 12, 12] y)"
    original = parse(signature, body, v=noise(12, 12), w=noise(12, 12), **constants)
    small = weldnn.quantize(original, SAMPLES, tolerance=tolerance, progress=False)
    assert report(small)["float32"] == ["masked"]
    assert distance(weldnn.load(small), original) < 0.03


@pytest.mark.parametrize("filler", [-math.inf, LOWEST, 1e9, -1e4])
def test_masked_outputs_do_not_hide_the_error_of_the_others(filler):
    constants = {"mask": np.float32([0, filler]), "d": CANCELLING["d"]}
    body = "[head] h = MatMul(x, d) y = Add(h, mask)"
    original = parse("(float[1, 4] x) => (float[1, 2] y)", body, **constants)
    assert report(weldnn.quantize(original, OFFSET, progress=False))["float32"] == ["head"]


def test_a_batch_with_its_labels_is_refused():
    with pytest.raises(weldnn.WeldnnError, match="leave out any labels"):
        weldnn.quantize(network(), [[SAMPLES[0], np.int64([3])]])


def command(*words):
    return CliRunner().invoke(main, [*map(str, words), "--json"])


def test_the_commands_write_explain_and_check(tmp_path, monkeypatch):
    onnx.save(network(), model := tmp_path / "model.onnx")
    (tmp_path / "samples").mkdir()
    for number, x in enumerate(SAMPLES):
        np.save(tmp_path / "samples" / f"{number}.npy", x)
    for kept in model, tmp_path / "samples" / "0.npy":
        assert "overwrite" in command("quantize", model, tmp_path / "samples", "-o", kept).stderr
    written = command(
        "quantize", model, tmp_path / "samples", "-o", small := tmp_path / "small.onnx"
    )
    assert json.loads(written.stdout)["quantized"] == 4
    steps = json.loads(command("explain", small).stdout)["steps"]
    assert steps[0]["types"].startswith("float32 → ")
    assert command("check", small).exit_code == 0
    join = requantization.joined_offset
    monkeypatch.setattr(requantization, "joined_offset", lambda *vectors: join(*vectors) + 4000)
    failed = command("check", small)
    assert (failed.exit_code, json.loads(failed.stdout)["first difference"]["node"]) == (1, "stem")
