"""Resizing, padding with an image's own cells, and gathering by fixed indices."""

import math
import operator
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import DType
from weldnn.core.errors import ArgumentError, check_choice
from weldnn.core.sampling import (
    COORDINATES,
    OPEN_COORDINATES,
    ROUNDINGS,
    AxisResize,
    TapRule,
    Taps,
    blended_taps,
    nearest_taps,
)
from weldnn.core.sizes.symbolic import always_equal, is_open, known, pinned, typical
from weldnn.graph.ir import Node
from weldnn.graph.lowering import KernelOp, Lowering
from weldnn.graph.ops.movement import PadOp, check_fillable, order_like
from weldnn.kernels.movement.reorder import reorder_steps
from weldnn.kernels.movement.resample import resample_steps
from weldnn.reference.resample import resample
from weldnn.runtime import Region, Step

_SAME_AT_EVERY_SIZE = frozenset({"asymmetric", "half_pixel", "pytorch_half_pixel"})
MAX_RESAMPLED = 2**24
"""The most cells along an axis that is resampled, since each has an entry in a table."""


class Resampling(KernelOp):
    """An operation that blends or picks cells along each axis, by a table for each."""

    @abstractmethod
    def taps(self, x: Shape) -> list[Taps | None]:
        """Each axis's table, or None if it is unchanged. Never called for an empty result."""

    def rules(self, x: Shape) -> Sequence[TapRule | None] | None:
        """What stands for `taps` at open sizes, or None if the sizes have to be pinned."""
        return None

    def taps_or_rules(self, x: Shape, y: Shape) -> Sequence[Taps | TapRule | None]:
        return (is_open([x, y]) and self.rules(x)) or self.taps(x)

    def evaluate(self, x: Array) -> Sequence[Array]:
        (shape,) = self.shapes(x.shape)
        return [np.empty(shape) if 0 in shape else resample(x, self.taps(x.shape))]

    def lower(self, plan: Lowering, node: Node) -> None:
        (x,), y = node.operands, node.output
        taps = self.taps_or_rules(x.shape, y.shape)
        if not any(taps):
            plan.bind(y, plan.read(x))
            return
        order = order_like(plan.read(x))
        if y in plan.placements and typical(math.prod(y.shape)) > typical(math.prod(x.shape)):
            order = order_like(plan.placements[y](order))  # so that the smaller side is reordered
        src, dst = plan.read_as(x, order).transpose(*order), plan.write(y, order).transpose(*order)
        steps = resample_steps(src, dst, [taps[axis] for axis in order])
        plan.emit(node, self.label, steps, flops=dst.size)

    def _checked(self, x: Shape, y: Shape) -> Sequence[Shape]:
        check_fillable(x, y)
        if any(size > MAX_RESAMPLED for size in y):
            raise ArgumentError(
                f"{self.label} makes up to {MAX_RESAMPLED:,} cells an axis, got {y}"
            )
        return [y]


@dataclass(frozen=True)
class Resize(Resampling):
    """Resizes to `shape`. `scales` has a factor for each axis, in place of the sizes' ratio."""

    shape: Shape
    mode: str = "nearest"
    coordinates: str = "asymmetric"
    rounding: str = "floor"
    scales: tuple[float, ...] | None = None
    cubic_a: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    crops: tuple[tuple[float, float], ...] | None = None
    """Each axis's `AxisResize.crop`."""

    @property
    def label(self) -> str:
        return f"resize {self.mode}"

    def shapes(self, x: Shape) -> Sequence[Shape]:
        check_choice("mode", self.mode, ("nearest", "linear", "cubic"))
        check_choice("coordinates", self.coordinates, COORDINATES)
        check_choice("rounding", self.rounding, ROUNDINGS)
        if len(self.shape) != len(x) or any(size < 0 for size in self.shape):
            raise ArgumentError(f"shape must be {len(x)} sizes from 0 up, got {self.shape}")
        if self.scales is not None and (
            len(self.scales) != len(x) or not all(0 < s < math.inf for s in self.scales)
        ):
            raise ArgumentError(f"scales must be {len(x)} positive numbers, got {self.scales}")
        return self._checked(x, self.shape)

    def taps(self, x: Shape) -> list[Taps | None]:
        return [*map(self._taps, self.axes(x))]

    def rules(self, x: Shape) -> Sequence[TapRule | None] | None:
        if self.antialias or self.exclude_outside or self.coordinates not in OPEN_COORDINATES:
            return None
        mode = self.rounding if self.mode == "nearest" else self.mode
        return [
            None
            if scale in {None, 1} and always_equal(size, new_size)
            else TapRule(mode, self.coordinates, scale, cubic_a=self.cubic_a)
            for size, new_size, scale in zip(
                x, self.shape, self.scales or [None] * len(x), strict=True
            )
        ]

    def axes(self, x: Shape) -> list[AxisResize]:
        scales, crops = self.scales or [None] * len(x), self.crops or [(0.0, 1.0)] * len(x)
        return [*map(AxisResize, pinned(x), pinned(self.shape), scales, crops)]

    def dtypes(self, x: DType) -> Sequence[DType]:
        return [x] if self.mode == "nearest" else super().dtypes(x)

    def whole_factors(self, x: Shape) -> Shape | None:
        """How many times each axis repeats each of its cells, if that is all that this does."""
        if self.mode != "nearest" or 0 in self.shape:
            return None
        factors = tuple(map(operator.floordiv, map(typical, self.shape), map(typical, x)))
        if is_open([x, self.shape]):
            is_whole = all(map(always_equal, self.shape, map(operator.mul, x, factors)))
            are_exact = all(factor.bit_count() == 1 for factor in factors)  # as reciprocals
            is_same = self.coordinates in _SAME_AT_EVERY_SIZE or (
                self.coordinates.startswith("pytorch_nearest") and are_exact
            )
            if not (is_whole and is_same) or (self.scales or factors) != factors:
                return None
            small = tuple(3 if is_open(size) else size for size in x)
            example = replace(self, shape=tuple(map(operator.mul, small, factors)))
            return example.whole_factors(small)
        repeats = all(
            not taps or np.array_equal(taps.indices[:, 0], np.arange(size).repeat(factor))
            for taps, size, factor in zip(self.taps(x), x, factors, strict=True)
        )
        return factors if repeats else None

    def lower(self, plan: Lowering, node: Node) -> None:
        (x,) = node.operands
        if not (is_open(x.shape) and (factors := self.whole_factors(x.shape))):
            super().lower(plan, node)
            return
        # A copy with repeating axes needs no table.
        src = plan.read(x)
        dst = plan.write(node.output, order_like(src))
        for axis, factor in reversed([*enumerate(factors)]):
            src, dst = src.new_axis(axis + 1, factor), dst.split_axis(axis, x.shape[axis], factor)
        plan.emit(node, self.label, reorder_steps(src, dst, plan.target), flops=dst.size)

    def _taps(self, axis: AxisResize) -> Taps | None:
        if axis.size == axis.new_size and axis.scale in {None, 1} and axis.crop == (0, 1):
            return None
        if self.mode == "nearest":
            return nearest_taps(axis, self.coordinates, self.rounding)
        cubic_a = self.cubic_a if self.mode == "cubic" else None
        return blended_taps(
            axis,
            self.coordinates,
            cubic_a,
            exclude_outside=self.exclude_outside,
            antialias=self.antialias,
        )


@dataclass(frozen=True)
class Extend(PadOp, Resampling):
    """Pads with the tensor's own cells. The modes are NumPy's."""

    mode: str

    @property
    def label(self) -> str:
        return f"pad {self.mode}"

    def shapes(self, x: Shape) -> Sequence[Shape]:
        check_choice("mode", self.mode, ("reflect", "edge", "wrap", "symmetric"))
        return self._checked(x, *super().shapes(x))

    def taps(self, x: Shape) -> list[Taps | None]:
        mode: Any = self.mode
        return [
            Taps(np.pad(np.arange(size), sides, mode)[:, None]) if any(sides) else None
            for size, *sides in zip(*pinned((x, self.before, self.after)), strict=True)
        ]

    def rules(self, x: Shape) -> Sequence[TapRule | None]:
        return self._rules([0] * len(x))

    def _rules(self, starts: Sequence[int]) -> list[TapRule | None]:
        """For the part of the result that starts at these cells."""
        return [
            None if known(before) == known(after) == 0 else TapRule(self.mode, first=start - before)
            for before, after, start in zip(self.before, self.after, starts, strict=True)
        ]

    def border_steps(
        self, plan: Lowering, src: Region, dst: Region, border: tuple[slice, ...]
    ) -> list[Step]:
        order, parts = order_like(dst), self._rules([cells.start for cells in border])
        src, dst = src.transpose(*order), dst[border].transpose(*order)
        return resample_steps(src, dst, [parts[axis] for axis in order])


@dataclass(frozen=True)
class Take(Resampling):
    """Picks cells along an axis. Negative indices count from its end."""

    axis: int
    indices: Shape

    def shapes(self, x: Shape) -> Sequence[Shape]:
        if not 0 <= self.axis < len(x):
            raise ArgumentError(f"axis must be one of the {len(x)} that x has, got {self.axis}")
        size = x[self.axis]
        if outside := [index for index in self.indices if not -size <= index < size]:
            raise ArgumentError(f"indices must lie within {size} cells, got {outside[0]}")
        return self._checked(x, (*x[: self.axis], len(self.indices), *x[self.axis + 1 :]))

    def taps(self, x: Shape) -> list[Taps | None]:
        taps = Taps(np.array(self.indices)[:, None] % x[self.axis])
        return [taps if axis == self.axis else None for axis in range(len(x))]
