"""From a stretch of Dynamo's graph to a functional graph of ATen operators, by AOTAutograd."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._functorch.aot_autograd import aot_export_module
from torch.fx.traceback import preserve_node_meta
from torch.nn import functional
from torch.utils import _pytree as pytree

from weldnn.core.locks import ForkSafeLock

aten = torch.ops.aten
_lock = ForkSafeLock()  # tracing patches state that all threads share


class Input(NamedTuple):
    """A result that is the tensor at this position among the inputs, and no copy of it."""

    position: int


class Trace(NamedTuple):
    module: fx.GraphModule
    """From the input tensors, to the new values of `mutated` and then the computed results."""
    mutated: list[int]
    results: list[Any]
    """Flattened. `Tensor`, the class, stands for the next computed one."""
    structure: pytree.TreeSpec


def trace(written: fx.GraphModule, arguments: Sequence[Any]) -> Trace:
    leaves, structure = pytree.tree_flatten(arguments)
    of_tensors = _OfTensors(written, leaves, structure)
    with _lock, torch.inference_mode(False), preserve_node_meta():
        tensors = [leaf.detach() for leaf in leaves if isinstance(leaf, Tensor)]
        module, signature = aot_export_module(of_tensors, tensors, trace_joint=False)
    assert isinstance(module, fx.GraphModule)
    if signature.input_tokens:
        raise RuntimeError("one of its operators has a side effect")
    mutated = [signature.user_inputs.index(x) for x in signature.user_inputs_to_mutate.values()]
    if of_tensors.viewed.intersection(mutated):
        raise RuntimeError("a result is a view of an input that is changed in place")
    _simplify(module.graph)
    return Trace(module, mutated, of_tensors.results, of_tensors.result_structure)


def _simplify(graph: fx.Graph) -> None:
    """Drop the checks of types that tracing has left, and turn splits into slices."""
    for node in graph.nodes:
        if node.target in {aten.split.Tensor, aten.split_with_sizes.default}:
            x, _, axis = (*node.args, 0)[:3]
            bounds = [0, *accumulate(part.shape[axis] for part in node.meta["val"])]
            for part in node.users.copy():
                index = part.args[1]
                part.target, part.args = aten.slice.Tensor, (x, axis, *bounds[index : index + 2])
            graph.erase_node(node)
        elif node.target is aten._assert_tensor_metadata.default:
            graph.erase_node(node)


class _OfTensors(torch.nn.Module):
    """A stretch as a function from tensors to tensors. It notes what else the stretch returns."""

    def __init__(self, written: fx.GraphModule, leaves: list[Any], structure: pytree.TreeSpec):
        super().__init__()
        self._interpreter, self._leaves, self._structure = _Keeping(written), leaves, structure

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given, positions = iter(tensors), {id(x): i for i, x in enumerate(tensors)}
        leaves = [next(given) if isinstance(x, Tensor) else x for x in self._leaves]
        results, self.result_structure = pytree.tree_flatten(
            self._interpreter.run(*pytree.tree_unflatten(leaves, self._structure))
        )
        results = [Input(positions[id(x)]) if id(x) in positions else x for x in results]
        computed = tuple(x for x in results if isinstance(x, Tensor))
        self.results = [Tensor if isinstance(x, Tensor) else x for x in results]
        self.viewed = {positions.get(id(x._base)) for x in computed}
        return computed


class _Keeping(fx.Interpreter):
    """Keeps resizing in one piece, where tracing would spell it out as indexing."""

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is functional.interpolate:
            return _spell_out_arguments(*args, **kwargs)
        return target(*args, **kwargs)


def _spell_out_arguments(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    sizes, factors = (
        value if value is None or isinstance(value, Sequence) else [value] * (input.ndim - 2)
        for value in (size, scale_factor)
    )
    return INTERPOLATE(
        input, sizes, factors, mode, align_corners, recompute_scale_factor, antialias
    )


_library = torch.library.Library("weldnn", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "interpolate(Tensor x, int[]? size, float[]? scale_factor, str mode, bool? align_corners,"
    " bool? recompute_scale_factor, bool antialias) -> Tensor"
)
torch.library.register_fake("weldnn::interpolate", functional.interpolate, lib=_library)
INTERPOLATE = torch.ops.weldnn.interpolate.default
"""Stands for `functional.interpolate` in traces, and is never run."""
