"""Fills the tables of `resample.py` in each run, for axes whose sizes are open.

`core/sampling.py` and NumPy's `pad` have the definitions, whose roundings this follows.
"""

from weldnn.core.dtype import FLOAT32, INT64
from weldnn.core.sampling import TapRule
from weldnn.jit import F32, F64, I64, Kernel, Value, View, constant, maximum, minimum, select
from weldnn.jit.values import as_value
from weldnn.runtime import Region, Step, kernel, temporary


@kernel
def fill_taps(
    k: Kernel,
    offsets: View,
    weights: View | None,
    size: Value,
    stride: Value,
    first: Value,
    *,
    rule: TapRule,
) -> None:
    """The tables are [tap, output cell], from the cell `first` on. An item is one cell."""

    def store(tap: int, index: Value) -> None:
        offsets[tap, i].store(minimum(maximum(index, 0), size - 1) * stride)

    for (i,) in k.work(offsets.shape[1]):
        if not rule.coordinates:
            store(0, _extended(first + i, size, rule.mode))
            continue
        centre = _centre(i, size, as_value(offsets.shape[1]), rule)
        if not weights:
            store(0, _rounded(centre, rule.mode).to(I64))
            continue
        low = centre.apply("floor")
        for tap, shift in enumerate(range(1 - rule.taps // 2, 1 + rule.taps // 2)):
            cell = low + float(shift)
            distance = cell - centre if shift > 0 else centre - cell
            store(tap, cell.to(I64))
            weights[tap, i].store(_weight(distance, rule, is_inner=shift in {0, 1}).to(F32))


def tap_tables(
    rule: TapRule, size: int, new_size: int, stride: int, steps: list[Step]
) -> tuple[Region, Region | None]:
    """An axis's offsets and weights. The step that fills them is appended to `steps`."""
    shape = rule.taps, new_size
    tables = temporary(shape, INT64), temporary(shape, FLOAT32) if rule.taps > 1 else None
    filling = fill_taps(*tables, size, stride, rule.first, rule=rule._replace(first=0))
    steps.append(filling.over(new_size, cycles=20))
    return tables


def _weight(d: Value, rule: TapRule, *, is_inner: bool) -> Value:
    if rule.mode == "linear":
        return 1.0 - d
    a = rule.cubic_a
    if is_inner:
        return ((a + 2) * d - (a + 3)) * d * d + 1.0
    return a * (d - 1.0) * ((d - 2.0) * (d - 2.0))


def _extended(cell: Value, size: Value, mode: str) -> Value:
    if mode == "edge":
        return cell
    period = {"wrap": size, "symmetric": 2 * size, "reflect": maximum(2 * size - 2, 1)}[mode]
    phase = select(cell < 0, period - 1 - (-1 - cell) % period, cell % period)
    return select(phase < size, phase, period - phase - int(mode == "symmetric"))


def _centre(i: Value, size: Value, count: Value, rule: TapRule) -> Value:
    """Nearest neighbours are found in float32, unless the scale is the ratio of the sizes."""
    if rule.coordinates.startswith("pytorch_nearest"):
        step = constant(1 / rule.scale, F64) if rule.scale else size.to(F64) / count.to(F64)
        real, half = F32 if rule.taps == 1 else F64, 0.5 * rule.coordinates.endswith("exact")
        return (i.to(real) + half) * step.to(F32).to(real)
    has_corners = rule.coordinates == "align_corners"
    real = F32 if rule.taps == 1 and (rule.scale or has_corners) else F64
    if has_corners:
        return i.to(real) * (size - 1).to(real) / maximum(count - 1, 1).to(real)
    cell = i.to(real) + (0.0 if rule.coordinates == "asymmetric" else 0.5)
    centre = cell / rule.scale if rule.scale else cell * size.to(real) / count.to(real)
    if rule.coordinates == "pytorch_half_pixel":
        return select(count > 1, centre - 0.5, i.to(real))
    return centre - 0.5 if rule.coordinates == "half_pixel" else centre


def _rounded(x: Value, mode: str) -> Value:
    if mode.startswith("round"):
        return (x - 0.5).apply("ceil") if mode.endswith("floor") else (x + 0.5).apply("floor")
    return x.apply(mode)
