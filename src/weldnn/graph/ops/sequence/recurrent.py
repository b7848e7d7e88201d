"""The recurrence of RNN, GRU and LSTM."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.cell import Cell
from weldnn.core.dtype import INT32, DType
from weldnn.core.errors import ArgumentError, ArgumentTypeError
from weldnn.graph.ir import Node, Value
from weldnn.graph.lowering import KernelOp, Lowering
from weldnn.kernels.common.windows import padding_run
from weldnn.kernels.sequence.recurrent import Layer, recurrent_packing, recurrent_step
from weldnn.reference.recurrent import advance
from weldnn.runtime import Region

_BAD_LENGTH = "a sequence's length must be from 0 to the number of time steps, got"


@dataclass(frozen=True)
class Recurrence(KernelOp):
    """The loop over time of a recurrent layer. All inputs but `x` and the weights may be absent.

    x:             (time, batch, direction, gate, hidden), the projected inputs
    lengths:       (batch,)
    bias:          (direction, gate, hidden)
    peepholes:     (direction, 3, hidden)
    state, memory: (direction, batch, hidden)
    weights:       (direction, hidden, gates × hidden), in two parts if a GRU resets first

    It gives (time, batch, direction, hidden), the last state, and an LSTM's last memory. All are
    zero past a sequence's end, and for a sequence of no steps.
    """

    cells: tuple[Cell, ...]
    """One for each direction."""
    first_backward: int
    """The directions from this one on run backward in time."""

    @property
    def label(self) -> str:
        return self.cells[0].kind

    def dtypes(self, x: DType, lengths: DType | None, *others: DType | None) -> Sequence[DType]:
        if lengths is not None and lengths != INT32:
            raise ArgumentTypeError(f"the sequences' lengths must be int32, got {lengths}")
        return super().dtypes(x, *others)

    def shapes(self, x: Shape, *_: Shape | None) -> Sequence[Shape]:
        steps, batch, directions, _gates, hidden = x
        states = [(directions, batch, hidden)] * (2 if self.label == "lstm" else 1)
        return [(steps, batch, directions, hidden), *states]

    def evaluate(self, x: Array, lengths: Array | None, *others: Array | None) -> Sequence[Array]:
        steps, batch, directions, gates, hidden = x.shape
        bias, peepholes, *initial = (
            np.zeros((directions, rows, hidden)) if given is None else given.astype(np.float64)
            for given, rows in zip(others, (gates, 3, batch, batch), strict=False)
        )
        weight = np.concatenate([part for part in others[4:] if part is not None], -1)
        weight = weight.reshape(directions, hidden, gates, hidden)
        y, last = np.zeros((steps, batch, directions, hidden)), np.zeros((2, *initial[0].shape))
        for d, b in np.ndindex(directions, batch):
            length = steps if lengths is None else lengths[b]
            if not 0 <= length <= steps:
                raise ArgumentError(f"{_BAD_LENGTH} {length}")
            pair = initial[0][d, b], initial[1][d, b]
            for t in range(length)[:: -1 if d >= self.first_backward else 1]:
                pair = advance(self.cells[d], x[t, b, d], weight[d], bias[d], peepholes[d], *pair)
                y[t, b, d], last[:, d, b] = pair[0], pair
        return [y, *last][: len(self.shapes(x.shape))]

    def lower(self, plan: Lowering, node: Node) -> None:
        _, lengths, bias, peepholes, *initial = node.inputs[:6]
        x, weights = plan.read_rows(node.operands[0]), filter(None, node.inputs[6:])
        _, batch, directions, gates, hidden = x.shape

        def or_zeros(value: Value | None, rows: int) -> Region:
            zeros = padding_run(hidden)[:hidden].broadcast_to((directions, rows, hidden))
            return plan.read_rows(value) if value else zeros

        y, *final = (plan.write(value, range(len(value.shape))) for value in node.outputs)
        layer = Layer(
            x,
            [plan.pack(recurrent_packing(w.shape, plan.target), w) for w in weights],
            or_zeros(bias, gates),
            peepholes and plan.read_rows(peepholes),
            lengths and plan.read(lengths),
            lengths and plan.fault(_BAD_LENGTH),
            [or_zeros(value, batch) for value in initial[: len(final)]],
            final,
            y,
        )
        step = recurrent_step(layer, self.cells, self.first_backward, plan.target)
        plan.emit(node, self.label, [step.flushing_denormals()], flops=2 * x.size * hidden)
