"""Lists and optionals, which are weldnn's own: `strict=True` accepts them."""

import io
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import weldnn
from tests.onnx_models import parse, session
from weldnn.onnx.fallback.containers import GrowingList

X = np.arange(12, dtype=np.float32).reshape(3, 4)
ROWS = [*X]


def same(found, expected):
    if isinstance(expected, list):
        assert type(found) is list
        for pair in zip(found, expected, strict=True):
            same(*pair)
    elif expected is None:
        assert found is None
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


def agree(model, *feeds):
    ours, theirs = weldnn.load(model, strict=True), session(model)
    for feed in feeds * 2:
        same(ours.run(None, feed), theirs.run(None, feed))
    return ours


@pytest.mark.parametrize(
    ("node", "output", "positions"),
    [
        ("SequenceInsert(s, x, i)", "seq(float[])", range(-3, 4)),
        ("SequenceErase(s, i)", "seq(float[])", range(-3, 3)),
        ("SequenceAt(s, i)", "float[]", range(-3, 3)),
    ],
)
def test_every_position_of_a_list(node, output, positions):
    source = parse(f"(seq(float[]) s, float[] x, int64 i) => ({output} y)", f"y = {node}")
    model = agree(source, *({"s": ROWS, "x": X, "i": np.array(i)} for i in positions))
    for outside in positions.start - 1, positions.stop:
        with pytest.raises(weldnn.ModelError, match=f"position {outside} is out of range"):
            model(ROWS, X, outside)


@pytest.mark.parametrize("is_constant", [False, True])
def test_inserting_at_the_end_and_into_an_empty_list(is_constant):
    body = """none = SequenceEmpty() first = SequenceInsert(none, a, zero)
        second = SequenceInsert(first, b) third = SequenceInsert(second, c, two)
        y = ConcatFromSequence<axis=0, new_axis=1>(third)
        shorter = SequenceErase(third) n = SequenceLength(shorter)"""
    feeds = {} if is_constant else {"a": np.array(1, "f")}
    weights = {"b": 2.0, "c": 3.0, "zero": 0, "two": 2} | ({"a": 1.0} if is_constant else {})
    signature = f"({'' if is_constant else 'float a'}) => (float[] y, int64 n, seq(float[]) third)"
    model = weldnn.load(parse(signature, body, **weights), strict=True)
    for copy in model, model, pickle.loads(pickle.dumps(model)):
        y, n, third = copy(**feeds)
        assert (y.tolist(), n, third) == ([1, 2, 3], 2, [1, 2, 3])
        third.pop()[...] = 0  # results are the caller's own


@pytest.mark.parametrize(
    ("split", "keepdims"),
    [(None, 0), (None, 1), (1, 0), (1, 1), (3, 1), (9, 1), ([1, 0, 3], 1), ([1, 1, 1, 1], 0)],
)
def test_splitting_and_joining(split, keepdims):
    body = f"""s = SplitToSequence<axis=-1, keepdims={keepdims}>(x{", k" if split else ""})
        y = ConcatFromSequence<axis=-1>(s)"""
    weights = {"k": split} if split else {}
    model = parse("(float[] x) => (seq(float[]) s, float[] y)", body, **weights)
    agree(model, {"x": X}, {"x": np.where(X > 5, np.nan, X)})


@pytest.mark.filterwarnings("ignore:weldnn runs some nodes.*Concat\\.")
@pytest.mark.parametrize("element", ["float16", "double", "int32", "bool", "string"])
def test_a_list_keeps_its_type(element):
    body = """s = SequenceConstruct(x, x) t = Identity(s) a = SequenceAt(t, one)
        y = Concat<axis=0>(a, a)"""
    dtype = object if element == "string" else element
    x = (X.astype(str) if element == "string" else X).astype(dtype)
    source = parse(f"({element}[] x) => ({element}[] y, seq({element}[]) t)", body, one=1)
    same(weldnn.load(source).run(None, {"x": x}), session(source).run(None, {"x": x}))


def test_a_fed_list_is_converted_and_checked():
    model = weldnn.load(parse("(seq(float[]) s) => (float[] y)", "y = SequenceAt(s, i)", i=0))
    same(model([[1.0, 2.0]]), np.float32([1, 2]))
    with pytest.raises(weldnn.ArgumentTypeError, match="'s' must be a list, got NoneType"):
        model(None)


def test_an_empty_optional_has_no_element():
    body = """none = Optional<type=float[]>() some = Optional(x)
        a = OptionalHasElement(none) b = OptionalHasElement(some) c = OptionalHasElement(x)
        e = OptionalGetElement(some) y = Neg(e)"""
    outputs = "bool a, bool b, bool c, float[] y, optional(float[]) none, optional(float[]) some"
    model = agree(parse(f"(float[] x) => ({outputs})", body, 18), {"x": X})
    same(pickle.loads(pickle.dumps(model)).run(None, {"x": X}), model.run(None, {"x": X}))


def optional_addend():
    body = """has = OptionalHasElement(b) y = If(has) <
        then_branch = a () => (float[] t) { v = OptionalGetElement(b) t = Add(x, v) },
        else_branch = b () => (float[] e) { e = Neg(x) }>"""
    return parse("(float[] x, optional(float[]) b) => (float[] y)", body)


def test_an_optional_input_may_be_none():
    model = agree(optional_addend(), {"x": X, "b": X}, {"x": X, "b": None})
    same(model(X, [1.0]), X + 1)


def test_an_optional_input_may_be_left_out():
    model = agree(optional_addend(), {"x": X}, {"x": X, "b": X})
    same(model(X), -X)
    with pytest.raises(weldnn.ArgumentError, match="'x' is missing"):
        model(b=X)


def test_the_element_of_an_empty_optional_is_an_error():
    source = parse("(optional(seq(float[])) o) => (seq(float[]) y)", "y = OptionalGetElement(o)")
    model = agree(source, {"o": ROWS})
    with pytest.raises(weldnn.ModelError, match=r"\(OptionalGetElement\): its optional is empty"):
        model(None)


def appending(step="longer = SequenceInsert(items, v)", **weights):
    body = f"""start = SequenceConstruct(first) y = Loop(n, "", start) <
        body = step (int64 i, bool go, seq(float[]) items) => (bool on, seq(float[]) longer) {{
            on = Identity(go) last = SequenceAt(items, i) v = Add(last, x) {step} }}>"""
    return parse("(float[4] x, int64 n) => (seq(float[]) y)", body, first=X[0], **weights)


APPEND_IN_A_BRANCH = """longer = If(go) <
    then_branch = a () => (seq(float[]) t) { t = SequenceInsert(items, v) },
    else_branch = b () => (seq(float[]) e) { e = Identity(items) }>"""
APPEND_IN_A_LOOP = """longer = Loop(two, "", items) <
    body = inner (int64 j, bool c, seq(float[]) p) => (bool d, seq(float[]) q) {
        d = Identity(c) q = SequenceInsert(p, v) }>"""
STEPS = ["longer = SequenceInsert(items, v)", APPEND_IN_A_BRANCH, APPEND_IN_A_LOOP]


@pytest.mark.parametrize("step", STEPS)
def test_a_loop_that_appends_is_linear_in_its_trips(step, monkeypatch):
    feeds = [{"x": X[1], "n": np.array(n)} for n in (0, 1, 5)]
    model = agree(appending(step, two=2), *feeds)
    visited, iterate = [], GrowingList.__iter__
    monkeypatch.setattr(GrowingList, "__iter__", lambda s: visited.append(len(s)) or iterate(s))

    def work(trips):
        """The functions that a run calls, and the items that it copies between lists."""
        events = []
        visited.clear()
        sys.setprofile(lambda *_: events.append(None))
        try:
            model(X[1], trips)
        finally:
            sys.setprofile(None)
        return np.array([len(events), sum(visited)])

    work(40)  # plans settle
    assert (work(160) <= 4 * work(40)).all()


def test_two_lists_that_grow_from_one_stay_apart():
    step = """w = Neg(v) one = SequenceInsert(items, v) other = SequenceInsert(items, w)
        a = SequenceAt(one, end) b = SequenceAt(other, end) c = Sub(a, b)
        shorter = SequenceErase(one) longer = SequenceInsert(shorter, c)"""
    agree(appending(step, end=-1), {"x": X[1], "n": np.array(4)})


def test_runs_on_several_threads_share_no_list():
    model = weldnn.load(appending(), strict=True)
    with ThreadPoolExecutor(3) as pool:
        results = [*pool.map(lambda x: model(x, 20), X)]
    for x, result in zip(X, results, strict=True):
        same(result, [X[0] + n * x for n in range(21)])


def test_a_loop_reads_an_empty_optional_from_around_it():
    body = """y = Loop(n, "") <body = step (int64 i, bool go) => (bool on, bool has) {
        on = Identity(go) has = OptionalHasElement(o) }>"""
    model = parse("(optional(float[]) o) => (bool[] y)", body, n=2)
    agree(model, {"o": None}, {"o": X})


class Scripted(torch.nn.Module):
    def forward(self, x, addend: torch.Tensor | None = None):
        rows: list[torch.Tensor] = []
        for i in range(x.size(0)):
            rows.append(x[i] * 2)  # noqa: PERF401
        rows.insert(len(rows), x[0])
        rows.insert(1, x[-1])
        rows.pop(0)
        y = torch.stack(rows)
        if addend is not None:
            y = y + addend
        return y


@pytest.mark.filterwarnings("ignore")
def test_what_pytorch_exports_for_scripted_lists_and_none():
    file, example = io.BytesIO(), (torch.tensor(X), torch.tensor(X[0]))
    options = {"input_names": ["x", "addend"], "dynamic_axes": {"x": {0: "rows"}}}
    torch.onnx.export(torch.jit.script(Scripted()), example, file, dynamo=False, **options)
    model = weldnn.load(file.getvalue(), strict=True)
    for inputs in [X], [X[:1]], [X, X[1]]:
        same(model(*inputs), Scripted()(*map(torch.tensor, inputs)).numpy())
