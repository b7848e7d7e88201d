"""A stretch of Dynamo's graph, compiled for one set of shapes, strides, types and modes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from weldnn.torch.options import Options
from weldnn.torch.partition import partition
from weldnn.torch.report import Fallback, fallback, record_fallbacks
from weldnn.torch.tracing import Input, trace

_BYTES_PER_NODE = 8192  # about what its Python objects and its steps take


class Specialization:
    def __init__(self, written: fx.GraphModule, arguments: Sequence[Any], options: Options) -> None:
        self._written, self._compiled = written.forward, None
        self._fallbacks: list[Fallback] = []
        self.nbytes = _BYTES_PER_NODE * len(written.graph.nodes)
        self._is_flat = all(isinstance(x, Tensor) for x in arguments)
        tensors = self._tensors(arguments)
        reason = _why_untraceable(tensors)
        self.takes_plain_tensors = self._is_flat and not reason
        if not reason:
            try:
                self._trace = trace(written, arguments)
            except Exception as error:  # noqa: BLE001 - PyTorch raises it again if it is the user's
                reason = f"it cannot be traced: {str(error).strip().splitlines()[0]}"
        if reason:
            calls = [node for node in written.graph.nodes if node.op.startswith("call")]
            self._fallbacks = [fallback(node, reason) for node in calls]
            return
        mutated = self._trace.mutated
        weights = {i for i, x in enumerate(tensors) if _belongs_to_module(x)}.difference(mutated)
        wanted = {i for i, x in enumerate(tensors) if x.requires_grad and torch.is_grad_enabled()}
        self._compiled, self._fallbacks = partition(self._trace.module, weights, wanted, options)
        self._copied = mutated if wanted else []
        self._may_overlap = [i for i in mutated if not _belongs_to_module(tensors[i])]

    def __call__(self, *arguments: Any) -> Any:
        record_fallbacks(self._fallbacks)
        tensors = self._tensors(arguments)
        if not self._compiled or any(_is_shared(tensors, i) for i in self._may_overlap):
            return self._written(*arguments)
        inputs = [*tensors]
        for i in self._copied:  # the backward pass may need the old value
            inputs[i] = inputs[i].clone()
        computed = iter(self._compiled(*inputs))
        for i in self._trace.mutated:
            tensors[i].copy_(next(computed))
        results = [
            next(computed) if x is Tensor else tensors[x.position] if isinstance(x, Input) else x
            for x in self._trace.results
        ]
        return pytree.tree_unflatten(results, self._trace.structure)

    def _tensors(self, arguments: Sequence[Any]) -> Sequence[Tensor]:
        if self._is_flat:
            return arguments
        return [x for x in pytree.arg_tree_leaves(*arguments) if isinstance(x, Tensor)]


def _why_untraceable(tensors: Sequence[Tensor]) -> str | None:
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "it is under a function transform"
    for x in tensors:
        if type(x) not in {Tensor, torch.nn.Parameter} or x.layout != torch.strided or x.is_neg():
            return "an input is not an ordinary dense tensor"
    return None


def _belongs_to_module(x: Tensor) -> bool:
    """Dynamo marks the parameters and buffers that it meets."""
    return isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")


def _is_shared(tensors: Sequence[Tensor], position: int) -> bool:
    """A trace assumes that changing one input changes no other."""
    storage = tensors[position].untyped_storage()
    return sum(x.untyped_storage() is storage for x in tensors) > 1
