"""Replaces convolutions by ones of another geometry, which give the same sums with less work."""

import math
from dataclasses import replace

from weldnn.core.integers import ceil_div
from weldnn.core.sizes.symbolic import is_open, same_shape, typical
from weldnn.core.target import Target
from weldnn.core.window import Window, make_window
from weldnn.graph.compose import Composer
from weldnn.graph.compose.phases import axes_to_merge, with_merged_phases
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.ops.conv import Conv, ConvInputs, Convolution, ConvTranspose
from weldnn.graph.ops.movement import Concat
from weldnn.graph.ops.resample import Resize
from weldnn.graph.passes.constants import Constants
from weldnn.graph.passes.rewrite import Rewriter, Values, rewrite


def reshape_layers(graph: Graph, target: Target, constants: Constants) -> Graph:
    """It takes layers of floats with constant weights, after their epilogues have been fused."""

    def rule(new: Rewriter, node: Node) -> Node | Values | None:
        op, inputs = node.op, ConvInputs.of(node)
        assert isinstance(op, Convolution)
        if op.algorithm != "auto" or inputs.weight.data is None or 0 in inputs.x.shape:
            return None
        if type(op) is Conv:
            g = Composer(new, node.name)
            return (
                _without_idle_taps(g, node, constants)
                or _with_stride_as_channels(g, node, target)
                or _before_upsampling(new, node, target)
            )
        if isinstance(op, ConvTranspose) and (
            axes := axes_to_merge(op, inputs.weight.shape, target)
        ):
            return (with_merged_phases(Composer(new, node.name), op, inputs, axes),)
        return None

    return rewrite(graph, rule, Convolution, constants.compute)


def _without_idle_taps(g: Composer, conv: Node, constants: Constants) -> Node | None:
    """The convolution without the taps that only ever meet padding, as on a tiny map."""
    assert isinstance(conv.op, Conv)
    inputs, window = ConvInputs.of(conv), conv.op.window
    axes = [*zip(*window, strict=True)]
    idle = [_idle_taps(window, axis) for axis in range(window.rank)]
    # Padding times an infinite weight is NaN.
    if not any(map(any, idle)) or not math.isfinite(constants.largest_magnitude(inputs.weight)):
        return None
    weight = inputs.weight
    for axis, (first, last) in enumerate(idle):
        size, taps, stride, dilation, before, after = axes[axis]
        weight = g.narrow(weight, 2 + axis, first, taps - last)
        sides = before - first * dilation, after - last * dilation
        axes[axis] = size, taps - first - last, stride, dilation, *sides
    op = replace(conv.op, window=Window(*zip(*axes, strict=True)))
    return replace(conv, op=op, inputs=inputs._replace(weight=weight))


def _idle_taps(window: Window, axis: int) -> tuple[int, int]:
    """How many can be dropped at either end of one axis. At least one stays."""
    size, taps, stride, dilation, before, after, outputs = (
        f[axis] for f in (*window, window.output)
    )
    if is_open([size, before, after]):
        return 0, 0
    first = min(ceil_div(before - (outputs - 1) * stride, dilation), before // dilation, taps - 1)
    first = max(first, 0)
    last = min(taps - ceil_div(before + size, dilation), after // dilation, taps - 1 - first)
    return first, max(last, 0)


def _with_stride_as_channels(g: Composer, conv: Node, target: Target) -> Node | None:
    """For a long stride on one channel, as in an STFT: each stride's samples become one pixel.

    Products then run along adjacent inputs, where each tap would have had a loop of its own.
    """
    assert isinstance(conv.op, Conv)
    inputs, window = ConvInputs.of(conv), conv.op.window
    if window.rank != 1 or inputs.x.shape[1] != 1 or window.is_padded or window.dilation[0] > 1:
        return None
    (taps,), (stride,) = window.kernel, window.stride
    if stride < target.lanes or taps % stride:
        return None

    def in_frames(signals: Value, count: int) -> Value:
        used = g.narrow(signals, 2, 0, count * stride)
        return g.swap_axes(g.reshape(used, (signals.shape[0], count, stride)))

    frames = window.output[0] + taps // stride - 1
    x, weight = in_frames(inputs.x, frames), in_frames(inputs.weight, taps // stride)
    window = make_window([frames], taps // stride)
    op = replace(conv.op, window=window, algorithm="direct", restriction=None)
    return replace(conv, op=op, inputs=inputs._replace(x=x, weight=weight))


def _before_upsampling(new: Rewriter, conv: Node, target: Target) -> Node | Values | None:
    """Multiply a 1×1 convolution's upsampled channels at their own resolution.

    If they are concatenated with others, as in a feature pyramid, their sums become the addend.
    """
    assert isinstance(conv.op, Conv)
    op, inputs, g = conv.op, ConvInputs.of(conv), Composer(new, conv.name)
    if not op.window.is_pointwise or op.groups > 1 or inputs.add:
        return None
    joining = new.original.fusable_producer(inputs.x)
    parts = joining.operands if joining and joining.op == Concat(1) else [inputs.x]
    producers = [*map(new.original.fusable_producer, parts)]
    upsampling = next((node for node in producers if node and _saves_cycles(node, target)), None)
    if not upsampling:
        return None
    position, others = producers.index(upsampling), [new.replacements.get(x, x) for x in parts]
    small = new.replacements.get(upsampling.operands[0], upsampling.operands[0])
    del others[position]
    assert isinstance(upsampling.op, Resize)
    coarse = replace(op, window=make_window(small.shape[2:], 1))
    resize = replace(upsampling.op, shape=conv.output.shape)
    if not others:
        return (g.add(resize, g.add(coarse, *inputs._replace(x=small))),)

    start = sum(x.shape[1] for x in parts[:position])
    stop, weight = start + small.shape[1], inputs.weight
    own = ConvInputs(small, g.narrow(weight, 1, start, stop), gain=inputs.gain)
    sums = g.add(resize, g.add(replace(coarse, activation=None), *own))
    weight = g.concat(1, g.narrow(weight, 1, 0, start), g.narrow(weight, 1, stop))
    x = g.concat(1, *others) if others[1:] else others[0]
    return replace(conv, inputs=inputs._replace(x=x, weight=weight, add=sums))


def _saves_cycles(node: Node, target: Target) -> bool:
    """Whether the node upsamples an image with so many channels that their products matter."""
    if not isinstance(node.op, Resize) or node.op.mode != "nearest" or node.op.crops:
        return False
    small, large = node.operands[0].shape, node.output.shape
    scales = node.op.scales or (1, 1)
    if (
        is_open([small[1], large[1]])
        or scales[:2] != (1, 1)
        or not same_shape(small[:2], large[:2])
    ):
        return False
    share = typical(math.prod(small[2:])) / typical(math.prod(large[2:]))
    return small[1] * (1 - share) / target.costs.fma_rate > target.costs.sharing
