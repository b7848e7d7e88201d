"""The gradients of a convolution's weight and bias. That of its input is `ConvTranspose`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from weldnn.core.arrays import Array, Shape
from weldnn.core.conv import ConvProblem, describe_conv
from weldnn.core.dtype import FLOAT32, DType
from weldnn.core.errors import ArgumentError
from weldnn.core.sizes.symbolic import Span, is_positive
from weldnn.core.window import Window
from weldnn.graph.ir import Node
from weldnn.graph.lowering import KernelOp, Lowering
from weldnn.graph.ops.banded import Band, Banding, BandOp, Work, has_same_pixels
from weldnn.graph.ops.conv import schedule_for
from weldnn.kernels.candidates import Direction
from weldnn.kernels.common.schedule import BandedGradient, GradientBand, Schedule
from weldnn.kernels.reduce.row_sums import row_sum_steps
from weldnn.reference.gradients import bias_gradient, conv_weight_gradient
from weldnn.runtime import Step, temporary


@dataclass(frozen=True)
class WeightGradient(BandOp):
    """Inputs: dy, the gradient of the convolution's result, and x, its input."""

    window: Window
    groups: int = 1
    algorithm: str = "auto"
    precision: DType = FLOAT32
    density: float = field(default=1.0, compare=False)
    """The share of x that is expected not to be zero."""

    label = "weight gradient"

    def problem(self, dy: Shape, x: Shape) -> ConvProblem:
        if not len(dy) == len(x) == self.window.rank + 2:
            raise ArgumentError(f"dy and x must have {self.window.rank + 2} axes, got {dy} and {x}")
        weight = (dy[1], x[1] // self.groups, *self.window.kernel)
        problem = describe_conv(x, weight, None, None, self.window, self.groups, None)
        if dy != problem.output_shape:
            raise ArgumentError(f"dy must have shape {problem.output_shape}, got {dy}")
        return problem

    def shapes(self, dy: Shape, x: Shape) -> Sequence[Shape]:
        return [self.problem(dy, x).weight_shape]

    def evaluate(self, dy: Array, x: Array) -> Sequence[Array]:
        return [conv_weight_gradient(dy, x, self.window, self.groups)]

    def choose(self, plan: Lowering, node: Node) -> Schedule:
        problem = self.problem(*(value.shape for value in node.operands))
        problem = problem._replace(dtypes=(self.precision, self.precision), density=self.density)
        return schedule_for(plan, problem, Direction.WEIGHT_GRADIENT, self.algorithm)

    def lower(self, plan: Lowering, node: Node) -> None:
        (dy, x), schedule = node.operands, node.schedule
        images = plan.read_image(dy), plan.read(x).move_axis(1, -1)
        steps = schedule.steps(*images, plan.write_anyhow(node.output))
        plan.emit(node, schedule.name, steps, flops=schedule.problem.flops)

    def work(self, plan: Lowering, node: Node, banding: Banding | None = None) -> Work:
        """For a sliced group, on the bands of its data gradient. Each work item sums apart."""
        assert banding
        schedule: BandedGradient = node.schedule
        (dy, x), batch = node.operands, schedule.problem.batch
        sums = temporary((banding.items * batch, *schedule.sums_shape), node.output.dtype)

        def steps(band: Band) -> list[Step]:
            assert band.window
            banded = [
                band.source(value) if has_same_pixels(value, dy) else band.result(value)
                for value in band.uncached
                if value.dtype == dy.dtype
                and (has_same_pixels(value, dy) or has_same_pixels(value, x))
            ]
            images, adds = (band.source(dy), band.result(x)), is_positive(band.turn)
            own = sums.spanned(0, Span(band.item * batch, batch))
            return [schedule.band_step(GradientBand(band.window, *images, adds, banded), own)]

        after = schedule.finish_steps(sums, plan.write_anyhow(node.output))
        return Work(schedule.name, steps, schedule.problem.flops, after=after)


@dataclass(frozen=True)
class BiasGradient(KernelOp):
    """The sum of dy over all axes but its channels."""

    label = "bias gradient"

    def shapes(self, dy: Shape) -> Sequence[Shape]:
        if len(dy) < 2:
            raise ArgumentError(f"dy must be (batch, channels, *spatial), got shape {dy}")
        return [dy[1:2]]

    def evaluate(self, dy: Array) -> Sequence[Array]:
        return [bias_gradient(dy)]

    def lower(self, plan: Lowering, node: Node) -> None:
        dy = plan.read_image(node.operands[0])
        steps = row_sum_steps(dy, plan.write(node.output, [0]), plan.target)
        plan.emit(node, self.label, steps, flops=dy.size)
