"""ONNX's own node tests, for each operator that has a kernel, through the backend interface."""

import re
import warnings
from copy import deepcopy
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from tests.onnx_models import agree
from weldnn.api.model import plans
from weldnn.core.dtype import COMPUTED
from weldnn.onnx import backend
from weldnn.onnx.operators.registry import TRANSLATIONS
from weldnn.runtime import Program

MANUAL = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text(encoding="utf-8")
pytestmark = pytest.mark.filterwarnings("ignore:weldnn runs some nodes")
TYPES = {onnx.TensorProto.FLOAT16, *map(onnx.helper.np_dtype_to_tensor_dtype, COMPUTED)}

# It counts the cells past the padding in a ceiling-mode window; ONNX Runtime and PyTorch do not.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# They expect the rounding noise of a float32 FFT, where the result is zero.
NOISY = ("test_dft_inverse", "test_dft_inverse_opset19")
WITHOUT_NODE_TESTS = ("MaxRoiPool", "Multinomial", "Random")
LEFT_OUT = {DISPUTED, *NOISY}
FALLING_BACK = "dropout.*mask|training_dropout(_default)?$"
FALLING_BACK += "|mvn_epsilon|logsoftmax.*(float64|tied_maxima)"
FALLING_BACK += "|attention_local_window_gqa_rank4_mask"  # its softmax is in float64


def as_array(tensor):
    return onnx.numpy_helper.to_array(tensor) if isinstance(tensor, onnx.TensorProto) else tensor


@pytest.fixture(scope="module")
def cases():
    """The tests of one node on tensors of the types that kernels compute, by operator."""
    with warnings.catch_warnings(action="ignore"):
        every = load_model_tests(kind="node")
    found = {operator: [] for operator in TRANSLATIONS}
    for case in every:
        graph = case.model.graph
        is_single = len(graph.node) == 1 and "_expanded" not in case.name
        types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
        if is_single and graph.node[0].op_type in found and types <= TYPES:
            found[graph.node[0].op_type].append(case)
    return found


def test_every_operator_passes_its_node_tests(cases, subtests, monkeypatch):
    """With fixed shapes, and with every axis open, by an exact plan and by a general one."""
    monkeypatch.setattr(plans, "log_primitive", refuse_to_fix_sizes)
    general = 0
    for operator, own in cases.items():
        assert own or operator.startswith(WITHOUT_NODE_TESTS), f"{operator} has no test"
        for case in own:
            if case.name not in LEFT_OUT:
                with subtests.test(case.name):
                    check(case, prepare(case, case.model))
                    opened = with_open_axes(case.model)
                    check(case, prepare(case, opened))
                    general += check_general_plan(case, prepare(case, opened))
    assert general > 0.9 * sum(map(len, cases.values()))  # the others take only scalars


def refuse_to_fix_sizes(*message):
    """Planning logs this, and starts again with plain numbers, if symbols made it fail."""
    raise AssertionError(message)


def with_open_axes(model):
    model = deepcopy(model)
    for value in (*model.graph.input, *model.graph.output):
        for axis, size in enumerate(value.type.tensor_type.shape.dim):
            size.dim_param = f"{value.name}_{axis}"
    return model


def prepare(case, model):
    return backend.prepare(model, strict=not re.search(FALLING_BACK, case.name))


def check_general_plan(case, prepared):
    """Returns whether a plan with open sizes ran."""
    with mock.patch.object(Program, "at", autospec=True, side_effect=Program.at) as resized:
        check(case, prepared)
    return resized.called


def check(case, prepared):
    for inputs, outputs in case.data_sets:
        found = prepared.run([*map(as_array, inputs)])
        if re.search("bernoulli|random", case.name):  # the standard leaves the numbers open
            assert [(y.shape, y.dtype) for y in found] == [(y.shape, y.dtype) for y in outputs]
            continue
        Runner.assert_similar_outputs([*map(as_array, outputs)], found, case.rtol, case.atol)


def test_the_disputed_pool_agrees_with_onnx_runtime(cases):
    (case,) = (case for case in cases["AveragePool"] if case.name == DISPUTED)
    case.model.ir_version, case.model.opset_import[0].version = 9, 19
    agree(case.model, {"x": case.data_sets[0][0][0]})


def test_the_noisy_transforms_agree_with_float64(cases):
    noisy = [case for case in cases["DFT"] if case.name in NOISY]
    assert len(noisy) == len(NOISY)
    for case in noisy:
        inputs, _ = case.data_sets[0]
        expected = np.fft.ifft(inputs[0] @ [1, 1j], axis=1)
        for model in (case.model, with_open_axes(case.model)):
            (y,) = prepare(case, model).run(inputs)
            np.testing.assert_allclose(y @ [1, 1j], expected, case.rtol, case.atol)


def test_the_manual_lists_the_operators():
    table = MANUAL.partition("## Operators with kernels")[2].partition("\n\n| ")[2]
    listed = re.findall(r"`([A-Z]\w+)`", table.partition("\n\n")[0])
    assert sorted(listed) == sorted(TRANSLATIONS)


def test_the_manual_counts_the_node_tests(cases):
    claim = r"onnx ([\d.]+) has (\d+) node tests .*? these (\d+) operators\. (\d+) pass on kernels"
    version, *counts = re.search(claim, " ".join(MANUAL.split())).groups()
    if not onnx.__version__.startswith(f"{version}."):
        pytest.skip(f"the manual counts the tests of onnx {version}")
    names = [case.name for own in cases.values() for case in own]
    native = [name for name in names if name not in LEFT_OUT and not re.search(FALLING_BACK, name)]
    assert [*map(int, counts)] == [len(names), len(cases), len(native)]
    others = len(names) - len(native) - len(LEFT_OUT)
    assert f"and {others} through the fallback" in " ".join(MANUAL.split())


def test_the_backend_runs_a_lone_node():
    node = onnx.helper.make_node("Split", ["x"], ["head", "tail"], split=[1, 2])
    results = backend.run_node(node, [np.arange(3, dtype=np.float32)], opset_version=11)
    assert (results[0].tolist(), results["tail"].tolist()) == ([0], [1, 2])


@pytest.mark.parametrize("option", [{"threads": 0}, {"precision": "half"}, {"disable": "x"}])
def test_the_backend_passes_its_options_on(cases, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        backend.prepare(cases["Relu"][0].model, **option)


def test_the_backend_serves_the_cpu_alone(cases):
    model = cases["Relu"][0].model
    assert backend.supports_device("CPU")
    assert backend.is_compatible(model)
    assert not backend.is_compatible(model, "CUDA:1")
    assert not backend.is_compatible(onnx.ModelProto())
    with pytest.raises(ValueError, match="device must be 'CPU'"):
        backend.prepare(model, "CUDA")
    assert backend.run_model(model, {"x": -np.ones((3, 4, 5))})["y"].max() == 0
