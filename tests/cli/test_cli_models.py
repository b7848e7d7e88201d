"""Every command works on any model that runs, and shows a model's text as text."""

import json
import os
import subprocess
import sys
import traceback
import warnings
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import weldnn
from tests.onnx_models import parse
from weldnn import Tensor
from weldnn.cli import bench
from weldnn.cli.main import main
from weldnn.cli.profiling import steps
from weldnn.cli.profiling.limits import Limits
from weldnn.cli.race import Finish
from weldnn.core.dtype import BFLOAT16

W = np.random.default_rng(0).standard_normal((16, 16, 3, 3), np.float32) / 12
IMAGE = "1x16x9x11"
CONVS = "a = Conv(x, w)  r = Relu(a)  y = Conv(r, w)"


def image_model(body, given="float", result="float", **weights):
    signature = f"({given}[n,16,height,width] x) => ({result}[] y)"
    return parse(signature, body, opset=22, ir_version=10, **weights)


MODELS = {
    "transposed": image_model("y = ConvTranspose<strides=[2,2]>(x, w)", w=W),
    "float16": image_model(CONVS, "float16", "float16", w=W.astype(np.float16)),
    "bfloat16": image_model(CONVS, "bfloat16", "bfloat16", w=W.astype(BFLOAT16)),
    "rounded within": image_model(
        "a = Conv(x, w)  h = Cast<to=10>(a)  n = Tanh(h)  y = Cast<to=1>(n)", w=W
    ),
    "counted": image_model("r = Relu(x)  y = NonZero(r)", result="int64"),
    "overflowing": image_model("m = Mul(x, big)  y = Exp(m)", big=100.0),
    "quantized from the data": image_model(
        "y, scale, zero = DynamicQuantizeLinear(x)", result="uint8"
    ),
    "without kernels": image_model("y = Shape(x)", result="int64"),
}
COMMANDS = ["run -o y.npz", "explain", "profile --seconds=0", "check"]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(steps, "measure_limits", lambda: Limits(gflops=100, bandwidth=10))


def command(words, model, *more, code=0):
    onnx.save(model, "model.onnx")
    words = [*words.split(), "model.onnx", *more]
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.mark.parametrize("name", MODELS)
def test_each_command_takes_a_model_with_open_sizes(name):
    for words in COMMANDS:
        assert json.loads(command(words, MODELS[name], IMAGE, "--json").stdout)
    assert np.load("y.npz")["y"].dtype.kind in "fiu"


def test_check_plans_the_beginnings_of_a_model_with_open_sizes():
    result = command("check --tolerance=0", MODELS["transposed"], IMAGE, code=1)
    assert "a transposed conv of shape (1, 16, 19, 23)" in result.stdout


@pytest.mark.parametrize(
    ("name", "difference", "code"),
    [
        ("float16", 2e-3, 0),
        ("rounded within", 2e-3, 0),
        ("quantized from the data", 4e-3, 0),
        ("bfloat16", 2e-2, 0),
        ("transposed", 2e-3, 1),
        ("float16", 2e-2, 1),
        ("bfloat16", 0.5, 1),
    ],
)
def test_bench_allows_for_the_rounding_of_a_models_own_types(monkeypatch, name, difference, code):
    ours = np.ones(3, BFLOAT16 if name == "bfloat16" else np.float32)
    finishes = {"weldnn": Finish(1, [ours]), "onnxruntime": Finish(1, [np.ones(3) + difference])}
    monkeypatch.setattr(bench, "race", lambda *_: finishes)
    command("bench --peers=onnxruntime", MODELS[name], IMAGE, code=code)


@pytest.mark.parametrize(
    ("ours", "other"),
    [
        ([np.ones(2)], [np.zeros(2)]),
        ([np.ones(2)], [np.ones(2)] * 2),
        ([{"cat": 0.9, "dog": 0.1}], [{"cat": 0.1, "dog": 0.9}]),
        (np.array(["cat"], object), np.array(["dog"], object)),
        (Tensor(np.ones((1, 8, 2)), "nCw8c"), np.zeros((1, 8, 2))),
    ],
)
def test_bench_compares_every_kind_of_result(monkeypatch, ours, other):
    for theirs, code in (ours, 0), (other, 1):
        finishes = {"weldnn": Finish(1, [ours]), "onnxruntime": Finish(1, [theirs])}
        monkeypatch.setattr(bench, "race", Mock(return_value=finishes))
        command("bench --peers=onnxruntime", MODELS["transposed"], IMAGE, code=code)


def test_a_stream_goes_on_without_a_peer_that_refuses_the_model():
    model = parse("(bfloat16[n] x) => (bfloat16[n] y)", "y = Relu(x)")
    result = command("bench --peers=onnxruntime --rounds=1", model, "3..9")
    assert "onnxruntime cannot run this" in result.stderr
    assert result.stdout.splitlines()[-1].startswith("weldnn")


TEXT = "\x1b[2J\r\nforged\x9b\u202e→猫"


def with_text(model, operator=None):
    """Every name holds `TEXT`."""
    graph = model.graph
    for value in *graph.input, *graph.output:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param += TEXT
    for thing in graph, *graph.input, *graph.output, *graph.initializer, *graph.node:
        thing.name += TEXT
    for node in graph.node:
        for names in node.input, node.output:
            names[:] = [name + TEXT for name in names]
    graph.node[-1].op_type = operator or graph.node[-1].op_type
    return model


def falling_back():
    body = "a = Conv(x, w)  y = Det(a)"
    return parse("(float[n,16,s,s] x) => (float[] y)", body, w=W)


def assert_is_text(shown):
    assert "forged" in shown
    for line in shown.split("\n"):
        assert line.isprintable()
        assert not line.startswith("forged")


@pytest.mark.parametrize("words", COMMANDS)
def test_commands_show_names_as_text(words):
    assert_is_text(command(words, with_text(falling_back()), "1x16x5x5").output)


@pytest.mark.filterwarnings("ignore:weldnn runs some nodes")
def test_a_model_shows_names_as_text():
    model = weldnn.load(with_text(falling_back()))
    assert_is_text(model.explain(np.ones((1, 16, 5, 5))))
    assert_is_text(repr(model))


@pytest.mark.parametrize("fault", ["operator", "domain", "attribute", "shape"])
def test_errors_and_warnings_show_names_as_text(fault):
    model = with_text(falling_back(), TEXT if fault == "operator" else None)
    if fault == "domain":
        model.graph.node[1].domain = TEXT
        model.opset_import.add(domain=TEXT, version=1)
    if fault == "attribute":
        model.graph.node[0].attribute.append(onnx.helper.make_attribute(TEXT, TEXT))
    with warnings.catch_warnings(record=True, action="always") as warned:
        with pytest.raises(weldnn.WeldnnError) as raised:
            weldnn.load(model)(np.ones((1, 16, 5, 6)))
    messages = [*traceback.format_exception(raised.value), *(str(w.message) for w in warned)]
    assert_is_text("".join(messages))


@pytest.mark.parametrize("words", COMMANDS)
def test_names_that_are_no_utf_8_crash_nothing(words):
    contents = with_text(falling_back()).SerializeToString().replace(b"forged", b"\xff\xfeRGED")
    with open("model.onnx", "wb") as file:  # noqa: PTH123
        file.write(contents)
    result = CliRunner().invoke(
        main, [*words.split(), "model.onnx", "1x16x5x5"], catch_exceptions=False
    )
    assert result.exit_code in {0, 2}


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_any_output_encoding_will_do(encoding):
    onnx.save(with_text(falling_back()), "model.onnx")
    words = [sys.executable, "-m", "weldnn", "explain", "model.onnx", "1x16x5x5"]
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    assert rb"\x1b[2J\r\nforged" in subprocess.check_output(words, env=environment)
