"""Adds up the rows of a matrix in float64: bias gradients, and the shares of weight gradients."""

from weldnn.jit import F32, F64, Kernel, Value, View, minimum
from weldnn.runtime import kernel


@kernel
def sum_rows(k: Kernel, src: View, dst: View, share_rows: Value, run: Value) -> None:
    """An item is a run of columns in one share of the rows.

    src: [row, column]
    dst: [share, column]
    """
    rows, columns = src.shape
    for share, number in k.work(dst.shape[0], (columns + run - 1) // run):
        start, left = share * share_rows, number * run
        for c, count in k.vectors(minimum(columns - left, run)):
            total = k.var(k.zeros(F64))
            for row in k.loop(start, minimum(start + share_rows, rows)):
                total.value += src[row, left + c].load(count).to(F64)
            dst[share, left + c].store(total.value.to(F32), count)
