"""Finds a trace for the arguments at hand: a general one whose guards they pass, or a new one.

Dynamo opens a size after one change, as from training's batch to validation's, and also where two
modules share a function. So a graph's first shape gets an exact trace, and only others a general
one. Under `dynamic=True` all get that, so that no bits depend on which shapes came before.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from weldnn.torch import private
from weldnn.torch.forms import Form, Open, Sizes, kind_of, numbers_of
from weldnn.torch.partition import Partitions
from weldnn.torch.strides import has_eager_strides
from weldnn.torch.symbols import Formulas, Symbols, open_places
from weldnn.torch.tracing import Trace, trace

_MOST_GENERAL_TRACES, _MOST_FAILURES = 32, 2
_REFUSES_SYMBOLS = "a function of PyTorch's that takes another way with symbols, or refuses them"
_TOO_MANY_CASES = "functions of PyTorch's that tell too many cases of sizes apart"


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
    degenerate: dict[int, int | None]
    """For each open size of a tensor, by position: the 0 or 1 that it was, or else None.

    PyTorch takes short cuts at those, and does not guard them all.
    """
    partitions: Partitions

    def sizes(self, numbers: Sequence[tuple[int, ...]]) -> Sizes | None:
        sizes = self.formulas.sizes(numbers)
        if sizes is None or _degenerate(sizes, self.degenerate) != self.degenerate:
            return None
        return sizes if has_eager_strides(self.trace.graph, sizes) else None


class Tracer:
    def __init__(self, written: fx.GraphModule, *, is_dynamic: bool) -> None:
        self._written, self._places = written, open_places(written)
        self._open_arguments = {position for position, _ in self._places}
        self._generals: list[_General] = []
        self._failures = 0
        self._exact_numbers: Sequence[tuple[int, ...]] | None = () if is_dynamic else None

    def find(self, arguments: Sequence[Any], modes: Hashable) -> Traced:
        numbers = [*map(numbers_of, arguments)]
        if self._exact_numbers in (None, numbers):
            self._exact_numbers, exact = numbers, trace(self._written, arguments)
            return Traced(exact, Sizes(), Partitions(exact))
        closed = [row for i, row in enumerate(numbers) if i not in self._open_arguments]
        key = modes, *map(kind_of, arguments), *closed
        for general in self._generals:
            if general.key == key and (sizes := general.sizes(numbers)):
                return Traced(general.trace, sizes, general.partitions, general.trace.pinned_by)
        exact = trace(self._written, arguments)
        if not any(numbers[position][index] > 1 for position, index in self._places):
            return Traced(exact, Sizes(), Partitions(exact))
        if len(self._generals) >= _MOST_GENERAL_TRACES:
            return Traced(exact, Sizes(), Partitions(exact), [_TOO_MANY_CASES])
        may_generalize = self._failures < _MOST_FAILURES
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
        degenerate = _degenerate(sizes, _open_extents(traced))
        general = _General(key, traced, formulas, degenerate, Partitions(traced, formulas))
        self._generals.append(general)
        return Traced(traced, sizes, general.partitions, traced.pinned_by)


def _open_extents(traced: Trace) -> set[int]:
    """The positions of the open numbers that are sizes of tensors."""
    results = private.tree_leaves([node.meta.get("val") for node in traced.graph.nodes])
    return {n.position for x in results if type(x) is Form for n in x.shape if type(n) is Open}


def _degenerate(sizes: Sizes, positions: Iterable[int]) -> dict[int, int | None]:
    return {i: sizes.numbers[i] if sizes.numbers[i] <= 1 else None for i in positions}


def _spelled_out(traced: Trace, sizes: Sizes) -> list[Any]:
    names, calls = dict[fx.Node, str](), list[Any]()
    for node in traced.graph.nodes:
        if _is_whole_view(node, sizes):
            names[node] = names[node.all_input_nodes[0]]
            continue
        names[node] = f"%{len(calls)}"
        operands = repr(fx.map_arg(sizes.fill((node.args, node.kwargs)), names.__getitem__))
        calls.append((node.target, operands, sizes.result(node), node in traced.active))
    ends = traced.mutated, traced.statistics, traced.writers, traced.structure, traced.refused
    return [*calls, *ends, repr(traced.results_at(sizes))]


def _is_whole_view(node: fx.Node, sizes: Sizes) -> bool:
    """Indexing skips a slice that takes everything, which with symbols it cannot know."""
    is_view = node.target in {torch.ops.aten.slice.Tensor, torch.ops.aten.alias.default}
    return is_view and sizes.result(node) == sizes.result(node.all_input_nodes[0])
