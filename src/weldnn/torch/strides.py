"""The strides that eager mode gives an operator's results.

Fake tensors only estimate them, and are often wrong for operands in an unusual layout. The real
kernel is then asked.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from weldnn.core.arrays import Shape
from weldnn.runtime.regions import dense_strides, strides_in_order
from weldnn.torch import private
from weldnn.torch.forms import DTYPES, Form, Sizes
from weldnn.torch.symbols import dense_order

aten = torch.ops.aten
_NOT_ASKED = {torch.Tag.pointwise, torch.Tag.nondeterministic_seeded}
_CONVOLUTION, _IN_PLACE_NORM = aten.convolution.default, aten._native_batch_norm_legit.default
_BATCH_NORMS = {
    _IN_PLACE_NORM: (1, 1),
    aten._native_batch_norm_legit_functional.default: (1, 1, 1, 1),
    aten._native_batch_norm_legit_no_training.default: (0, 0),
}
"""For each side result, its elements to a channel."""
_ACTIVATIONS = {
    getattr(aten, name + suffix).default
    for name in ("relu", "hardtanh", "leaky_relu", "elu", "gelu", "silu", "hardswish", "sigmoid")
    for suffix in ("", "_")
}
_RESIZES = {aten.upsample_bilinear2d.default, aten.upsample_bicubic2d.default}
_SYMBOLIC_IN_PYTHON = {aten.constant_pad_nd.default, aten.copy_.default, aten.rot90.default}
"""Their forms for fake tensors in C++ fix or refuse symbols, and those in Python do not."""

Answers = dict[str, list[Shape | None]]
"""The strides that kernels gave. Layers repeat, so a trace asks each question once."""


def run_with_eager_strides(node: fx.Node, args: Any, kwargs: Any, answers: Answers) -> Any:
    """Runs the node's operator on fake tensors."""
    op: Any = node.target
    operands = [x for x in private.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if (results := known_results(op, args, kwargs)) is not None:
        return results
    is_open = op in _SYMBOLIC_IN_PYTHON and any(map(has_symbols, operands))
    with private.with_python_kernels() if is_open else nullcontext():
        results = op(*args, **kwargs)
    if all(map(_is_usual, operands)) or not _may_ask(op, operands):
        return results
    question = node.meta["question"] = fx.node.map_aggregate((op, args, kwargs), _as_form)
    strides = _ask(fx.node.map_aggregate(question, _at_hand), answers)
    fakes, structure = private.tree_flatten(results)
    return private.tree_unflatten([*map(_restrided, fakes, strides)], structure)


def has_eager_strides(graph: fx.Graph, sizes: Sizes) -> bool:
    """Whether the kernels that were asked say the same at these sizes. No guard covers them."""
    answers: Answers = {}
    for node in graph.nodes:
        if "question" in node.meta:
            traced = [getattr(x, "strides", None) for x in private.tree_leaves(sizes.result(node))]
            if traced != _ask(sizes.fill(node.meta["question"]), answers):
                return False
    return True


def is_dense(x: Any) -> bool:
    """It has no gaps and no repeats, so a copy has the same strides."""
    if not isinstance(x, Tensor):
        return False
    is_plainly_so = has_symbols(x) and x.is_contiguous()  # which takes far less algebra
    return is_plainly_so or torch.empty_like(x).stride() == x.stride()


def has_symbols(x: Tensor) -> bool:
    return not all(type(n) is int for n in x.shape)


def _is_usual(x: Tensor) -> bool:
    if x.layout != torch.strided:
        return True
    return x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)


def _may_ask(op: Any, operands: list[Tensor]) -> bool:
    """Whether running it on zeros is harmless, and can tell anything new."""
    makes_results = not (op.is_view or private.written_arguments(op))
    is_plain = op.namespace == "aten" and _NOT_ASKED.isdisjoint(op.tags)
    return makes_results and is_plain and all(x.is_cpu and x.is_floating_point() for x in operands)


def _are_ordinary(operands: Sequence[Tensor]) -> bool:
    """A norm's vectors are float32 or of its image's type."""
    vectors = {x.dtype for x in operands[1:]}
    agree = vectors <= {torch.float32} or vectors == {operands[0].dtype}
    return agree and all(
        x.is_cpu and x.dtype in DTYPES and x.layout == torch.strided for x in operands
    )


def known_results(op: Any, args: Any, kwargs: Any) -> Any:
    """A common operator's results on fake tensors, or None if PyTorch has to work them out.

    It would spell out their arithmetic, which is most of a trace's time.
    """
    is_pointwise = op in _ACTIVATIONS or (op is aten.clone.default and not kwargs)
    if not (is_pointwise or op in _BATCH_NORMS or op in _RESIZES or op is _CONVOLUTION):
        return None
    operands = [x for x in args if isinstance(x, Tensor)]
    if not (_are_ordinary(operands) and all(map(_is_usual, operands))):
        return None
    x = operands[0]
    if op is _CONVOLUTION:
        return _convolved(*args)
    if is_pointwise and private.written_arguments(op):
        return x
    if op not in _BATCH_NORMS and 1 in x.shape[1:]:  # they differ in the strides of such axes
        return None
    layout = torch.contiguous_format if x.is_contiguous() else torch.channels_last
    if op in _RESIZES:
        if x.ndim != 4 or not all(n > 0 for n in (*x.shape, *args[1])):  # PyTorch's to refuse
            return None
        shape = *x.shape[:2], *args[1]
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device, memory_format=layout)
    if is_pointwise:
        return y
    is_frozen = op is _IN_PLACE_NORM and not args[5]
    counts = (0, 0) if is_frozen else _BATCH_NORMS[op]
    return y, *(operands[-1].new_empty(x.shape[1] * count) for count in counts)


def _convolved(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor | None:
    """Row-major operands give a row-major result, whichever kernel their sizes would choose."""
    (*geometry, transposed, _, groups), rank = settings, x.ndim - 2
    is_plain = not transposed and weight.ndim == x.ndim > 2 and x.dtype == weight.dtype
    if not (is_plain and _is_row_major(x) and _is_row_major(weight)):
        return None
    stride, padding, dilation = ([*each] * (rank if len(each) == 1 else 1) for each in geometry)
    outputs, inputs, *kernel = weight.shape
    counts = groups, outputs, inputs, *kernel, *stride, *dilation, *(cells + 1 for cells in padding)
    if not len(stride) == len(padding) == len(dilation) == rank or any(n < 1 for n in counts):
        return None
    if outputs % groups or x.shape[1] != inputs * groups:
        return None
    if bias is not None and (bias.shape, bias.dtype) != ((outputs,), x.dtype):
        return None
    axes = zip(x.shape[2:], kernel, padding, dilation, strict=True)
    slacks = [n + 2 * p - d * (k - 1) - 1 for n, k, p, d in axes]
    if any(n < 1 for n in x.shape) or any(slack < 0 for slack in slacks):
        return None
    size = [slack // step + 1 for slack, step in zip(slacks, stride, strict=True)]
    return torch.empty((x.shape[0], outputs, *size), dtype=x.dtype, device=x.device)


def _is_row_major(x: Tensor) -> bool:
    """Axes of size 1 count too, since PyTorch tells channels-last by them."""
    return _all_at_hand(x.stride()) == dense_strides(_all_at_hand(x.shape)) and x.is_contiguous()


def _as_form(x: Any) -> Any:
    return Form(tuple(x.shape), x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else x


def _at_hand(x: Any) -> Any:
    if isinstance(x, Form):
        return replace(x, shape=_all_at_hand(x.shape), strides=_all_at_hand(x.strides or ()))
    return private.value_at_hand(x)


def _all_at_hand(numbers: Sequence[Any]) -> Shape:
    return tuple(map(private.value_at_hand, numbers))


def _ask(question: Any, answers: Answers) -> list[Shape | None]:
    if (key := repr(question)) not in answers:
        with private.without_dispatch_modes():
            op, args, kwargs = fx.node.map_aggregate(question, _zeros)
            real = private.tree_leaves(op(*args, **kwargs))
        answers[key] = [y.stride() if isinstance(y, Tensor) else None for y in real]
    return answers[key]


def _zeros(x: Any) -> Any:
    if not isinstance(x, Form):
        return x
    return torch.empty_strided(x.shape, x.strides or (), dtype=x.dtype, device="cpu").zero_()


def _restrided(fake: Any, strides: Shape | None) -> Any:
    if strides is None or _all_at_hand(fake.stride()) == strides:
        return fake
    if (order := dense_order(_all_at_hand(fake.shape), strides)) is not None:
        strides = strides_in_order(fake.shape, order)  # so that they follow open sizes
    return fake.new_empty_strided(fake.shape, strides)
