"""Cuts a reduction into work items. Only shapes and layouts decide the order of its terms."""

import math
from collections.abc import Sequence

import numpy as np

from weldnn.core.expression import Expression, Operand
from weldnn.core.integers import ceil_div, even_share
from weldnn.kernels.elementwise import spacing_of
from weldnn.kernels.reduce import FOLDS, STRIP, Parts, Reduction, reduce_columns, reduce_rows
from weldnn.primitives.elementwise import elementwise_steps
from weldnn.runtime import Region, Step, temporary
from weldnn.runtime.regions import merge_axes

_PART = 16384  # elements in an item, which stay in cache while it goes over them in strips
_SHORT_ROW = 64


def reduce_steps(
    function: str, expression: Expression, operands: Sequence[Region], dst: Region
) -> list[Step]:
    """Reduces the axes on which `dst` has size 1 and the operands, all of one shape, do not.

    Axes come slowest first. If the last one is kept, it is adjacent in `dst`.
    """
    count, fold = operands[0].size // dst.size, "sum" if function == "mean" else function
    if count == 0:
        return elementwise_steps(FOLDS[fold].identity if fold == function else math.nan, [], dst)
    if count == 1:
        return elementwise_steps(expression, operands, dst)
    return _steps(fold, expression, operands, dst, None if fold == function else count)


def _steps(
    fold: str, expression: Expression, operands: Sequence[Region], dst: Region, divisor: int | None
) -> list[Step]:
    *operands, spread = merge_axes(*operands, dst.broadcast_to(operands[0].shape))
    shape, last = spread.shape, spread.rank - 1
    reduced = [axis for axis in range(last) if not spread.strides[axis]]
    kept = [axis for axis in range(last) if spread.strides[axis]]
    dst = spread[tuple(slice(None if stride else 1) for stride in spread.strides)]
    by_rows, width = not spread.strides[-1], shape[-1]

    if by_rows and reduced and width < _SHORT_ROW:
        # Short rows would leave lanes idle, so they are first summed side by side.
        sums = temporary((*dst.shape[:-1], width), _partial_type(fold))
        first = _steps(fold, expression, operands, sums, None)
        return first + _steps(fold, Operand(0), [sums], dst, divisor)

    sources = [region.transpose(*kept, *reduced, last) for region in operands]
    outer, columns = [shape[axis] for axis in kept], 1 if by_rows else min(width, STRIP)
    *others, size = (shape[axis] for axis in ([*reduced, last] if by_rows else reduced))
    length = min(size, _PART // columns)
    pieces = math.prod(others) * ceil_div(size, length)
    share = even_share(pieces, _PART // (length * columns))
    parts = ceil_div(pieces, share)
    dst = dst.restrided((*outer, 1, dst.shape[-1]), [*(dst.strides[a] for a in kept), 0, 1])
    sums = dst if parts == 1 else temporary((*outer, parts, dst.shape[-1]), _partial_type(fold))
    step = (reduce_rows if by_rows else reduce_columns)(
        sources,
        sums.move_axis(-1, 0)[0] if by_rows else sums,
        Parts(length, share),
        divisor if parts == 1 else None,
        reduction=Reduction(fold, expression, tuple(map(spacing_of, sources))),
    )
    items = math.prod(outer) * parts * ceil_div(dst.shape[-1], STRIP)
    step = step.over(items, cycles=20 + share * (10 + length * columns / 8))
    return [step] if parts == 1 else [step, *_steps(fold, Operand(0), [sums], dst, divisor)]


def _partial_type(fold: str) -> np.dtype[np.floating]:
    return np.dtype(f"float{FOLDS[fold].element.bits}")
