"""A damaged or outsized model gets an error of one line that names the cause."""

import math
import mmap
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

import weldnn
from tests.onnx_models import parse
from tests.support import HAS_LINKS, needs_links
from weldnn.onnx.read import nodes

pytestmark = pytest.mark.filterwarnings("ignore:weldnn runs some nodes")
SIGNATURE = "(float[1, 4, 6, 6] x) => (float[] y)"
W = np.ones((4, 4, 3, 3), np.float32)


def refused(source, message):
    with pytest.raises(weldnn.ModelError, match=message) as raised:
        weldnn.load(source)(np.ones((1, 4, 6, 6)))
    assert len(str(raised.value).splitlines()) == 1


def conv():
    return parse(SIGNATURE, "y = Conv(x, w)", w=W)


def test_a_file_truncated_anywhere(tmp_path):
    data = conv().SerializeToString()
    for length in range(len(data)):
        refused(data[:length], "not an ONNX file, or is truncated")
    (tmp_path / "half.onnx").write_bytes(data[:300])
    refused(tmp_path / "half.onnx", r"half\.onnx' is not an ONNX file")


@pytest.mark.parametrize(
    "data",
    [
        b"PK\x03\x04 a checkpoint",
        b"<!DOCTYPE html>",
        b"version https://git-lfs.github.com/spec/v1\n",
        onnx.numpy_helper.from_array(W).SerializeToString(),
    ],
)
def test_a_foreign_file(data):
    refused(data, "not an ONNX file")


def test_what_is_no_model_at_all(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx"):
        weldnn.load(tmp_path / "absent.onnx")
    with pytest.raises(weldnn.ArgumentTypeError, match=r"ModelProto, got GraphProto"):
        weldnn.load(conv().graph)


@pytest.mark.parametrize(
    ("body", "weights", "message"),
    [
        ("a = Add(x, y) y = Relu(a)", {}, "the graph has a cycle through node"),
        ("y = Conv(x, w)", {}, r"node 'y' \(Conv\) needs 'w', which is no input, weight"),
        ("a = Relu(x)", {}, "the graph's output needs 'y'"),
        ("y = Relu(x) y = Neg(x)", {}, "writes 'y', which already has a value"),
        ("[mine] y = Frobnicate(x)", {}, "node 'mine': unknown operator 'Frobnicate' in opset 17"),
        ("y = com.microsoft.Irfft(x)", {}, "unknown operator 'Irfft' in domain 'com.microsoft'"),
        ("y = Relu<alpha=1.0>(x)", {}, "Unrecognized attribute: alpha"),
        ("y = MaxPool(x)", {}, "'kernel_shape' is missing"),
        ("y = Conv<group=1.0>(x, w)", {"w": W}, "group"),
        ("y = Conv<kernel_shape=[5, 5]>(x, w)", {"w": W}, r"\[5, 5\] contradicts the weight"),
        ("y = Conv<group=2>(x, w)", {"w": W}, "x must have 8 channels"),
        ("y = Conv<strides=[0, 1]>(x, w)", {"w": W}, "stride must be from 1"),
        ("y = Conv<pads=[1, 1]>(x, w)", {"w": W}, "pads must be 4 numbers"),
        ("y = Conv(x, w, b)", {"w": W, "b": [1.0]}, r"bias must have shape \(4,\)"),
        ("y = Conv(x, w)", {"w": W.astype(np.float64)}, "'w' must be float32 too, but is float64"),
        ("y = MaxPool<kernel_shape=[2, 2], pads=[2, 0, 0, 0]>(x)", {}, "smaller than the kernel"),
        ("y = Reshape(x, s)", {"s": [5, -1]}, r"cannot take the shape \[5, -1\]"),
        ("y = Reshape(x, s)", {"s": [1.0, -1.0]}, "it does not take float32 for 's'"),
        ("y = Concat<axis=4>(x, x)", {}, "axis 4 is out of range for 4 axes"),
        ('y = Concat<axis=1>(x, "")', {}, "one of its inputs has no name"),
        ("y = Add(x, b)", {"b": [1.0, 2.0]}, "operands must broadcast together"),
        ("a, y = Split<axis=1>(x, s)", {"s": [1, 2]}, "4 cells cannot be split"),
        ("y = Gather(x, i)", {"i": 1}, "indices must lie within 1 cells"),
        ("y = Expand(x, s)", {"s": [-1, 4, 6, 6]}, "shape must be one that"),
        ("y = Expand(x, s)", {"s": [1] * 40}, "40 axes, past the limit of 16"),
        ("y = Reshape(x, s)", {"s": [1] * 70 + [-1]}, "71 axes, past the limit of 16"),
        ("y, i = TopK(x, k)", {"k": [-99]}, r"node 'y' \(TopK\)"),
        ("y = MaxRoiPool<pooled_shape=[1, 1]>(x, x)", {}, r"\(MaxRoiPool\): rois must be"),
    ],
)
def test_a_graph_that_cannot_work(body, weights, message):
    refused(parse(SIGNATURE, body, **weights), message)


def test_fixed_shapes_are_checked_at_load():
    with pytest.raises(weldnn.ModelError, match="x must have 8 channels"):
        weldnn.load(parse(SIGNATURE, "y = Conv<group=2>(x, w)", w=W))
    with pytest.raises(weldnn.ModelError, match=r"input 'x': .* past the limit"):
        weldnn.load(parse(f"(float[{2**40}] x) => (float[] y)", "y = Relu(x)"))


def test_opsets_out_of_reach():
    refused(parse(SIGNATURE, "y = Relu(x)", 999), "the model has opset 999")
    refused(parse(SIGNATURE, "y = Add<broadcast=1>(x, x)", 6), "Add of opset 6 is too old")


def test_a_weight_without_its_data():
    model = conv()
    model.graph.initializer[0].raw_data = b"1234"
    refused(model, r"tensor 'w': its data is missing or does not fill the shape \(4, 4, 3, 3\)")


def test_names_are_only_text():
    model = conv()
    model.graph.node[0].name = 'a"; %0 = {x} ../\n?'
    data = model.SerializeToString().replace(b"\n?", b"\n\xff")
    assert weldnn.load(data)(np.ones((1, 4, 6, 6))).min() == 36
    assert 'a"; %0 = {x} ../' in weldnn.load(data).explain()


def make_external(tensor, **fields):
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in fields.items():
        tensor.external_data.add(key=key, value=str(value))


@pytest.fixture
def folder(tmp_path):
    """A model's folder with data in it, data beside it, and a link from the one to the other."""
    inner = tmp_path / "model"
    inner.mkdir()
    W.tofile(tmp_path / "outer.bin"), W.tofile(inner / "inner.bin")
    if HAS_LINKS:
        (inner / "link.bin").symlink_to(tmp_path / "outer.bin")
    return inner


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"location": "../outer.bin"}, "outside the model's folder"),
        ({"location": "{parent}/outer.bin"}, "outside the model's folder"),
        pytest.param({"location": "link.bin"}, "outside the model's folder", marks=needs_links),
        ({"location": "absent.bin"}, r"'absent\.bin' is missing from"),
        ({"location": "inner.bin", "offset": 4}, "lacks 576 bytes at 4"),
        ({"location": "inner.bin", "length": 2**50}, "lacks"),
        ({"location": "inner.bin", "length": 8}, "tensor 'w'"),
    ],
)
def test_external_data_that_is_out_of_reach(folder, fields, message):
    model, location = conv(), fields["location"].format(parent=folder.parent)
    make_external(model.graph.initializer[0], **fields | {"location": location})
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    refused(folder / "model.onnx", message)


@pytest.mark.parametrize("location", ["../outer.bin", pytest.param("link.bin", marks=needs_links)])
def test_external_data_in_an_attribute_is_confined_too(folder, location):
    model = parse(SIGNATURE, "s = Shape(x) y = ConstantOfShape<value=float[1] {0}>(s)")
    value, path = model.graph.node[1].attribute[0].t, folder / "model.onnx"
    value.ClearField("float_data")
    make_external(value, location="inner.bin", length=4)
    path.write_bytes(model.SerializeToString())
    assert weldnn.load(path)(np.zeros((1, 4, 6, 6))).min() == 1
    value.external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    refused(path, "outside the model's folder")


BIG = 2**31 - 1


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("y = Expand(x, s)", {"s": [2**30, 4, 6, 6]}),
        ("y = Tile(x, s)", {"s": [2**20, 2**20, 1, 1]}),
        ("y = Pad(x, s)", {"s": [0, 0, 0, 2**62] * 2}),
        ('y = Resize(x, "", s)', {"s": [1, 1, 1e9, 1e9]}),
        (f"y = Conv<pads=[{BIG}, {BIG}, 0, 0]>(x, w)", {"w": W}),
        (f"y = ConvTranspose<strides=[{BIG}, 9]>(x, w)", {"w": W}),
        (f"y = MaxPool<kernel_shape=[{BIG}, {BIG}], pads={[BIG - 1] * 4}>(x)", {}),
        ("y = Expand(x, s)", {"s": [2**62, 0, 1, 1, 1, 1]}),
        ("y = ConstantOfShape(s)", {"s": [2**16, 2**15]}),
        ("y = Expand(c, s)", {"c": 1.0, "s": [2**16, 2**15]}),
        ("y = Expand(c, s)", {"c": 1, "s": [2**16, 2**15]}),
        ("y = Range(c, s, c)", {"c": 1, "s": 2**32}),
        ("y = Pad(c, s)", {"c": [1], "s": [0, 2**32]}),
        ("y = Equal(a, b)", {"a": np.zeros((2**16, 1), bool), "b": np.zeros(2**15, bool)}),
        ("i = Cast<to=6>(x) y = Tile(i, s)", {"s": [2**14, 2**14, 1, 1]}),
        ("y = RandomNormal<shape=[1048576, 65536]>()", {}),
    ],
)
def test_outsized_tensors_are_refused_before_they_are_allocated(body, weights):
    import onnx.reference.ops  # noqa: F401  (so that its memory does not count)

    model = parse(SIGNATURE, body, **weights)
    tracemalloc.start()
    try:
        refused(model, "past the limit of|makes up to 16,777,216 cells")
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "body",
    [
        f'y = AveragePool<kernel_shape=[{BIG}, 3], auto_pad="SAME_UPPER">(x)',
        f'y = MaxPool<kernel_shape=[{BIG}, {BIG}], auto_pad="SAME_UPPER">(x)',
        f'y = Conv<dilations=[{BIG // 2}, {BIG // 2}], auto_pad="SAME_UPPER">(x, quarter)',
        f"y = Conv<strides=[{BIG}, {BIG}]>(x, ninth)",
        f"y = LRN<size={BIG}, alpha=0.0>(x)",
    ],
)
def test_a_vast_window_on_a_small_image_costs_little(body):
    model = weldnn.load(parse(SIGNATURE, body, quarter=W / 4, ninth=W / 36))
    np.testing.assert_allclose(model(np.ones((1, 4, 6, 6))), 1, 1e-6)


def test_files_and_graphs_past_their_limits(tmp_path, monkeypatch):
    with (tmp_path / "vast.onnx").open("wb") as file:
        file.truncate(2**31)
    refused(tmp_path / "vast.onnx", "2,147,483,648 bytes, past the limit")
    monkeypatch.setattr(nodes, "MAX_NODES", 1)
    refused(parse(SIGNATURE, "a = Relu(x) y = Relu(a)"), "2 nodes, past the limit of 1")


def test_functions_that_never_end():
    def with_functions(bodies):
        text = '<ir_version: 8, opset_import: ["": 17, "own": 1]>'
        text += f"graph {SIGNATURE} {{ y = own.F0(x) }}"
        for i, body in enumerate(bodies):
            text += f'<domain: "own", opset_import: ["": 17, "own": 1]> F{i} (p) => (q) {{{body}}}'
        return onnx.parser.parse_model(text)

    refused(with_functions(["q = own.F0(p)"]), "the function 'F0' calls itself")
    doubling = [f"t = own.F{i}(p) q = own.F{i}(t)" for i in range(1, 40)]
    refused(with_functions([*doubling, "q = Neg(p)"]), "nodes, past the limit of 100,000")


def marked_zeros(shape):
    """Ones in the last pixel. Pages that are never written take no memory."""
    no_reserve = 0x4000
    memory = mmap.mmap(-1, 4 * math.prod(shape), flags=mmap.MAP_PRIVATE | no_reserve)
    x = np.frombuffer(memory, np.float32).reshape(shape)
    x[-1, -1, -1] = 1
    return x


@pytest.mark.skipif(sys.platform != "linux", reason="maps 9 GiB without reserving them")
def test_an_input_past_two_to_the_31_elements():
    body = """t = Transpose<perm=[0, 3, 1, 2]>(x) c = Conv<strides=[1024, 1024]>(t, w)
        p = MaxPool<kernel_shape=[3, 3], strides=[1024, 1024]>(t) y = Add(c, p)"""
    model = weldnn.load(parse("(float[] x) => (float[] y)", body, w=np.ones((16, 16, 3, 3), "f")))
    x = marked_zeros((1, 12 * 1024 + 3, 11 * 1024 + 3, 16))
    assert x.size > 2**31
    y = model(x)
    assert (y[0, :, -1, -1] == 17).all()
    assert y.sum() == 16 * 17


@pytest.mark.skipif("WELDNN_TEST_HUGE" not in os.environ, reason="it needs 9 GiB of memory")
def test_a_result_past_two_to_the_31_elements():
    body = """t = Transpose<perm=[0, 3, 1, 2]>(x) c = Conv(t, w) y = Transpose<perm=[0, 2, 3, 1]>(c)
        total = ReduceSum<keepdims=0>(c)"""
    proto = parse("(float[] x) => (float[] y, float[] total)", body, w=np.ones((256, 1, 1, 1), "f"))
    y, total = weldnn.load(proto)(marked_zeros((1, 2900, 2900, 1)))
    assert y.size > 2**31
    assert y[0, -1, -1].sum() == total == 256


@pytest.mark.skipif(sys.platform != "linux", reason="limits its address space, by /proc")
def test_no_damaged_model_crashes_or_hangs():
    count = int(os.environ.get("WELDNN_FUZZED_MODELS", "400"))
    run = subprocess.run(
        [sys.executable, "-m", "tests.onnx.onnx_fuzzer", "0", str(count)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"WELDNN_NUM_THREADS": "2"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stderr[run.stderr.rfind("seed ") :]
    assert min(map(int, run.stdout.split())) > count / 10, "both outcomes must be common"
