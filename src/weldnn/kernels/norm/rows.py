"""Layer normalization and its gradient. A row stays in L1 for all its passes.

After Ba, Kiros and Hinton, "Layer Normalization" (2016).
"""

from collections.abc import Callable, Sequence

from weldnn.core.activation import Activation
from weldnn.core.integers import ceil_div
from weldnn.core.target import Target
from weldnn.jit import F32, Index, Kernel, Value, View, fma, maximum, minimum, reduce_lanes
from weldnn.jit.values import as_value
from weldnn.jit.vectors import fill_tail
from weldnn.kernels.common.formula import activate, activation_gradient
from weldnn.kernels.reduce.row_sums import row_sum_steps
from weldnn.runtime import Region, Step, kernel, temporary

LONGEST_ROW = 8192
"""The longest row that these kernels take, since their sums are in float32."""
_SHARE_ROWS = 64  # it fixes the order of sums, so it ignores the thread count


@kernel
def normalize_rows(
    k: Kernel,
    src: View,
    scale: View | None,
    shift: View | None,
    dst: View,
    statistics: View,
    epsilon: Value,
    *,
    rest: int,
    activation: Activation | None,
) -> None:
    """An item is a row. Its `statistics` are the mean and the inverse deviation."""
    length = src.shape[1]
    for (row,) in k.work(src.shape[0]):
        x = src[row]

        def elements(c: Index, n: Index, x: View = x) -> list[Value]:
            return [x[c].load(n)]

        (rough,) = _means(k, length, rest, elements)

        def deviations(c: Index, n: Index, x: View = x, rough: Value = rough) -> list[Value]:
            return [deviation := x[c].load(n) - rough, deviation * deviation]

        error, square = _means(k, length, rest, deviations)
        mean, inverse = rough + error, 1.0 / (maximum(square - error * error, 0.0) + epsilon).sqrt()
        statistics[row, 0].store(mean)
        statistics[row, 1].store(inverse)
        for c, count in k.vectors(length, rest=rest):
            y = (x[c].load(count) - rough - error) * inverse
            y = y * scale[c].load(count) if scale else y
            dst[row, c].store(activate(y + shift[c].load(count) if shift else y, activation), count)


@kernel
def differentiate_rows(
    k: Kernel,
    dy: View,
    src: View,
    scale: View | None,
    shift: View | None,
    statistics: View,
    add: View | None,
    dst: View,
    sums: View,
    *,
    rest: int,
    activation: Activation | None,
) -> None:
    """An item is a share of the rows.

    sums: [share, 2, column], for the gradients of the scale and the shift
    """
    rows, length = src.shape
    for (share,) in k.work(sums.shape[0]):
        for c, count in k.vectors(length, rest=rest):
            for side in range(2):
                sums[share, side, c].store(k.zeros(F32), count)
        for row in k.loop(share * _SHARE_ROWS, minimum((share + 1) * _SHARE_ROWS, rows)):
            mean, inverse = (statistics[row, i].scalar() for i in range(2))

            def operands(c: Index, n: Index) -> tuple[Value, Value, Value]:
                given, normal = dy[row, c].load(n), (src[row, c].load(n) - mean) * inverse  # noqa: B023
                if activation:
                    y = normal * scale[c].load(n) if scale else normal
                    y = y + shift[c].load(n) if shift else y
                    given = activation_gradient(k, given, y, activation)
                return given, given * scale[c].load(n) if scale else given, normal

            def terms(c: Index, n: Index) -> list[Value]:
                _, scaled, normal = operands(c, n)
                return [scaled, scaled * normal]

            level, slope = _means(k, length, rest, terms)
            for c, count in k.vectors(length, rest=rest):
                given, scaled, normal = operands(c, count)
                dx = fma(normal, -slope, scaled - level) * inverse
                dst[row, c].store(dx + add[row, c].load(count) if add else dx, count)
                for total, term in (sums[share, 0, c], given * normal), (sums[share, 1, c], given):
                    total.store(total.load(count) + term, count)


def _means(
    k: Kernel, length: Index, rest: int, terms: Callable[[Index, Index], Sequence[Value]]
) -> list[Value]:
    """The means of one or two kinds of terms. Even and odd vectors sum apart, to hide latency."""
    totals, kinds = k.accumulators(2, 2, F32), 0
    for first, pair in k.vectors((length + k.lanes - 1) // k.lanes - bool(rest), 2, rest=1):
        for side in k.each(pair):
            assert isinstance(side, int)
            for kind, term in enumerate(found := terms((first + side) * k.lanes, k.lanes)):
                totals[side, kind] += term
            kinds = len(found)
    for kind, term in enumerate(terms(length - rest, rest) if rest else ()):
        totals[1, kind] += fill_tail(term, rest, 0.0)
    count = as_value(length).to(F32)
    return [reduce_lanes(totals[0, kind] + totals[1, kind]) / count for kind in range(kinds)]


def layer_norm_step(
    src: Region,
    vectors: Sequence[Region | None],
    dst: Region,
    statistics: Region,
    epsilon: float,
    activation: Activation | None,
    target: Target,
) -> Step:
    """Tensors are (rows, length), and `vectors` the scale and the shift."""
    rows, length = src.shape
    step = normalize_rows(
        src, *vectors, dst, statistics, epsilon, rest=length % target.lanes, activation=activation
    )
    return step.over(rows, cycles=40 + 4 * length / target.lanes)


def layer_norm_gradient_steps(
    operands: Sequence[Region | None],
    dx: Region,
    vectors: Region,
    activation: Activation | None,
    target: Target,
) -> list[Step]:
    """`operands` are dy, x, scale, shift, statistics and an addend. `vectors` gets both sums."""
    rows, length = dx.shape
    sums = temporary((ceil_div(rows, _SHARE_ROWS), 2 * length), dx.dtype)
    step = differentiate_rows(
        *operands,
        dx,
        sums.split_axis(1, 2, length),
        rest=length % target.lanes,
        activation=activation,
    )
    cycles = _SHARE_ROWS * (40 + 8 * length / target.lanes)
    return [step.over(sums.shape[0], cycles=cycles), *row_sum_steps(sums, vectors, target)]
