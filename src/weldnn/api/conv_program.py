"""The one route from a call to a convolution or its gradients: a plan of those nodes alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from weldnn.api.cache import cached
from weldnn.core.arrays import Array, Shape
from weldnn.core.concurrency.lru import LruCache
from weldnn.core.dtype import FLOAT32
from weldnn.core.expression import Operand, call
from weldnn.core.filters import judge_filters
from weldnn.core.layout import Layout, storage_shape
from weldnn.graph.autodiff.derivatives import chain_rule
from weldnn.graph.compose import Composer, reshape
from weldnn.graph.compose.phases import axes_to_merge, with_merged_phases
from weldnn.graph.ir import Graph, Value
from weldnn.graph.lowering import Lowering, channels_last
from weldnn.graph.ops.conv import ConvInputs, Convolution, ConvTranspose
from weldnn.graph.ops.conv_backward import BiasGradient, WeightGradient
from weldnn.graph.ops.conv_unpacked import UnpackedConv
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.movement import Pad, Transpose, slice_along
from weldnn.graph.passes.bfloat16 import store_in_bfloat16
from weldnn.graph.passes.dead_code import drop_unused
from weldnn.graph.passes.schedules import choose_schedules
from weldnn.graph.plan.planner import load_graph
from weldnn.kernels.common.schedule import Declined, UnpackedSchedule
from weldnn.kernels.conv.few_pixels import schedule_few_pixels
from weldnn.kernels.conv.planar import schedule_planar
from weldnn.kernels.movement.layouts import Placement
from weldnn.runtime import planning_target
from weldnn.runtime.memory import address_of
from weldnn.runtime.plan import FORWARD
from weldnn.runtime.program import Prepared
from weldnn.runtime.regions import dense_strides, strides_in_order
from weldnn.runtime.store import shared_store

Tensors = Mapping[str, tuple[Shape, Placement]]
"""By name, each one's shape as (batch, channels, *spatial), and how it lies.

Forward they are x, weight, y, and perhaps bias and add. With dy, they are any of dx, dweight, dbias
and dadd, and the inputs that these need.
"""
_INPUTS = ("x", "weight", "bias", "add")
_RESULTS = ("y", "dx", "dweight", "dbias", "dadd")


class ConvProgram:
    """The program of one operation. With `keeps_weight`, it takes the weight as a `KeptWeight`."""

    def __init__(self, op: Convolution, tensors: Tensors, *, keeps_weight: bool) -> None:
        self.op, self.tensors, self._keeps_weight = op, tensors, keeps_weight
        inputs = [name for name in tensors if name not in _RESULTS]
        results = [name for name in tensors if name in _RESULTS]
        graph = Graph()
        given = {name: _read(graph, name, *tensors[name]) for name in inputs}
        if "dy" in given:
            made = _gradients(graph, op, given)
        elif axes := axes_to_merge(op, given["weight"].shape, planning_target()):
            operands: Any = map(given.get, _INPUTS)
            made = {"y": with_merged_phases(Composer(graph), op, ConvInputs(*operands), axes)}
        else:
            made = {"y": _forward(graph, _unpacked(op, tensors, keeps_weight) or op, given)}
        graph.outputs = [_written(graph, made[name], tensors[name][1]) for name in results]
        graph = choose_schedules(drop_unused(graph), Lowering(planning_target(), shared_store))
        self.program = load_graph(
            store_in_bfloat16(graph),
            input_strides=[_strides(*tensors[name]) for name in inputs],
            output_strides=[_strides(*tensors[name]) for name in results],
            weights=[inputs.index("weight")] if keeps_weight else [],
            is_scheduled=True,
        )
        self.nbytes = self.program.nbytes
        parts = self.program.plan.preparations
        self.packing = tuple((part.recipe or object(), *part.results) for part in parts)
        """Programs in which this is equal can take the same prepared weight."""
        self.schedules = schedules = [node.schedule for node in graph.nodes if node.schedule]
        is_inexact = any(s.is_winograd or s.problem.dtypes[0] != FLOAT32 for s in schedules)
        self._may_be_restricted = is_inexact and op.algorithm == "auto" and not op.restriction

    def restricted_for(self, weight: "Weight") -> "ConvProgram":
        """This program, or another if these filters rule out its algorithm."""
        if not self._may_be_restricted:
            return self
        if isinstance(weight, KeptWeight):
            restriction = weight.restriction
        else:
            restriction = judge_filters(np.asarray(weight), self.op.groups * self.op.flows_backward)
        if not restriction:
            return self
        op = replace(self.op, restriction=restriction, precision=FLOAT32)
        return conv_program(op, self.tensors, keeps_weight=self._keeps_weight)

    def run(self, addresses: Sequence[int], weight: "Weight") -> None:
        """The addresses are those of `tensors`, inputs first.

        The arrays have been checked, and no output overlaps another array, but y may be add itself.
        """
        conv = self.restricted_for(weight) if self._may_be_restricted else self
        prepared = weight.prepared_for(conv) if isinstance(weight, KeptWeight) else None
        conv.program.run_at(addresses, FORWARD, prepared)


class KeptWeight:
    """A weight that never changes, so it is judged once, and packed once in each way."""

    def __init__(self, array: Array) -> None:
        self.array, self.restriction, self._version = array, judge_filters(array), object()
        # Sizes of input may differ in their best packing. There are only so many packings.
        self._prepared = LruCache(capacity=6, byte_limit=2**34)

    @property
    def nbytes(self) -> int:
        return self.array.nbytes + self._prepared.nbytes

    def prepared_for(self, conv: ConvProgram) -> Prepared:
        prepared: Prepared = self._prepared.hit(conv.packing) or self._prepared.get(
            conv.packing, partial(conv.program.prepare, [address_of(self.array)], [self._version])
        )
        return prepared


Weight = KeptWeight | ArrayLike


def conv_program(op: Convolution, tensors: Tensors, *, keeps_weight: bool = False) -> ConvProgram:
    key = op, keeps_weight, *tensors.items()
    return cached(key, lambda: ConvProgram(op, tensors, keeps_weight=keeps_weight))


def _unpacked(op: Convolution, tensors: Tensors, keeps_weight: bool) -> UnpackedConv | None:
    """`op` on a kernel that suits these strides better than the usual ones do, if there is one."""
    is_blocked = any(isinstance(p, Layout) and p.block for _, p in tensors.values())
    if op.flows_backward or op.algorithm != "auto" or op.precision != FLOAT32 or is_blocked:
        return None
    shapes = [tensors[name][0] if name in tensors else None for name in _INPUTS]
    problem, target = op.problem(*shapes), planning_target()  # type: ignore[arg-type]
    x, weight, y = (_strides(*tensors[name]) for name in ("x", "weight", "y"))
    schedule: UnpackedSchedule | Declined = schedule_planar(
        problem, target, (x[-1] == 1, y[-1] == 1)
    )
    if isinstance(schedule, Declined) and not keeps_weight:
        schedule = schedule_few_pixels(problem, target, weight)
    if isinstance(schedule, Declined):
        return None
    return UnpackedConv(op.window, op.groups, op.activation, schedule=schedule)


def _forward(graph: Graph, op: Convolution, given: Mapping[str, Value]) -> Value:
    return graph.add(op, *map(given.get, _INPUTS))


def _gradients(graph: Graph, op: Convolution, given: Mapping[str, Value]) -> dict[str, Value]:
    dy, window, groups = given["dy"], op.window, op.groups
    if op.activation:  # nothing is kept between calls, so the sum that it saw is made again
        sums, formula = _forward(graph, replace(op, activation=None), given), call(op.activation, 1)
        ((_, slope),) = chain_rule(formula, Operand(1), formula)
        dy = graph.add(Elementwise(slope), sums, dy)
    transposed = ConvTranspose(
        window, groups, None, op.algorithm, op.restriction, precision=op.precision
    )
    made = {"dadd": dy, "dx": graph.add(transposed, dy, given["weight"])}
    if x := given.get("x"):
        made["dweight"] = graph.add(
            WeightGradient(window, groups, op.algorithm, op.precision), dy, x
        )
    return made | {"dbias": graph.add(BiasGradient(), dy)}


def _read(graph: Graph, name: str, shape: Shape, placement: Placement) -> Value:
    """Add an input. One in blocks comes in the shape of its storage."""
    if not (isinstance(placement, Layout) and placement.block):
        graph.inputs.append(Value(shape, FLOAT32, name))
        return graph.inputs[-1]
    graph.inputs.append(Value(stored := storage_shape(shape, placement), FLOAT32, name))
    blocks = graph.add(Transpose((0, 1, len(shape), *range(2, len(shape)))), graph.inputs[-1])
    padded = reshape(graph, blocks, shape[0], stored[1] * placement.block, *shape[2:])
    return graph.add(slice_along(1, len(shape), 0, shape[1]), padded)


def _written(graph: Graph, value: Value, placement: Placement) -> Value:
    if not (isinstance(placement, Layout) and placement.block):
        return value
    (batch, channels, *size), rank = value.shape, len(value.shape)
    if spare := -channels % placement.block:
        value = graph.add(Pad((0,) * rank, (0, spare, *(0 for _ in size))), value)
    blocks = reshape(graph, value, batch, value.shape[1] // placement.block, placement.block, *size)
    return graph.add(Transpose((0, 1, *range(3, rank + 1), 2)), blocks)


def _strides(shape: Shape, placement: Placement) -> Shape:
    if not isinstance(placement, Layout):
        return placement
    if placement is Layout.CHANNELS_LAST:
        return strides_in_order(shape, channels_last(len(shape)))
    return dense_strides(storage_shape(shape, placement))
