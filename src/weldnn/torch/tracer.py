"""Finds a trace for the arguments at hand: a general one whose guards they pass, or a new one.

Wherever Dynamo has left a size open, the trace and its plans are general from the first call on, so
that the results' bits do not depend on which shapes came before.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from weldnn.torch.forms import Sizes, kind_of, numbers_of
from weldnn.torch.partition import Partitions
from weldnn.torch.strides import has_eager_strides
from weldnn.torch.symbols import Formulas, Symbols, open_places
from weldnn.torch.tracing import Trace, trace

_MOST_GENERAL_TRACES, _MOST_FAILURES = 32, 2
_REFUSES_SYMBOLS = "a function of PyTorch's that takes another way with symbols, or refuses them"


class Traced(NamedTuple):
    trace: Trace
    sizes: Sizes
    partitions: Partitions
    """Those made of this trace so far."""
    pinned_by: Sequence[str] = ()
    """Why it is for one shape, though Dynamo's graph is for many."""


@dataclass
class _General:
    key: Hashable
    trace: Trace
    formulas: Formulas
    degenerate: list[Any]
    partitions: Partitions

    def sizes(self, numbers: Sequence[tuple[int, ...]]) -> Sizes | None:
        sizes = self.formulas.sizes(numbers)
        if sizes is None or _degenerate(sizes) != self.degenerate:
            return None
        return sizes if has_eager_strides(self.trace.graph, sizes) else None


class Tracer:
    def __init__(self, written: fx.GraphModule) -> None:
        self._written, self._places = written, open_places(written)
        self._open_arguments = {position for position, _ in self._places}
        self._generals: list[_General] = []
        self._failures = 0

    def find(self, arguments: Sequence[Any], modes: Hashable) -> Traced:
        numbers = [*map(numbers_of, arguments)]
        closed = [row for i, row in enumerate(numbers) if i not in self._open_arguments]
        key = modes, *map(kind_of, arguments), *closed
        for general in self._generals:
            if general.key == key and (sizes := general.sizes(numbers)):
                return Traced(general.trace, sizes, general.partitions)
        exact = trace(self._written, arguments)
        if not any(numbers[position][index] > 1 for position, index in self._places):
            return Traced(exact, Sizes(), Partitions(exact))
        may_generalize = (
            len(self._generals) < _MOST_GENERAL_TRACES and self._failures < _MOST_FAILURES
        )
        found = self._generalize(key, arguments, exact) if may_generalize else None
        return found or Traced(exact, Sizes(), Partitions(exact), [_REFUSES_SYMBOLS])

    def _generalize(self, key: Hashable, arguments: Sequence[Any], exact: Trace) -> Traced | None:
        """Some of PyTorch's functions refuse symbols, or take another way with them."""
        try:
            symbols = Symbols(self._places, arguments)
            traced, formulas = trace(self._written, symbols.arguments, symbols), symbols.close()
            sizes = formulas.sizes([*map(numbers_of, arguments)])
        except Exception:  # noqa: BLE001 - plain numbers have passed, so it is not the user's
            sizes = None
        if not sizes or _spelled_out(traced, sizes) != _spelled_out(exact, Sizes()):
            self._failures += 1
            return None
        general = _General(key, traced, formulas, _degenerate(sizes), Partitions(traced, formulas))
        self._generals.append(general)
        return Traced(traced, sizes, general.partitions)


def _degenerate(sizes: Sizes) -> list[Any]:
    """PyTorch takes short cuts at sizes of 0 and 1, and does not guard them all."""
    return [n if type(n) is int and 0 <= n <= 1 else None for n in sizes.numbers]


def _spelled_out(traced: Trace, sizes: Sizes) -> list[Any]:
    numbers = {node: f"%{i}" for i, node in enumerate(traced.graph.nodes)}
    calls = [
        (
            node.target,
            repr(fx.map_arg(sizes.fill((node.args, node.kwargs)), numbers.__getitem__)),
            sizes.result(node),
            node in traced.active,
        )
        for node in numbers
    ]
    ends = traced.mutated, traced.statistics, traced.writers, traced.structure, traced.refused
    return [*calls, *ends, repr(traced.results_at(sizes))]
