import numpy as np
import onnx
import pytest

from benchmarks import startup
from benchmarks.harness import Options
from tests.onnx_models import parse


def test_a_start_is_compared_with_the_peers_best_start_of_its_kind(monkeypatch):
    figures = {
        ("first", "weldnn"): startup.Figures(12, 300, 50),
        ("first", "onnxruntime"): startup.Figures(4, 100, 50),
        ("first", "openvino"): startup.Figures(6, 400, 50),
        ("warm", "weldnn"): startup.Figures(3, 200, 50),
        ("warm", "onnxruntime"): startup.Figures(2, 150, 50),
        ("warm", "openvino"): startup.Figures(1, 300, 50),
    }
    monkeypatch.setattr(startup, "find_case", lambda *_: None)
    monkeypatch.setattr(startup, "_measure", lambda *_: figures)
    ours = [row for row in startup.run(Options()) if row["engine"] == "weldnn"]
    assert [(r["start"], r["time"], r["memory"]) for r in ours] == [("first", 3, 3), ("warm", 3, 2)]


def test_first_answers_are_summarized_by_their_geometric_mean_and_their_worst(monkeypatch):
    def measure(_options, scale, _folder, starts):
        peer, first, warm = (2, 100, 50), (8 * scale, 0, 0), (scale, 50 * scale, 100 * scale)
        return dict(zip(starts, map(startup.Figures._make, (peer, first, warm)), strict=True))

    monkeypatch.setattr(startup, "find_case", int)
    monkeypatch.setattr(startup, "_measure", measure)
    *_, mean, worst = startup.first_answer(Options(networks=("1", "4")))
    assert [*mean.values()][1:] == pytest.approx([8, 1, 1, 4])
    assert [*worst.values()] == ["worst", 16, 2, 2, 8]


def test_onnx_runtime_starts_warm_from_the_graph_that_it_saved(tmp_path):
    onnx.save(parse("(float[2] x) => (float[2] y)", "y = Neg(x)"), tmp_path / "model.onnx")
    case = startup.Case(tmp_path / "model.onnx", [{"x": np.float32([1, 2])}], np.float64([-1, -2]))
    answer = startup._answers(Options(), tmp_path)["warm", "onnxruntime"]
    startup._first_answer(answer, case, tmp_path, {})
    case.path.unlink()
    (tmp_path / "y.npy").unlink()
    startup._first_answer(answer, case, tmp_path, {})
    assert np.load(tmp_path / "y.npy").tolist() == [-1, -2]
