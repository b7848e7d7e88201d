"""What one direction of a recurrent layer computes at each time step."""

from typing import NamedTuple

from weldnn.core.expression import Expression

GATES = {"rnn": 1, "gru": 3, "lstm": 4}
"""ONNX's order is update, reset, candidate (GRU), and input, output, forget, candidate (LSTM)."""


class Cell(NamedTuple):
    """A recurrent cell's kind and options. Each activation is a formula of one operand."""

    kind: str
    gate: Expression
    """The activation of the gates, and a plain RNN's only one."""
    candidate: Expression
    output: Expression
    """The activation that an LSTM applies to its cell state."""
    couples_gates: bool = False
    """Whether an LSTM's forget gate is one minus its input gate."""
    resets_first: bool = False
    """Whether a GRU's reset gate scales the state before the candidate's product, not after."""

    @property
    def gates(self) -> int:
        return GATES[self.kind]

    @property
    def early_gates(self) -> int:
        """How many gates multiply the unchanged state, and so can share one product."""
        return self.gates - self.resets_first
