"""A trace of sizes gives what ints give, or fails a guard."""

import math

from hypothesis import given
from hypothesis import strategies as st

from weldnn.core.integers import ceil_div, even_share
from weldnn.core.sizes.size import Opcode, settled
from weldnn.core.sizes.symbolic import Span, at_least, at_most, is_open, typical
from weldnn.core.sizes.trace import SizeTrace
from weldnn.runtime import Program, external
from weldnn.runtime.assembly import Draft, Port, assemble
from weldnn.runtime.plan import FORWARD

STEPS = [
    lambda a, b: a + b,
    lambda a, b: 7 - a * b,
    lambda a, b: a // b if b else 0,
    lambda a, b: a % b if b else 0,
    lambda a, b: divmod(100, abs(a) + 1)[1],
    lambda a, b: even_share(abs(a) + 1, b),
    lambda a, b: a if a < b else b + 1,
    lambda a, b: a * 2 if a == b else -a,
    lambda a, b: a + (b in (0, 1)),
    lambda a, b: math.floor(a * 0.75) + b,
    lambda a, b: len(range(a % 3)),
    lambda a, b: (a + 3) * 8 // 4 + (a * b * 6 + 5) // 3,
    lambda a, b: (a + b + 2) - (b - 1),
    lambda a, b: a * b * a // (a * 2) if a else 0,
    lambda a, b: ceil_div(a, b) if b > 0 else int(a != 3),
    at_least,
    at_most,
]
IN_A_CLASS = st.lists(st.integers(2, 12) | st.integers(2, 4095), min_size=2, max_size=2)
BOUND = st.none() | st.integers(-70, 70) | st.sampled_from([2**63 - 1, -(2**63)])


def replayed(compute, traced, other):
    """What the trace of one pair of sizes gives for another, or None."""
    trace = SizeTrace()
    results = [*map(settled, compute(*map(trace.symbol, traced)))]
    port = Port(external([]).restrided(results, [0] * len(results)))
    program = Program.load(assemble({FORWARD: Draft([], [port])}, trace=trace))
    trace.close()
    (slot,) = program.plan.phases[FORWARD].slots
    assert [*program.at((*traced,)).sized(slot.shape)] == [*compute(*traced)]
    return (resized := program.at((*other,))) and [*resized.sized(slot.shape)]


@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0), st.integers(0)), max_size=6),
    IN_A_CLASS,
    IN_A_CLASS,
)
def test_any_program_gives_what_ints_give(program, traced, other):
    def compute(*numbers):
        numbers = [*numbers, 5]
        for step, i, j in program:
            numbers.append(step(numbers[i % len(numbers)], numbers[j % len(numbers)]))
        return numbers

    assert replayed(compute, traced, other) in (None, compute(*other))


@given(BOUND, BOUND, st.sampled_from([1, 2, 5, -1, -3]), IN_A_CLASS, IN_A_CLASS)
def test_spans_are_ranges(start, stop, step, traced, other):
    def compute(size, _):
        first, length, _ = Span.of(size, slice(start, stop, step))
        return [length, first * at_most(length, 1)]

    cells = range(other[0])[start:stop:step]
    assert replayed(compute, traced, other) in (None, [len(cells), cells.start * bool(cells)])


def test_plain_arithmetic_serves_the_whole_class():
    def compute(a, b):
        return [ceil_div(a * b, 6), at_most(a, 500), a * b * 384 // (a * b)]

    assert replayed(compute, [40, 60], [64, 33]) == [352, 64, 384]


def test_what_needs_an_int_pins_the_size():
    assert replayed(lambda a, b: [len(range(a)), b], [40, 60], [41, 60]) is None
    assert replayed(lambda a, b: [len(range(a)), b], [40, 60], [40, 61]) == [40, 61]


def test_choices_of_speed_see_one_size_of_the_class():
    for value in 2, 4000:
        size = SizeTrace().symbol(value)
        assert (typical(size), typical(size / 2)) == (320, 160.0)
        assert is_open(size)


def test_sums_and_products_simplify_without_guards():
    trace = SizeTrace()
    trace.finds_constants = False
    height, width = trace.symbol(50), trace.symbol(60)
    assert (height + 2 - 3) // 1 + 1 is height
    assert 8 * width * height // (height * 8) is width
    assert ceil_div(height, width) > 0 < height * width != 1
    assert all(code < Opcode.IS_LESS for code, *_ in trace.rows)


def test_a_product_that_would_overflow_fails_a_guard():
    assert replayed(lambda a, b: [a * a * a * b * b * b], [5, 6], [4000, 4000]) is None
