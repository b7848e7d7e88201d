"""The geometry of transposed convolutions, which are also the data gradients of convolutions."""

import math
from typing import Any, NamedTuple

from weldnn.core.activation import Activation
from weldnn.core.arrays import Shape
from weldnn.core.conv import ConvProblem, check_result, describe_conv
from weldnn.core.errors import ArgumentError
from weldnn.core.integers import ceil_div
from weldnn.core.sizes.symbolic import Span, at_least, at_most
from weldnn.core.window import (
    Padding,
    PerAxis,
    Window,
    make_window,
    per_axis,
    spell_out_padding,
    whole_number,
)


def make_transposed_window(
    size: Shape,
    kernel: Shape,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    output_padding: PerAxis = 0,
) -> Window:
    """The forward window whose output has this `size`, and whose input is the transposed result.

    `padding` crops that result and `output_padding` extends its end, so `after` may be negative.
    With "same", the result is `size * stride`.
    """
    rank = len(size)
    window = make_window(size, kernel, stride, 0, dilation, may_overhang=True)
    pairs = spell_out_padding(padding, rank)
    if isinstance(pairs, str):
        totals = [reach - s for reach, s in zip(window.reach, window.stride, strict=True)]
        pairs = tuple((max(total, 0) // 2, total - max(total, 0) // 2) for total in totals)
    extras = spell_out_output_padding(output_padding, rank)
    before = tuple(pair[0] for pair in pairs)
    after = tuple(pair[1] - extra for pair, extra in zip(pairs, extras, strict=True))
    axes = zip(size, window.stride, window.reach, before, after, strict=True)
    result = tuple((n - 1) * s + reach - b - a for n, s, reach, b, a in axes)
    if any(n < 1 for n in (*size, *result)):
        raise ArgumentError(
            f"x of size {size} with padding {pairs} must leave a result, got size {result}"
        )
    return window._replace(size=result, before=before, after=after)


def spell_out_output_padding(value: Any, rank: int) -> Shape:
    return per_axis("output_padding", value, rank, least=0)


def describe_transposed(
    x: Shape,
    weight: Shape,
    bias: Shape | None,
    add: Shape | None,
    window: Window,
    groups: int,
    activation: Activation | None,
) -> ConvProblem:
    """The forward convolution whose result is shaped like `x`, with the transpose's epilogue."""
    groups = whole_number("groups", groups, least=1)
    if len(weight) < 2 or 0 in weight[:2] or weight[0] % groups:
        raise ArgumentError(
            f"weight must be (in, out / groups, *kernel), with output channels and a multiple of "
            f"groups={groups} as its input channels, got shape {weight}"
        )
    if x[1:] != (weight[0], *window.output):
        raise ArgumentError(
            f"x must have {weight[0]} channels and size {window.output} for a weight of shape "
            f"{weight}, got shape {x}"
        )
    result = (x[0], weight[1] * groups, *window.size)
    check_result(result, bias, add)
    problem = describe_conv(result, weight, None, None, window, groups, activation)
    return problem._replace(has_bias=bias is not None, has_add=add is not None)


class Phase(NamedTuple):
    """Along one axis, a set of input cells a stride apart, which all meet the same taps.

    Their gradient is a stride-1 convolution of the output cells `sources` with the reversed `taps`.
    """

    cells: Span
    taps: Span
    sources: Span
    dilation: int
    before: int
    after: int


def phases(window: Window, axis: int) -> list[Phase]:
    """The phases along an axis. A cell in no phase has a zero gradient."""
    kernel, stride, dilation = window.kernel[axis], window.stride[axis], window.dilation[axis]
    period, found = stride // math.gcd(stride, dilation), []
    for first_tap in range(min(kernel, period)):
        taps = range(first_tap, kernel, period)[::-1]
        found.append(phase_of(window, axis, Span(taps.start, len(taps), taps.step)))
    return [phase for phase in found if phase.cells.length > 0 and phase.sources.length > 0]


def phase_of(window: Window, axis: int, taps: Span) -> Phase:
    """The phase that meets these taps. It may have no cells, or no sources."""
    size, _, stride, dilation, before, _ = (field[axis] for field in window)
    shift, first_cell = divmod(taps.start * dilation - before, stride)
    cells = Span(first_cell, ceil_div(size - first_cell, stride), stride)
    step = dilation // math.gcd(stride, dilation) if taps.length > 1 else 1
    start, stop = -shift, cells.length - shift + (taps.length - 1) * step
    first = at_least(start, 0)
    sources = Span(first, at_least(at_most(stop, window.output[axis]) - first, 0))
    return Phase(cells, taps, sources, step, first - start, stop - first - sources.length)
