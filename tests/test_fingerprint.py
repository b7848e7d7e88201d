"""The fingerprint sees what changes a run, passes over what does not, and finds missed kernels."""

import numpy as np
import pytest

import weldnn
from benchmarks.fingerprint.cases.case import Case
from benchmarks.fingerprint.compare import differences
from benchmarks.fingerprint.reach import unreached
from benchmarks.fingerprint.record import record
from weldnn.runtime import Program, constant, external, kernel


@kernel
def scale(k, x, factor, *, shift=1.0, has_dead_code=False):
    if has_dead_code:
        x[1].scalar()
    x[0].store(x[0].scalar() * factor + shift)


X, Y = external([2]), external([2])
FIRST, SECOND = scale(X, 2.0), scale(X, 5.0)


def recorded(*calls):
    """Each call is a list of steps, which gets a program of its own."""

    def run():
        for steps in calls:
            Program(steps, [X, Y]).run()

    return record([Case("case", run, ["avx2"])])


@pytest.mark.parametrize(
    ("steps", "finding"),
    [
        ([scale(X, 2.0, shift=3.0), SECOND], "the code of scale (1)"),
        ([scale(X, 3.0), SECOND], "the arguments of scale (1)"),
        ([FIRST, scale(X, 5.0).over(2)], "the arguments of scale (1)"),
        ([FIRST, scale(X, 5.0).flushing_denormals()], "the arguments of scale (1)"),
        ([FIRST, FIRST, SECOND], "more of scale (1)"),
        ([SECOND], "fewer of scale (1)"),
        ([SECOND, FIRST], "the same steps, in another order or on other buffers"),
        ([FIRST, scale(Y, 5.0)], "the same steps, in another order or on other buffers"),
    ],
)
def test_it_names_what_changed(steps, finding):
    assert [*differences(recorded([FIRST, SECOND]), recorded(steps))] == [f"case, avx2: {finding}"]


def test_it_sees_a_changed_constant():
    old, new = (recorded([scale(constant(np.float32([n, 0])), 2.0)]) for n in (1, 2))
    assert [*differences(old, new)] == ["case, avx2: constants (1 gone, 1 new)"]


def test_it_sees_the_guards_of_a_general_plan():
    def with_sizes(*lengths):
        g = weldnn.GraphBuilder()
        model = g.compile(g.input("x", (5,), varying=[0]) + g.input("y", (5,), varying=[0]))
        run = lambda: [model(*np.zeros((2, n), np.float32)) for n in lengths]  # noqa: E731
        return record([Case("case", run, ["avx2"])])["plans"]["case, avx2"]

    single, general, more = with_sizes(1), with_sizes(5), with_sizes(5, 100)
    assert general["guards"]
    assert not single["guards"]
    assert general == more


def test_it_passes_over_what_leaves_the_machine_code_alone():
    old, new = recorded([FIRST]), recorded([scale(X, 2.0, has_dead_code=True)])
    assert old["listings"] != new["listings"]
    assert not [*differences(old, new)]


def test_phases_of_one_program_equal_programs_of_their_own():
    def run_phases():
        program = Program([SECOND, FIRST], [X, Y])
        for phase in (range(1, 2), range(1)):
            program.run_at([0, 0], steps=phase)

    phases = record([Case("case", run_phases, ["avx2"])])
    assert not [*differences(recorded([FIRST], [SECOND]), phases)]


def test_a_kernel_that_no_case_reaches_is_named(tmp_path):
    file = tmp_path.joinpath(*__name__.split(".")).with_suffix(".py")
    file.parent.mkdir(exist_ok=True)
    file.write_text("@kernel\ndef scale(k): ...\n@kernel\ndef missed(k): ...\ndef helper(): ...")
    assert unreached(recorded([FIRST]), tmp_path) == [f"{__name__}.missed"]
