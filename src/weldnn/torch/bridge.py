"""Calls a segment on PyTorch's tensors, as one node of autograd's graph."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import BFLOAT16, UINT16
from weldnn.core.errors import WeldnnError
from weldnn.core.target import CACHE_LINE
from weldnn.framework.saved import check_seal, check_signature
from weldnn.framework.segment import Call, Segment, Signature, WeightCache, is_dense
from weldnn.torch import private
from weldnn.torch.forms import INPUT_DTYPES
from weldnn.torch.report import Fallback, record_fallbacks, record_pins, record_program
from weldnn.torch.threads import pytorchs_threads

_MOST_SIGNATURES = 64

# Modules of one class share Dynamo's graphs, so packed weights hang on a weight and die with it.
_weight_caches: Any = WeakTensorKeyDictionary()

_Form = tuple[Shape, Shape, torch.dtype]
"""A tensor's shape, strides and type."""


class Eager(NamedTuple):
    """A segment as PyTorch's operators."""

    run: Callable[..., Sequence[Tensor]]
    fallbacks: Sequence[Fallback]


class Sized(NamedTuple):
    sizes: tuple[int, ...]
    shapes: Sequence[Shape]
    """Those of the segment's inputs, at these open sizes."""


class Bridge:
    """`made` are the positions of the inputs that PyTorch computes on the way.

    Dynamo guards the others, but the form of these is not known for sure until they arrive. A
    segment with open sizes has a bridge for each set of them, which is given as `sized`.
    """

    def __init__(
        self,
        segment: Segment,
        made: Sequence[int],
        output_strides: Sequence[Shape],
        freeze: bool,
        eager: Callable[[], Eager],
        sized: Sized | None = None,
    ) -> None:
        self.segment, self.output_strides, self.eager = segment, output_strides, eager
        self._made, self._freeze = made, freeze
        self._sized = sized or Sized((), [x.shape for x in segment.graph.inputs])
        self._signatures: dict[Hashable, tuple[Signature, list[_Form]]] = {}

    def run(self, *inputs: Tensor) -> Sequence[Tensor]:
        segment = self.segment
        if segment.open_inputs:
            inputs = _with_dense(inputs, segment.open_inputs)
        addresses = _addresses(inputs)
        learns = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        key = learns, *(_key(inputs[i]) for i in self._made)
        signature, forms = self._signatures.get(key) or self._describe(key, inputs, learns)
        cache = _cache_of(inputs[segment.weights[-1]]) if segment.weights else segment.own_cache
        with pytorchs_threads():
            call = segment.call(signature, addresses, cache, check=learns or not self._freeze)
            record_program(call.compiled.program)
            record_pins(call.compiled.pinned_by)
            if not learns:
                return [*map(_as_tensor, call.infer(addresses), self.output_strides)]
        return _Differentiable.apply((self, call, forms), *inputs)  # type: ignore[no-any-return, no-untyped-call]

    def _describe(
        self, key: Hashable, inputs: Sequence[Tensor], learns: bool
    ) -> tuple[Signature, list[_Form]]:
        sizes, shapes = self._sized
        for x, value, shape in zip(inputs, self.segment.graph.inputs, shapes, strict=True):
            if (x.shape, INPUT_DTYPES.get(x.dtype), x.is_cpu) != (shape, value.dtype, True):
                raise WeldnnError(
                    f"{value.name or 'a tensor'} was traced as {value.dtype} of shape "
                    f"{shape}, but came as {x.dtype} of shape {tuple(x.shape)} on {x.device}"
                )
        wanted = tuple(i for i, x in enumerate(inputs) if learns and x.requires_grad)
        forms = [(tuple(x.shape), x.stride(), x.dtype) for x in inputs]
        if len(self._signatures) >= _MOST_SIGNATURES:
            self._signatures.clear()
        signature = Signature(tuple(strides for _, strides, _ in forms), wanted, sizes)
        self._signatures[key] = found = signature, forms
        return found


def _with_dense(inputs: Sequence[Tensor], positions: Collection[int]) -> tuple[Tensor, ...]:
    """The inputs, with a copy of each at these positions that has gaps or repeats."""
    dense = [*inputs]
    for i in positions:
        if not ((x := inputs[i]).is_contiguous() or is_dense(x.shape, x.stride())):
            dense[i] = x.clone()
    return tuple(dense)


def _cache_of(weight: Tensor) -> WeightCache:
    if (cache := _weight_caches.get(weight)) is None:
        cache = _weight_caches[weight] = WeightCache()
    return cache  # type: ignore[no-any-return]


class _Differentiable(torch.autograd.Function):
    """The block is a saved tensor, so autograd frees it, and checkpointing can drop it."""

    @staticmethod
    def forward(ctx: Any, run: tuple[Bridge, Call, list[_Form]], *inputs: Tensor) -> Any:
        bridge, call, ctx.input_forms = run
        ctx.bridge, ctx.call, ctx.compiled = bridge, call, call.compiled
        layout, sources, strides = (
            call.compiled.layout,
            call.compiled.sources,
            bridge.output_strides,
        )
        with pytorchs_threads():
            arrays, block = call.forward(
                _addresses(inputs), seal=private.has_foreign_saving_hooks()
            )
        outputs = tuple(map(_as_tensor, arrays, strides))
        ctx.inputs, ctx.block_shape = len(inputs), block.shape
        # Only a second derivative needs these, so changing one is no error before that.
        ctx.origins = {i: _origin(inputs[i]) for i in layout.copies if inputs[i].requires_grad}
        rest = {*range(len(inputs))}.difference(layout.referenced, layout.copies)
        ctx.others = {i: (_as_it_is_now(inputs[i]), private.version_of(inputs[i])) for i in rest}
        ctx.output_forms = [(outputs[i].shape, strides[i], outputs[i].dtype) for i in sources]
        ctx.save_for_backward(torch.from_numpy(block), *(inputs[i] for i in layout.referenced))
        ctx.mark_non_differentiable(*(y for i, y in enumerate(outputs) if i not in sources))
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *dys: Any) -> Any:
        """Dynamo would trace it, NumPy and all, where a compiled function calls `backward`."""
        compiled = ctx.compiled
        missing = {i for i in compiled.sources if dys[i] is None}
        if len(missing) == len(compiled.sources):
            return (None,) * (1 + ctx.inputs)
        if torch.is_grad_enabled():
            return None, *_differentiable_gradients(ctx, dys)
        # Zeros may join a gradient from within. Alone, an infinite slope would make them NaN.
        if not missing <= ctx.bridge.segment.inner_outputs:
            raise WeldnnError(
                "an operator passed gradients to only some of its operands, which the weldnn "
                "backend cannot follow: call it once for each, or under torch.compiler.disable"
            )
        block, inputs = _unpack(ctx, compiled.saved)
        call, keeps_graph = ctx.call, private.keeps_graph()
        if not keeps_graph:  # a loss that is kept for a log keeps this node
            ctx.others = ctx.origins = ctx.call = None
        saved = [_as_planned(inputs[i], *ctx.input_forms[i]) for i in compiled.saved]
        given = [
            block.new_empty_strided(*form[:2], dtype=form[2]).zero_()
            if i in missing
            else _as_planned(dys[i], *form)
            for i, form in zip(compiled.sources, ctx.output_forms, strict=True)
        ]
        with pytorchs_threads():
            operands = _addresses(saved), _addresses(given), block.numpy()
            arrays = call.backward(*operands, keeps_block=keeps_graph)
        gradients = dict(zip(compiled.reached, map(_from_array, arrays), strict=True))
        return None, *map(gradients.get, range(ctx.inputs))


def _unpack(ctx: Any, positions: Collection[int]) -> tuple[Tensor, dict[int, Tensor]]:
    """The block, and by position the inputs that autograd saved and the copies among these."""
    block, *referenced = ctx.saved_tensors
    block = _as_planned(block, ctx.block_shape, (1,), torch.uint8)
    if block.data_ptr() % CACHE_LINE or block.storage_offset():
        block = block.clone()
    with pytorchs_threads():
        check_seal(block.numpy())
    check_signature(block.numpy(), ctx.compiled.program.plan)
    layout, typed = ctx.compiled.layout, {dtype: block.view(dtype) for dtype in INPUT_DTYPES}
    inputs = dict(zip(layout.referenced, referenced, strict=True))
    for i in layout.copies.keys() & positions:
        (shape, _, dtype), (offset, strides) = ctx.input_forms[i], layout.copies[i]
        inputs[i] = typed[dtype].as_strided(shape, strides, offset // dtype.itemsize)
    return block, inputs


class _StandIn(torch.autograd.Function):
    """Has the memory and version of `value`, and passes its gradient to `x`. Unlike a view, it
    refers to neither."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy, None


def _stand_in(x: Tensor, value: Tensor) -> Tensor:
    with torch.enable_grad():
        return _StandIn.apply(x, value.detach())  # type: ignore[no-any-return, no-untyped-call]


def _as_it_is_now(x: Tensor) -> Tensor:
    """After `x += f(x)`, x owns the node of f. Were it kept there, neither would ever be freed."""
    if not x.requires_grad:
        return x.detach()
    return x if x.is_leaf else _stand_in(x, x)


def _origin(x: Tensor) -> Tensor:
    """A tensor that passes gradients on as `x` does now, and keeps no more memory alive."""
    return x if x.is_leaf else _stand_in(x, x.new_empty(()).expand(x.shape))


def _forward_inputs(ctx: Any) -> list[Tensor]:
    """All inputs as the forward pass had them, each in its place in autograd's graph."""
    _, found = _unpack(ctx, range(ctx.inputs))
    found |= {i: _stand_in(origin, found[i]) for i, origin in ctx.origins.items()}
    found |= {i: x for i, (x, _) in ctx.others.items()}
    inputs = [_as_planned(found[i], *form) for i, form in enumerate(ctx.input_forms)]
    has_changed = any(private.version_of(x) != version for x, version in ctx.others.values())
    if ctx.compiled.layout.checked:
        with pytorchs_threads():
            has_changed |= not ctx.call.has_same_weights(_addresses(inputs))
    if has_changed:
        raise WeldnnError(
            "a weight or an input was changed in place after the forward pass, "
            "which create_graph=True has to repeat"
        )
    return inputs


def _differentiable_gradients(ctx: Any, dys: Sequence[Tensor | None]) -> list[Tensor | None]:
    """PyTorch repeats the forward pass, and records its gradient."""
    # Through views, or an input that another was made from would get that one's gradient too.
    own, eager = [x.view_as(x) for x in _forward_inputs(ctx)], ctx.bridge.eager()
    record_fallbacks(eager.fallbacks)
    with torch.autocast("cpu", enabled=False):
        outputs, used = eager.run(*own), [i for i in ctx.compiled.sources if dys[i] is not None]
    reached = [i for i in ctx.compiled.reached if own[i].requires_grad]  # some may be frozen by now
    found = torch.autograd.grad(
        [outputs[i] for i in used],
        [own[i] for i in reached],
        [dys[i] for i in used],
        create_graph=True,
        allow_unused=True,
    )
    return [*map(dict(zip(reached, found, strict=True)).get, range(ctx.inputs))]


def _addresses(tensors: Sequence[Tensor]) -> list[int]:
    addresses = [*map(Tensor.data_ptr, tensors)]
    if 0 in addresses:
        shape = tuple(tensors[addresses.index(0)].shape)
        raise WeldnnError(f"a tensor of shape {shape} has no memory: was its storage freed?")
    return addresses


def _key(x: Tensor) -> Hashable:
    return x.shape, x.stride(), x.dtype, x.is_cpu, x.requires_grad


def _as_tensor(array: Array, strides: Shape) -> Tensor:
    """The strides can differ from the array's only along axes of size 1."""
    tensor = _from_array(array)
    return tensor if tensor.stride() == strides else tensor.as_strided_(array.shape, strides)


def _from_array(array: Array) -> Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(UINT16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _as_planned(x: Tensor, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    """Hooks, and assignments to `.data`, can hand the backward pass a tensor of another form."""
    if x.shape != shape:
        raise WeldnnError(
            f"a tensor of shape {tuple(shape)} came to the backward pass as {tuple(x.shape)}"
        )
    if private.is_unstored_zero(x):  # the gradient of `sgn`, for one
        x = torch.zeros(shape, device="cpu")
    x = x.to_dense().resolve_neg().to("cpu", dtype)
    if not private.has_storage(x):
        raise WeldnnError("the weldnn backend has no batched gradients: take them one at a time")
    if x.stride() == strides:
        return x
    once = x[tuple(slice(None if stride else 1) for stride in strides)]  # of each broadcast axis
    return x.new_empty_strided(once.shape, strides).copy_(once).expand(shape)
