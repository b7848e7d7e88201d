"""Plans are cut for the threads that will run them, not for the host's cores."""

import pickle

import numpy as np
import pytest
from onnx import parser
from support import signed

import weldnn
from weldnn.core.system import system
from weldnn.jit import host
from weldnn.runtime import planning_target, program


@pytest.fixture
def pretend_cores(monkeypatch):
    def pretend(cores):
        monkeypatch.setattr(system, "usable_cpus", lambda: cores)
        host._chosen_target.cache_clear()

    yield pretend
    host._chosen_target.cache_clear()


def network():
    rng, builder = np.random.default_rng(0), weldnn.GraphBuilder()
    x = builder.input("x", (1, 64, 56, 56))
    for shape in (64, 64, 3, 3), (128, 64, 1, 1), (64, 128, 1, 1):
        x = builder.conv(x, signed(rng, *shape), padding="same")
    return builder.compile(x)


def encoded_size(model):
    (part,) = model._parts({"x": np.zeros((1, 64, 56, 56), np.float32)})
    return part.program.nbytes


def test_one_thread_gets_the_same_plan_on_any_host(pretend_cores, set_threads):
    set_threads(1)
    pretend_cores(2)
    small = encoded_size(network())
    pretend_cores(64)
    model = network()
    assert encoded_size(model) == small
    set_threads(8)
    assert planning_target().threads == 8
    assert encoded_size(model) != small


def test_more_threads_than_cores_get_the_plan_of_the_cores(pretend_cores, set_threads):
    pretend_cores(2)
    set_threads(8)
    assert planning_target().threads == 2


RELU = """<ir_version: 8, opset_import: ["": 17]>
relu (float[1048576] x) => (float[1048576] y) { y = Relu(x) }"""


def test_each_model_keeps_to_its_own_threads(pretend_cores, set_threads, monkeypatch):
    pretend_cores(8)
    set_threads(4)
    team_for, seen = program._team_for, []

    def recording(phase):
        seen.append((team := team_for(phase), planning_target().threads))
        return team

    monkeypatch.setattr(program, "_team_for", recording)
    models = [weldnn.load(parser.parse_model(RELU), threads=n) for n in (1, 2, None, 9)]
    x = signed(np.random.default_rng(0), 2**20)
    for model in (*models, *pickle.loads(pickle.dumps(models))):
        np.testing.assert_array_equal(model(x), np.maximum(x, 0))
    assert [(team.threads if team else 1, planned) for team, planned in seen] == [
        (n, n) for n in (1, 2, 4, 4) * 2
    ]
    assert seen[:4] == seen[4:]  # the same workers, never started again
    assert weldnn.get_num_threads() == planning_target().threads == 4


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2"])
def test_threads_must_be_a_count(threads):
    with pytest.raises(weldnn.WeldnnError, match="threads"):
        weldnn.load(parser.parse_model(RELU), threads=threads)
