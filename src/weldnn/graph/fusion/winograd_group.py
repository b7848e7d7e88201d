"""A convolution whose transforms, or whose staging for AMX, also do the work of its neighbours."""

from dataclasses import dataclass

from weldnn.graph.fusion.group import Group
from weldnn.graph.ir import Node, Value
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.conv import Conv
from weldnn.kernels.common.schedule import ConvOperands, InputPart


@dataclass(frozen=True, eq=False)
class WinogradGroup(Group):
    """A convolution that upsamples and concatenates as it reads, and max-pools as it writes."""

    conv: Node
    sources: tuple[tuple[Value, int], ...]
    """The images that are concatenated, each with the base-2 logarithm of its upsampling."""
    pooled: Value | None

    def lower(self, plan: Lowering, node: Node) -> None:
        op, schedule = self.conv.op, self.conv.schedule
        assert isinstance(op, Conv)
        parts = [InputPart(plan.read_image(value), zoom) for value, zoom in self.sources]
        packed = [op.pack(plan, self.conv, packing) for packing in schedule.packings]
        epilogue, dst = op.epilogue(plan, self.conv), plan.write_image(self.conv.output)
        operands = ConvOperands(parts[0].image, packed, epilogue, dst)
        pooled = [plan.write_image(self.pooled)] if self.pooled else []
        steps = op.with_float_state(schedule.steps_from(parts, operands, *pooled))
        plan.emit(node, schedule.name, steps, flops=schedule.problem.flops)
