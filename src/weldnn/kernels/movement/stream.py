"""Copies rows with non-temporal stores, which do not first read the memory that they overwrite."""

from weldnn.jit import Kernel, View
from weldnn.runtime import kernel


@kernel
def stream_rows(k: Kernel, src: View, dst: View) -> None:
    """An item is a row. Those of `dst` are whole vectors, and aligned to them."""
    for row in k.loop(k.begin, k.end):
        for column in k.loop(0, src.shape[1], k.lanes):
            dst[row, column].stream(src[row, column].load())
    k.fence()
