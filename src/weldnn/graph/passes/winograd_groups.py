"""Fuses upsampling and concatenation into a convolution that copies its inputs anyway.

Winograd and AMX do. Winograd's output transform can also do the 2×2 max pool that follows.
"""

from weldnn.core.arrays import Shape
from weldnn.graph.fusion.group import subgraph
from weldnn.graph.fusion.winograd_group import WinogradGroup
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.movement import Concat
from weldnn.graph.ops.pool import Pool
from weldnn.graph.ops.resample import Resize
from weldnn.graph.passes.rewrite import Dataflow, Rewriter, Values, rewrite
from weldnn.kernels.winograd.forward import Winograd

_ZOOMS: dict[Shape, int] = {(1, 1, 2**zoom, 2**zoom): zoom for zoom in range(1, 6)}
"""For the factors of an upsampling, their base-2 logarithm, which the kernels call the zoom."""


def group_around_winograd(graph: Graph, plan: Lowering) -> Graph:
    pools = {node.operands[0]: node for node in graph.nodes if _is_max_pool_2x2(node)}

    def rule(new: Rewriter, node: Node) -> Node | Values | None:
        if isinstance(node.op, Conv):
            is_2d = node.op.window.rank == 2
            return _group(new.original, node, pools.get(node.output), plan) if is_2d else None
        return node.outputs if new.producer(node.output) else None  # a group has taken this pool

    return rewrite(graph, rule, Conv | Pool)


def _group(flow: Dataflow, conv: Node, pool: Node | None, plan: Lowering) -> Node | None:
    """The convolution with those neighbours that its schedule can absorb, if there are any."""
    x, schedule = conv.operands[0], conv.schedule
    feeders, sources = _upsampled_sources(flow, x)
    is_supported = schedule.takes_parts([image.shape[1] for image, _ in sources])
    if not (is_supported and any(zoom for _, zoom in sources)) or "fuse_producers" in plan.disabled:
        feeders, sources = [], [(x, 0)]
    may_pool = (
        "chains" not in plan.disabled and isinstance(schedule, Winograd) and schedule.can_pool
    )
    after = [pool] if pool and may_pool else []
    if not (feeders or after):
        return None
    members = subgraph([*feeders, conv, *after], [node.output for node in (conv, *after)])
    group = WinogradGroup(members, conv, tuple(sources), after[0].output if after else None)
    return group.as_node(conv.name, [*conv.fused, *(node.op.label for node in feeders + after)])


def _upsampled_sources(flow: Dataflow, x: Value) -> tuple[list[Node], list[tuple[Value, int]]]:
    """The concatenations and upsamplings that make `x`, and their sources, each with its zoom."""
    feeders, sources, pending = [], [], [x]
    while pending:
        image = pending.pop()
        node = flow.fusable_producer(image)
        if node and node.op == Concat(1):
            feeders.append(node)
            pending += node.operands[::-1]
        elif node and (zoom := _zoom(node)):
            feeders.append(node)
            sources.append((node.operands[0], zoom))
        elif image.shape[1]:
            sources.append((image, 0))
    return feeders[::-1], sources


def _zoom(node: Node) -> int | None:
    if not isinstance(node.op, Resize):
        return None
    return _ZOOMS.get(node.op.whole_factors(node.operands[0].shape) or ())


def _is_max_pool_2x2(node: Node) -> bool:
    if not isinstance(node.op, Pool) or node.op.counted or node.op.window.is_padded:
        return False
    size, kernel, stride, dilation, *_ = node.op.window
    return kernel == stride == (2, 2) and dilation == (1, 1) and all(n > 1 for n in size)
