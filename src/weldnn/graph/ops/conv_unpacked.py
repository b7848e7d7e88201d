"""A convolution whose schedule was chosen for the way in which its operands lie."""

from dataclasses import dataclass

from weldnn.core.epilogue import Epilogue
from weldnn.core.verbose import log_primitive
from weldnn.graph.ir import Node
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.conv import Conv, ConvInputs
from weldnn.kernels.common.schedule import UnpackedSchedule


@dataclass(frozen=True, kw_only=True)
class UnpackedConv(Conv):
    """For a call, whose strides are known beforehand. It takes x, weight, bias and add."""

    schedule: UnpackedSchedule

    def choose(self, plan: Lowering, node: Node) -> UnpackedSchedule:
        log_primitive(self.schedule.problem.named(self.direction.value), self.schedule.name)
        return self.schedule

    def lower(self, plan: Lowering, node: Node) -> None:
        (x, weight, bias, add, *_), schedule = ConvInputs.of(node), self.schedule
        if schedule.is_planar:
            src, dst = plan.read(x), plan.write(node.output, range(len(x.shape)))
            addend = add and plan.read(add).broadcast_to(dst.shape)
            epilogue = Epilogue(bias and plan.read(bias), addend, self.activation)
        else:
            src, dst = plan.read_image(x), plan.write_image(node.output)
            epilogue = self.epilogue(plan, node)
        steps = schedule.steps(src, plan.read(weight), epilogue, dst)
        plan.emit(node, schedule.name, steps, flops=schedule.problem.flops)
