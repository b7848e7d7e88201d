"""`weldnn.ort` beside ONNX Runtime. Most tests run on both, so that they state its behaviour."""

import importlib
import inspect
import queue
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

import weldnn
from tests.onnx_models import parse
from weldnn.runtime import Program, planning_target

MODEL = parse(
    "(float[n, 2] x) => (float[n, 2] y, float[n, 2] z)", "y = Relu(x) z = Neg(x)"
).SerializeToString()
X = np.float32([[-1, 2], [3, -4]])
Z = -X


@pytest.fixture(params=[weldnn.ort, onnxruntime], ids=["weldnn", "onnxruntime"])
def ort(request):
    return request.param


def test_every_name_and_default_is_onnx_runtimes():
    for name in set(weldnn.ort.__all__) - {"install", "ModelMetadata", "NodeArg"}:
        ours, theirs = getattr(weldnn.ort, name), getattr(onnxruntime, name)
        if name.endswith("Options"):
            ours, theirs = ours(), theirs()
        if hasattr(ours, "__members__"):
            assert {m.name: m.value for m in ours} == {
                key: int(member) for key, member in theirs.__members__.items()
            }
            continue
        for key in (key for key in dir(ours) if not key.startswith("_")):
            mine, other = getattr(ours, key), getattr(theirs, key)
            if inspect.isfunction(mine):
                parameters = list(inspect.signature(mine).parameters)
                assert parameters == list(inspect.signature(other).parameters)[: len(parameters)]
            elif not callable(mine):
                assert mine == (other if isinstance(mine, str) else int(other)), key


def test_a_subclass_with_its_own_names(ort, tmp_path):
    class Session(ort.InferenceSession):
        def __init__(self, path, **options):
            super().__init__(path_or_bytes=path, **options)
            self._model = self.model = path

        def __call__(self, x):
            return self.run(output_names=["z"], input_feed={"x": x}, run_options=ort.RunOptions())

    (path := tmp_path / "model.onnx").write_bytes(MODEL)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = Session(path, sess_options=options, providers=[("CPUExecutionProvider", {})])
    np.testing.assert_array_equal(session(X), [Z])
    np.testing.assert_array_equal(session(ort.OrtValue.ortvalue_from_numpy(X)), [Z])
    described = [(i.name, i.shape, i.type) for i in (*session.get_inputs(), *session.get_outputs())]
    assert described == [(name, ["n", 2], "tensor(float)") for name in "xyz"]
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    assert ort.get_device() == "CPU"
    kept = session.get_session_options()
    assert kept.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(RuntimeError, match="absent"):
        kept.get_session_config_entry("absent")


def test_another_provider_gives_a_warning_and_the_cpu(ort):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(MODEL, None, ["CUDAExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]


@pytest.mark.parametrize("asked", [0, 1])
def test_threads_are_honoured(asked, set_threads, monkeypatch):
    set_threads(2)
    seen, options = [], weldnn.ort.SessionOptions()
    monkeypatch.setattr(Program, "run_at", lambda *_: seen.append(planning_target().threads))
    options.intra_op_num_threads = asked
    weldnn.ort.InferenceSession(MODEL, options).run(None, {"x": X})
    assert seen == [asked or planning_target().threads]


def test_errors_have_onnx_runtimes_classes(ort, tmp_path):
    errors = ort.capi.onnxruntime_pybind11_state
    with pytest.raises(errors.NoSuchFile, match="absent"):
        ort.InferenceSession(str(tmp_path / "absent.onnx"))
    with pytest.raises(errors.InvalidProtobuf):
        ort.InferenceSession(MODEL[:30])
    signature = "(float[n] x) => (float[m] y)"
    with pytest.raises(errors.InvalidGraph, match="Unheard"):
        ort.InferenceSession(parse(signature, "y = Unheard(x)").SerializeToString())
    session = ort.InferenceSession(parse(signature, "y = Add(x, w)", w=X[0]).SerializeToString())
    with pytest.raises(errors.Fail, match="Add"):
        session.run(None, {"x": np.float32([1, 2, 3])})
    with pytest.raises(errors.InvalidArgument, match="x"):
        session.run(None, {"x": X})
    with pytest.raises(errors.InvalidArgument, match="absent"):
        session.run(["absent"], {"x": X[0]})
    options = ort.RunOptions()
    options.terminate = True
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, {"x": X[0]}, options)


def test_values_share_their_memory(ort):
    x = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(x)
    assert value.is_tensor()
    assert (value.shape(), value.data_type()) == ([2, 2], "tensor(float)")
    assert (value.device_name(), value.data_ptr()) == ("cpu", x.ctypes.data)
    value.update_inplace(Z)
    np.testing.assert_array_equal(x, Z)
    (z,) = ort.InferenceSession(MODEL).run_with_ort_values(["z"], {"x": value})
    np.testing.assert_array_equal(z.numpy(), X)
    blank = ort.OrtValue.ortvalue_from_shape_and_type([3], TensorProto.INT64)
    assert (blank.shape(), blank.data_type()) == ([3], "tensor(int64)")


def test_values_describe_and_exchange_their_tensors(ort):
    value = ort.OrtValue.from_dlpack(x := X.copy())
    assert (value.element_type(), value.tensor_size_in_bytes()) == (TensorProto.FLOAT, 16)
    assert (value.has_value(), value.is_tensor_sequence()) == (True, False)
    assert np.from_dlpack(value).ctypes.data == x.ctypes.data
    bits = np.uint16([0x3F80])
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, TensorProto.BFLOAT16)
    assert (value.data_type(), value.data_ptr()) == ("tensor(bfloat16)", bits.ctypes.data)


def test_a_run_in_the_background(ort, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(MODEL)
    options, calls = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(path, options)
    assert session._model_path == str(path)
    session.run_async(["z"], {"x": X}, lambda *arguments: calls.put(arguments), "mine")
    (z,), data, error = calls.get(timeout=60)
    assert (z.tolist(), data, error) == (Z.tolist(), "mine", "")
    session.run_async(["z"], {"x": X[0]}, lambda *arguments: calls.put(arguments), None)
    assert "x" in calls.get(timeout=60)[2]


@pytest.mark.parametrize("name", ["float", "float16", "int32", "int64", "bool"])
def test_types_convert_as_in_onnx_runtime(name):
    pytest.importorskip("torch.nn")  # the folder tests/torch would pass for `torch`
    helpers = [
        importlib.import_module(f"{package}.transformers.io_binding_helper").TypeHelper
        for package in ("weldnn.ort", "onnxruntime")
    ]
    ours, theirs = (
        (
            helper.ort_type_to_onnx_type(f"tensor({name})"),
            np.dtype(helper.ort_type_to_numpy_type(f"tensor({name})")),
            helper.ort_type_to_torch_type(f"tensor({name})"),
        )
        for helper in helpers
    )
    assert ours == theirs
    assert helpers[0].torch_type_to_numpy_type(theirs[2]) == theirs[1]


def test_bound_memory_is_read_and_written_by_each_run(ort):
    session, x, y = ort.InferenceSession(MODEL), X.copy(), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    for sign in 1, -1:
        x[...] = sign * X
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(y, np.maximum(x, 0))
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [-x, y])
    assert binding.get_outputs()[1].data_ptr() == y.ctypes.data
    binding.clear_binding_outputs()
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_output("z", ort.OrtValue.ortvalue_from_numpy(y))
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(y, Z)


def test_bad_bindings_are_refused():
    session, row = weldnn.ort.InferenceSession(MODEL), np.zeros(2, np.float32)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    with pytest.raises(weldnn.ArgumentError, match="at least one output"):
        session.run_with_iobinding(binding)
    with pytest.raises(weldnn.ArgumentError, match="'cpu', got 'cuda'"):
        binding.bind_output("y", "cuda")
    with pytest.raises(weldnn.ArgumentError, match="needs an element_type and a shape"):
        binding.bind_output("y", buffer_ptr=row.ctypes.data)
    with pytest.raises(weldnn.ArgumentError, match="at address 0"):
        binding.bind_input("x", "cpu", 0, np.float32, (2, 2), 0)
    binding.bind_output("y", "cpu", 0, np.float32, row.shape, row.ctypes.data)
    with pytest.raises(weldnn.ArgumentError, match=r"output 'y' .* shape \(2,\)"):
        session.run_with_iobinding(binding)


INSTALLING = """
import importlib.metadata, importlib.util, sys
import weldnn.ort

if sys.argv[1] == "absent":
    sys.path = [folder for folder in sys.path if "-packages" not in folder]
assert bool(importlib.util.find_spec("onnxruntime")) == (sys.argv[1] == "present")
weldnn.ort.install()
weldnn.ort.install()
assert importlib.util.find_spec("onnxruntime")
assert importlib.metadata.distribution("onnxruntime").files is None
assert importlib.metadata.version("onnxruntime") == weldnn.ort.__version__
assert "onnxruntime" in importlib.metadata.packages_distributions()["onnxruntime"]
import onnxruntime.capi.onnxruntime_pybind11_state
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from onnxruntime.capi import _pybind_state
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.transformers.io_binding_helper import TypeHelper

assert _pybind_state.get_available_providers() == ["CPUExecutionProvider"]
assert _pybind_state.Fail is Fail
assert InferenceSession is weldnn.ort.InferenceSession
assert TypeHelper is weldnn.ort.transformers.io_binding_helper.TypeHelper
assert not importlib.util.find_spec("onnxruntime.transformers.optimizer")
assert onnxruntime is weldnn.ort
assert Fail is weldnn.ort.capi.onnxruntime_pybind11_state.Fail
assert not importlib.util.find_spec("onnxruntime.quantization")
"""


@pytest.mark.parametrize("onnx_runtime", ["present", "absent"])
def test_install_answers_imports_and_checks(onnx_runtime):
    subprocess.run([sys.executable, "-W", "error", "-c", INSTALLING, onnx_runtime], check=True)


def test_install_comes_too_late_after_onnx_runtime():
    with pytest.raises(weldnn.WeldnnError, match="already imported"):
        weldnn.ort.install()
    assert sys.modules["onnxruntime"] is onnxruntime
