"""The state of reverse-mode differentiation."""

from collections import defaultdict
from collections.abc import Container, Sequence

from weldnn.core.arrays import Shape
from weldnn.core.expression import Expression, Operand, interpret, substitute
from weldnn.core.sizes.symbolic import always_equal, known
from weldnn.graph.compose import Composer
from weldnn.graph.ir import Graph, Value
from weldnn.graph.ops.movement import Pad, Transpose


class Tape(Composer):
    """A `Composer` that also sums the gradient of each value that needs one: the `active`."""

    def __init__(self, graph: Graph, active: Container[Value]) -> None:
        super().__init__(graph)
        self._active = active
        self._sums: dict[Value, Value] = {}
        self._parts: dict[Value, list[tuple[Pad, Value]]] = defaultdict(list)

    def pruned_formula(self, expression: Expression, *operands: Value) -> Value:
        """An elementwise node that reads only the operands that its expression names."""
        named: list[list[int]] = [[i] for i in range(len(operands))]
        used = [*dict.fromkeys(interpret(expression, named, lambda _: [], _joined))]
        if isinstance(expression, Operand):
            return operands[expression.position]
        terms = [Operand(used.index(i)) if i in used else 0.0 for i in range(len(operands))]
        return self.formula(substitute(expression, terms), *(operands[i] for i in used))

    def accumulate(self, value: Value, gradient: Value) -> None:
        """Add `gradient`, first summed over the axes along which `value` was broadcast."""
        if value not in self._active:
            return
        if gradient.shape != value.shape:
            shape = (1,) * (len(gradient.shape) - len(value.shape)) + value.shape
            axes = tuple(i for i, size in enumerate(gradient.shape) if size != shape[i])
            gradient = self.reduce("sum", axes, gradient) if axes else gradient
            gradient = self.reshape(gradient, value.shape)
        earlier = self._sums.get(value)
        self._sums[value] = self.apply("add", earlier, gradient) if earlier else gradient

    def accumulate_part(self, value: Value, pad: Pad, gradient: Value) -> None:
        """Add the gradient of a slice, which `pad` would bring to the value's shape."""
        self._parts[value].append((pad, gradient))

    def take(self, value: Value) -> Value | None:
        """Remove and return the gradient summed so far. A rule may fuse it in as an addend."""
        parts = sorted(self._parts.pop(value, []), key=lambda part: part[0].before)
        if (axis := _tiled_axis([pad for pad, _ in parts], value.shape)) is not None:
            self.accumulate(value, self.concat(axis, *(gradient for _, gradient in parts)))
        else:
            for pad, gradient in parts:
                self.accumulate(value, self.add(pad, gradient))
        return self._sums.pop(value, None)

    def take_through_transposes(self, value: Value) -> Value | None:
        """`take`, with the sums so far of the tensors that `value` is a transpose of."""
        view = self.graph.producer(value)
        is_transpose = view and isinstance(view.op, Transpose)
        if view and is_transpose and (earlier := self.take_through_transposes(view.operands[0])):
            self.accumulate(value, self.add(view.op, earlier))
        return self.take(value)


def _tiled_axis(pads: Sequence[Pad], shape: Shape) -> int | None:
    """The axis along which the slices lie end to end, if they make up the whole."""
    sides = [side for pad in pads for side in (pad.before, pad.after)]
    axes = {axis for side in sides for axis, cells in enumerate(side) if known(cells) != 0}
    if len(axes) != 1:
        return None
    (axis,) = axes
    starts = [pad.before[axis] for pad in pads]
    stops = [shape[axis] - pad.after[axis] for pad in pads]
    return axis if all(map(always_equal, [*starts, shape[axis]], [0, *stops])) else None


def _joined(_: object, *parts: list[int]) -> list[int]:
    return [position for part in parts for position in part]
