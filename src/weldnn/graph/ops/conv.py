"""Convolution and its transpose. A dense layer is a convolution without spatial axes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np

from weldnn.core.activation import Activation
from weldnn.core.arrays import Array, Shape
from weldnn.core.conv import ConvProblem, describe_conv
from weldnn.core.dtype import BFLOAT16, FLOAT16, FLOAT32, DType
from weldnn.core.epilogue import Epilogue
from weldnn.core.expression import Operand
from weldnn.core.filters import Restriction, looks_trained
from weldnn.core.functions import prelu
from weldnn.core.stored.derivations import derived
from weldnn.core.transposed import describe_transposed
from weldnn.core.verbose import is_verbose, log_primitive
from weldnn.core.window import Window
from weldnn.graph.ir import Node, Value, constant_value
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.banded import Band, Banding, BandOp, Work, rows_of
from weldnn.kernels.candidates import Direction, choose_schedule
from weldnn.kernels.common.schedule import ConvOperands, ImageSchedule, Packing, Schedule
from weldnn.kernels.conv.direct import Direct
from weldnn.kernels.pointwise.elementwise import elementwise_steps
from weldnn.reference.conv import conv
from weldnn.reference.gradients import conv_transpose
from weldnn.runtime import Region, Step, scratch

_describe = lru_cache(maxsize=1024, typed=True)(describe_conv)  # layers repeat
_LEAST_NARROWED = 2**15  # elements
_PIXELS_WORTH_LEVELLING = 1024  # scaling the weights for pairs costs what pairs save on 400


class ConvInputs(NamedTuple):
    x: Value
    weight: Value
    bias: Value | None = None
    add: Value | None = None
    gain: Value | None = None
    """One factor for each output channel, which packing multiplies into the weight."""
    offset: Value | None = None
    """For integers: what to add to each output channel's sums to cancel the input's zero point."""
    slope: Value | None = None
    """A PReLU's slope for each output channel. Only a forward convolution takes one."""

    @staticmethod
    def of(node: Node) -> "ConvInputs":
        inputs: Any = node.inputs
        return ConvInputs(*inputs)


@dataclass(frozen=True)
class Convolution(BandOp):
    """The base of `Conv` and `ConvTranspose`. Its inputs are `ConvInputs`."""

    window: Window
    groups: int = 1
    activation: Activation | None = None
    algorithm: str = "auto"
    restriction: Restriction | None = None
    """The algorithm that replaces "auto" for filters that large Winograd tiles serve badly."""
    fill: float = 0
    """The padding value. For floats, only a depthwise `Conv` takes another than 0."""
    precision: DType = FLOAT32
    """The narrowest type to which inputs and weights may be rounded before they are multiplied."""
    may_flush: bool = False
    """Whether it may flush denormals to zero, since that changes no result of the graph."""
    density: float = 1.0
    """The share of its input that is expected not to be zero."""
    learns: bool = False
    """Whether its weight is being trained, and so is packed anew in each run."""
    note: str = ""
    """Why a pass did not replace it by something quicker, such as a convolution of integers."""

    direction: ClassVar[Direction]

    @property
    def label(self) -> str:
        kind = "conv" if self.window.rank else "dense"
        return f"transposed {kind}" if self.flows_backward else kind

    def problem(
        self, x: Shape, weight: Shape, bias: Shape | None = None, add: Shape | None = None
    ) -> ConvProblem:
        describe = describe_transposed if self.flows_backward else _describe
        return describe(x, weight, bias, add, self.window, self.groups, self.activation)

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        problem = self.problem(*inputs[:4])
        return [problem.input_shape if self.flows_backward else problem.output_shape]

    def in_bfloat16(self) -> "Convolution":
        return replace(self, precision=BFLOAT16)

    def typed_problem(self, inputs: ConvInputs) -> ConvProblem:
        x, weight, bias, add, *_ = inputs
        problem = self.problem(x.shape, weight.shape, bias and bias.shape, add and add.shape)
        dtypes = self.precision, self.precision
        return problem._replace(dtypes=dtypes, fill=self.fill, density=self.density)

    def weight_gain(self, node: Node) -> Value | None:
        return ConvInputs.of(node).gain

    def pack(self, plan: Lowering, node: Node, packing: Packing) -> Region:
        weight, dtype = ConvInputs.of(node).weight, node.schedule.packed_dtype
        if dtype == FLOAT16:
            weight = constant_value(_in_float16(plan, weight)[0])
        return plan.pack(packing, weight, self.weight_gain(node), dtype)

    def choose(self, plan: Lowering, node: Node) -> Schedule:
        problem = self.typed_problem(ConvInputs.of(node))
        schedule = schedule_for(plan, problem, self.direction, self.algorithm, self.restriction)
        assert isinstance(schedule, ImageSchedule)
        weight, paired = ConvInputs.of(node).weight, schedule.in_pairs()
        paired = paired if paired and self._may_pair(plan, weight, problem) else None
        if not isinstance(schedule, Direct):
            return paired or schedule
        narrow = None if self.weight_gain(node) else schedule.with_float16_weights()
        return narrow if narrow and _in_float16(plan, weight) else paired or schedule

    def _may_pair(self, plan: Lowering, weight: Value, problem: ConvProblem) -> bool:
        """Pairs count as Winograd's method. They take weights that learn, or that look trained."""
        is_free = self.algorithm == "auto" and not self.restriction
        if not is_free or "winograd" in plan.disabled:
            return False
        if weight.data is None:
            return self.learns and problem.of_class().pixels >= _PIXELS_WORTH_LEVELLING
        return looks_trained(weight.data)

    def notes(self, node: Node) -> list[str]:
        return [*filter(None, [self.note]), *_notes(node.schedule, self.restriction)]

    def band_window(self, node: Node) -> Window | None:
        return self.window if self.window.rank and node.schedule.runs_on_bands else None

    def work(self, plan: Lowering, node: Node, banding: Banding | None = None) -> Work:
        schedule: ImageSchedule = node.schedule
        x, pack = ConvInputs.of(node).x, cache(partial(self.pack, plan, node))
        epilogue = self.epilogue(plan, node)
        weights = ConvInputs.of(node).weight, self.weight_gain(node)
        if schedule.packs_in_items and plan.packs_in_each_run(*weights):
            return self._packing_work(plan, node, epilogue)

        def steps(band: Band) -> list[Step]:
            part = schedule.for_band(band.window) if band.window else schedule
            packed, src, copying = [*map(pack, part.packings)], band.source(x), list[Step]()
            if not part.reads(src):
                dense = scratch(src.shape[1:], src.dtype).new_axis(0, band.rounds)
                copying = elementwise_steps(Operand(0), [src], dense, rounds=band.rounds)
                src = dense
            own = epilogue.with_add(partial(rows_of, rows=band.writes))
            operands = ConvOperands(src, packed, own, band.result(node.output))
            return copying + self.with_float_state(part.steps(operands, band.rounds))

        flops, grain = schedule.problem.flops, schedule.band_grain
        return Work(schedule.name, steps, flops, reads=schedule.reads, grain=grain)

    def _packing_work(self, plan: Lowering, node: Node, epilogue: Epilogue[Region]) -> Work:
        """For a schedule whose work items pack their own weights. It takes whole images."""
        schedule: ImageSchedule = node.schedule
        (x, weight, *_), gain = ConvInputs.of(node), self.weight_gain(node)
        sources, packing_steps = (plan.read(weight), gain and plan.read(gain)), list[Step]()

        def pack(packing: Packing, packed: Region) -> list[Step]:
            packing_steps.extend(own := packing.steps(*sources, packed, target=plan.target))
            return own

        def steps(band: Band) -> list[Step]:
            operands = ConvOperands(band.source(x), [], epilogue, band.result(node.output))
            steps = self.with_float_state(schedule.steps_that_pack(operands, pack))
            for step in packing_steps:  # as in a step of its own, so that the bits are the same
                step.flushes = False
            return steps

        name = f"pack → {schedule.name}"
        return Work(name, steps, schedule.problem.flops, reads=schedule.reads)

    def with_float_state(self, steps: list[Step]) -> list[Step]:
        return [step.flushing_denormals() for step in steps] if self.may_flush else steps

    def epilogue(self, plan: Lowering, node: Node) -> Epilogue[Region]:
        _, _, bias, add, *_, slope = ConvInputs.of(node)
        offsets, addend = bias and plan.read_as(bias, [0]), add and _addend(plan, add, node.output)
        return Epilogue(offsets, addend, self.activation, slope=slope and plan.read_as(slope, [0]))


class Conv(Convolution):
    """`activation(x ⋆ (weight * gain) + bias + add)`."""

    direction = Direction.FORWARD

    def evaluate(self, *inputs: Any) -> Sequence[Array]:
        x, weight, bias, add, gain, _, slope = cast(Any, ConvInputs(*inputs))
        if gain is not None:
            weight = (weight.T * gain.astype(np.float64)).T
        activation = self.activation if slope is None else None
        y = conv(x, weight, bias, self.window, self.groups, add, activation, self.fill)
        return [y if slope is None else prelu(y, slope.reshape(-1, *(1,) * self.window.rank))]


class ConvTranspose(Convolution):
    """Given the gradient of a convolution's result and its weight, this is its data gradient.

    `window` is that convolution's, so the result has the size `window.size`. `weight` is
    (in, out / groups, *kernel).
    """

    direction, flows_backward = Direction.DATA_GRADIENT, True

    def evaluate(self, *inputs: Any) -> Sequence[Array]:
        x, weight, bias, add, gain, *_ = cast(Any, ConvInputs(*inputs))
        if gain is not None:
            factors = gain.reshape(self.groups, -1).repeat(len(weight) // self.groups, axis=0)
            weight = (weight.T * factors.T.astype(np.float64)).T
        return [conv_transpose(x, weight, bias, self.window, self.groups, add, self.activation)]


def _in_float16(plan: Lowering, weight: Value) -> Sequence[Array]:
    """A large constant in float16 if that holds it exactly, as when its file has it so."""
    if (data := weight.data) is None or data.dtype != FLOAT32 or data.size < _LEAST_NARROWED:
        return []

    def narrow() -> list[Array]:
        with np.errstate(over="ignore"):
            if not np.array_equal(data[0].astype(FLOAT16), data[0]):  # spares most weights the rest
                return []
            halves = derived(np.asarray, data, FLOAT16)
        return [halves] if np.array_equal(halves, data) else []

    return plan.derive(FLOAT16, [data], narrow)


def schedule_for(
    plan: Lowering,
    problem: ConvProblem,
    direction: Direction,
    algorithm: str,
    restriction: Restriction | None = None,
) -> Schedule:
    """The schedule that the plan's switches and the filters allow. WELDNN_VERBOSE logs it."""
    algorithm = restriction.algorithm if restriction else algorithm
    allowed = "direct" if "winograd" in plan.disabled else algorithm
    schedule: Schedule = choose_schedule(problem, plan.target, allowed, direction)
    if is_verbose():
        log_primitive(problem.named(direction.value), explained(schedule, restriction))
    return schedule


def explained(schedule: Schedule, restriction: Restriction | None) -> str:
    """The kernel's name, and in brackets why it is not a quicker one."""
    notes = _notes(schedule, restriction)
    return f"{schedule.name} ({'; '.join(notes)})" if notes else schedule.name


def _notes(schedule: Schedule | None, restriction: Restriction | None) -> list[str]:
    return [*([restriction.reason] if restriction else []), *(schedule.notes if schedule else ())]


def _addend(plan: Lowering, add: Value, result: Value) -> Region:
    """`add`, broadcast to the result's shape and with adjacent channels."""
    region = plan.read(add).broadcast_to(result.shape).move_axis(1, -1)
    if region.has_adjacent_last_axis:
        return region
    # Its channels are spread out or repeated, so copy it at the smallest size that has them all.
    shape = (1,) * (len(result.shape) - len(add.shape)) + add.shape
    spread = Value((shape[0], result.shape[1], *shape[2:]), add.dtype, add.name)
    plan.bind(spread, plan.read(add).broadcast_to(spread.shape))
    return plan.read_image(spread).broadcast_to(region.shape)
