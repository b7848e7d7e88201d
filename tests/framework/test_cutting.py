"""Cutting knows no framework, so its graphs here are lines of text."""

import random
import subprocess
import sys

import pytest

from weldnn.core.dtype import FLOAT32
from weldnn.core.expression import Apply, Operand
from weldnn.framework.cutting import Cutter, Kind, NodeFacts, is_worth_a_turn
from weldnn.graph.ir import Graph, Value
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.movement import Transpose
from weldnn.graph.ops.softmax import Softmax


def cutter(text, results, learning="", draws=""):
    """Each entry is a node's letter, its kind, and the letters of its sources."""
    facts = {}
    for name, kind, *sources in map(str.split, text.split(",")):
        sequences = ["draws"] if name in draws else []
        facts[name] = NodeFacts(Kind[kind.upper()], sources, name in learning, sequences)
    return Cutter(facts, results)


def spelled(cut):
    """The framework's turns in small letters, and weldnn's pieces in capitals."""
    return " ".join(
        "+".join("".join(piece.nodes).upper() for piece in turn.pieces) or "".join(turn.nodes)
        for turn in cut.turns()
    )


def test_a_node_runs_in_the_earliest_turn_that_its_inputs_allow():
    text = "x passive, a known x, u unknown a, b known u, c known a, v unknown x, d known b c v"
    assert spelled(cutter(text, "d")) == "xv AC u BD"


def test_a_whole_branch_waits_for_the_turn_that_reads_it():
    text = "x passive, t passive, a known x, v view a, b known v, e known t, u unknown e, "
    assert spelled(cutter(text + "c known b u", "c")) == "xt E u ABC"
    assert spelled(cutter(text + "c known u, w unknown b c", "w")) == "xt E u ABC w"
    assert spelled(cutter(text + "c known b u", "c", draws="a")) == "xt ABE u C"


def test_one_of_several_results_stays_with_its_operator():
    cut = cutter("x passive, a known x, i passive a, u unknown i, j passive u, b known j", "b")
    assert spelled(cut) == "x AI uj B"


def test_nodes_of_one_sequence_keep_their_order():
    text = "x passive, a known x, u unknown a, v unknown x"
    assert spelled(cutter(text, "uv")) == "xv A u"
    assert spelled(cutter(text, "uv", draws="uv")) == "x A uv"


def test_what_is_read_outside_through_views_is_an_output():
    text = "x passive, a known x, v view a, b known v, w view b, c known w, y view c, u unknown w"
    cut = cutter(text, "yu")
    assert spelled(cut) == "x ABC u"
    assert cut.turns()[1].pieces[0].outputs == ["b", "c"]
    assert cut.repeatable_views == {"v", "w", "y"}


def test_a_view_that_takes_a_gradient_from_the_caller_is_not_repeated():
    cut = cutter("x passive, a known x, v view a, b known v", "vb", learning="xavb")
    assert not cut.repeatable_views
    assert spelled(cut) == "x A+B"


def test_in_training_each_piece_takes_its_gradients_from_the_same_results():
    text = "x passive, s known x, t known s, a known t, b known t"
    assert spelled(cutter(text, "ab")) == "x STAB"
    cut = cutter(text, "ab", learning="stab")
    assert spelled(cut) == "x ST+A+B"
    trunk, *heads = cut.turns()[1].pieces
    assert (trunk.outputs, trunk.passed_on) == (["t"], {"t"})
    assert [(head.outputs, head.passed_on) for head in heads] == [(["a"], set()), (["b"], set())]


@pytest.mark.parametrize("seed", range(30))
def test_every_piece_finds_its_inputs_made(seed):
    rng, facts = random.Random(seed), {0: NodeFacts(Kind.PASSIVE)}
    for node in range(1, 40):
        kind = rng.choice([Kind.KNOWN, Kind.KNOWN, Kind.KNOWN, Kind.UNKNOWN, Kind.VIEW])
        sources = rng.choices(range(max(node - 6, 0), node), k=1 if kind is Kind.VIEW else 2)
        facts[node] = NodeFacts(kind, sources, needs_gradient=node > 5)
    results, available, seen = rng.sample(range(40), 3), set(), []

    def viewed(node):
        return viewed(facts[node].sources[0]) if facts[node].kind is Kind.VIEW else node

    for turn in Cutter(facts, results).turns():
        assert all((facts[node].kind is Kind.KNOWN) == bool(turn.pieces) for node in turn.nodes)
        for nodes, outputs, *_ in turn.pieces or [(turn.nodes, turn.nodes)]:
            for i, node in enumerate(nodes):
                assert {*map(viewed, facts[node].sources)} <= available.union(nodes[:i])
            available.update(outputs)
            seen += nodes
    assert {*map(viewed, results)} <= available
    assert sorted(seen) == [node for node in facts if facts[node].kind is not Kind.VIEW]


def test_pointwise_work_and_copies_alone_are_not_worth_a_turn():
    graph = Graph([x := Value((2, 3), FLOAT32)])
    y = graph.add(Transpose((1, 0)), graph.add(Elementwise(Apply("negative", (Operand(0),))), x))
    assert not is_worth_a_turn([graph])
    graph.add(Softmax(1), y)
    assert is_worth_a_turn([Graph(), graph])


def test_cutting_imports_no_framework():
    script = "import sys, weldnn.framework.cutting; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
