"""What a trace keeps of its tensors and numbers, any of which may be left open until a call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from weldnn.core.arrays import Shape
from weldnn.core.dtype import BFLOAT16, FLOAT32, UINT8
from weldnn.runtime.regions import dense_strides
from weldnn.torch import private

DTYPES = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16}
"""Those that weldnn takes."""
INPUT_DTYPES = DTYPES | {torch.uint8: UINT8}
"""Those of a segment's inputs. Images often come as bytes."""


@dataclass(frozen=True, slots=True)
class Open:
    """The number at this position among a call's `Sizes`."""

    position: int


@dataclass(frozen=True, slots=True)
class Form:
    """A tensor without its elements. One that is sparse or lazily negated has no strides."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...] | None
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(x: Tensor) -> "Form":
        is_plain = x.layout == torch.strided and not x.is_neg()
        return Form(tuple(x.shape), x.stride() if is_plain else None, x.dtype, x.device)

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides or (), dense_strides(self.shape), strict=False)
        return all(size == 1 or stride == dense for size, stride, dense in axes)


class Sizes:
    """The open numbers of a trace, as one call has them. A trace for one shape has none."""

    def __init__(self, numbers: Any = (), symbols: Sequence[int] = ()) -> None:
        self.numbers = numbers
        """By position. While a graph is built for open sizes, they are weldnn's `Size`s."""
        self.symbols = tuple(symbols)
        """The sizes from which the numbers follow."""

    def fill(self, thing: Any) -> Any:
        """With plain numbers, in forms and in containers too."""
        return fx.node.map_aggregate(thing, self._fill_leaf) if self.symbols else thing

    def result(self, node: fx.Node) -> Any:
        """A form, a sequence of them, or a number."""
        return self.fill(node.meta.get("val"))

    def shape(self, node: fx.Node) -> Shape:
        """That of the node's result, which is a tensor."""
        return self._fill_axes(node.meta["val"].shape)

    def _fill_leaf(self, leaf: Any) -> Any:
        if type(leaf) is Form:
            strides = leaf.strides and self._fill_axes(leaf.strides)
            return Form(self._fill_axes(leaf.shape), strides, leaf.dtype, leaf.device)
        return self.numbers[leaf.position] if type(leaf) is Open else leaf

    def _fill_axes(self, axes: tuple[Any, ...]) -> Shape:
        return tuple([self.numbers[n.position] if type(n) is Open else n for n in axes])


def kind_of(x: Any) -> tuple[Any, ...]:
    """All of an argument that a trace depends on, but for its `numbers_of`."""
    if isinstance(x, Tensor):
        flags = x.requires_grad, x.is_neg(), x.is_conj(), private.is_unstored_zero(x)
        return type(x), x.layout, x.ndim, x.dtype, x.is_cpu or x.device, flags
    if isinstance(x, tuple | list):
        return tuple((kind_of(part), numbers_of(part)) for part in x)
    return (int,) if type(x) is int else (type(x), x)


def numbers_of(x: Any) -> tuple[Any, ...]:
    """Those that may be open: a tensor's sizes and then its strides, or a whole number itself."""
    if isinstance(x, Tensor):
        return (*x.shape, *x.stride()) if x.layout is torch.strided else tuple(x.shape)
    return (x,) if type(x) in {int, torch.SymInt} else ()
