"""The shapes of an export's inputs: which sizes stay open, and over which ranges."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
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


class _Axis(NamedTuple):
    """One of an input's, with what the model and the caller say of its size."""

    label: str
    name: str
    """Axes share a size if they have one name, and their ranges agree."""
    values: range | None
    usual: range
    is_side: bool
    is_symbol: bool
    """Whether the model leaves it open."""


class Shapes:
    """Each input's shape, in numbers and in the open sizes that a C caller brings."""

    def __init__(self, inputs: Sequence[TensorInfo], given: Mapping[str, Any]) -> None:
        if not isinstance(given, Mapping):
            raise ArgumentTypeError(f"shapes must map input names to shapes, got {given!r}")
        names = [info.name for info in inputs]
        for name in given:
            if name not in names:
                raise ArgumentError(f"the model has no input {name!r}; its inputs are {names}")
        self.inputs = inputs
        axes = [_axes(info, given.get(info.name)) for info in inputs]
        every = [*chain(*axes)]
        sharing: dict[tuple[str, str, range], list[_Axis]] = {}
        sizes: dict[_Axis, int | Open] = {}
        for axis in every:
            values = axis.values or _shared_range(axis, every)
            if len(values) == 1:
                sizes[axis] = values[0]
            else:
                key = axis.name, "" if axis.name else axis.label, values
                sharing.setdefault(key, []).append(axis)
        self.open: list[Open] = []
        for (name, label, values), group in sharing.items():
            is_side = any(axis.is_side for axis in group)
            self.open.append(size := Open(len(self.open), name or label, values, is_side))
            sizes |= dict.fromkeys(group, size)
        self.of_inputs = [[sizes[axis] for axis in shape] for shape in axes]
        self.symbols = [sizes[axis] for axis in every if axis.is_symbol]
        """The sizes that the model leaves open, in the order in which a plan takes them."""

    def at(self, sizes: Sequence[Any]) -> list[list[Any]]:
        """Each input's shape, given the open sizes as numbers or as arrays of them."""
        return [filled(shape, sizes) for shape in self.of_inputs]

    def elements(self, sizes: Sequence[Any]) -> Any:
        """Of all the inputs together, in floating point."""
        return sum(math.prod(shape, start=1.0) for shape in self.at(sizes))

    def describe(self, sizes: Sequence[int]) -> str:
        return ", ".join(f"{size.name} = {sizes[size.number]}" for size in self.open)


def filled(shape: Sequence[int | Open], sizes: Sequence[Any]) -> list[Any]:
    """`shape`, with one of `sizes` in place of each open size."""
    return [sizes[size.number] if isinstance(size, Open) else size for size in shape]


def _shared_range(axis: _Axis, every: Sequence[_Axis]) -> range:
    """The first that is given under its name, or else one that suits all the axes of that name."""
    namesakes = [other for other in every if other.name == axis.name] if axis.name else [axis]
    usual = range(min(a.usual.start for a in namesakes), max(a.usual.stop for a in namesakes))
    return next((other.values for other in namesakes if other.values), usual)


def _axes(info: TensorInfo, given: Any) -> list[_Axis]:
    subject = f"input {info.name!r}"
    if info.dtype is None or info.dtype.kind in "Oc":
        raise ModelError(f"{subject} is a {info.type}, which cannot be exported")
    if given is None and not info.has_rank:
        raise ArgumentError(f"the model does not say how many axes {subject} has: give its shape")
    if not isinstance(given, Sequence | None) or isinstance(given, str):
        raise ArgumentTypeError(f"the shape of {subject} must be a tuple, got {given!r}")
    sizes = [None] * len(info.shape) if given is None else given
    if info.has_rank and len(sizes) != len(info.shape):
        raise ArgumentError(f"{subject} must have {len(info.shape)} axes, as in {info.shape}")
    axes = []
    for number, size in enumerate(sizes):
        declared = info.shape[number] if info.has_rank else None
        name, values = _name_and_range(f"a size of {subject}", size)
        if isinstance(declared, int):
            if values not in {None, fixed := range(declared, declared + 1)}:
                raise ArgumentError(
                    f"{subject} has the shape {info.shape}, which fixes axis {number}"
                )
            values = fixed
        elif not name and _is_name(declared) and info.shape.count(declared) == 1:
            name = str(declared)
        is_side = number > 0 and len(sizes) > 3
        usual = (
            _SIDES if is_side and number > 1 else _BATCHES if is_side or not number else _LENGTHS
        )
        label = f"{info.name}[{number}]"
        axes.append(_Axis(label, name, values, usual, is_side, not isinstance(declared, int)))
    return axes


def _is_name(size: object) -> bool:
    """Converters write "?" or "-1" for sizes that have nothing to do with each other."""
    return isinstance(size, str) and any(map(str.isalpha, size))


def _name_and_range(subject: str, size: Any) -> tuple[str, range | None]:
    match size:
        case None:
            return "", None
        case str() if _is_name(size):
            return size, None
        case (str(name), values) if _is_name(name):
            return name, _as_range(subject, values)
    return "", _as_range(subject, size)


def _as_range(subject: str, size: Any) -> range:
    if isinstance(size, range) and (not size or size.step < 0):
        raise ArgumentError(f"{subject} must be a range that goes upward, got {size}")
    ends, step = ((size[0], size[-1]), size.step) if isinstance(size, range) else ((size, size), 1)
    first, last = (whole_number(subject, end, least=0) for end in ends)
    return range(first, last + 1, step if last > first else 1)
