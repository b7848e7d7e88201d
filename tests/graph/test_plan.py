"""A plan is plain data, and its features combine."""

import pickle

import numpy as np
import pytest
import torch
from support import assert_close, signed

from weldnn.core.dtype import FLOAT32, INT64
from weldnn.core.errors import ArgumentError
from weldnn.core.sizes.trace import SizeTrace
from weldnn.core.window import make_window
from weldnn.graph.ir import Graph, Value
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.indexing.addressed import Addressing, Gather
from weldnn.graph.plan.planner import PlanOptions, plan_graph
from weldnn.runtime import Program, empty
from weldnn.runtime.assembly import Assembly
from weldnn.runtime.loading import native_entry
from weldnn.runtime.memory import address_of
from weldnn.runtime.plan import BACKWARD, FORWARD, PREPARE, Role
from weldnn.runtime.words import CALL, DONE, HEADER, WRONG_SIZES

rng = np.random.default_rng(0)
IMAGES = Gather(Addressing((0,), (None, 1, 2, 3)))
WEIGHT = (24, 16, 3, 3)


def planned(images=6, picks=10):
    """Squares of some of a convolution's images. Their number and the batch are open."""
    trace = SizeTrace()
    x = Value((trace.symbol(images, axis=0), 16, 9, 9), FLOAT32, "x")
    weight = Value(WEIGHT, FLOAT32, "weight")
    indices = Value((trace.symbol(picks), 1), INT64, "indices")
    graph = Graph([x, weight, indices])
    picked = graph.add(IMAGES, graph.add(Conv(make_window((9, 9), 3, 1, 1)), x, weight), indices)
    graph.outputs = [graph.add(Elementwise.of("multiply", 2), picked, picked, name="y")]
    trace.finds_constants = False
    assembly = plan_graph(graph, PlanOptions(weights=[1], gradients=[0], trace=trace))
    trace.close()
    return assembly


@pytest.fixture(scope="module")
def restored():
    assembly = planned()
    stored = pickle.dumps((Program.load(assembly).stored_plan(), assembly.constants))
    return Program.load(Assembly(*pickle.loads(stored)))


def run(program, phase, arrays, prepared, **arena):
    outputs = program.new_outputs(phase)
    program.run_at([*map(address_of, (*arrays, *outputs))], phase, prepared, **arena)
    return outputs


@pytest.mark.parametrize(("images", "picks"), [(6, 10), (5, 16), (21, 3)])
def test_a_saved_plan_trains_at_open_sizes_with_changing_weights(restored, images, picks):
    assert type(restored.plan.kernels[0]) is bytes  # a linked block, or the first object
    program, backward = restored.at((images, picks)), restored.plan.phases[BACKWARD]
    x, indices = signed(rng, images, 16, 9, 9), rng.integers(0, images, (picks, 1))
    arena, weight = empty([max(program.arena_bytes, 2**16)], np.uint8), signed(rng, *WEIGHT)
    for _ in range(2):
        weight[:] = signed(rng, *WEIGHT)
        prepared, inputs = program.prepare([address_of(weight)]), (x, weight, indices)
        leaf = torch.tensor(x, dtype=torch.float64, requires_grad=True)
        expected = torch.conv2d(leaf, torch.tensor(weight).double(), padding=1)[indices[:, 0]] ** 2
        (y,) = run(program, FORWARD, inputs, prepared, arena=address_of(arena))
        assert_close(y, expected.detach().numpy())
        saved = [inputs[i] for i in backward.positions(Role.ACTIVATION, Role.WEIGHT)]
        for dy in signed(rng, 2, *y.shape):
            (dx,) = run(program, BACKWARD, [*saved, dy], prepared, saved_arena=address_of(arena))
            (right,) = torch.autograd.grad(expected, leaf, torch.tensor(dy), retain_graph=True)
            assert_close(dx, right.numpy())

    indices[-1] = 77
    with pytest.raises(ArgumentError, match="77"):
        run(program, FORWARD, inputs, prepared)


def test_slots_have_names_and_roles(restored):
    slots = {
        name: [(slot.name, slot.role.value, slot.is_output) for slot in phase.slots]
        for name, phase in restored.plan.phases.items()
    }
    assert slots[PREPARE] == [("weight", "weight", False)]
    assert slots[FORWARD][2:] == [("indices", "activation", False), ("y", "activation", True)]
    assert slots[BACKWARD][-2:] == [("y", "gradient", False), ("x", "gradient", True)]


def test_planning_twice_gives_equal_plans():
    assert planned().plan == planned().plan != planned(images=1).plan


def test_one_native_call_goes_from_sizes_and_slots_to_a_status(restored):
    x, weight, indices = signed(rng, 7, 16, 9, 9), signed(rng, *WEIGHT), rng.integers(0, 7, (12, 1))
    prepared, phase = restored.prepare([address_of(weight)]), restored.plan.phases[FORWARD]
    y, words = np.empty((12, 24, 9, 9), FLOAT32), np.frombuffer(restored.plan.words, INT64)
    memory = {
        "sizes": np.array([7, 12]),
        "sized_words": np.empty(words[HEADER.words] + words[HEADER.rows], INT64),
        "arena": empty([2**22], np.uint8),
        "scratch": empty([2**22], np.uint8),
        "faults": np.empty((len(restored.plan.faults), 2), INT64),
    }
    fields = dict(zip(("words", "code", "constants"), restored._addresses, strict=True))
    fields |= {name: address_of(array) for name, array in memory.items()}
    fields |= {"prepared": prepared.address, "phase": phase.number, "last_step": phase.steps}
    fields["time_slice"] = 2**62
    slots = map(address_of, (x, weight, indices, y))
    call = np.array([*(fields.get(name, 0) for name in CALL._fields), *slots]).tobytes()

    assert native_entry()(call) == DONE
    assert np.array_equal(y, run(restored.at((7, 12)), FORWARD, (x, weight, indices), prepared)[0])
    memory["sizes"][1] = 2**60
    assert native_entry()(call) == WRONG_SIZES
