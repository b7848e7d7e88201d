"""Adds up the rows of a matrix in float64: bias gradients, and the shares of weight gradients.

The order of the terms never depends on the threads.
"""

from weldnn.core.integers import ceil_div
from weldnn.core.sizes.symbolic import typical
from weldnn.core.target import Target
from weldnn.jit import F32, F64, Index, Kernel, Value, View, minimum
from weldnn.kernels.movement.adjacent import as_rows
from weldnn.kernels.movement.reorder import reorder_steps, zero_steps
from weldnn.runtime import Region, Step, kernel, temporary


@kernel
def sum_rows(k: Kernel, src: View, dst: View, share_rows: Value, run: Value) -> None:
    """An item is a run of columns in one share of the rows.

    src: [row, column]
    dst: [share, column]
    """
    c: Index
    (rows, columns), totals = src.shape, k.local(_RUN, element=F64)
    for share, number in k.work(dst.shape[0], (columns + run - 1) // run):
        start, left = share * share_rows, number * run
        width, height = minimum(columns - left, run), minimum(rows - start, share_rows)
        for c in k.loop(0, width, k.lanes):
            totals[c].store(k.zeros(F64))
        for top, group in k.vectors(height, _ROWS_AT_ONCE):
            for c, count in k.vectors(width):
                total = k.var(totals[c].load())
                for row in k.each(group):
                    total.value += src[start + top + row, left + c].load(count).to(F64)
                totals[c].store(total.value)
        for c, count in k.vectors(width):
            dst[share, left + c].store(totals[c].load().to(F32), count)


_SHARE_ROWS = 128
_RUN = 1024  # columns in an item
_ROWS_AT_ONCE = 4  # few enough streams for the processor to prefetch


def row_sum_steps(src: Region, dst: Region, target: Target) -> list[Step]:
    """`src` is (..., columns) and `dst` is (columns,), both with any strides.

    `dst` may be a row of `src`.
    """
    if not src.size:
        return zero_steps(dst, target)
    steps: list[Step] = []
    rows = as_rows(src, steps, target)
    while True:
        count, columns = rows.shape
        is_whole = typical(count) <= _SHARE_ROWS
        share_rows = count if is_whole else _SHARE_ROWS
        shares, is_last = ceil_div(count, share_rows), is_whole and dst.has_adjacent_last_axis
        sums = dst.new_axis(0) if is_last else temporary((shares, columns), dst.dtype)
        cycles = typical(share_rows) * ceil_div(min(columns, _RUN), target.lanes) * 4
        step = sum_rows(rows, sums, share_rows, _RUN)
        steps.append(step.over(shares * ceil_div(columns, _RUN), cycles=cycles))
        if is_whole:
            return steps if is_last else steps + reorder_steps(sums[0], dst, target)
        rows = sums
