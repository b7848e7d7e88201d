"""What is in a branch or a loop's body fails only when a run comes to it."""

import pickle

import numpy as np
import pytest

import weldnn
from tests.onnx_models import parse

pytestmark = pytest.mark.filterwarnings("ignore:weldnn runs some nodes")
WEIGHTS = {"table": [1.0, 2.0], "far": [5], "vast": [2**16, 2**15], "zero": 0.0}
X = np.float32([3, 4])
FAULTS = [
    "bad = Gather(table, far)",
    "bad = Gather(x, far)",
    "bad = Reshape(table, far)",
    "bad = Reshape(x, far)",
    "bad = ConstantOfShape(vast)",
    "bad = Range(zero, zero, zero)",
    "bad = Det(table)",
    "none = SequenceEmpty() i = Squeeze(far) bad = SequenceAt(none, i)",
]


def choice(fault, condition="c"):
    return f"""y = If({condition}) <
        then_branch = failing () => (float[] worse) {{ {fault} worse = Neg(bad) }},
        else_branch = working () => (float[] good) {{ good = Add(x, table) }}>"""


def check(model, failing, working):
    for copy in (model, pickle.loads(pickle.dumps(model))):
        for _ in range(2):
            assert copy(X, **working).tolist() == [4, 6]
            with pytest.raises(weldnn.WeldnnError, match="node 'bad"):
                copy(X, **failing)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_branch_fails_only_when_it_is_taken(fault):
    proto = parse("(float[2] x, bool c) => (float[] y)", choice(fault), **WEIGHTS)
    check(weldnn.load(proto), {"c": np.array(True)}, {"c": np.array(False)})


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("condition", ["c = Less(far, far)", "n = Size(x) c = Equal(n, far)"])
def test_a_branch_that_planning_rules_out_never_fails(fault, condition):
    proto = parse("(float[2] x) => (float[] y)", f"{condition} {choice(fault)}", **WEIGHTS)
    assert weldnn.load(proto)(X).tolist() == [4, 6]


def test_a_default_that_chooses_the_failing_branch_can_be_overridden():
    proto = parse("(float[2] x, bool c) => (float[] y)", choice(FAULTS[0]), c=True, **WEIGHTS)
    check(weldnn.load(proto), {}, {"c": np.array(False)})


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("inner", ["{fault} y = Neg(bad)", "{choice}"])
def test_a_body_fails_only_on_a_trip(fault, inner):
    inner = inner.format(fault=fault, choice=choice(fault, "go"))
    body = f"""start = Add(x, table)
        last = Loop(n, "", start) <body = trip (int64 at, bool go, float[] old)
            => (bool on, float[] y) {{ on = Identity(go) {inner} }}>"""
    proto = parse("(float[2] x, int64 n) => (float[] last)", body, **WEIGHTS)
    check(weldnn.load(proto), {"n": np.array(1)}, {"n": np.array(0)})
