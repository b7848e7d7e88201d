"""The shapes of an export's inputs: which sizes stay open, and over which ranges."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from weldnn.api.model.requests import LEAST_FULL_SIDE
from weldnn.api.model.signature import TensorInfo
from weldnn.core.errors import ArgumentError, ArgumentTypeError, ModelError
from weldnn.core.sizes.trace import CLASS_STARTS
from weldnn.core.window import whole_number

_BATCHES, _SIDES, _LENGTHS = range(1, 4096), range(16, 4096), range(1, 2**24)
"""The ranges of open sizes for which the caller gives none."""


class Open(NamedTuple):
    """One of the sizes that a C caller brings."""

    number: int
    name: str
    values: range
    is_side: bool
    """Whether it is the side of an image."""

    def classes(self) -> list[range]:
        """Its values, cut wherever Python would turn to another plan."""
        starts = sorted({*CLASS_STARTS, *[LEAST_FULL_SIDE] * self.is_side})
        first, stop, step = self.values.start, self.values.stop, self.values.step
        cuts = [len(range(first, min(start, stop), step)) for start in starts]
        parts = [self.values[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        return [part for part in parts if part]


class Shapes:
    """Inputs share an open size if the model gives both the same name, and their ranges agree."""

    def __init__(self, inputs: Sequence[TensorInfo], given: Mapping[str, Any]) -> None:
        if not isinstance(given, Mapping):
            raise ArgumentTypeError(f"shapes must map input names to shapes, got {given!r}")
        names = [info.name for info in inputs]
        for name in given:
            if name not in names:
                raise ArgumentError(f"the model has no input {name!r}; its inputs are {names}")
        self.inputs = inputs
        self.symbols: list[int | Open] = []
        """The sizes that the model leaves open, in the order in which a plan takes them."""
        self._open: dict[object, Open] = {}
        ranges = [_ranges(info, given.get(info.name)) for info in inputs]
        self._given_ranges = {
            name: values
            for info, shape in zip(inputs, ranges, strict=True)
            for axis, values in enumerate(shape)
            if values and (name := _own_name(info, axis))
        }
        self.of_inputs = [*map(self._shape, inputs, ranges)]
        self.open = [*self._open.values()]

    def at(self, sizes: Sequence[Any]) -> list[list[Any]]:
        """Each input's shape, given the open sizes as numbers or as arrays of them."""
        return [filled(shape, sizes) for shape in self.of_inputs]

    def elements(self, sizes: Sequence[Any]) -> Any:
        """Of all the inputs together, in floating point."""
        return sum(math.prod(shape, start=1.0) for shape in self.at(sizes))

    def describe(self, sizes: Sequence[int]) -> str:
        return ", ".join(f"{size.name} = {sizes[size.number]}" for size in self.open)

    def _shape(self, info: TensorInfo, ranges: Sequence[range | None]) -> list[int | Open]:
        shape: list[int | Open] = []
        for axis, values in enumerate(ranges):
            name, is_side = _own_name(info, axis), axis > 0 and len(ranges) > 3
            usual = (
                _SIDES if is_side and axis > 1 else _BATCHES if is_side or not axis else _LENGTHS
            )
            values = values or self._given_ranges.get(name, usual)
            if len(values) == 1:
                shape.append(values[0])
            else:
                size = Open(len(self._open), name or f"{info.name}[{axis}]", values, is_side)
                shape.append(self._open.setdefault((name or (info.name, axis), values), size))
            if not (info.has_rank and isinstance(info.shape[axis], int)):
                self.symbols.append(shape[-1])
        return shape


def filled(shape: Sequence[int | Open], sizes: Sequence[Any]) -> list[Any]:
    """`shape`, with one of `sizes` in place of each open size."""
    return [sizes[size.number] if isinstance(size, Open) else size for size in shape]


def _own_name(info: TensorInfo, axis: int) -> str:
    """The model's name for a size. One that an input has twice, such as "?", names nothing."""
    name = info.shape[axis] if info.has_rank else None
    return name if isinstance(name, str) and info.shape.count(name) == 1 else ""


def _ranges(info: TensorInfo, given: Any) -> list[range | None]:
    """For each axis of an input, the sizes that the model or the caller asks for, if any."""
    subject = f"input {info.name!r}"
    if info.dtype is None or info.dtype.kind in "Oc":
        raise ModelError(f"{subject} is a {info.type}, which cannot be exported")
    if given is None and not info.has_rank:
        raise ArgumentError(f"the model does not say how many axes {subject} has: give its shape")
    if not isinstance(given, Sequence | None) or isinstance(given, str):
        raise ArgumentTypeError(f"the shape of {subject} must be a tuple, got {given!r}")
    sizes = [None] * len(info.shape) if given is None else given
    ranges = [None if size is None else _as_range(f"a size of {subject}", size) for size in sizes]
    if info.has_rank and len(ranges) != len(info.shape):
        raise ArgumentError(f"{subject} must have {len(info.shape)} axes, as in {info.shape}")
    for axis, size in enumerate(info.shape):
        if isinstance(size, int):
            if ranges[axis] not in {None, fixed := range(size, size + 1)}:
                raise ArgumentError(
                    f"{subject} has the shape {info.shape}, which fixes axis {axis}"
                )
            ranges[axis] = fixed
    return ranges


def _as_range(subject: str, size: Any) -> range:
    if isinstance(size, range) and (not size or size.step < 0):
        raise ArgumentError(f"{subject} must be a range that goes upward, got {size}")
    ends, step = ((size[0], size[-1]), size.step) if isinstance(size, range) else ((size, size), 1)
    first, last = (whole_number(subject, end, least=0) for end in ends)
    return range(first, last + 1, step if last > first else 1)
