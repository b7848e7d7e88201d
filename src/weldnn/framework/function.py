"""What a front end hands to a framework's bridge: a graph for any shapes of its inputs."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from weldnn.core.arrays import Shape
from weldnn.core.dtype import DType
from weldnn.graph.ir import Graph

PartialShape = tuple[int | None, ...]
"""A shape of which only a run knows some sizes."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TensorFunction:
    """A function from C-contiguous tensors to C-contiguous tensors."""

    build: Callable[[Sequence[Shape]], Graph]
    """Its graph for inputs of these shapes, whose sizes may be open."""
    plain: Callable[..., Sequence[Any]]
    """The same function in the framework's own operators, for derivatives that plans lack."""
    output_shapes: Callable[[Sequence[PartialShape]], Sequence[PartialShape]]
    output_dtypes: Sequence[DType]
    differentiable: int
    """So many outputs, the first ones, take gradients. The others are statistics."""
    has_backward: bool = True
    """Whether its graph can be differentiated. If not, all derivatives are those of `plain`."""
    open_axes: Sequence[Shape] = ()
    """For each of the first inputs, the axes whose sizes one plan should cover."""
    weights: Collection[int] = ()
    """The positions of the inputs that seldom change."""
    state: Collection[int] = ()
    """The positions of the inputs that only the statistics depend on."""

    def open_sizes(self, shapes: Sequence[Shape]) -> tuple[int, ...]:
        """The sizes of the open axes, in order."""
        given = zip(shapes, self.open_axes, strict=False)
        return tuple(shape[axis] for shape, axes in given for axis in axes)

    def resized(self, shapes: Sequence[Shape], sizes: Iterable[int]) -> tuple[Shape, ...]:
        """The shapes, with these sizes on the open axes."""
        given, remaining = zip_longest(shapes, self.open_axes, fillvalue=()), iter(sizes)
        return tuple(
            tuple(next(remaining) if axis in axes else n for axis, n in enumerate(shape))
            for shape, axes in given
        )
