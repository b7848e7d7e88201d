"""Loop, Scan and SequenceMap. `agree` loads strictly, so their bodies run on kernels."""

import pickle

import numpy as np
import pytest

import weldnn
from tests.onnx_models import agree, parse
from tests.support import assert_close, signed
from weldnn.graph.plan import planner

rng = np.random.default_rng(0)
X, W = signed(rng, 2, 3), signed(rng, 3, 3)


def loop(step, inputs='n, ""', scanned="float[2, 3] s", **options):
    """`step` computes the next state `q` from `p`, and `s`. It may say whether to go `on`."""
    step += "" if "on =" in step else " on = Identity(go)"
    body = f"""r = Relu(x) last, y = Loop({inputs}, x) <
        body = step (int64 i, bool go, float[] p) => (bool on, float[] q, {scanned})
        {{ {step} }}>"""
    outputs = f"float[] last, {scanned.partition('[')[0]}[] y"
    return parse(f"(float[2, 3] x, int64 n) => ({outputs})", body, **options)


def trips(*counts):
    return [{"x": X, "n": np.array(n)} for n in counts]


@pytest.fixture
def plans(monkeypatch):
    """The disabled passes of each plan that is made."""
    made, plan_graph = [], planner.plan_graph

    def recording(graph, options):
        made.append(options.disabled)
        return plan_graph(graph, options)

    monkeypatch.setattr(planner, "plan_graph", recording)
    return made


@pytest.mark.parametrize("condition", ['""', "yes"])
def test_a_loop_stacks_what_it_scans(condition, plans):
    step = "m = MatMul(p, w) q = Add(m, r) f = Cast<to=1>(i) s = Mul(q, f)"
    model = agree(loop(step, f"n, {condition}", w=W, yes=True), *trips(3))
    plans.clear()
    last, y = model(**trips(5)[0])
    assert not plans
    assert_close(y[4], 4 * last)
    assert "loop: node 'last' (Loop)" in model.explain(**trips(1)[0])


def test_weights_from_around_the_body_are_its_constants(monkeypatch):
    fed, run = [], weldnn.Model.run
    monkeypatch.setattr(
        weldnn.Model, "run", lambda *given: fed.append(set(given[2])) or run(*given)
    )
    weldnn.load(loop("q = MatMul(p, w) s = Add(q, r)", w=W))(**trips(1)[0])
    assert fed == [{"x", "n"}, {"i", "go", "p", "r"}]


@pytest.mark.parametrize("condition", ["yes", '""'])
@pytest.mark.parametrize("most", ["n", '""'])
def test_a_loop_ends_on_its_bodys_condition_and_its_state_may_grow(most, condition):
    step = "q = Concat<axis=0>(p, r) on = Less(i, two) s = Neg(r)"
    agree(loop(step, f"{most}, {condition}", two=2, yes=True), *trips(2, 9))


@pytest.mark.parametrize("scanned", ["int32[2, 3] s", "int32[] s"])
def test_a_loop_of_no_trips_keeps_its_scan_outputs_rank_and_type(scanned):
    model = agree(loop("q = Neg(p) s = Cast<to=6>(r)", scanned=scanned), *trips(0, 1))
    last, y = model(**trips(0)[0])
    assert (y.shape, y.dtype) == ((0, 2, 3), np.int32)
    assert not np.shares_memory(last, X)


@pytest.mark.parametrize("cells", [22, 42, 130])
def test_resize_within_a_loop(cells):
    step = 'q = Identity(p) g = Add(ramp, zero) s = Resize<mode="linear">(g, "", "", sizes)'
    step = "zero = Cast<to=1>(i) " + step
    ramp = np.arange(30, dtype=np.float32).reshape(1, 1, 1, 30)
    model = loop(step, scanned="float[] s", ramp=ramp, sizes=[1, 1, 1, cells])
    agree(model, *trips(2), tolerance=1e-6)


def test_loops_nest_and_hold_branches():
    step = """q = Loop(i, "", p) <body = inner (int64 j, bool c, float[] u) => (bool d, float[] v) {
            d = Identity(c) first = Less(j, one)
            v = If(first) <then_branch = a () => (float[] t) { t = MatMul(u, w) },
                           else_branch = b () => (float[] e) { e = Add(u, r) }>
        }> s = Neg(q)"""
    agree(loop(step, w=W, one=1), *trips(3))


def test_a_default_that_the_body_reads_can_be_overridden():
    model = loop("q = MatMul(p, v) s = Neg(q)", w=W)
    model.graph.node.insert(0, parse("(float[] w) => (float[] v)", "v = Abs(w)").graph.node[0])
    model.graph.input.extend(parse("(float[3, 3] w) => (float[] v)", "").graph.input)
    agree(model, *trips(2), trips(2)[0] | {"w": 2 * W}, *trips(1))


def test_a_body_has_the_models_settings_also_from_a_pickle(plans):
    model = weldnn.load(loop("q = MatMul(p, w) s = Neg(q)", w=W), disable="chains")
    for copy in model, pickle.loads(pickle.dumps(model)):
        assert_close(copy(**trips(2)[0])[0], X @ W @ W)
    assert {frozenset(disabled) for disabled in plans} == {frozenset(["chains"])}


def test_a_fallback_within_a_body_is_refused_or_reported():
    source = loop("d = Det(square) q = Mul(p, d) s = Neg(q)", w=W)
    source.graph.node.insert(0, parse("() => ()", "square = Concat<axis=0>(x, row)").graph.node[0])
    source.graph.initializer.extend(parse("() => ()", "", row=W[:1]).graph.initializer)
    with pytest.raises(weldnn.ModelError, match=r"\(Loop\): node 'd' \(Det\): no kernel"):
        weldnn.load(source, strict=True)
    with pytest.warns(UserWarning, match="slow: Det") as warnings:
        model = agree(source, *trips(2), strict=False)
    assert len(warnings) == 1
    assert "  fallback: node 'd' (Det)" in model.explain(**trips(1)[0])


def scan(attributes="", inputs="start, a, b", opset=17):
    body = f"""last, y = Scan<num_scan_inputs=2, {attributes}
        body = step (float[3] p, float[3] u, float[3] v) => (float[3] q, float[3] s)
        {{ m = Mul(p, u) q = Add(m, v) s = Tanh(q) }}>({inputs})"""
    signature = "(float[] start, float[] a, float[] b) => (float[] last, float[] y)"
    return parse(signature, body, opset, lengths=[4, 2])


@pytest.mark.parametrize(
    ("attributes", "shape"),
    [
        ("", (4, 3)),
        ("scan_input_directions=[1, 0], scan_output_directions=[1],", (4, 3)),
        ("scan_input_directions=[0, 1], scan_input_axes=[0, -1], scan_output_axes=[1],", (3, 4)),
    ],
)
def test_a_scan_in_any_direction_and_along_any_axis(attributes, shape):
    agree(scan(attributes), {"start": X[0], "a": signed(rng, 4, 3), "b": signed(rng, *shape)})


def test_a_scan_of_nothing():
    last, y = weldnn.load(scan("scan_output_axes=[1],"), strict=True)(X[0], W[:0], W[:0])
    assert (last.tolist(), y.shape, y.dtype) == (X[0].tolist(), (3, 0), np.float32)


@pytest.mark.parametrize("lengths", ['""', "lengths"])
def test_a_scan_of_opset_8_has_a_batch(lengths):
    feeds = {"start": X, "a": signed(rng, 2, 4, 3), "b": signed(rng, 2, 4, 3)}
    agree(scan("directions=[1, 0],", f"{lengths}, start, a, b", opset=8), feeds)


def test_a_sequence_map():
    body = """rows = SplitToSequence(x)
        sums = SequenceMap(rows, x) <body = each (float[] u, float[] v) => (float[] s) {
            s = Add(u, v)
        }> y = ConcatFromSequence<axis=0>(sums)"""
    agree(parse("(float[2, 3] x) => (float[] y)", body), {"x": X})


def test_what_follows_a_loop_of_float16_is_float16():
    body = """last = Loop(n, "", x) <body = step (int64 i, bool go, float16[] p) =>
        (bool on, float16[] q) { on = Identity(go) q = Add(p, p) }> y = Neg(last)"""
    agree(parse("(float16[2] x) => (float16[] y)", body, n=2), {"x": np.float16([1, 2])})


def test_what_does_not_fit_is_named():
    with pytest.raises(weldnn.ModelError, match=r"\(Scan\): its body must have 2 inputs"):
        weldnn.load(scan(inputs="a, b"))
    with pytest.raises(weldnn.ModelError, match=r"\(Scan\): .* one length, got \[2, 3\]"):
        weldnn.load(scan())(X[0], X, W)
    with pytest.raises(weldnn.ModelError, match=r"\(Scan\): it needs 2 axes"):
        weldnn.load(scan("scan_input_axes=[0],"))(X[0], X, X)
    with pytest.raises(weldnn.ModelError, match=r"\(Loop\): node 'q' \(Add\): .* broadcast"):
        weldnn.load(loop("q = Add(p, w) s = Neg(q)", w=W))(**trips(1)[0])
