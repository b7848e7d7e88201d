"""One time step of a recurrent layer."""

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.cell import Cell
from weldnn.reference.elementwise import evaluate


def advance(
    cell: Cell, x: Array, weight: Array, bias: Array, peepholes: Array, state: Array, memory: Array
) -> tuple[Array, Array]:
    """The next state and LSTM cell state (`memory`).

    `x`, `bias` and `peepholes` are (gate, hidden), and `weight` is (hidden, gate, hidden).
    """

    def gate(total: Array) -> Array:
        return evaluate(cell.gate, [total])

    recurrent = np.tensordot(state, weight, 1) + bias
    sums = x + recurrent
    if cell.kind == "rnn":
        return gate(sums[0]), memory
    if cell.kind == "gru":
        update, reset = gate(sums[:2])
        past = (
            (reset * state) @ weight[:, 2] + bias[2] if cell.resets_first else reset * recurrent[2]
        )
        return (1 - update) * evaluate(cell.candidate, [x[2] + past]) + update * state, memory
    input_gate = gate(sums[0] + peepholes[0] * memory)
    forget_gate = 1 - input_gate if cell.couples_gates else gate(sums[2] + peepholes[2] * memory)
    memory = forget_gate * memory + input_gate * evaluate(cell.candidate, [sums[3]])
    return gate(sums[1] + peepholes[1] * memory) * evaluate(cell.output, [memory]), memory
