"""A stretch of Dynamo's graph, compiled for one set of shapes, strides, types and modes."""

import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, fx

from weldnn.torch import private
from weldnn.torch.options import Options
from weldnn.torch.report import Fallback, fallback, record_fallbacks, record_pins
from weldnn.torch.strides import is_dense
from weldnn.torch.tracer import Traced
from weldnn.torch.tracing import Input

_BYTES_PER_NODE = 8192  # about what its Python objects and its steps take


class Specialization:
    """`cut` gives a function that runs the stretch, but as written at these nodes, for reasons."""

    def __init__(
        self,
        written: fx.GraphModule,
        arguments: Sequence[Any],
        options: Options,
        find_trace: Callable[[], Traced],
        cut: Callable[[frozenset[tuple[fx.Node, str]]], Callable[..., Any]],
    ) -> None:
        self._written: Callable[..., Any] = written.forward
        self._compiled = self._failure = None
        self._fallbacks: list[Fallback] = []
        self.nbytes = _BYTES_PER_NODE * len(written.graph.nodes)
        self._is_flat = all(isinstance(x, Tensor) for x in arguments)
        tensors = self._tensors(arguments)
        reason = _why_untraceable(tensors)
        self.takes_plain_tensors = self._is_flat and not reason
        if not reason:
            try:
                with private.without_tracing_logs():
                    self._trace, sizes, partitions, pinned_by = find_trace()
            except Exception as error:  # noqa: BLE001 - PyTorch raises it again if it is the user's
                self._failure = f"{type(error).__name__}: {error}".strip().splitlines()[0]
                reason = f"it cannot be traced: {self._failure}"
        if reason:
            calls = [node for node in written.graph.nodes if node.op.startswith("call")]
            self._fallbacks = [fallback(node, reason) for node in calls]
            return
        if self._trace.refused:
            self._written = cut(frozenset(self._trace.refused.items()))
            return
        mutated = self._trace.mutated
        owned = {i for i, x in enumerate(tensors) if private.belongs_to_module(x)}
        learning = {i for i in owned if tensors[i].requires_grad and torch.is_grad_enabled()}
        weights = {i for i in owned.difference(mutated, learning) if is_dense(tensors[i])}
        partition = partitions.find(sizes, frozenset(weights), options)
        self._compiled, self._fallbacks = partition.bound(sizes), partition.fallbacks
        self._pinned_by = [*pinned_by, *partition.pinned_by]
        self._results = self._trace.results_at(sizes)
        self._copied = mutated if self._trace.active else []
        self._may_overlap = [i for i in mutated if i not in owned]
        self._cut = cut
        self._is_autocast = torch.is_autocast_enabled("cpu")
        """If so, the trace holds its casts already."""

    def __call__(self, *arguments: Any) -> Any:
        tensors = self._tensors(arguments)
        if self._compiled and any(_is_shared(tensors, i) for i in self._may_overlap):
            return self._cut(frozenset(self._trace.writers.items()))(*arguments)
        record_fallbacks(self._fallbacks)
        if not self._compiled:
            returned = self._written(*arguments)
            if self._failure:  # only now is it clear that the error was not the user's
                _warn_once(self._failure)
            return returned
        record_pins(self._pinned_by)
        inputs = [*tensors]
        for i in self._copied:  # the backward pass may need the old value
            inputs[i] = inputs[i].clone()
        with torch.autocast("cpu", enabled=False) if self._is_autocast else nullcontext():
            computed = iter(self._compiled(*inputs))
        if self._trace.mutated:
            self._write_back(tensors, dict(zip(self._trace.mutated, computed, strict=False)))
        results = [
            next(computed) if x is Tensor else tensors[x.position] if isinstance(x, Input) else x
            for x in self._results
        ]
        return private.tree_unflatten(results, self._trace.structure)

    def _write_back(self, tensors: Sequence[Tensor], values: dict[int, Tensor]) -> None:
        """Write the new values of inputs, so that checkpointing repeats what eager mode's would."""
        statistics, repeated = self._trace.statistics, self._trace.repeated

        def write(positions: Collection[int]) -> None:
            for i in positions:
                (tensors[i].data if i in statistics else tensors[i]).copy_(values[i])

        if repeated:
            write(repeated)
            torch.ones((), requires_grad=True).exp()  # saves a tensor
        write(values.keys() - repeated)

    def _tensors(self, arguments: Sequence[Any]) -> Sequence[Tensor]:
        if self._is_flat:
            return arguments
        return [x for x in private.tree_leaves(arguments) if isinstance(x, Tensor)]


@lru_cache
def _warn_once(failure: str) -> None:
    message = f"weldnn cannot trace part of this model, so PyTorch runs that part. {failure}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _why_untraceable(tensors: Sequence[Tensor]) -> str | None:
    if private.is_transformed():
        return "it is under a function transform"
    for x in tensors:
        is_plain = type(x) in {Tensor, torch.nn.Parameter} and x.layout == torch.strided
        is_lazy = x.is_neg() or x.is_conj() or private.is_unstored_zero(x)
        if not is_plain or is_lazy or x.is_quantized:
            return "an input is not an ordinary dense tensor"
    return None


def _is_shared(tensors: Sequence[Tensor], position: int) -> bool:
    """A trace assumes that changing one input changes no other."""
    storage = tensors[position].untyped_storage()
    return sum(x.untyped_storage() is storage for x in tensors) > 1
