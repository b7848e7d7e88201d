"""Joins neighbouring layers into chains so that the tensor between them stays in one core's L2."""

import math

from weldnn.core.integers import ceil_div, round_up
from weldnn.core.sizes.symbolic import at_least, typical
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.graph.fusion.chain import Chain
from weldnn.graph.fusion.group import subgraph
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.banded import BandOp, band_op
from weldnn.graph.ops.conv import Convolution
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.passes.rewrite import Dataflow, rewrite
from weldnn.kernels.amx.forward import OnMatrixUnit
from weldnn.kernels.common.schedule import cycles_of_class

_LEAST_L2_SHARE = 0.02  # of all cores' L2, that a tensor must fill to be worth a chain
_SPILLING_L2_SHARE = 2.0  # from this share on, hardly any of it would stay in L2 between two steps
_IMBALANCE = 1.06  # cores run at uneven speeds, and a chain has few items to steal
_MOST_LINKS = 32  # more would save little, and joining two chains visits all their links


def form_chains(graph: Graph, plan: Lowering) -> Graph:
    """Join layers into chains wherever that saves cycles, the largest tensors first."""
    flow = Dataflow(graph)
    windows = {node: window for node in graph.nodes if (window := _band_window(plan, node))}
    pairs = [
        (producer, node)
        for node in windows
        if (producer := flow.fusable_producer(band_op(node).main_input(node))) in windows
    ]
    chains = {node: [node] for node in windows}
    for first, second in sorted(pairs, key=lambda pair: -typical(math.prod(pair[0].output.shape))):
        links = chains[first] + chains[second]
        share = typical(first.output.nbytes) / (plan.target.l2 * plan.target.threads)
        is_short = len(links) <= _MOST_LINKS
        if not (share > _LEAST_L2_SHARE and is_short):
            continue
        overhead_apart = sum(
            _overhead(chains[node], windows, plan.target) for node in (first, second)
        )
        saved = _passing_cycles(first.output, windows[second], share, plan.target)
        pays = _overhead(links, windows, plan.target) - overhead_apart < saved
        if pays and _has_few_halos([windows[link] for link in links[1:]]):
            chains.update(dict.fromkeys(links, links))
    joined = {
        node: Chain(subgraph(links, [node.output])).as_node(links[0].name)
        for node, links in chains.items()
        if len(links) > 1 and node is links[-1]
    }
    return rewrite(graph, lambda _, node: joined.get(node)) if joined else graph


def _band_window(plan: Lowering, node: Node) -> Window | None:
    """The window by which the node can be cut into bands, or None if it cannot join a chain."""
    if not isinstance(node.op, BandOp) or node.op.flows_backward or len(node.outputs) > 1:
        return None
    window = None if 0 in node.output.shape else node.op.band_window(node)
    # A band must read at least one real row, and vectors need channels to fill them.
    if (
        not window
        or at_least(window.before[0], window.after[0]) >= window.reach[0]
        or 0 in window.size
    ):
        return None
    is_thin = isinstance(node.op, Elementwise) and typical(node.output.shape[1]) < plan.target.lanes
    return None if is_thin else window


def _overlaps(window: Window) -> bool:
    return window.reach[0] > window.stride[0]


def _passing_cycles(tensor: Value, reader: Window, l2_share: float, target: Target) -> float:
    """The cycles, over all threads, that it costs to hand a tensor from one step to the next."""
    batch, _, height, *_ = shape = [*map(typical, tensor.shape)]
    vectors, costs = math.prod(shape) / target.lanes, target.costs
    spilling = vectors * costs.sharing * min(l2_share / _SPILLING_L2_SHARE, 1)
    if target.threads == 1:
        return spilling
    halo_rows = max(reader.reach[0] - reader.stride[0], 0) * (target.threads - 1)
    halos = vectors * min(halo_rows / (batch * height), 1) * costs.halo
    return spilling + halos + target.threads * costs.step


def _overhead(links: list[Node], windows: dict[Node, Window], target: Target) -> float:
    """The cycles that threads spend on halos, or waiting for the one with the most rows."""
    if len(links) == 1:
        return 0.0
    batch, _, height, *_ = map(typical, links[-1].output.shape)
    segments = min(ceil_div(target.threads, batch), height)
    thread_slots = round_up(batch * segments, target.threads) * (
        _IMBALANCE if target.threads > 1 else 1
    )
    rows: float = ceil_div(height, segments)
    total = 0.0
    for link in reversed(links):
        window, height = windows[link], typical(link.output.shape[2])
        total += _cycles(link, target) * (thread_slots * rows / (batch * height) - 1)
        # A segment at the image's edge has one halo, and any other two.
        halo = (window.reach[0] - window.stride[0]) * min(segments - 1, 2) / 2
        rows = min(rows * window.stride[0] + halo, typical(window.size[0]))
    return total


def _cycles(node: Node, target: Target) -> float:
    """An estimate of the cycles that the node takes on one thread."""
    if isinstance(node.schedule, OnMatrixUnit):
        return cycles_of_class(node.schedule)
    terms = math.prod(node.operands[1].shape[1:]) if isinstance(node.op, Convolution) else 0
    vectors = typical(math.prod(node.output.shape)) / target.lanes
    return vectors * (1 + terms / target.costs.fma_rate)


def _has_few_halos(readers: list[Window]) -> bool:
    """Whether at most one window overlaps, on a tall image. Its halos are computed twice."""
    overlapping = [*filter(_overlaps, readers)]
    return len(overlapping) <= 1 and all(typical(w.size[0]) >= 4 * w.reach[0] for w in overlapping)
