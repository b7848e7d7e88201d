"""Copies between layouts whose adjacent axes differ."""

from weldnn.jit import I64, Kernel, View, minimum, transpose
from weldnn.runtime import kernel


@kernel
def copy_elements(k: Kernel, src: View, dst: View) -> None:
    """An item is one element. This is for a `dst` that has no adjacent axis at all."""
    for index in k.work(*dst.shape):
        dst[index].store(src[index].scalar())


@kernel
def copy_transposed(k: Kernel, src: View, dst: View, run: int, *, rows: int, columns: int) -> None:
    """The last two axes are rows, adjacent in `src`, and columns, adjacent in `dst`.

    Squares of `rows` by `columns` turn in registers. The last square on each axis steps back to
    overlap the one before, so none is partial. An item is up to `run` by `run` elements, but the
    last on each axis takes the remainder too, so that no two items write the same element.
    """
    *outer, height, width = dst.shape
    down, across = (height + run - rows) // run, (width + run - columns) // run
    for *index, i, j in k.work(*outer, down, across):
        bottom = (i + 1) * run + (i + 1).equals(down).to(I64) * rows
        right = (j + 1) * run + (j + 1).equals(across).to(I64) * columns
        for top in k.loop(i * run, minimum(bottom, height), rows):
            for left in k.loop(j * run, minimum(right, width), columns):
                row, column = minimum(top, height - rows), minimum(left, width - columns)
                source, target = src[*index, row:, column:], dst[*index, row:, column:]
                square = [
                    source[0, c].load(rows) if c < columns else k.zeros() for c in range(k.lanes)
                ]
                for r, vector in enumerate(transpose(square)[:rows]):
                    target[r, 0].store(vector, columns)
