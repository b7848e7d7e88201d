"""A graph, optimized and lowered for one set of input layouts."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.errors import printable
from weldnn.core.sizes.trace import settled
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.lowering import Entry, KernelOp, Lowering
from weldnn.graph.passes.pipeline import optimize
from weldnn.graph.plan.placement import (
    place_concatenated_inputs,
    place_sums_on_addends,
    place_viewed_results,
)
from weldnn.graph.plan.runnable import Runnable
from weldnn.graph.store import Store, allocations, fill
from weldnn.runtime import Program, Region, external, planning_target, temporary
from weldnn.runtime.memory import Recycler, shared_recycler
from weldnn.runtime.regions import dense_strides, strides_in_order

_BYTES_PER_ENTRY = 1024  # about what Python's objects take


class Plan(Runnable):
    """Inputs are C-contiguous unless `input_strides` (in elements) says otherwise.

    Outputs are new arrays, whose axes lie in `output_orders`, slowest first, or else in C order.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        store: Store | None = None,
        recycler: Recycler = shared_recycler,
        disabled: frozenset[str] = frozenset(),
        input_strides: Sequence[Shape] | None = None,
        output_orders: Sequence[Shape] | None = None,
    ) -> None:
        lowering = Lowering(planning_target(), store or Store(), disabled)
        graph = self._optimize(graph, lowering)
        orders = output_orders or [tuple(range(len(value.shape))) for value in graph.outputs]
        strides = input_strides or [dense_strides(value.shape) for value in graph.inputs]
        inputs = [external_for(value, s) for value, s in zip(graph.inputs, strides, strict=True)]
        outputs = self._output_regions(graph, orders)
        if "concat_in_place" not in disabled:
            place_concatenated_inputs(graph, lowering)
        for value, region in zip(graph.inputs, inputs, strict=True):
            lowering.bind(value, region)
        externals = self._lower(graph, lowering, inputs, outputs)
        lowering.placements.clear()  # a cycle, which would keep the weights until a collection
        self._interludes = lowering.interludes
        shown = [interlude.region for interlude in lowering.interludes]
        fill(lowering.held, lowering.steps)
        program = Program(lowering.steps, [*externals, *lowering.faults.values()], recycler, shown)
        forms = [
            ([settled(value.shape[axis]) for axis in order], value.dtype, tuple(np.argsort(order)))
            for value, order in zip(graph.outputs, orders, strict=True)
        ]
        super().__init__(program, forms, [*lowering.faults], recycler)
        self.entries: list[Entry] = lowering.entries
        self.nbytes += lowering.own_bytes + _BYTES_PER_ENTRY * len(self.entries)
        self.held, self.allocations = lowering.held, allocations(lowering.held)
        self.has_state = lowering.has_state

    def time_entries(self, *inputs: Array) -> list[float]:
        """Run once, and return the seconds that each of `entries` took."""
        seconds = self.program.time_steps(*inputs, *self._new_outputs(), *self._new_faults())
        bounds = accumulate((entry.steps for entry in self.entries), initial=0)
        return [float(seconds[start:stop].sum()) for start, stop in pairwise(bounds)]

    def explain(self) -> str:
        rows = [("#", "node", "kernel", "shape", "layout", "types", "fused")] + [
            (
                str(i),
                printable(e.name),
                e.kernel,
                "×".join(map(str, e.shape)),
                e.layout,
                e.types,
                ", ".join(e.fused),
            )
            for i, e in enumerate(self.entries, 1)
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, f"arena: {self.program.arena_bytes / 2**20:.1f} MiB"])

    def _optimize(self, graph: Graph, lowering: Lowering) -> Graph:
        return optimize(graph, lowering)

    def _output_regions(self, graph: Graph, orders: Sequence[Shape]) -> list[Region]:
        pairs = zip(graph.outputs, orders, strict=True)
        return [external_for(value, strides_in_order(value.shape, order)) for value, order in pairs]

    def _lower(
        self, graph: Graph, lowering: Lowering, inputs: list[Region], outputs: list[Region]
    ) -> list[Region]:
        """Emit every step, and return the regions that each run must bring."""
        results = list(zip(graph.outputs, outputs, strict=True))
        place_viewed_results(graph, lowering, results)
        if "fuse_add" not in lowering.disabled:
            place_sums_on_addends(graph, lowering)
        lower_nodes(lowering, graph.nodes, results)
        return [*inputs, *outputs]


def lower_nodes(
    lowering: Lowering, nodes: Sequence[Node], results: Sequence[tuple[Value, Region]] = ()
) -> None:
    """Emit steps that leave each of `results` in its region, without a copy where they can."""
    for value, region in results:
        lowering.placements[value] = lambda _, region=region: region  # type: ignore[misc]
    for node in nodes:
        if all(0 in value.shape for value in node.outputs):
            for value in node.outputs:
                lowering.bind(value, temporary(value.shape, value.dtype))
        else:
            assert isinstance(node.op, KernelOp), f"no pass rewrote {node.op.label}"
            node.op.lower(lowering, node)
    for value, region in results:
        lowering.copy(value, lowering.read(value), region)


def external_for(value: Value, strides: Shape) -> Region:
    return external(value.shape, value.dtype).restrided(value.shape, strides)
