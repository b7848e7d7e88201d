"""Symbols for the sizes that Dynamo has seen change, on which a stretch is traced once for many.

They are PyTorch's, since its own code decides what a call comes to, and leaves a guard wherever it
asks about a size. They are not Dynamo's, whose guards were closed before the trace began.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from weldnn.runtime.regions import order_of, strides_in_order
from weldnn.torch import private
from weldnn.torch.forms import Open, Sizes, numbers_of

_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
_LEAST_SYMBOL = 2  # PyTorch's symbols are never 0 or 1, which broadcast and have any strides

Place = tuple[int, int]
"""An argument's position, and a position among its `numbers_of`."""


@dataclass(frozen=True)
class Resized:
    """Stands for a tensor like this one, in other sizes."""

    tensor: Tensor
    shape: Sequence[Any]
    strides: Sequence[Any]


def open_places(written: fx.GraphModule) -> dict[Place, str]:
    """Each number that Dynamo has made symbolic, with its formula."""
    inputs = written.graph.find_nodes(op="placeholder")
    return {
        (position, index): str(number)
        for position, node in enumerate(inputs)
        for index, number in enumerate(numbers_of(node.meta.get("example_value")))
        if isinstance(number, torch.SymInt) and not str(number).isdigit()
    }


class Symbols:
    """`arguments` are the given ones, with symbols at the open places."""

    def __init__(self, places: dict[Place, str], given: Sequence[Any]) -> None:
        self.environment = private.new_shape_environment()
        self._places = places
        self._symbols: dict[str, tuple[Place, torch.SymInt]] = {}
        self._opened: dict[Any, tuple[Open, Any]] = {}
        self._expected: dict[int, tuple[Any, ...]] = {}
        self.arguments = [*given]
        for position in dict.fromkeys(position for position, _ in places):
            self.arguments[position] = self._stand_in(position, given[position])

    def opened(self, number: Any) -> Any:
        """What a trace keeps in place of a symbolic number."""
        if not isinstance(number, _SYMBOLIC):
            return number
        new = Open(len(self._opened)), number
        return self._opened.setdefault(private.formula_of(number), new)[0]

    def close(self) -> "Formulas":
        expected = {i: tuple(map(self.opened, row)) for i, row in self._expected.items()}
        places, symbols = zip(*self._symbols.values(), strict=True)
        numbers = [number for _, number in self._opened.values()]
        evaluate = private.evaluator(self.environment, symbols, numbers)
        return Formulas(places, expected, evaluate, private.interpreter(symbols, numbers))

    def _stand_in(self, position: int, x: Any) -> Any:
        numbers = numbers_of(x)

        def symbol(index: int) -> Any:
            name = self._places.get((position, index))
            if name is None or numbers[index] < _LEAST_SYMBOL:
                return numbers[index]
            if name not in self._symbols:
                made = private.new_symbol(self.environment, numbers[index], len(self._symbols))
                self._symbols[name] = (position, index), made
            return self._symbols[name][1]

        if not isinstance(x, Tensor):
            self._expected[position] = (symbol(0),)
            return symbol(0)
        shape = [*map(symbol, range(x.ndim))]
        order = dense_order(x.shape, x.stride())
        gapped = map(symbol, range(x.ndim, len(numbers)))
        strides = [*gapped] if order is None else strides_in_order(shape, order)
        self._expected[position] = (*shape, *strides)
        return Resized(x, shape, strides)


@dataclass(frozen=True)
class Formulas:
    """From a call's arguments to a trace's open numbers."""

    places: Sequence[Place]
    """Where each symbol is read."""
    expected: dict[int, tuple[Any, ...]]
    """The `numbers_of` each argument that has open ones."""
    evaluate: private.Evaluator
    interpret: private.Interpreter

    def sizes(self, numbers: Sequence[tuple[int, ...]]) -> Sizes | None:
        """Given the `numbers_of` each argument. None if they fail a guard."""
        symbols = [numbers[position][index] for position, index in self.places]
        if (results := self.evaluate(symbols)) is None:
            return None
        sizes = Sizes(results, symbols)
        is_expected = all(sizes.fill(row) == numbers[i] for i, row in self.expected.items())
        return sizes if is_expected else None

    def open_sizes(self, symbols: Sequence[Any]) -> Sizes:
        """The numbers as arithmetic on weldnn's symbols, to build a graph with."""
        return Sizes(_OnDemand(partial(self.interpret, symbols)), symbols)


class _OnDemand(dict[int, Any]):
    """Computes only the numbers that are read, since a float would pin its symbols."""

    def __init__(self, compute: Callable[[int], Any]) -> None:
        self._compute = compute

    def __missing__(self, position: int) -> Any:
        return self.setdefault(position, self._compute(position))


def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    rank = input.ndim - 2
    size, factors = (
        [*each] if isinstance(each, Sequence) else [each] * rank for each in (size, scale_factor)
    )
    if scale_factor is not None:
        factors = [*map(float, factors)]
        size = [*map(_scaled, input.shape[2:], factors)]
    corners = [] if mode == "nearest" else [bool(align_corners)]
    upsample = getattr(torch.ops.aten, f"upsample_{mode}{rank}d").default
    return upsample(input, size, *corners, *([None] * rank if recompute_scale_factor else factors))


def _scaled(size: Any, factor: float) -> Any:
    """In integers where that is the same, since they keep a plan's sizes open."""
    numerator, denominator = factor.as_integer_ratio()
    if denominator <= private.FINEST_FRACTION:
        return size * numerator // denominator
    return torch.sym_int(size * factor)  # type: ignore[no-untyped-call]


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    settings = kernel_size, () if stride is None else stride, padding, dilation, ceil_mode
    results = torch.max_pool1d_with_indices(input, *settings)
    return results if return_indices else results[0]


OPEN_SIZE_FORMS: dict[Any, Callable[..., Any]] = dict.fromkeys(
    [torch.max_pool1d, torch.nn.functional.max_pool1d], _max_pool1d
)
"""For functions that fix a size, their equivalents that do not. Dynamo is given these too."""
STAND_INS = {torch.nn.functional.interpolate: _interpolate, **OPEN_SIZE_FORMS}
"""For functions that refuse symbols. One that differs fails the comparison with a plain trace."""


def dense_order(shape: Sequence[int], strides: Sequence[int]) -> Sequence[int] | None:
    """The order of axes from which exactly these strides follow, if there is one."""
    # An axis of size 1 has the stride of the axis before it.
    order = order_of(tuple(2 * stride + (n > 1) for n, stride in zip(shape, strides, strict=True)))
    return order if strides_in_order(shape, order) == tuple(strides) else None
