"""The loop over time of RNN, GRU and LSTM. Their inputs come already projected onto the gates."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from weldnn.core.arrays import Shape
from weldnn.core.cell import Cell
from weldnn.core.dtype import FLOAT32, INT64
from weldnn.core.expression import Expression
from weldnn.core.integers import ceil_div, round_up
from weldnn.core.sizes.symbolic import known, typical
from weldnn.core.target import Target
from weldnn.jit import F32, I64, Index, Kernel, Value, View, fma, maximum, minimum, select
from weldnn.kernels.common.formula import compute
from weldnn.kernels.common.prefetch import Prefetcher
from weldnn.kernels.gemm.dot import FMA
from weldnn.kernels.gemm.matmul import ColumnPacking
from weldnn.kernels.gemm.microkernel import Microtile, multiply_vectors, new_accumulators
from weldnn.kernels.sequence.product import full_microtile, multiply_panel
from weldnn.runtime import Region, Step, kernel, scratch

_Tensor = TypeVar("_Tensor", Region, View)
_STREAMS = 4
_LEAST_VECTORS = 8  # a single sequence needs this many sums in flight to keep up with L2
_MOST_ROWS = 24


class Layer(NamedTuple, Generic[_Tensor]):
    """A layer's operands, with adjacent last axes. States are [direction, batch, hidden]."""

    x: _Tensor
    """[time, batch, direction, gate, hidden]"""
    weights: Sequence[_Tensor]
    """[direction, panel, hidden, width]: for `Cell.early_gates`, then for any other gate."""
    bias: _Tensor
    """[direction, gate, hidden]"""
    peepholes: _Tensor | None
    lengths: _Tensor | None
    fault: _Tensor | None
    initial: Sequence[_Tensor]
    """The hidden state, and an LSTM's cell state (its memory)."""
    final: Sequence[_Tensor]
    y: _Tensor
    """[time, batch, direction, hidden]"""


class _Scratch(NamedTuple, Generic[_Tensor]):
    """A work item's scratch. Each field has a row for each sequence of the group."""

    state: _Tensor
    memory: _Tensor
    """In a GRU, the state after the reset gate."""
    sums: _Tensor
    lengths: _Tensor


@kernel
def recur(
    k: Kernel,
    layer: Layer[View],
    tmp: _Scratch[View],
    first_backward: Value,
    group: Value,
    *,
    cells: tuple[Cell, ...],
    tile: Microtile,
    rest: int,
) -> None:
    """An item takes one direction of a `group` of sequences from start to end.

    `cells` has one entry for all directions, or one for each. `rest` is `hidden % lanes`.
    """
    steps, batch, directions, hidden = layer.y.shape
    for direction, number in k.work(directions, (batch + group - 1) // group):
        first, is_backward = number * group, direction >= first_backward
        rows = minimum(batch - first, group)
        longest = _check_lengths(k, layer, tmp.lengths[:rows], first)
        for row in k.loop(tmp.state.shape[0]):
            sequence = first + minimum(row, rows - 1)
            for c, count in k.vectors(hidden, rest=rest):
                for src, dst in zip((layer.initial[0], layer.initial[-1]), tmp[:2], strict=True):
                    dst[row, c].store(src[direction, sequence, c].load(count))

        for step in k.loop(longest):
            for phase, weights in enumerate(layer.weights):
                left = (tmp.memory if phase else tmp.state)[:rows, :hidden]
                start, stop = (2, 3) if phase else (0, cells[0].early_gates)
                sums = tmp.sums[:, start * hidden : stop * hidden]
                _multiply(k, left, weights[direction], sums, tile, step)
                for row in k.loop(rows):
                    length = tmp.lengths[row].scalar()
                    time = select(is_backward, length - 1 - step, step)
                    at = _Position(direction, first + row, row, time, select(is_backward, -1, 1))
                    with k.when(step < length):
                        for is_last in k.branch(direction > 0 if cells[1:] else False):
                            for c, count in k.vectors(hidden, rest=rest):
                                _update(k, layer, tmp, cells[is_last], phase, at, c, count)

        for row in k.loop(rows):
            length = tmp.lengths[row].scalar()
            for c, count in k.vectors(hidden, rest=rest):
                for src, dst in zip(tmp, layer.final, strict=False):
                    last = select(length > 0, src[row, c].load(), 0.0)
                    dst[direction, first + row, c].store(last, count)
                for time in k.loop(length, steps):
                    layer.y[time, first + row, direction, c].store(k.zeros(F32), count)


def _check_lengths(k: Kernel, layer: Layer[View], checked: View, first: Value) -> Value:
    """Copy the lengths and return the longest. One out of range is reported, and counts as zero."""
    steps, longest = layer.y.shape[0], k.var(0)
    for row in k.loop(checked.shape[0]):
        length = k.var(steps)
        if layer.lengths and layer.fault:
            length.value = layer.lengths[first + row].scalar().to(I64)
            with k.when(~length.value.within(steps + 1)):
                layer.fault[0].store(1)
                layer.fault[1].store(length.value)
                length.value = 0
        checked[row].store(length.value)
        longest.value = maximum(longest.value, length.value)
    return longest.value


def _multiply(
    k: Kernel, left: View, panels: View, sums: View, tile: Microtile, step: Value
) -> None:
    """Odd steps take the columns backward, to start with the weights that are still cached."""
    width, span = full_microtile(k.target).width(k.lanes), tile.width(k.lanes)
    panels, count = panels.with_rows_of(width), (sums.shape[1] + span - 1) // span
    ahead = Prefetcher(k, panels, 0, per_iteration=0)
    for span_number in k.loop(count):
        start = select((step & 1).equals(0), span_number, count - 1 - span_number) * span
        if span > width:
            _multiply_one_row(k, left[0], panels[start // width :], sums[0, start:], span)
            continue
        for row, column, vector in multiply_panel(k, left, panels[start // width], tile, ahead):
            sums[row, start + column].store(vector)


def _multiply_one_row(k: Kernel, left: View, panels: View, sums: View, span: int) -> None:
    """It reads panels side by side, since L2 delivers one stream at half its bandwidth."""
    acc, width = new_accumulators(k, 1, span), full_microtile(k.target).width(k.lanes)
    starts, last = range(0, width, k.lanes), panels.shape[0] - 1
    streams = [panels[minimum(number, last)] for number in range(span // width)]
    for c in k.loop(left.shape[0], never_empty=True):
        row = [panel[c, start].load() for panel in streams for start in starts]
        multiply_vectors(k, [left[c]], row, acc, FMA)
    for p, v in acc:
        sums[v * k.lanes].store(acc[p, v])


class _Position(NamedTuple):
    direction: Value
    sequence: Value
    row: Value
    time: Value
    time_step: Value


def _update(
    k: Kernel,
    layer: Layer[View],
    tmp: _Scratch[View],
    cell: Cell,
    phase: int,
    at: _Position,
    c: Index,
    count: Index,
) -> None:
    """Advance one vector of one sequence's state by a time step."""
    direction, sequence, row, time, time_step = at
    state, memory = tmp.state[row, c], tmp.memory[row, c]

    def projected(gate: int) -> Value:
        layer.x[time + time_step, sequence, direction, gate, c].prefetch(level=2)
        return layer.x[time, sequence, direction, gate, c].load(count)

    def recurrent(gate: int) -> Value:
        product = tmp.sums[row, gate * layer.y.shape[-1] + c].load(count)
        return product + layer.bias[direction, gate, c].load(count)

    def activated(formula: Expression) -> Callable[[Value], Value]:
        return lambda x: compute(k, formula, [x], F32)

    def gate(number: int, cell_state: Value | None = None) -> Value:
        total = projected(number) + recurrent(number)
        if layer.peepholes and cell_state is not None:
            total = fma(layer.peepholes[direction, number, c].load(count), cell_state, total)
        return activated(cell.gate)(total)

    candidate, output = activated(cell.candidate), activated(cell.output)
    if cell.resets_first and not phase:
        memory.store(gate(1) * state.load())
        return
    if cell.kind == "lstm":
        old = memory.load()
        input_gate = gate(0, old)
        forget_gate = 1.0 - input_gate if cell.couples_gates else gate(2, old)
        new = fma(forget_gate, old, input_gate * candidate(projected(3) + recurrent(3)))
        memory.store(new)
        result = gate(1, new) * output(new)
    elif cell.kind == "gru":
        update, past = gate(0), recurrent(2) if phase else gate(1) * recurrent(2)
        result = fma(update, state.load(), (1.0 - update) * candidate(projected(2) + past))
    else:
        result = gate(0)
    state.store(result)
    layer.y[time, sequence, direction, c].store(result, count)


def recurrent_packing(weight: Shape, target: Target) -> ColumnPacking:
    """The packing of [direction, hidden, column]."""
    directions, hidden, columns = weight
    width = full_microtile(target).width(target.lanes)
    return ColumnPacking((directions, ceil_div(columns, width), hidden, width))


def recurrent_step(
    layer: Layer[Region], cells: Sequence[Cell], first_backward: int, target: Target
) -> Step:
    """Directions from `first_backward` on go from each sequence's end to its start."""
    steps, batch, directions, gates, hidden = layer.x.shape
    groups = round_up(ceil_div(batch, _MOST_ROWS), ceil_div(target.threads, directions))
    group, full = ceil_div(batch, groups), full_microtile(target)
    if known(group) == 1:
        is_wide = gates * hidden >= 2 * _STREAMS * full.width(target.lanes)
        tile = Microtile(1, _STREAMS * full.vectors if is_wide else _LEAST_VECTORS)
    else:
        tile = (
            full._replace(pixels=full.pixels // 2) if typical(group) <= full.pixels // 2 else full
        )
    rows, pitch = round_up(group, tile.pixels), round_up(hidden, target.lanes)
    tmp = _Scratch(
        scratch((rows, pitch), FLOAT32),
        scratch((rows, pitch), FLOAT32),
        scratch((rows, gates * pitch + tile.width(target.lanes)), FLOAT32),
        scratch((rows,), INT64),
    )
    distinct, rest = tuple(dict.fromkeys(cells)), hidden % target.lanes
    step = recur(layer, tmp, first_backward, group, cells=distinct, tile=tile, rest=rest)
    cycles = steps * rows * gates * hidden * pitch // target.lanes
    return step.over(directions * ceil_div(batch, group), cycles=cycles)
