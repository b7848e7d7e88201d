"""No command destroys an input, and a failed write loses nothing."""

import errno
import os
import stat
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

from tests.onnx_models import parse
from weldnn.cli.main import main
from weldnn.cli.profiling import steps
from weldnn.cli.profiling.limits import Limits

X = np.random.default_rng(0).standard_normal((1, 3, 8, 8), np.float32)
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(steps, "measure_limits", lambda: Limits(gflops=100, bandwidth=10))
    save_model("m.onnx")
    np.savez("scan.npz", x=X)
    np.save("scan.npy", X)
    Image.new("RGB", (8, 8), "red").save("photo.png")


def save_model(path, **options):
    weight = np.linspace(-1, 1, 8 * 27, dtype=np.float32).reshape(8, 3, 3, 3)
    model = parse("(float[1,3,8,8] x) => (float[1,8,6,6] y)", "y = Conv(x, w)", w=weight)
    onnx.save(model, path, format="protobuf", **options)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_fails_and_changes_nothing(words, cause="would overwrite the input"):
    before = contents()
    result = CliRunner().invoke(main, words.split(), catch_exceptions=False)
    assert result.exit_code == 2
    assert cause in result.stderr
    assert contents() == before


@pytest.mark.parametrize(
    "words",
    [
        "run m.onnx scan.npz -o scan.npz",
        "run m.onnx x=scan.npy -o sub/../scan.npy",
        "run m.onnx ~/scan.npy -o scan.npy",
        "run model.npz scan.npy -o model.npz",
        "profile m.onnx photo.png --roofline photo.png",
        "quantize m.onnx scan.npy -o ./m.onnx",
        "quantize m.onnx sub -o sub/sample.onnx",
    ],
)
def test_an_input_is_never_the_output(words, monkeypatch):
    for home in "HOME", "USERPROFILE":
        monkeypatch.setenv(home, str(Path.cwd()))
    Path("sub").mkdir()
    Image.new("RGB", (8, 8)).save("sub/sample.onnx", "png")
    save_model("model.npz")
    assert_fails_and_changes_nothing(words)


@needs_posix
@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_link_to_an_input_is_that_input(link):
    link("scan.npy", "link.npy")
    assert_fails_and_changes_nothing("run m.onnx scan.npy -o link.npy")
    assert_fails_and_changes_nothing("run m.onnx link.npy -o scan.npy")


@pytest.mark.parametrize(
    "words",
    [
        "run e.onnx scan.npy -o weights.npy",
        "quantize e.onnx scan.npy -o weights.onnx",
        "profile e.onnx --roofline weights.pdf",
    ],
)
def test_external_data_is_an_input(words):
    save_model("e.onnx", save_as_external_data=True, location=words.split()[-1], size_threshold=0)
    assert_fails_and_changes_nothing(words)


@pytest.mark.parametrize(
    "words",
    [
        "run m.onnx scan.npy -o old.npy",
        "run m.onnx scan.npy -o old.npz",
        "quantize m.onnx scan.npy -o old.onnx",
        "profile m.onnx --seconds=0 --roofline old.svg",
    ],
)
def test_a_full_disk_leaves_the_old_output(words, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left")

    output = words.split()[-1]
    Path(output).write_bytes(b"yesterday's")
    monkeypatch.setattr(os, "fsync", fail)
    assert_fails_and_changes_nothing(words, f"No space left: '{output}'")


@needs_posix
def test_an_old_output_keeps_its_mode_and_its_links():
    Path("old.npy").touch(0o600)
    Path("link.npy").symlink_to("old.npy")
    assert CliRunner().invoke(main, ["run", "m.onnx", "scan.npy", "-o", "link.npy"]).exit_code == 0
    assert np.load("old.npy").shape == (1, 8, 6, 6)
    assert stat.S_IMODE(Path("old.npy").stat().st_mode) == 0o600


def test_a_later_write_deletes_what_a_killed_one_has_left():
    abandoned, in_use = (Path(f".weldnn-{digit * 16}.tmp") for digit in "01")
    abandoned.touch(), in_use.touch()
    os.utime(abandoned, (0, 0))
    assert CliRunner().invoke(main, ["run", "m.onnx", "scan.npy", "-o", "y.npy"]).exit_code == 0
    assert [*Path().glob(".*")] == [in_use]
