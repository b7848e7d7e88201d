"""A loaded model as a stand-in for ONNX Runtime's session, and the plans that it keeps."""

import io
import pickle
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import weldnn
from tests.onnx_models import parse, session
from tests.support import assert_close, signed
from weldnn.api.model import plans as model_module
from weldnn.graph.plan.planner import plan_graph

rng = np.random.default_rng(0)
X, W = signed(rng, 2, 8, 6, 5), signed(rng, 16, 8, 3, 3)
PROTO = parse(
    "(float[n, 8, ?, w] x, float[1] gain, float[16] b)"
    "=> (float[n, 16, ?, ?] y, float[n, 16, ?, ?] c)",
    "c = Conv(x, weight, b) r = Relu(c) y = Mul(r, gain)",
    weight=W,
    b=np.zeros(16, np.float32),
)
FEED = {"x": X, "gain": np.float32([2])}


@pytest.fixture
def model():
    return weldnn.load(PROTO, providers=["CPUExecutionProvider"])


def test_it_describes_itself_as_a_session_does(model):
    theirs = session(PROTO)
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        found, expected = (
            [(info.name, info.shape, info.type) for info in getattr(engine, method)()]
            for engine in (model, theirs)
        )
        assert found == expected
    model.get_inputs()[0].shape[1] = 5
    assert model.get_inputs()[0].shape[1] == 8


@pytest.mark.parametrize("names", [None, [], ["c"], ["c", "y"], ("y", "y")])
def test_run_selects_outputs_as_a_session_does(model, names):
    found, expected = model.run(names, FEED), session(PROTO).run(names, FEED)
    assert isinstance(found, list)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs)
        assert ours.flags.c_contiguous
        assert ours.flags.writeable


def test_a_call_takes_inputs_in_order_or_by_name(model):
    y, c = model(X, [2])
    assert_close(c, weldnn.conv(X, W))
    np.testing.assert_array_equal(y, 2 * c.clip(0))
    np.testing.assert_array_equal(model(X, gain=[2])[0], y)


@pytest.mark.parametrize(
    "disguise",
    [
        lambda x: x.astype(np.float64),
        lambda x: x.astype(">f4"),
        lambda x: x.tolist(),
        np.asfortranarray,
        lambda x: x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2),
        lambda x: x[:, ::-1, :, ::-1].copy()[:, ::-1, :, ::-1],
        lambda x: x.repeat(2, 3)[..., ::2],
        lambda x: np.frombuffer(b"?" + x.tobytes(), np.float32, offset=1).reshape(x.shape),
        torch.from_numpy,
    ],
)
def test_any_form_of_an_input_gives_the_same_result(model, disguise):
    np.testing.assert_array_equal(model(X, [2])[0], model(disguise(X), [2])[0])


def test_an_empty_batch(model):
    assert model(X[:0], [2])[0].shape == (0, 16, 4, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m.run(None, {"x": X}), ValueError, "input 'gain' is missing"),
        (lambda m: m.run(None, FEED | {"X": X}), ValueError, r"no input 'X'.*\['x', 'gain'\]"),
        (lambda m: m.run(["z"], FEED), ValueError, r"no output 'z'.*\['y', 'c'\]"),
        (lambda m: m.run("y", FEED), TypeError, "output_names must be a list"),
        (lambda m: m.run(None, [X]), TypeError, "input_feed must map names to arrays, got list"),
        (lambda m: m(X[0], [2]), ValueError, r"'x' must have 4 axes.*\(8, 6, 5\)"),
        (lambda m: m(X[:, :3], [2]), ValueError, r"'x' must have shape \['n', 8, None, 'w'\]"),
        (lambda m: m(X[..., :2], [2]), ValueError, r"node 'c' \(Conv\): the kernel spans \(3, 3\)"),
        (lambda m: m(X + 1j, [2]), TypeError, "'x' must be an array of real numbers, got dtype"),
        (lambda m: m(X, "two"), TypeError, "'gain' must be an array of real numbers, got str"),
        (lambda m: m(X, None), TypeError, "'gain' must be an array of real numbers, got NoneType"),
        (lambda m: m(X, [2], [2]), ValueError, "got 3 arrays"),
        (lambda m: m(X, [2], x=X), ValueError, "'x' came both in order and by name"),
        (lambda m: m.explain(), ValueError, "explain needs an example of input 'x'"),
        (lambda m: weldnn.load(PROTO, disable="all"), ValueError, "disable takes names from"),
    ],
)
def test_a_bad_call_names_its_cause_and_harms_nothing(model, call, error, message):
    with pytest.raises(error, match=message) as raised:
        call(model)
    assert isinstance(raised.value, weldnn.WeldnnError)
    assert "\n" not in str(raised.value)
    assert_close(model(**FEED)[1], weldnn.conv(X, W))


def test_integer_inputs_take_only_what_they_can_hold():
    model = weldnn.load(parse("(uint8[2] x) => (float[] y)", "y = Cast<to=1>(x)"))
    assert model([1, 255]).tolist() == [1, 255]
    for bad in ([1, 256], [1.5, 2]):
        with pytest.raises(weldnn.ArgumentTypeError, match="'x' must hold uint8 values"):
            model(bad)


def test_explain_follows_the_inputs_or_the_latest_run_that_worked(model):
    assert "2×16×4×3" in model.explain(X, [2])
    model(X[:1], [2])
    with pytest.raises(weldnn.ModelError):
        model(X[..., :2], [2])
    assert "1×16×4×3" in model.explain()


def test_a_fusion_can_be_turned_off():
    proto = parse("(float[n, 8, 6, 5] x) => (float[] y)", "c = Conv(x, w) y = Relu(c)", w=W)
    assert "elementwise relu" not in weldnn.load(proto).explain()
    unfused = weldnn.load(proto, disable="fuse_activation")
    assert "elementwise relu" in pickle.loads(pickle.dumps(unfused)).explain()


def test_every_kind_of_source_gives_a_model_that_owns_its_weights(tmp_path):
    path, data = tmp_path / "modèle 1.onnx", bytearray(PROTO.SerializeToString())
    path.write_bytes(data)
    proto = type(PROTO).FromString(bytes(data))
    sources = (path, str(path), bytes(data), data, io.BytesIO(data), proto)
    models = [weldnn.load(source) for source in sources]
    assert proto == PROTO
    path.unlink(), proto.Clear(), data.clear()
    for model in models:
        assert_close(model(**FEED)[1], weldnn.conv(X, W))


def allocations(model):
    plans = [slot.entry.program for slot in model._plans._slots.values()]
    return {key: nbytes for plan in plans for key, nbytes in plan.allocations.items()}


def test_sizes_share_packed_weights_and_plans_are_bounded(monkeypatch):
    monkeypatch.setattr(model_module, "PLAN_BYTES_KEPT", 130_000)
    monkeypatch.setattr("weldnn.runtime.cache.size_class", int)  # a plan for each size
    body = """c = Conv(x, w) channels = Shape<start=1, end=2>(c)
        divisor = Cast<to=1>(channels) y = Div(c, divisor)"""
    model = weldnn.load(parse("(float[] x) => (float[] y)", body, w=W), disable="winograd")
    x = signed(rng, 1, 8, 12, 80)
    model(x)
    packed = allocations(model)
    for width in range(20, 80):
        assert_close(model(x[..., :width]), weldnn.conv(x[..., :width], W, algorithm="direct") / 16)
    assert allocations(model) == packed != {}
    assert 1 < len(model._plans) < 30
    assert model._plans.nbytes <= 130_000


def test_weights_that_are_packed_for_each_size_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(model_module, "PLAN_BYTES_KEPT", 2**21)
    body = """width = Shape<start=3>(x) real = Cast<to=1>(width) square = Reshape(real, ones)
        gain = Det(square) scaled = Mul(w, gain) y = Conv(x, scaled)"""
    weight, x = signed(rng, 256, 256, 1, 1), signed(rng, 1, 256, 2, 40)
    model = weldnn.load(parse("(float[] x) => (float[] y)", body, w=weight, ones=[1, 1]))
    for width in range(10, 40):
        assert_close(model(x[..., :width]), width * weldnn.conv(x[..., :width], weight))
    assert 4 * weight.nbytes <= sum(allocations(model).values()) <= 2**21


@pytest.mark.filterwarnings("ignore:weldnn runs some nodes")
def test_stages_larger_than_the_limit_are_planned_once(monkeypatch):
    monkeypatch.setattr(model_module, "PLAN_BYTES_KEPT", 100)
    body = "a = Conv(x, w) b = Det(a) y = Relu(b)"
    model = weldnn.load(parse("(float[] x) => (float[] y)", body, w=W))
    for x in [X[:, :, :5], X[:1, :, :5]] * 3:
        assert_close(model(x), np.linalg.det(weldnn.conv(x, W)).clip(0), 1e-4)
    assert model._plans.misses == len(model._plans) == 4


def test_threads_that_meet_a_new_shape_together_plan_it_once(model, monkeypatch):
    together, plans = threading.Barrier(16), []

    def slow_plan(*arguments, **options):
        time.sleep(0.05)  # for the others to arrive
        plans.append(plan_graph(*arguments, **options))
        return plans[-1]

    def request(_):
        together.wait()
        return model(**FEED)[1]

    monkeypatch.setattr("weldnn.graph.plan.planner.plan_graph", slow_plan)
    with ThreadPoolExecutor(together.parties) as threads:
        for answer in threads.map(request, range(together.parties)):
            assert_close(answer, weldnn.conv(X, W))
    assert len(plans) == 1


def test_onnx_is_imported_by_load_and_its_reference_by_fallbacks(tmp_path):
    (tmp_path / "model.onnx").write_bytes(PROTO.SerializeToString())
    script = """if True:
        import sys, weldnn
        assert "onnx" not in sys.modules
        weldnn.load("model.onnx")
        assert "onnx.reference" not in sys.modules
        assert weldnn.onnx.backend.supports_device("CPU")
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "form",
    [torch.nn.Parameter, torch.Tensor.bfloat16, lambda t: (t * -1j).conj().imag],
    ids=["parameter", "bfloat16", "lazily negated"],
)
def test_pytorch_tensors_that_dlpack_cannot_describe(form):
    x, weight = form(torch.tensor([[[1.0, 2.0, -3.0]]])), form(torch.tensor([[[2.0]]]))
    g = weldnn.GraphBuilder()
    model = g.compile(g.conv(g.input("x", (1, 1, 3)), weight) + 1)
    assert model(x).tolist() == [[[3, 5, -5]]]
    assert weldnn.conv(x, [[[2]]]).tolist() == [[[2, 4, -6]]]


@pytest.mark.parametrize(
    ("signature", "body", "given", "shown"),
    [
        ("int64[2] s", "r = Reshape(x, s) y = Relu(r)", [10, 6], "10×6"),
        ("int64[2] s", "r = Tile(x, s) y = Relu(r)", [2, 3], "8×45"),
        ("float[2] s", 'r = Resize(x, "", s) y = Relu(r)', [2, 2], "8×30"),
        (
            "float[7] s",
            "r = NonZero(s) c = Cast<to=1>(r) y = Sqrt(c)",
            [1, 0, 2, 3, 0, 4, 5],
            "1×5",
        ),
        ("int64[3] s", "g = Gather(x, s) r = NonZero(g) y = Neg(r)", [1, 2, 3], "2×45"),
        (
            "bool s",
            """y = If(s) <then_branch = t () => (float[] a) { a = Tanh(x) },
            else_branch = e () => (float[] b) { b = Relu(x) }>""",
            True,
            "tanh",
        ),
    ],
)
def test_explain_describes_a_run_whose_values_decided_its_shapes(signature, body, given, shown):
    result = "int64" if "Neg" in body else "float"
    model = weldnn.load(parse(f"(float[4,n] x, {signature}) => ({result}[] y)", body))
    x, s = np.ones((4, 15), np.float32), np.array(given, model.get_inputs()[1].dtype)
    expected = model.explain(x, s)
    model(x, s)
    s[...] = 0
    assert model.explain() == expected
    assert shown in expected


@pytest.mark.parametrize("view", [np.s_[...], np.s_[..., ::-1], np.s_[..., ::2]])
def test_explain_follows_the_layout_and_the_overrides_but_keeps_no_input(model, view):
    whole = np.ones((2, 6, 10, 8), np.float32)
    feed = {"x": whole.transpose(0, 3, 1, 2)[view], "gain": [2], "b": np.ones(16, np.float32)}
    expected, reference = model.explain(**feed), weakref.ref(whole)
    model(X, [2])
    model(**feed)
    del whole, feed
    assert reference() is None
    assert model.explain() == expected


def test_explain_describes_a_run_on_a_list():
    body = "a = SequenceAt(items, i) y = Tanh(a)"
    model = weldnn.load(parse("(seq(float[n]) items, int64 i) => (float[n] y)", body))
    model([np.ones(3, np.float32), np.ones(37, np.float32)], 1)
    assert "tanh  37" in model.explain()


def test_an_optional_input_can_be_left_out():
    model = weldnn.load(parse("(float[2] x, optional(float[2]) o) => (float[2] y)", "y = Neg(x)"))
    assert "negative" in model.explain()
    assert model([1, 2]).tolist() == [-1, -2]


def test_a_repeated_request_is_not_checked_again_but_any_other_is(monkeypatch):
    body = "y = Reshape(x, shape) z = Neg(x)"
    model = weldnn.load(parse("(float[n, 6] x, int64[2] shape) => (float[] y, float[] z)", body))
    checked, check = [], model._checked
    monkeypatch.setattr(model, "_checked", lambda *a: checked.append(None) or check(*a))

    def run(names, x, shape):
        return model.run(names, {"x": x, "shape": np.array(shape)})

    for x in signed(rng, 3, 2, 6):
        z, y = run(["z", "y"], x, [3, 4])
        assert (y.tolist(), z.tolist()) == (x.reshape(3, 4).tolist(), (-x).tolist())
    assert len(checked) == 1
    for other in x.astype(np.float64), np.asfortranarray(x), x[::-1], x.astype(np.float64):
        assert run(["z", "y"], other, [3, 4])[0].tolist() == (-other).tolist()
    assert run(["z", "y"], x, [4, 3])[1].shape == run(["y"], x, [4, 3])[0].shape == (4, 3)
    assert len(checked) == 7
    with pytest.raises(weldnn.ArgumentError, match="no output 'w'"):
        run(["w", "y"], x, [3, 4])
