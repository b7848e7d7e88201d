"""Helps Dynamo to keep sizes open, and to capture such a graph sooner. Reports where it cannot.

Dynamo runs each call on fake tensors. With symbols that is most of its time, and some functions
fix the sizes that they meet, after which it captures the model again for each.
"""

import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from weldnn.core.concurrency.collector import collector_paused
from weldnn.torch import private
from weldnn.torch.report import FixedSize, fixed_sizes
from weldnn.torch.strides import has_symbols, known_results
from weldnn.torch.symbols import OPEN_SIZE_FORMS

_MOST_COLOURS = 4
_MOST_SIZES_KEPT = 4096
_first_sizes: dict[Hashable, int] = {}
"""For each axis of each frame's inputs, its size in the first graph that has a number there."""


@contextmanager
def capturing(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Surrounds Dynamo's capture of one frame, whose variables hold these modules.

    Two `Sequential`s, such as a generator and its critic, share one function. Unless their weights
    have the same shapes they share no graph, so one's input is no new size of the other's.
    """
    weights = (weight for module in modules for weight in module.parameters())
    kind = hash(tuple(weight.shape for weight in weights if not nn.parameter.is_lazy(weight)))
    with (
        collector_paused(),
        private.running_nodes_by(_run_on_fakes),
        private.opening_axes_by(_axes_to_open, kind),
    ):
        yield


def _axes_to_open(shape: Sequence[int], changed: Collection[int]) -> Collection[int]:
    """Both sides of a picture once one has changed, which saves a capture for the other.

    A strip, such as a line of text or a spectrogram, usually keeps its short side.
    """
    sides = range(2, len(shape))
    if len(sides) < 2 or shape[1] > _MOST_COLOURS or not any(axis in changed for axis in sides):
        return ()
    return sides if max(shape[2:]) <= 2 * min(shape[2:]) else ()


def _run_on_fakes(run: Callable[[], Any], node: fx.Node, args: Any, kwargs: Any) -> Any:
    """The result of a node of Dynamo's graph, which `run` computes in the usual way."""
    operands = [x for x in private.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if node.op != "call_function" or not all(map(private.is_plain_fake, operands)):
        return run()
    if node.target in _POOLS and has_symbols(operands[0]) and _is_global(node, args, kwargs):
        image = node.args[0] if node.args else node.kwargs["input"]
        node.target, node.args, node.kwargs = _POOLS[node.target].adaptive, (image, 1), {}
        return node.target(operands[0], 1)
    if node.target in OPEN_SIZE_FORMS and has_symbols(operands[0]):
        return OPEN_SIZE_FORMS[node.target](*args, **kwargs)
    if node.target not in _LAYERS or not operands:
        return run()
    with private.without_cached_fakes(operands[0]), _Shortcuts():  # type: ignore[no-untyped-call]
        return run()


class _Pool(NamedTuple):
    rank: int
    adaptive: Callable[..., Tensor]
    settings: Sequence[str]


_WINDOW = "input", "kernel_size", "stride", "padding"
_SETTINGS = {
    "avg": (*_WINDOW, "ceil_mode", "count_include_pad", "divisor_override"),
    "max": (*_WINDOW, "dilation", "ceil_mode", "return_indices"),
}
_PLAIN = {"padding": 0, "dilation": 1, "divisor_override": None, "return_indices": False}
_POOLS = {
    getattr(home, name): _Pool(rank, getattr(functional, f"adaptive_{name}"), settings)
    for kind, settings in _SETTINGS.items()
    for rank in (1, 2, 3)
    for name in [f"{kind}_pool{rank}d"]
    for home in (torch, functional)
    if hasattr(home, name)
}


def _is_global(node: fx.Node, args: Any, kwargs: Any) -> bool:
    """Whether a pool's window is open and is the whole image, as in `avg_pool1d(x, x.size(2))`.

    PyTorch fixes the sizes of a window, which an adaptive pool does not have.
    """
    rank, _, names = _POOLS[node.target]
    given = dict(zip(names, args, strict=False)) | kwargs
    lists = {name: x if isinstance(x, Sequence) else [x] for name, x in given.items()}
    window = [*lists.get("kernel_size", ())]
    is_plain = all(x == plain for name, plain in _PLAIN.items() for x in lists.get(name, ()))
    if not is_plain or all(type(n) is int for n in window):
        return False
    return window * (rank if len(window) == 1 else 1) == [*given["input"].shape[-rank:]]


_LAYERS = {
    getattr(functional, name)
    for name in (
        *("conv1d", "conv2d", "conv3d", "batch_norm"),
        *("relu", "relu6", "hardtanh", "leaky_relu", "elu", "gelu", "silu", "hardswish"),
    )
}


class _Shortcuts(private.TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = known_results(op, args, kwargs)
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
