"""Run options stop a run that has started, and ONNX Runtime's own bring their adapters."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import weldnn
from tests.onnx_models import kernels, parse
from weldnn.api.model import plans
from weldnn.runtime import program

COUNTING = parse(
    "(int64 n, float[2] x) => (float[2] y)",
    "y = Loop(n, , x)<body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t) "
    "{ d = Identity(c) t = Add(s, one) }>",
    one=1.0,
).SerializeToString()
ZEROS = np.zeros(2, np.float32)


@pytest.mark.parametrize("ort", [weldnn.ort, onnxruntime], ids=["weldnn", "onnxruntime"])
@pytest.mark.parametrize("load", [weldnn.load, weldnn.ort.InferenceSession])
def test_another_thread_stops_a_loop(ort, load, monkeypatch):
    model, options, trips = load(COUNTING), ort.RunOptions(), threading.Semaphore(0)
    check = plans.stop_if_requested
    monkeypatch.setattr(plans, "stop_if_requested", lambda: (trips.release(), check()))
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(model.run, None, {"n": np.int64(10**6), "x": ZEROS}, options)
        has_started = all(trips.acquire(timeout=60) for _ in range(10))
        options.terminate = True
        assert has_started
        assert model.run(None, {"n": np.int64(2), "x": ZEROS})[0].tolist() == [2, 2]
        with pytest.raises(weldnn.ModelError, match="terminate"):
            run.result()
    options.terminate = False
    assert model.run(None, {"n": np.int64(3), "x": ZEROS}, options)[0].tolist() == [3, 3]


class Counting:
    """Options that say to terminate once they have been asked so many times."""

    def __init__(self, patience):
        self.patience, self.asked = patience, 0

    @property
    def terminate(self):
        self.asked += 1
        return self.asked > self.patience


def test_a_plan_stops_between_its_steps(monkeypatch):
    body = " ".join(f"x{i + 1} = MatMul(x{i}, w)" for i in range(6))
    w = np.eye(64, dtype=np.float32)[::-1]
    model = weldnn.load(parse("(float[64, 64] x0) => (float[64, 64] x6)", body, w=w))
    feeds = {"x0": np.random.default_rng(0).random((64, 64), np.float32)}
    steps = len(kernels(model, **feeds))
    monkeypatch.setattr(program, "_STOPPABLE_TIME_SLICE", 0)
    with pytest.raises(weldnn.ModelError, match="terminate"):
        model.run(None, feeds, options := Counting(1))
    assert options.asked == 2 < steps
    np.testing.assert_array_equal(model.run(None, feeds, Counting(steps))[0], feeds["x0"])


def test_a_stop_while_planning_leaves_no_trace(monkeypatch):
    monkeypatch.setattr(program, "_STOPPABLE_TIME_SLICE", 0)
    w = np.eye(64, dtype=np.float32)
    body = "a = MatMul(x, w) b = MatMul(a, v) y = Neg(b)"
    source, x = parse("(float[n, 64] x) => (float[n, 64] y)", body, w=w, v=2 * w), w[:5]
    for patience in 0, 1:
        model = weldnn.load(source)
        with pytest.raises(weldnn.ModelError, match="terminate"):
            model.run(None, {"x": x}, Counting(patience))
        np.testing.assert_array_equal(model(x), -2 * x)


def test_active_adapters_supply_their_inputs(tmp_path):
    signature = "(float[2] x, float[2] a, float[2] b) => (float[2] y)"
    source = parse(signature, "y = Sum(x, a, b)", a=[1.0, 2.0], b=[10.0, 20.0]).SerializeToString()
    stored, adapter = onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter()
    stored.set_parameters({"a": (value := onnxruntime.OrtValue.ortvalue_from_numpy(ZEROS))})
    stored.export_adapter(path := str(tmp_path / "a.onnx_adapter"))
    adapter.Load(path)
    plain, adapted = onnxruntime.RunOptions(), onnxruntime.RunOptions()
    adapted.add_active_adapter(adapter)
    for model in onnxruntime.InferenceSession(source), weldnn.load(source):
        assert model.run(None, {"x": value.numpy()}, adapted)[0].tolist() == [10, 20]
        assert model.run(None, {"x": value.numpy()}, plain)[0].tolist() == [11, 22]
