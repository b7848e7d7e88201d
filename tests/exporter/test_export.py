"""What an export refuses, and what it leaves on disk. None of this needs a compiler."""

import errno
import json
import os
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner

import weldnn
from tests.exporter.models import classifier
from tests.onnx_models import parse
from weldnn.cli.main import main
from weldnn.core.system.files import write_outputs
from weldnn.exporter import coverage

NEGATION = parse("(float[N,2] x) => (float[N,2] y)", "y = Neg(x)")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(model, output="net", shapes=None, **options):
    weldnn.export(model, output, shapes, **{"target": "x86_64", **options})


def files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.filterwarnings("ignore:weldnn runs some nodes")
@pytest.mark.parametrize(
    ("inputs", "body", "reason"),
    [
        ("float[2,2] x", "[d] y = Det(x)", r"node 'd' \(Det\) runs in Python"),
        ("float[4] x", "[n] i = NonZero(x)\n y = Cast<to=1>(i)", "'n' .* depends on the data"),
        ("float[2] x", "s = Cast<to=7>(x)\n [r] y = Reshape(x, s)", "'r' .* shape or a branch"),
        ("float[2] x, int64[1] s", "y = Reshape(x, s)", "the elements of input 's' decide"),
        ("float[2] x, string[1] s", "y = Neg(x)", r"'s' is a tensor\(string\)"),
    ],
)
def test_a_model_that_needs_python_is_refused(inputs, body, reason):
    with pytest.raises(weldnn.ModelError, match=reason):
        export(parse(f"({inputs}) => (float[] y)", body), "out/net")
    assert not [*Path().iterdir()]


def test_sizes_that_each_need_a_plan_are_refused_with_the_node(monkeypatch):
    monkeypatch.setattr(coverage, "MOST_PLANS", 3)
    model = parse("(float[1,N,1] x) => (float[1,N,2] y)", "[f] y = DFT(x)")
    with pytest.raises(weldnn.ArgumentError, match=r"sizes \(N\) need too many plans, for .*'f'"):
        export(model)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"output": "my-net"}, "prefix of the C functions"),
        ({"output": "net.o"}, "prefix of the C functions"),
        ({"output": "out/"}, "prefix of the C functions"),
        ({"output": None}, "output must be a path"),
        ({"shapes": {"z": (1, 2)}}, "no input 'z'"),
        ({"shapes": [(1, 2)]}, "must map input names"),
        ({"shapes": {"x": 1}}, "must be a tuple"),
        ({"shapes": {"x": (1,)}}, "must have 2 axes"),
        ({"shapes": {"x": (1, 3)}}, "fixes axis 1"),
        ({"shapes": {"x": (-1, 2)}}, "must be from 0"),
        ({"shapes": {"x": ("8", 2)}}, "a size of input 'x' must be"),
        ({"shapes": {"x": (range(4, 2), 2)}}, "goes upward"),
        ({"isa": "sse"}, "isa must be one of"),
        ({"isa": "neon"}, "no instruction set of x86_64"),
        ({"isa": "avx2+amx"}, "no extension 'amx'; it has vnni"),
        ({"target": "aarch64-apple-darwin"}, "triple for Linux"),
        ({"threads": 0}, "threads must be from 1"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, error):
    with pytest.raises(weldnn.WeldnnError, match=error):
        export(NEGATION, **arguments)
    assert not files()


def test_the_models_names_share_sizes_but_its_placeholders_do_not():
    inputs = "float[A,L] x, float[B,2,L,2] z"
    model = parse(f"({inputs}) => (float[] y, float[] w)", "y = Neg(x)\n w = Neg(z)")
    for info in model.graph.input:
        info.type.tensor_type.shape.dim[0].dim_param = "?"
    export(model, shapes={"x": (range(2, 9), None), "z": (range(2, 9), 2, None, 2)})
    header = Path("net.h").read_text()
    assert '"x": float32 [sizes[0], sizes[1]]' in header
    assert '"z": float32 [sizes[2], 2, sizes[1], 2]' in header


def test_no_output_overwrites_the_model():
    onnx.save(classifier(), "model.onnx", save_as_external_data=True, location="data.weights")
    os.link("model.onnx", "linked.o")
    before = files()
    for output in "data", "linked":
        with pytest.raises(weldnn.ArgumentError, match="would overwrite the input"):
            export("model.onnx", output)
    assert files() == before


def test_the_same_model_gives_the_same_files():
    export(classifier(), "a/net")
    export(weldnn.load(classifier()), "b/net")
    found = files()
    assert [*map(found.get, sorted(found)[:3])] == [*map(found.get, sorted(found)[3:])]


def test_a_failed_export_leaves_the_old_files():
    export(NEGATION, shapes={"x": (1, 2)})
    Path("net.weights").unlink()
    Path("net.weights").mkdir()
    before = files()
    with pytest.raises(weldnn.ArgumentError, match=r"net\.weights is in the way"):
        export(NEGATION, shapes={"x": (3, 2)})
    assert files() == before


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "the disk is full"), KeyboardInterrupt()])
@pytest.mark.parametrize("has_old_files", [False, True])
def test_files_are_replaced_together_or_not_at_all(error, has_old_files, monkeypatch):
    paths = [Path(name) for name in "abc"]
    for path in paths * has_old_files:
        path.write_bytes(b"old")
    before, left = files(), 0

    def failing(function):
        def call(*arguments):
            nonlocal left
            if (left := left - 1) == 0:
                raise error
            return function(*arguments)

        return call

    monkeypatch.setattr(os, "fsync", failing(os.fsync))
    monkeypatch.setattr(Path, "replace", failing(Path.replace))
    for call in range(1, 7 + 3 * has_old_files):
        left = call
        with pytest.raises(type(error)):
            write_outputs(dict.fromkeys(paths, b"new"))
        assert files() == before
    write_outputs(dict.fromkeys(paths, b"new"))
    assert files() == dict.fromkeys("abc", b"new")


def test_the_command_takes_shapes_with_ranges():
    onnx.save(NEGATION, "model.onnx")

    def invoke(words):
        return CliRunner().invoke(main, f"export model.onnx -o out/net --isa neon {words}".split())

    report = json.loads(invoke("x=2..20/2x2 --json").stdout)
    assert report["bytes"] == {str(path): path.stat().st_size for path in Path("out").iterdir()}
    assert 'sizes[0] "N": from 2 to 20, in steps of 2' in report["summary"]
    assert "aarch64 with neon" in Path("out/net.h").read_text()
    for words, line in {"B_1xC": '"B_1": from 1 to 4095', "B:3..5x2": '"B": from 3 to 5'}.items():
        assert line in invoke(words).stdout
    bad = dict.fromkeys(
        ["cat.jpg", "B:x2", "B:Cx2", "2Bx2", "B..4x2", "1..Bx2"], "expected a shape"
    )
    for words, error in {**bad, "1x2 1x2": "no input is left", "-o out/": "prefix"}.items():
        result = invoke(words)
        assert (result.exit_code, error in result.output) == (2, True)
