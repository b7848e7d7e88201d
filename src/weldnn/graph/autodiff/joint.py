"""Reverse-mode differentiation of a graph. The rule for each operation is in `pullbacks`."""

from collections.abc import Collection
from typing import NamedTuple

from weldnn.graph.autodiff.pullbacks import pull_back
from weldnn.graph.autodiff.tape import Tape
from weldnn.graph.ir import Graph, Node, Value, make_node
from weldnn.graph.ops.norm.forward import Statistics
from weldnn.graph.ops.pool import Pool
from weldnn.graph.ops.pool_backward import MaxPoolWithChoices
from weldnn.graph.passes.dead_code import drop_unused


class Joint(NamedTuple):
    """The forward and the backward pass, as one graph."""

    graph: Graph
    """From the inputs and the outputs' gradients, to the outputs and the inputs' gradients."""
    sources: list[int]
    """The outputs that take a gradient."""
    reached: list[int]
    """The inputs that get a gradient."""


def differentiate(forward: Graph, wanted: Collection[int]) -> Joint:
    """Add the gradients of the `wanted` inputs. Raises NoGradientError if a rule is lacking."""
    active = {forward.inputs[i] for i in wanted}
    nodes = []
    for node in forward.nodes:
        # What flows through batch statistics is part of the rule for the norm that uses them.
        if not active.isdisjoint(node.operands) and not isinstance(node.op, Statistics):
            active.add(node.output)
            node = _keeping_choices(node)
        nodes.append(node)
    sources = [i for i, value in enumerate(forward.outputs) if value in active]
    tape = Tape(Graph([*forward.inputs], [*nodes], [*forward.outputs]), active)
    for i in sources:
        y = forward.outputs[i]
        tape.graph.inputs.append(Value(y.shape, y.dtype, y.name))
        tape.accumulate(y, tape.graph.inputs[-1])
    for node in reversed(nodes):
        if dy := tape.take(node.output):
            tape.name = node.name
            gradients = pull_back(node.op, node, dy, tape)
            for value, gradient in zip(node.inputs, gradients, strict=False):
                if value and gradient:
                    tape.accumulate(value, gradient)
    results = {i: dx for i in sorted(wanted) if (dx := tape.take(forward.inputs[i]))}
    tape.graph.outputs += results.values()
    return Joint(drop_unused(tape.graph), sources, list(results))


def _keeping_choices(node: Node) -> Node:
    """The node, but for a max pool one that also records the taps that it chose."""
    if not isinstance(node.op, Pool) or node.op.counted:
        return node
    choosing = make_node(MaxPoolWithChoices(node.op.window), *node.inputs, name=node.name)
    choosing.outputs = (node.output, choosing.outputs[1])
    return choosing
