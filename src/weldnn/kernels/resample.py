"""Makes each output cell from the few input cells that a table names for each axis."""

from typing import NamedTuple

from weldnn.jit import Index, Kernel, Value, View, fma, minimum
from weldnn.runtime import kernel


class Table(NamedTuple):
    """Both are [tap, output cell]. Offsets count elements of the source."""

    offsets: View
    weights: View | None


class _Term(NamedTuple):
    cells: View
    weight: Value | None

    def moved(self, offset: Index, weight: Value | None = None) -> "_Term":
        if self.weight is not None:
            weight = self.weight if weight is None else self.weight * weight
        return _Term(self.cells.shifted(offset), weight)


@kernel
def resample_rows(
    k: Kernel,
    src: View,
    dst: View,
    tables: tuple[Table | None, ...],
    rows: Value,
    *,
    taps: tuple[int, ...],
) -> None:
    """An item is some rows along the last axis but one. An axis without a table is kept as is."""

    def spread(terms: list[_Term], axis: int, cell: Value) -> list[_Term]:
        if (table := tables[axis]) is None:
            return [term.moved(cell * src.strides[axis]) for term in terms]
        offsets, weights = table
        return [
            term.moved(offsets[tap, cell].scalar(), weights and weights[tap, cell].scalar())
            for term in terms
            for tap in range(taps[axis])
        ]

    *outer, height, width = dst.shape
    for *index, block in k.work(*outer, (height + rows - 1) // rows):
        planes = [_Term(src[(0,) * (len(outer) + 1)], None)]
        for axis, cell in enumerate(index):
            planes = spread(planes, axis, cell)
        for row in k.loop(block * rows, minimum((block + 1) * rows, height)):
            terms, target = spread(planes, -2, row), dst[*index, row]
            for i, count in k.vectors(width):
                cells = [
                    (_read(term.cells, tables[-1], taps[-1], i, count), term.weight)
                    for term in terms
                ]
                target[i].store(_blend(cells), count)


def _read(run: View, table: Table | None, taps: int, i: Index, count: Index) -> Value:
    if table is None:
        return run[i].load(count)
    offsets, weights = table
    return _blend(
        [
            (
                run.gather(offsets[tap, i].load(count), count),
                weights and weights[tap, i].load(count),
            )
            for tap in range(taps)
        ]
    )


def _blend(cells: list[tuple[Value, Value | None]]) -> Value:
    (total, weight), *others = cells
    total = total if weight is None else total * weight
    for vector, weight in others:
        assert weight is not None
        total = fma(vector, weight, total)
    return total
