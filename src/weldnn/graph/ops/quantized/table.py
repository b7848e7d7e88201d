"""A function of a quantized tensor, as a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import UINT8, DType
from weldnn.core.window import Window, make_window
from weldnn.graph.ir import Node
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.banded import Band, Banding, BandOp, Work
from weldnn.graph.ops.elementwise import leading_order
from weldnn.kernels.pointwise.table import table_steps
from weldnn.runtime import Step


@dataclass(frozen=True)
class TableLookup(BandOp):
    """`table[low byte of x] + low`. Inputs: the codes x, and a table of 256 bytes."""

    low: int
    result: DType

    label = "table"

    def shapes(self, x: Shape, table: Shape) -> Sequence[Shape]:
        return [x]

    def dtypes(self, *inputs: DType) -> Sequence[DType]:
        return [self.result]

    def evaluate(self, x: Array, table: Array) -> Sequence[Array]:
        return [(table[x.astype(UINT8)].astype(int) + self.low).astype(self.result)]

    def lower(self, plan: Lowering, node: Node) -> None:
        (x, table), y = node.operands, node.output
        order = leading_order(plan, [x], y.shape)
        src, dst = plan.read_as(x, order), plan.write(y, order)
        plan.emit(node, self.label, table_steps(src, dst, plan.read(table), self.low, plan.target))

    def band_window(self, node: Node) -> Window | None:
        shape = node.output.shape
        return make_window(shape[2:], 1) if len(shape) > 2 and shape[1] > 1 else None

    def work(self, plan: Lowering, node: Node, banding: Banding | None = None) -> Work:
        x, table = node.operands

        def steps(band: Band) -> list[Step]:
            src, dst = band.source(x), band.result(node.output)
            return table_steps(src, dst, plan.read(table), self.low, plan.target, band.rounds)

        return Work(self.label, steps, reads=attrgetter("has_adjacent_last_axis"))
