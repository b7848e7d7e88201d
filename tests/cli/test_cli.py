import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

import weldnn
from tests.onnx_models import parse
from tests.small_classifier import classifier
from tests.support import assert_close, signed
from weldnn.cli.inputs import with_drawn_sizes
from weldnn.cli.main import main
from weldnn.cli.profiling import steps as profile
from weldnn.cli.profiling.limits import Limits
from weldnn.graph.ir import constant_value
from weldnn.graph.ops.conv import Conv, ConvInputs
from weldnn.jit.host import active_target

X = signed(np.random.default_rng(0), 1, 3, 12, 10)
QUICK = ["--rounds=1", "--turn=0"]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch, set_threads):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "model.onnx")
    np.save("x.npy", X)


def command(*words, code=0):
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def data(*words, code=0):
    return json.loads(command(*words, "--json", code=code).stdout, parse_constant=pytest.fail)


def save_model(graph, path="other.onnx"):
    header = '<ir_version: 9, opset_import: ["": 18]>'
    onnx.save(onnx.parser.parse_model(f"{header} graph {graph}"), path)
    return path


def echoed(image, shape, *options, type_="float"):
    """The tensor that a model of this input shape gets for an image file."""
    model = save_model(f"({type_}{shape} x) => ({type_}{shape} y) {{ y = Identity(x) }}")
    command("run", model, image, "-o", "y.npy", *options)
    return np.load("y.npy")


@pytest.mark.parametrize("name", main.commands)
def test_every_command_has_help_and_json(name):
    assert "--json" in command(name, "--help").stdout


def test_the_package_runs_as_a_program():
    words = [sys.executable, "-m", "weldnn", "info", "--json", "--threads=3"]
    facts = json.loads(subprocess.run(words, capture_output=True, check=True).stdout)
    assert (facts["threads"], facts["instruction set"]) == (3, active_target().isa)
    assert facts["weldnn"] in command("--version").stdout


def test_info_counts_kernels_or_says_why_there_are_none(monkeypatch):
    command("run", "model.onnx", "x.npy")
    assert data("info")["cached kernels"] > 0
    monkeypatch.setenv("WELDNN_CACHE_DIR", "x.npy")
    assert "cache is off" in command("info").stdout


@pytest.mark.parametrize("given", ["x.npy", "image=x.npy", "named.npz", "image=unnamed.npz"])
def test_run_saves_what_the_model_computes(given):
    np.savez("named.npz", image=X.astype(np.float64))
    np.savez_compressed("unnamed.npz", np.asfortranarray(X))
    features, scores = data("run", "model.onnx", given, "--output", "y.npz")["outputs"]
    expected = weldnn.load("model.onnx")(X)
    with np.load("y.npz") as saved:
        assert_close(saved["features"], expected[0])
        assert_close(saved["scores"], expected[1])
    assert features["shape"] == [1, 16, 12, 10]
    assert scores["largest at"] == np.argsort(-expected[1][0])[:5].tolist()


def test_inputs_come_in_order_or_by_name():
    model = save_model("(float[1] a, float[1] b) => (float[1] file) { file = Sub(a, b) }")
    np.save("5.npy", [5]), np.save("2.npy", [2])
    for inputs, answer in [("5.npy 2.npy", 3), ("5.npy a=2.npy", -3), ("b=5.npy a=2.npy", -3)]:
        command("run", model, *inputs.split(), "-o", "y.npz")
        assert np.load("y.npz")["file"] == answer


def test_an_image_takes_the_shape_and_layout_of_the_input():
    Image.new("RGB", (30, 20), (255, 0, 51)).save("red.png")
    first = echoed("red.png", "[1, 3, 8, 6]", "--pixels=unit")
    assert_close(first, np.broadcast_to(np.reshape([1, 0, 0.2], (3, 1, 1)), (1, 3, 8, 6)))
    last = echoed("red.png", "[N, H, W, 3]", "--pixels=signed")
    assert_close(last, np.broadcast_to([1, -1, -0.6], (1, 20, 30, 3)))
    assert echoed("red.png", "[1, 3, 1, 1]").flat[0] == pytest.approx((1 - 0.485) / 0.229)


def test_an_image_is_read_as_a_viewer_shows_it():
    turned = Image.Exif()
    turned[0x0112] = 6  # its first column is the top
    Image.fromarray(np.array([[10, 20]], np.uint8)).save("turned.png", exif=turned)
    Image.fromarray(np.array([[257 * 100]], np.uint16)).save("deep.png")
    Image.new("RGBA", (1, 1), (0, 0, 0, 0)).save("clear.png")
    for name, pixels in {"turned": [[10], [20]], "deep": [[100]], "clear": [[255]]}.items():
        assert echoed(f"{name}.png", "[1, 1, H, W]", "--pixels=raw")[0, 0].tolist() == pixels


GREYS = np.array([[0, 60, 120, 180, 240]])


@pytest.mark.parametrize("type_", ["uint8", "int32", "int64"])
def test_an_input_of_integers_gets_the_pixels_as_they_are(type_):
    Image.fromarray(GREYS.astype(np.uint8)).save("grey.png")
    found = echoed("grey.png", "[1, 3, H, W]", type_=type_)
    np.testing.assert_array_equal(
        found, np.broadcast_to(GREYS, (1, 3, 1, 5)).astype(type_), strict=True
    )


@pytest.mark.parametrize(
    ("type_", "options"), [("int8", []), ("bool", []), ("uint8", ["--pixels=unit"])]
)
def test_pixels_that_an_input_cannot_hold_are_refused(type_, options):
    Image.fromarray(GREYS.astype(np.uint8)).save("grey.png")
    model = save_model(f"({type_}[1, 1, H, W] x) => ({type_}[] y) {{ y = Identity(x) }}")
    assert "cannot hold grey.png" in command("run", model, "grey.png", *options, code=2).stderr


@pytest.mark.parametrize(
    ("dtype", "white"),
    [("f4", 1), ("f4", 255), ("f4", 65535), ("i4", 255), ("i4", 65535), ("i4", 2**31 - 1)],
)
def test_deep_grey_images_keep_their_shades(dtype, white):
    Image.fromarray((GREYS * white / 255).astype(dtype)).save("deep.tiff")
    np.testing.assert_array_equal(echoed("deep.tiff", "[1, 1, H, W]", "--pixels=raw")[0, 0], GREYS)


@pytest.mark.parametrize("suffix", ["png", "pgm", "tiff"])
def test_a_dark_image_of_16_bits_stays_dark(suffix):
    Image.fromarray(np.uint16([[0, 250]])).save(f"dark.{suffix}")
    assert echoed(f"dark.{suffix}", "[1, 1, H, W]", "--pixels=raw").ravel().tolist() == [0, 1]


@pytest.mark.parametrize("value", [-1, np.nan, 1e6])
def test_values_that_are_no_shades_are_refused(value):
    Image.fromarray(np.float32([[0, value]])).save("odd.tiff")
    assert "no shades of grey" in command("run", "model.onnx", "odd.tiff", code=2).stderr


def test_nan_is_null_and_names_cannot_steer_the_terminal():
    model = classifier()
    model.graph.node[0].name = "\x1b[2Jstem"
    onnx.save(model, "model.onnx")
    np.save("x.npy", X * np.nan)
    assert data("run", "model.onnx", "x.npy")["outputs"][0]["max"] is None
    assert r"\x1b[2Jstem" in command("explain", "model.onnx", "x.npy").stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run absent.onnx x.npy", "absent.onnx"),
        ("run x.npy x.npy", "ONNX"),
        ("run model.onnx", "missing are ['image']"),
        ("run model.onnx absent.npy", "absent.npy"),
        ("run model.onnx cut.npy", "cut.npy is damaged"),
        ("run model.onnx header.npy", "header.npy is damaged"),
        ("run model.onnx garbled.npz", "garbled.npz is damaged"),
        ("run model.onnx ~absent.npy", "~absent.npy"),
        ("run model.onnx objects.npy", "not a NumPy file of numbers"),
        ("run model.onnx model.onnx", "not an image"),
        ("run model.onnx picture=x.npy", "inputs ['image']"),
        ("run model.onnx x.npy x.npy", "no input is left"),
        ("run model.onnx image=x.npy image=x.npy", "given twice"),
        ("run model.onnx 1x4x8x8", "got (1, 4, 8, 8)"),
        ("run model.onnx 1x3x999999x999999", "past the limit"),
        ("run model.onnx x.npy -o y.npy", "must be an .npz"),
        ("run model.onnx x.npy -o model.onnx", "must end in .npy or .npz"),
        ("explain model.onnx", "such as image=1x3x224x224"),
        ("profile model.onnx x.npy --roofline model.onnx", "must end in .png"),
        ("bench model.onnx x.npy --peers pytorch", "--peers must be"),
        ("bench model.onnx 1x4x8x8 --peers none", "got (1, 4, 8, 8)"),
        ("check conv x=1x3x8x8", "a problem must be"),
        ("check conv x=1x3x8x8 weight=4x2x3x3", "must have 2 channels"),
        ("check conv x=1x1x999999x999999 weight=1x1x1x1 stride=999", "past the limit"),
        ("check batch_norm 2x3 nchw epsilon=1e", "'1e'"),
    ],
)
def test_bad_input_gets_one_line(words, cause, tmp_path):
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:200])
    (tmp_path / "header.npy").write_bytes((tmp_path / "x.npy").read_bytes().replace(b"}", b"(", 1))
    np.savez_compressed("garbled.npz", X)
    with (tmp_path / "garbled.npz").open("r+b") as archive:
        archive.seek(50)
        archive.write(b"\xff" * 30)
    np.save("objects.npy", np.array([None]))
    result = command(*words.split(), code=2)
    (line,) = result.stderr.splitlines()
    assert cause in line
    assert not result.stdout


def test_ctrl_c_has_its_own_exit_code(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(weldnn.Model, "run", interrupt)
    assert not command("run", "model.onnx", "x.npy", code=130).output


def test_explain_follows_the_switches():
    def fused(*options):
        steps = data("explain", "model.onnx", "1x3x12x10", *options)["steps"]
        return " ".join(name for step in steps for name in step["fused"])

    assert "relu" in fused()
    assert "relu" not in fused("--disable=fuse_activation", "--disable=chains")


def test_bfloat16_runs_only_when_permitted_and_passes_its_own_check(amx_target):
    def types(*options):
        return str(data("explain", "wide.onnx", *options)["steps"])

    weights = {name: signed(np.random.default_rng(0), 64, 64, 3, 3) for name in "vw"}
    layers = "a = Conv(x, v)  y = Conv(a, w)"
    onnx.save(
        parse("(float[1,64,18,18] x) => (float[1,64,14,14] y)", layers, **weights), "wide.onnx"
    )
    assert "tdpbf16ps" in types("--precision=bfloat16")
    assert "tdpbf16ps" not in types()
    command("check", "wide.onnx", "--precision=bfloat16")
    command("check", "wide.onnx", "--precision=bfloat16", "--tolerance=1e-4", code=1)


def test_a_fallback_is_reported_or_refused():
    model = save_model("(float[2, 2] x) => (float y) { a = Relu(x) b = Det(a) y = Relu(b) }")
    assert "Det" in data("explain", model)["fallbacks"][0]
    (warning,) = command("check", model).stderr.splitlines()
    assert warning.startswith("Warning: ")
    assert "Det" in data("check", model)["not checked"][0]
    assert "Det" in command("explain", model, "--strict", code=2).stderr


def test_profile_accounts_for_time_and_work(monkeypatch):
    monkeypatch.setattr(profile, "measure_limits", lambda: Limits(gflops=100, bandwidth=10))
    words = ["profile", "model.onnx", "x.npy", "--seconds=0"]
    steps = data(*words, "--roofline=roof.png")["steps"]
    assert sum(step["% of time"] for step in steps) == pytest.approx(100)
    flops = sum(step["GFLOP/s"] * step["ms"] * 1e6 for step in steps)
    assert flops == pytest.approx(2 * 12 * 10 * 16 * (3 * 9 + 16 * 9 + 10), rel=0.02)
    for step in steps:
        assert step["% of limit"] == pytest.approx(max(step["GFLOP/s"], step["GB/s"] * 10))
    with Image.open("roof.png") as picture:
        assert len(picture.getcolors(2**24)) > 100
    assert len(command(*words, "--top=1").stdout.splitlines()) == 3


@pytest.mark.skipif(not active_target().gains_by_skipping, reason="this processor skips no zeros")
def test_profile_shows_the_share_that_was_skipped(monkeypatch):
    monkeypatch.setattr(profile, "measure_limits", lambda: Limits(gflops=100, bandwidth=10))
    model = save_model(
        "(float[20,64,1] x, float[128,64,1] w) => (float[20,128,1] y)"
        "{ positive = Relu(x)  y = Conv(positive, w) }"
    )
    np.save("x.npy", np.resize(np.float32([1, -1, 0, -2]), (20, 64, 1)))
    words = ["profile", model, "x=x.npy", "--seconds=0"]
    for step in (steps := data(*words)["steps"]):
        assert step["% skipped"] == (75 if step["kernel"].endswith("skips zeros") else 0)
    assert any(step["% skipped"] for step in steps)
    assert "skip" not in command(*words, "--disable=skip_zeros").stdout


def test_check_passes_a_model_and_can_fail_it():
    report = data("check", "model.onnx", "x.npy")
    assert all(0 < row["error"] < 1e-5 for row in report["results"])
    assert report["first difference"] is None
    assert not data("check", "model.onnx", "x.npy", "--tolerance=0", code=1)["passed"]


@pytest.mark.parametrize(
    ("is_faulty", "node"),
    [
        (lambda conv, _: conv.window.taps == 1, "head"),
        (lambda conv, _: conv.activation, "relu"),
        (lambda _, add: add, "skip"),
    ],
)
def test_check_names_the_node_at_which_a_fault_begins(monkeypatch, is_faulty, node):
    work = Conv.work

    def with_blank_weights(conv, plan, lowered):
        inputs = ConvInputs.of(lowered)
        if is_faulty(conv, inputs.add):
            blank = constant_value(np.zeros(inputs.weight.shape, np.float32))
            lowered = replace(lowered, inputs=inputs._replace(weight=blank))
        return work(conv, plan, lowered)

    monkeypatch.setattr(Conv, "work", with_blank_weights)
    assert data("check", "model.onnx", "x.npy", code=1)["first difference"]["node"] == node


def test_bench_races_a_model_against_a_peer():
    report = data("bench", "model.onnx", "x.npy", "--peers=onnxruntime", "--threads=1", *QUICK)
    own, peer = report["engines"]
    assert (own["engine"], peer["engine"], report["threads"]) == ("weldnn", "onnxruntime", 1)
    assert peer["weldnn's speed"] == pytest.approx(peer["ms"] / own["ms"])
    assert 0 < peer["difference"] < 1e-5


def test_bench_fails_when_results_differ():
    model = save_model("(float[9] x) => (float[9] y) { y = RandomNormalLike(x) }")
    assert "differ" in command("bench", model, "--peers=onnxruntime", *QUICK, code=1).stdout


def test_bench_goes_on_without_a_peer_that_refuses_the_model():
    model = save_model("(int16[9] x) => (int16[9] y) { y = Relu(x) }")
    np.save("x.npy", np.arange(9))
    result = command("bench", model, "x.npy", "--peers=onnxruntime", *QUICK)
    assert "onnxruntime cannot run this" in result.stderr
    assert result.stdout.splitlines()[-1].startswith("weldnn")


def test_bench_takes_a_problem():
    problem = "conv x=1x8x9x9 weight=8x8x3x3 padding=1:1x1:1 activation=relu"
    report = data("bench", problem, "--peers=onnxruntime", *QUICK)
    assert report["subject"] == problem
    for row in report["engines"]:
        assert row["GFLOP/s"] * row["ms"] * 1e6 == pytest.approx(2 * 81 * 64 * 9)


def test_bench_times_a_stream_of_sizes():
    model = save_model(
        "(float[n, m] a, int64[n, m] b) => (float[n, m] y) { c = Cast<to=1>(b) y = Add(a, c) }"
    )
    report = data("bench", model, *["3..90x8..64/8"] * 2, "--peers=onnxruntime", "--rounds=2")
    own, peer = report["engines"]
    assert (own["engine"], peer["difference"]) == ("weldnn", 0)
    assert "upward" in command("bench", model, *["9..3x8"] * 2, code=2).stderr


def test_ranges_give_every_step_and_leave_files_alone():
    drawn = {with_drawn_sizes("x=1x8..32/8", seed) for seed in range(40)}
    assert drawn == {"x=1x8", "x=1x16", "x=1x24", "x=1x32"}
    assert with_drawn_sizes("frames/1..9.npy", 0) == "frames/1..9.npy"


def test_profile_shows_what_a_fallback_costs():
    model = save_model("(float[50, 9, 9] x) => (float[50] y) { a = Relu(x) y = Det(a) }")
    *_, fallback = data("profile", model, "--seconds=0")["steps"]
    assert fallback["kernel"] == "fallback"
    assert "Det" in fallback["node"]
    assert fallback["ms"] > 0
