"""From a graph to its plan: optimizes it, lowers it phase by phase, and assembles the steps."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from weldnn.core.arrays import Shape
from weldnn.core.sizes.symbolic import is_open
from weldnn.core.sizes.trace import SizeTrace, attributing
from weldnn.core.target import Target
from weldnn.graph.autodiff.joint import Joint, differentiate
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.lowering import KernelOp, Lowering
from weldnn.graph.ops.movement import Concat
from weldnn.graph.passes.dead_code import drop_unused
from weldnn.graph.passes.pipeline import optimize
from weldnn.graph.passes.training import fuse_norms, swap_dense_operands
from weldnn.graph.plan.placement import (
    place_concatenated_inputs,
    place_sums_on_addends,
    place_viewed_results,
)
from weldnn.runtime import Program, Region, external, planning_target, temporary
from weldnn.runtime.assembly import Assembly, Draft, Port, assemble, buffers_of
from weldnn.runtime.memory import Recycler, shared_recycler
from weldnn.runtime.plan import BACKWARD, FORWARD, Role
from weldnn.runtime.regions import dense_strides, order_of, strides_in_order
from weldnn.runtime.store import Store, shared_store

_Results = Sequence[tuple[Value, Region]]


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """What a plan depends on besides its graph. All of these combine."""

    input_strides: Sequence[Shape] | None = None
    output_strides: Sequence[Shape] | None = None
    """Both are in elements. By default, tensors are C-contiguous."""
    weights: Collection[int] = ()
    """The positions of the inputs that seldom change. The prepare phase takes these."""
    gradients: Collection[int] | None = None
    """The positions of the inputs whose gradients a backward phase is to give.

    Each gradient, given or returned, is dense, in the order of what it is the gradient of.
    """
    trace: SizeTrace | None = None
    """That of the open sizes in the graph's shapes."""
    disabled: frozenset[str] = frozenset()
    is_scheduled: bool = False
    """Whether the graph has its schedules already, and is to be lowered without any pass."""
    store: Store = shared_store
    target: Target | None = None
    """By default, the one that a run from here would have."""


def load_graph(graph: Graph, recycler: Recycler = shared_recycler, **options: Any) -> Program:
    """Plan a graph with these `PlanOptions`, and load the plan."""
    chosen = PlanOptions(**options)
    return Program.load(plan_graph(graph, chosen), chosen.store, recycler)


def plan_graph(graph: Graph, options: PlanOptions) -> Assembly:
    """This compiles and runs nothing."""
    disabled = options.disabled
    lowering = Lowering(options.target or planning_target(), options.store, disabled)
    inputs = _ports(graph.inputs, options.input_strides, options.weights, is_output=False)
    outputs = _ports(graph.outputs, options.output_strides, (), is_output=True)
    joint = Joint(graph, [], [])
    if options.gradients is not None:
        learning = {graph.inputs[i] for i in options.gradients}
        graph = swap_dense_operands(fuse_norms(graph, disabled), learning)
        joint = differentiate(graph, options.gradients)
    graph = joint.graph if options.is_scheduled else optimize(joint.graph, lowering)
    given = [_gradient_port(outputs[i]) for i in joint.sources]
    found = [_gradient_port(inputs[i]) for i in joint.reached]
    for value, port in zip(graph.inputs, inputs + given, strict=True):
        lowering.bind(value, port.region)
    results = [*zip(graph.outputs, (port.region for port in outputs + found), strict=True)]
    lowering.weights = {inputs[i].region.buffer for i in options.weights}
    preparing = _nodes_of_weights(graph, [graph.inputs[i] for i in options.weights])
    prepared = {value for node in preparing for value in node.outputs}

    if "concat_in_place" not in disabled:
        place_concatenated_inputs(graph, lowering)
    if options.gradients is None:
        place_viewed_results(graph, lowering, results)
        if "fuse_add" not in disabled:
            place_sums_on_addends(graph, lowering, prepared)
    for value in prepared:
        lowering.placements.pop(value, None)  # each run would have to write it again
    with lowering.preparing():
        _lower(lowering, preparing)

    rest = [node for node in graph.nodes if node not in preparing]
    if options.gradients is None:
        _lower(lowering, rest, results)
        drafts = {FORWARD: Draft(lowering.take_steps(), inputs + outputs)}
    else:
        rest = _lower_forward(lowering, graph, rest, results[: len(outputs)])
        drafts = {FORWARD: Draft(lowering.take_steps(), inputs + outputs)}
        place_viewed_results(graph.with_nodes(rest), lowering, results[len(outputs) :])
        _lower(lowering, rest, results[len(outputs) :])
        read = buffers_of(lowering.steps)
        saved = [port for port in inputs if port.region.buffer in read]
        drafts[BACKWARD] = Draft(lowering.take_steps(), saved + given + found)
    lowering.placements.clear()  # a cycle, which would keep the weights until a collection
    assembly = assemble(
        drafts,
        lowering.preparations,
        faults=lowering.faults,
        entries=lowering.entries,
        trace=options.trace,
    )
    return assembly._replace(derived=lowering.held)


def _ports(
    values: Sequence[Value],
    strides: Sequence[Shape] | None,
    weights: Collection[int],
    is_output: bool,
) -> list[Port]:
    ports = []
    for position, value in enumerate(values):
        steps = strides[position] if strides else dense_strides(value.shape)
        region = external(value.shape, value.dtype).restrided(value.shape, steps)
        role = Role.WEIGHT if position in weights else Role.ACTIVATION
        ports.append(Port(region, value.name, role, is_output, position))
    return ports


def _gradient_port(port: Port) -> Port:
    shape, order = port.region.shape, order_of(port.region.strides)
    region = external(shape, port.region.dtype).restrided(shape, strides_in_order(shape, order))
    return port._replace(region=region, role=Role.GRADIENT, is_output=not port.is_output)


def _nodes_of_weights(graph: Graph, weights: Collection[Value]) -> dict[Node, None]:
    """The nodes whose results follow from these weights and from constants, at any sizes."""
    known, nodes = set(weights), dict[Node, None]()
    for node in graph.nodes if weights else ():
        is_known = all(value in known or value.data is not None for value in node.operands)
        shapes = [value.shape for value in node.outputs]
        if is_known and node.op.is_foldable and not is_open([node.op, *shapes]):
            known.update(node.outputs)
            nodes[node] = None
    return nodes


def _lower_forward(
    lowering: Lowering, graph: Graph, nodes: Sequence[Node], results: _Results
) -> list[Node]:
    """Lower those of the nodes that these results need, and return the others."""
    needed = set(drop_unused(Graph(graph.inputs, graph.nodes, [v for v, _ in results])).nodes)
    # The caller may change a result, so the backward phase must read a copy in the arena.
    kept = {value for value, uses in graph.use_counts().items() if uses > 1}
    kept |= {value for value, node in graph.producers().items() if isinstance(node.op, Concat)}
    shared = [(value, region) for value, region in results if value in kept]
    direct = [result for result in results if result not in shared]
    place_viewed_results(graph, lowering, direct, kept)
    _lower(lowering, filter(needed.__contains__, nodes), direct)
    for value, region in shared:
        lowering.copy(value, lowering.read(value), region)
    return [node for node in nodes if node not in needed]


def _lower(lowering: Lowering, nodes: Iterable[Node], results: _Results = ()) -> None:
    """Emit steps that leave each of `results` in its region, without a copy where they can."""
    for value, region in results:
        lowering.placements[value] = lambda _, region=region: region  # type: ignore[misc]
    for node in nodes:
        if all(0 in value.shape for value in node.outputs):
            for value in node.outputs:
                lowering.bind(value, temporary(value.shape, value.dtype))
        else:
            assert isinstance(node.op, KernelOp), f"no pass rewrote {node.op.label}"
            with attributing(node):
                node.op.lower(lowering, node)
    for value, region in results:
        lowering.copy(value, lowering.read(value), region)
