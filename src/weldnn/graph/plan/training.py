"""A graph and its gradients as one program, which runs in two parts on one arena.

The backward part finds its operands where the forward part left them, and reuses their memory.
"""

from collections.abc import Collection, Container, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.graph.autodiff.joint import differentiate
from weldnn.graph.ir import Graph, Node
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.elementwise import BatchNorm
from weldnn.graph.ops.movement import Concat
from weldnn.graph.ops.norm.forward import Normalize
from weldnn.graph.passes.bfloat16 import NARROW
from weldnn.graph.passes.constants import Constants
from weldnn.graph.passes.dead_code import drop_unused
from weldnn.graph.passes.epilogues import fuse_epilogues
from weldnn.graph.passes.norms import fuse_norm_epilogues
from weldnn.graph.plan.plan import lower_nodes
from weldnn.graph.plan.prepacked import Prepacked, PrepackingPlan
from weldnn.runtime import Region, empty
from weldnn.runtime.memory import address_of
from weldnn.runtime.program import buffers_of
from weldnn.runtime.regions import dense_strides, strides_in_order

_ALIGNED_BYTES = 2**16  # `empty` aligns no smaller array


class TrainingPlan(PrepackingPlan):
    """`wanted` are the positions of the inputs that need gradients, and `weights` of frozen ones.

    Each gradient, given or returned, has the layout of what it is the gradient of.
    """

    def __init__(
        self,
        graph: Graph,
        wanted: Collection[int],
        weights: Collection[int] = (),
        *,
        disabled: frozenset[str] = frozenset(),
        input_strides: Sequence[Shape] | None = None,
        output_orders: Sequence[Shape] | None = None,
    ) -> None:
        strides = input_strides or [dense_strides(value.shape) for value in graph.inputs]
        orders = output_orders or [tuple(range(len(value.shape))) for value in graph.outputs]
        joint = differentiate(fuse_norms(graph, disabled), wanted)
        self.sources = joint.sources
        """The outputs whose gradients `backward` takes."""
        uses = graph.use_counts()
        wide = {node.output: node.operands[0] for node in graph.nodes if node.op == NARROW}
        self.inner = {
            i for i, value in enumerate(graph.outputs) if uses[wide.get(value, value)] > 1
        }
        """The outputs that the graph also uses further."""
        self.reached = joint.reached
        """The inputs whose gradients `backward` returns."""
        self._inputs, self._outputs = len(graph.inputs), len(graph.outputs)
        super().__init__(
            joint.graph,
            weights,
            disabled=disabled,
            input_strides=[
                *strides,
                *(strides_in_order(graph.outputs[i].shape, orders[i]) for i in joint.sources),
            ],
            output_orders=[*orders, *(order_of(strides[i]) for i in joint.reached)],
        )

    def forward(
        self, inputs: Sequence[int], prepacked: Prepacked, least_bytes: int = 0
    ) -> tuple[list[Array], Array]:
        """Run on the inputs at these addresses. Returns the outputs, and the arena.

        The arena has at least `least_bytes`. Those past `program.arena_bytes` are the caller's.
        """
        outputs = self._new_outputs(slice(self._outputs))
        arena = empty([max(self.program.arena_bytes, least_bytes, _ALIGNED_BYTES)], np.uint8)
        addresses = [*inputs, *[0] * len(self.sources), *map(address_of, outputs)]
        addresses += [*[0] * len(self.reached), *prepacked.addresses]
        self._run_part(addresses, self._forward, arena)
        return outputs, arena

    def backward(
        self, saved: Sequence[int], given: Sequence[int], prepacked: Prepacked, arena: Array
    ) -> list[Array]:
        """From the addresses of the inputs in `self.saved` and of the outputs' gradients.

        It uses up the arena.
        """
        gradients = self._new_outputs(slice(self._outputs, None))
        addresses = [0] * self._inputs
        for position, address in zip(self.saved, saved, strict=True):
            addresses[position] = address
        addresses += [*given, *[0] * self._outputs, *map(address_of, gradients)]
        self._run_part([*addresses, *prepacked.addresses], self._backward, arena)
        return gradients

    def _run_part(self, addresses: Sequence[int], steps: range, arena: Array) -> None:
        run = partial(self.program.run_at, addresses, arena=address_of(arena))
        for (stop, function, region), offset in zip(
            self._interludes, self.program.offsets, strict=True
        ):
            if stop in steps:
                run(steps=range(steps.start, stop))
                function(np.ndarray(region.shape, region.dtype, arena, offset))
                steps = range(stop, steps.stop)
        run(steps=steps)

    def _lower(
        self, graph: Graph, lowering: Lowering, inputs: list[Region], outputs: list[Region]
    ) -> list[Region]:
        externals = super()._lower(graph, lowering, inputs, outputs)
        first, turn, end = (self._places[i] for i in (0, self._turn, -1))
        self._forward, self._backward = range(first, turn), range(turn, end)
        lowering.interludes = [
            i._replace(before=self._places[i.before]) for i in lowering.interludes
        ]
        read = buffers_of(lowering.steps[turn:])
        assert not any(region.buffer in read for region in outputs[: self._outputs])
        self.saved = [i for i in range(self._inputs) if inputs[i].buffer in read]
        """The inputs that `backward` reads. They must not change after `forward`."""
        checked = buffers_of(lowering.steps[: self._checking.stop])
        self.digested = [i for i in range(self._inputs) if inputs[i].buffer in checked]
        """The frozen weights that `digest` covers."""
        return externals

    def _lower_rest(
        self, graph: Graph, done: Container[Node], lowering: Lowering, outputs: list[Region]
    ) -> None:
        pairs = list(zip(graph.outputs, outputs, strict=True))
        results, gradients = pairs[: self._outputs], pairs[self._outputs :]
        forward = drop_unused(Graph(graph.inputs, graph.nodes, graph.outputs[: self._outputs]))
        # The caller may change a result, so the backward part must read a copy in the arena.
        uses, producers = graph.use_counts(), graph.producers()
        joined = {value for value, node in producers.items() if isinstance(node.op, Concat)}
        shared = [(v, region) for v, region in results if uses[v] > 1 or v in joined]
        first = dict.fromkeys(node for node in forward.nodes if node not in done)
        lower_nodes(lowering, [*first], [pair for pair in results if pair not in shared])
        for value, region in shared:
            lowering.copy(value, lowering.read(value), region)
        self._turn = len(lowering.steps)
        rest = [node for node in graph.nodes if node not in done and node not in first]
        lower_nodes(lowering, rest, gradients)


def fuse_norms(graph: Graph, disabled: frozenset[str]) -> Graph:
    """Sums and activations join their convolutions later, where no gradient reads in between."""
    graph = fuse_epilogues(
        drop_unused(graph),
        disabled | {"fuse_add", "fuse_activation"},
        Constants(),
        transposed=False,
    )
    nodes = [
        replace(node, op=Normalize(node.op.epsilon, frozen=True))
        if isinstance(node.op, BatchNorm)
        else node
        for node in drop_unused(graph).nodes
    ]
    return fuse_norm_epilogues(graph.with_nodes(nodes), disabled)


def order_of(strides: Shape) -> Shape:
    """The axes from the slowest in memory to the fastest."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
