import numpy as np
import onnx

from benchmarks import startup
from benchmarks.harness import Options
from benchmarks.harness.exports import Export
from tests.onnx_models import parse


def test_a_start_is_compared_with_the_peers_best_start_of_its_kind(monkeypatch):
    figures = {
        ("first", "weldnn"): [12, 300],
        ("first", "onnxruntime"): [4, 100],
        ("first", "openvino"): [6, 400],
        ("warm", "weldnn"): [3, 200],
        ("warm", "onnxruntime"): [2, 150],
        ("warm", "openvino"): [1, 300],
    }
    monkeypatch.setattr(startup, "export", lambda *_: None)
    monkeypatch.setattr(startup, "_measure", lambda *_: figures)
    ours = [row for row in startup.run(Options()) if row["engine"] == "weldnn"]
    assert [(r["start"], r["time"], r["memory"]) for r in ours] == [("first", 3, 3), ("warm", 3, 2)]


def test_onnx_runtime_starts_warm_from_the_graph_that_it_saved(tmp_path):
    onnx.save(parse("(float[2] x) => (float[2] y)", "y = Neg(x)"), tmp_path / "model.onnx")
    case = Export(tmp_path / "model.onnx", np.float32([1, 2]), np.float64([-1, -2]))
    answer = startup._answers(Options(), tmp_path)["warm", "onnxruntime"]
    startup._first_answer(answer, case, tmp_path, {})
    case.path.unlink()
    (tmp_path / "y.npy").unlink()
    startup._first_answer(answer, case, tmp_path, {})
    assert np.load(tmp_path / "y.npy").tolist() == [-1, -2]
