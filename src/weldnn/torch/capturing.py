"""Helps Dynamo to keep sizes open, and to capture such a graph sooner. Reports where it cannot.

Dynamo runs each call on fake tensors. With symbols that is most of its time, and some functions
fix the sizes that they meet, after which it captures the model again for each.
"""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, fx

from weldnn.torch import private
from weldnn.torch.report import FixedSize, fixed_sizes
from weldnn.torch.strides import known_results
from weldnn.torch.symbols import OPEN_SIZE_FORMS

_MOST_SIZES_KEPT = 4096
_first_sizes: dict[Hashable, int] = {}
"""For each axis of each frame's inputs, its size in the first graph that has a number there."""


def run_on_fakes(run: Callable[[], Any], node: fx.Node, args: Any, kwargs: Any) -> Any:
    """The result of a node of Dynamo's graph, which `run` computes in the usual way."""
    operands = [x for x in private.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if node.op != "call_function" or not all(map(private.is_plain_fake, operands)):
        return run()
    if node.target in OPEN_SIZE_FORMS and not all(type(n) is int for n in operands[0].shape):
        return OPEN_SIZE_FORMS[node.target](*args, **kwargs)
    if node.target not in _LAYERS:
        return run()
    with _Shortcuts():  # type: ignore[no-untyped-call]
        return run()


_LAYERS = {
    getattr(torch.nn.functional, name)
    for name in (
        *("conv1d", "conv2d", "conv3d", "batch_norm"),
        *("relu", "relu6", "hardtanh", "leaky_relu", "elu", "gelu", "silu", "hardswish"),
    )
}


class _Shortcuts(private.TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = known_results(op, args)
        return op(*args, **kwargs or {}) if results is None else results


def report_fixed_sizes(graph: fx.GraphModule) -> None:
    """Warn if Dynamo has captured a function again for a size that it could not keep open."""
    inputs = graph.graph.find_nodes(op="placeholder")
    tensors = {n: x for n in inputs if isinstance(x := n.meta.get("example_value"), Tensor)}
    owned = {node for node in tensors if private.is_module_input(node)}
    # Modules of one class share their function, and differ in their channels as in their weights.
    frame = private.frame_number(), *(str(tensors[node].shape) for node in inputs if node in owned)
    if len(_first_sizes) > _MOST_SIZES_KEPT:
        _first_sizes.clear()
    for node in (node for node in tensors if node not in owned):
        for axis, size in enumerate(tensors[node].shape):
            if not str(size).isdigit():
                continue
            first = _first_sizes.setdefault((frame, node.name, axis), int(size))
            place = private.place_that_fixed(size)
            if place and first != int(size) and (found := FixedSize(place)) not in fixed_sizes:
                fixed_sizes.append(found)
                warnings.warn(str(found), RuntimeWarning, stacklevel=1)


def forget_fixed_sizes() -> None:
    fixed_sizes.clear()
    _first_sizes.clear()
