"""A convolution as a whole program, for tensors in any layout, blocked ones too."""

from collections.abc import Mapping

from weldnn.core.arrays import Array
from weldnn.core.conv import ConvProblem
from weldnn.core.layout import Layout
from weldnn.jit.host import active_target
from weldnn.primitives.cache import cached
from weldnn.primitives.conv import choose_schedule, conv_steps
from weldnn.primitives.layouts import Placement, Staging, Stored
from weldnn.primitives.schedule import ConvOperands
from weldnn.primitives.verbose import log_primitive
from weldnn.runtime import Program, constant, external, temporary
from weldnn.runtime.memory import Slabs


class ConvPrimitive:
    """A problem made ready for the tensors in `placements`: x, weight, y and perhaps add.

    The bias is a contiguous array. Without a placement, the weight comes from `pack`.
    """

    def __init__(
        self, problem: ConvProblem, algorithm: str, placements: Mapping[str, Placement]
    ) -> None:
        target = active_target()
        schedule = choose_schedule(problem, target, algorithm)
        log_primitive(problem, schedule.name)
        self.problem, self.algorithm, self.placements = problem, algorithm, dict(placements)
        self.packing = schedule.packing
        staging = Staging(Layout.CHANNELS_LAST, target)
        shapes = {"x": problem.input_shape, "weight": problem.weight_shape}
        outside, images = {"weight": external(self.packing.shape)}, {}
        for name, placement in placements.items():
            tensor = Stored.external(shapes.get(name, problem.output_shape), placement)
            outside[name] = tensor.region
            if tensor.block:
                images[name] = staging.write(tensor) if name == "y" else staging.read(tensor)
            else:
                images[name] = tensor.channels_first.move_axis(1, -1)
        if problem.has_bias:
            outside["bias"] = external((problem.out_channels,))
        packed, steps = outside["weight"], staging.before
        if "weight" in images:
            packed = temporary(self.packing.shape)
            steps += self.packing.steps(images["weight"].move_axis(-1, 1), None, packed)
        regions = ConvOperands(
            images["x"], packed, outside.get("bias"), images.get("add"), images["y"]
        )
        steps += conv_steps(problem, schedule, regions, target) + staging.after
        self._program, self._names = Program(steps, list(outside.values())), tuple(outside)
        self.nbytes = self._program.nbytes

    def pack(self, weight: Array) -> Array:
        packed = Slabs().empty(self.packing.shape)
        Program(self.packing.steps(constant(weight), None, constant(packed))).run()
        return packed

    def run(self, arrays: Mapping[str, Array]) -> None:
        """The arrays have been checked, and y overlaps no other, unless it is add itself."""
        self._program.run(*(arrays[name] for name in self._names))


def conv_primitive(
    problem: ConvProblem, algorithm: str, placements: Mapping[str, Placement]
) -> ConvPrimitive:
    key = problem, algorithm, tuple(placements.items())
    return cached(key, lambda: ConvPrimitive(problem, algorithm, placements))
