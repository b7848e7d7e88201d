"""Sums over rows, cut so that the order of the terms never depends on the threads."""

from weldnn.core.integers import ceil_div
from weldnn.core.target import Target
from weldnn.kernels.row_sums import sum_rows
from weldnn.primitives.adjacent import as_rows
from weldnn.primitives.reorder import reorder_steps
from weldnn.primitives.schedule import padding_run
from weldnn.runtime import Region, Step, temporary

_SHARE_ROWS = 128
_RUN = 256  # columns in an item


def row_sum_steps(src: Region, dst: Region, target: Target) -> list[Step]:
    """`src` is (..., columns) and `dst` is (columns,), both with any strides."""
    if not src.size:
        return zero_steps(dst, target)
    steps: list[Step] = []
    rows = as_rows(src, steps, target)
    while True:
        count, columns = rows.shape
        shares = ceil_div(count, _SHARE_ROWS)
        is_last = shares == 1 and dst.has_adjacent_last_axis
        sums = dst.new_axis(0) if is_last else temporary((shares, columns))
        cycles = min(count, _SHARE_ROWS) * ceil_div(min(columns, _RUN), target.lanes) * 4
        step = sum_rows(rows, sums, _SHARE_ROWS, _RUN)
        steps.append(step.over(shares * ceil_div(columns, _RUN), cycles=cycles))
        if shares == 1:
            return steps if is_last else steps + reorder_steps(sums[0], dst, target)
        rows = sums


def zero_steps(dst: Region, target: Target) -> list[Step]:
    return reorder_steps(padding_run(1)[:1], dst, target)
