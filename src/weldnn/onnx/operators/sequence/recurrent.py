"""RNN, GRU and LSTM: a dense layer over all time steps, and then the recurrence."""

from collections.abc import Callable, Iterator
from functools import partial

from weldnn.core.activation import Activation
from weldnn.core.cell import GATES, Cell
from weldnn.core.errors import ModelError
from weldnn.core.expression import (
    Expression,
    Operand,
    applied,
    call,
    multiply,
    multiply_add,
    substitute,
)
from weldnn.graph.ir import Value
from weldnn.graph.ops.sequence.recurrent import Recurrence
from weldnn.onnx.operators.pointwise import SOFTSIGN
from weldnn.onnx.operators.registry import Floats, Scope, Typed, translates

_X = Operand(0)
_DEFAULT_ACTIVATIONS = {
    "rnn": ["Tanh"],
    "gru": ["Sigmoid", "Tanh"],
    "lstm": ["Sigmoid", "Tanh", "Tanh"],
}


def _named(name: str, *parameters: float) -> Expression:
    return call(Activation(name, *parameters), 1)


def _scaled_tanh(alpha: float, beta: float) -> Expression:
    return multiply(applied(Activation("tanh"), multiply(_X, beta)), alpha)


_ACTIVATIONS: dict[str, tuple[Callable[..., Expression], tuple[float, ...]]] = {
    **{name: (partial(_named, name), ()) for name in ("relu", "tanh", "sigmoid")},
    "affine": (partial(multiply_add, _X), (1.0, 0.0)),
    "leakyrelu": (partial(_named, "leaky_relu"), (0.01,)),
    "thresholdedrelu": (lambda low: applied("where", applied("less", _X, low), 0.0, _X), (1.0,)),
    "scaledtanh": (_scaled_tanh, (1.0, 1.0)),
    "hardsigmoid": (partial(_named, "hard_sigmoid"), (0.2, 0.5)),
    "elu": (partial(_named, "elu"), (1.0,)),
    "softsign": (lambda: SOFTSIGN, ()),
    "softplus": (lambda: call("softplus", 1), ()),
}
"""Each formula, and the defaults of the alpha and the beta that it takes."""


@translates("RNN", "GRU", "LSTM", direction=["forward", "reverse", "bidirectional"], layout=[0, 1])
def recurrent(
    g: Scope,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Typed | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    p: Value | None = None,
    *,
    activations: list[str] | None = None,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    kind, directions = g.operation.type.lower(), 2 if direction == "bidirectional" else 1
    if len(x.shape) != 3 or len(r.shape) != 3:
        raise ModelError(f"X and R must have three axes, got shapes {x.shape} and {r.shape}")
    gates, hidden = GATES[kind], r.shape[2] if hidden_size is None else hidden_size
    batch, columns = x.shape[1 - layout], gates * hidden
    state = (batch, directions, hidden) if layout else (directions, batch, hidden)
    for name, value, shape in (
        ("W", w, (directions, columns, x.shape[2])),
        ("R", r, (directions, columns, hidden)),
        ("B", b, (directions, 2 * columns)),
        ("sequence_lens", sequence_lens, (batch,)),
        ("initial_h", initial_h, state),
        ("initial_c", initial_c, state),
        ("P", p, (directions, 3 * hidden)),
    ):
        if value and value.shape != shape:
            raise ModelError(f"{name} must have shape {shape}, got {value.shape}")

    def swapped(value: Value) -> Value:
        """Convert between ONNX's batch-first layout and the time-first one, if need be."""
        return g.swap_axes(value, 0, 1) if layout else value

    formulas = _formulas(activations, activation_alpha, activation_beta, kind, directions)
    resets_first = kind == "gru" and not linear_before_reset
    cells = [_cell(kind, own, clip, bool(input_forget), resets_first) for own in formulas]
    input_bias = b and g.flatten(g.narrow(b, 1, 0, columns), 0)
    projected = g.dense(x, g.reshape(w, (directions * columns, x.shape[2])), input_bias)
    weight = g.swap_axes(r)
    spans = [(0, 2 * hidden), (2 * hidden, columns)] if resets_first else [(0, columns)]
    y, *last = g.outputs_of(
        Recurrence(tuple(cells), first_backward=0 if direction == "reverse" else 1),
        swapped(g.reshape(projected, (*x.shape[:2], directions, gates, hidden))),
        sequence_lens,
        b and g.reshape(g.narrow(b, 1, columns), (directions, gates, hidden)),
        p and g.reshape(p, (directions, 3, hidden)),
        initial_h and swapped(initial_h),
        initial_c and swapped(initial_c),
        *(g.narrow(weight, 2, *span) for span in spans),
    )
    return [swapped(y) if layout else g.swap_axes(y, 1, 2), *map(swapped, last)]


def _formulas(
    names: list[str] | None, alphas: Floats, betas: Floats, kind: str, directions: int
) -> Iterator[list[Expression]]:
    """Each direction's activations. Only one that has an alpha or a beta consumes one."""
    each = len(_DEFAULT_ACTIVATIONS[kind])
    names = names or _DEFAULT_ACTIVATIONS[kind] * directions
    if len(names) not in {each * directions, 2 if kind == "rnn" else None}:  # RNN's default has two
        raise ModelError(f"activations must be {each * directions} names, got {names}")
    given = iter(alphas or ()), iter(betas or ())

    def formula(name: str) -> Expression:
        if name.lower() not in _ACTIVATIONS:
            raise ModelError(f"activations must be among {', '.join(_ACTIVATIONS)}; got {name!r}")
        make, defaults = _ACTIVATIONS[name.lower()]
        return make(*map(next, given, defaults))

    for first in range(0, each * directions, each):
        yield [*map(formula, names[first : first + each])]


def _cell(
    kind: str, formulas: list[Expression], clip: float | None, couples: bool, resets_first: bool
) -> Cell:
    """As in ONNX Runtime, `clip` bounds the gates' sums, and not an LSTM's memory."""
    if clip is not None and not clip > 0:
        raise ModelError(f"clip must be positive, got {clip}")
    bounded = _X if clip is None else _named("clip", -clip, clip)
    gate, candidate, output = [*formulas, _X, _X][:3]
    gate, candidate = (substitute(formula, [bounded]) for formula in (gate, candidate))
    return Cell(kind, gate, candidate, output, couples, resets_first)
