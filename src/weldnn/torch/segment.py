"""Runs one of weldnn's graphs on tensors, in place of the operators that it stands for."""

import gc
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from weldnn.core.arrays import Array, Shape
from weldnn.core.concurrency.lru import LruCache
from weldnn.core.dtype import BFLOAT16, UINT16
from weldnn.core.errors import WeldnnError
from weldnn.core.target import CACHE_LINE
from weldnn.graph.ir import Graph
from weldnn.graph.plan.plan import Plan
from weldnn.graph.plan.prepacked import LatestPrepacked, Prepacked, PrepackingPlan
from weldnn.graph.plan.training import TrainingPlan, order_of
from weldnn.runtime.pool import get_num_threads
from weldnn.torch import private
from weldnn.torch.filters import Restrictions, find_filters, judge_all, with_restrictions
from weldnn.torch.forms import DTYPES
from weldnn.torch.options import Options
from weldnn.torch.report import Fallback, record_fallbacks, record_plan
from weldnn.torch.saved import BlockLayout, check_seal
from weldnn.torch.threads import pytorchs_threads

_MOST_PLANS, _MOST_PLAN_BYTES = 8, 64 * 2**20
_MOST_PACKINGS = {PrepackingPlan: 8, TrainingPlan: 2}  # a step hardly notices packing anew
_MOST_PACKED_BYTES = 2**30

# Modules of one class share Dynamo's graphs, so packed weights hang on a weight and die with it.
_packed: Any = WeakTensorKeyDictionary()


class Eager(NamedTuple):
    """A segment as PyTorch's operators."""

    run: Callable[..., Sequence[Tensor]]
    fallbacks: Sequence[Fallback]


class Segment:
    """`weights` are the dense inputs that seldom change. `made` are those that PyTorch computes on
    the way, whose form is not known for sure until they arrive. `changeable` are those that
    the caller may overwrite before the backward pass."""

    def __init__(
        self,
        graph: Graph,
        weights: Sequence[int],
        made: Sequence[int],
        changeable: Sequence[int],
        output_strides: Sequence[Shape],
        options: Options,
        eager: Callable[[], Eager],
    ) -> None:
        self._graph, self._weights, self._made, self._options = graph, weights, made, options
        self._output_strides, self._eager = output_strides, eager
        self._plans = LruCache(_MOST_PLANS, _MOST_PLAN_BYTES)
        self._changeable = changeable
        self._layouts = WeakKeyDictionary[TrainingPlan, BlockLayout]()
        self._filters = [*find_filters(graph)]
        self._weight_filters = [f for f in self._filters if set(f.positions) <= set(weights)]
        self._other_filters = [f for f in self._filters if not set(f.positions) <= set(weights)]
        self._judged: Any = WeakTensorKeyDictionary()
        """By a weight: what the weights' filters restrict, and the digests for which that holds."""

    def run(self, *inputs: Tensor) -> Sequence[Tensor]:
        addresses = _addresses(inputs)  # checked before the filters are read
        learns = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        with pytorchs_threads():
            plan, prepacked = self._prepare(inputs, addresses, learns)
            record_plan(plan)
            if not learns:
                return [*map(_as_tensor, plan.run_at(addresses, prepacked), self._output_strides)]
            if plan not in self._layouts:
                self._layouts[plan] = BlockLayout(plan, inputs, self._changeable)
        call = _Call(plan, prepacked, self._layouts[plan], self._output_strides, self._eager)
        return _Differentiable.apply(call, *inputs)  # type: ignore[no-any-return, no-untyped-call]

    def _prepare(
        self, inputs: Sequence[Tensor], addresses: Sequence[int], learns: bool
    ) -> tuple[Any, Prepacked]:
        """Only a plan finds that the weights have changed, and they may then ask for another."""
        anchor = inputs[self._weights[-1]] if self._weight_filters else None
        of_weights: Restrictions = ()
        digests = None
        if anchor is not None:
            of_weights, digests = self._judged.get(anchor) or (self._judge_weights(inputs), None)
        plan = self._plan(inputs, of_weights + judge_all(self._other_filters, inputs, learns))
        checks = learns or not self._options.freeze
        prepacked = self._latest(plan, inputs, addresses, checks).of(addresses, check=checks)
        if anchor is not None and prepacked.digests is not digests:
            now = self._judge_weights(inputs)
            self._judged[anchor] = now, prepacked.digests
            if now != of_weights:
                return self._prepare(inputs, addresses, learns)
        return plan, prepacked

    def _judge_weights(self, inputs: Sequence[Tensor]) -> Restrictions:
        return judge_all(self._weight_filters, inputs, learning=False)

    def _plan(self, inputs: Sequence[Tensor], restrictions: Restrictions) -> Any:
        threads = torch.get_num_threads(), get_num_threads()
        key = restrictions, threads, *(_form(inputs[i]) for i in self._made)
        return self._plans.get(key, lambda: self._new_plan(inputs, restrictions))

    def _new_plan(self, inputs: Sequence[Tensor], restrictions: Restrictions) -> Plan:
        for x, value in zip(inputs, self._graph.inputs, strict=True):
            if (x.shape, DTYPES.get(x.dtype), x.is_cpu) != (value.shape, value.dtype, True):
                raise WeldnnError(
                    f"{value.name or 'a tensor'} was traced as {value.dtype} of shape "
                    f"{value.shape}, but came as {x.dtype} of shape {tuple(x.shape)} on {x.device}"
                )
        options: dict[str, Any] = {
            "disabled": self._options.disabled,
            "input_strides": [x.stride() for x in inputs],
            "output_orders": [*map(order_of, self._output_strides)],
        }
        graph = with_restrictions(self._graph, restrictions)
        wanted = [i for i, x in enumerate(inputs) if x.requires_grad]
        # Steps die with their planning, but would live just long enough to cause a collection
        # of all PyTorch's objects, which takes about as long as the planning.
        was_collecting = gc.isenabled()
        try:
            gc.disable()
            if wanted and torch.is_grad_enabled():
                return TrainingPlan(graph, wanted, self._weights, **options)
            return PrepackingPlan(graph, self._weights, **options)
        finally:
            if was_collecting:
                gc.enable()

    def _latest(
        self, plan: PrepackingPlan, inputs: Sequence[Tensor], addresses: Sequence[int], checks: bool
    ) -> LatestPrepacked:
        if not self._weights:
            return LatestPrepacked(plan)
        anchor = inputs[self._weights[-1]]
        if anchor not in _packed:
            _packed[anchor] = {
                kind: LruCache(most, _MOST_PACKED_BYTES) for kind, most in _MOST_PACKINGS.items()
            }
        # Without a check of their contents, only the addresses tell two sets of weights apart.
        where = checks or tuple(addresses[i] for i in self._weights)
        packings: LruCache = _packed[anchor][type(plan)]
        return packings.get((plan, where), lambda: LatestPrepacked(plan))


class _Call(NamedTuple):
    plan: TrainingPlan
    prepacked: Prepacked
    layout: BlockLayout
    output_strides: Sequence[Shape]
    eager: Callable[[], Eager]


class _Differentiable(torch.autograd.Function):
    """The block is a saved tensor, so autograd frees it, and checkpointing can drop it."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor) -> Any:
        plan, ctx.prepacked, layout, strides, ctx.eager = call
        addresses = _addresses(inputs)
        with pytorchs_threads():
            arrays, block = plan.forward(addresses, ctx.prepacked, layout.nbytes)
            layout.fill(block, addresses)
        outputs = tuple(map(_as_tensor, arrays, strides))
        ctx.plan, ctx.layout, ctx.inputs, ctx.block_shape = plan, layout, len(inputs), block.shape
        # Only a second derivative needs these, so changing one is no error before that.
        ctx.origins = {i: _origin(inputs[i]) for i in layout.copies if inputs[i].requires_grad}
        rest = {*range(len(inputs))}.difference(layout.referenced, layout.copies)
        ctx.others = {i: (_as_it_is_now(inputs[i]), private.version_of(inputs[i])) for i in rest}
        ctx.forms = [(outputs[i].shape, strides[i], outputs[i].dtype) for i in plan.sources]
        ctx.save_for_backward(torch.from_numpy(block), *(inputs[i] for i in layout.referenced))
        ctx.mark_non_differentiable(*(y for i, y in enumerate(outputs) if i not in plan.sources))
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *dys: Any) -> Any:
        """Dynamo would trace it, NumPy and all, where a compiled function calls `backward`."""
        plan: TrainingPlan = ctx.plan
        missing = {i for i in plan.sources if dys[i] is None}
        if len(missing) == len(plan.sources):
            return (None,) * (1 + ctx.inputs)
        if torch.is_grad_enabled():
            return None, *_differentiable_gradients(ctx, dys)
        # Zeros may join a gradient from within. Alone, an infinite slope would make them NaN.
        if not missing <= plan.inner:
            raise WeldnnError(
                "an operator passed gradients to only some of its operands, which the weldnn "
                "backend cannot follow: call it once for each, or under torch.compiler.disable"
            )
        block, inputs = _unpack(ctx, plan.saved)
        prepacked = ctx.prepacked
        if private.keeps_graph():
            block = block.clone()
        else:  # a loss that is kept for a log keeps this node
            ctx.others = ctx.origins = ctx.prepacked = None
        saved = [_as_planned(inputs[i], *ctx.layout.forms[i]) for i in plan.saved]
        given = [
            block.new_empty_strided(*form[:2], dtype=form[2]).zero_()
            if i in missing
            else _as_planned(dys[i], *form)
            for i, form in zip(plan.sources, ctx.forms, strict=True)
        ]
        with pytorchs_threads():
            arrays = plan.backward(_addresses(saved), _addresses(given), prepacked, block.numpy())
        gradients = dict(zip(plan.reached, map(_from_array, arrays), strict=True))
        return None, *map(gradients.get, range(ctx.inputs))


def _unpack(ctx: Any, positions: Collection[int]) -> tuple[Tensor, dict[int, Tensor]]:
    """The block, and by position the inputs that autograd saved and the copies among these."""
    block, *referenced = ctx.saved_tensors
    block = _as_planned(block, ctx.block_shape, (1,), torch.uint8)
    if block.data_ptr() % CACHE_LINE or block.storage_offset():
        block = block.clone()
    with pytorchs_threads():
        check_seal(block.numpy())
    inputs = dict(zip(ctx.layout.referenced, referenced, strict=True))
    return block, inputs | ctx.layout.read(block, positions)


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
    inputs = [_as_planned(found[i], *form) for i, form in enumerate(ctx.layout.forms)]
    has_changed = any(private.version_of(x) != version for x, version in ctx.others.values())
    if ctx.layout.checked:
        with pytorchs_threads():
            digests = ctx.plan.digest(_addresses(inputs))
        has_changed |= not np.array_equal(digests, ctx.prepacked.digests)
    if has_changed:
        raise WeldnnError(
            "a weight or an input was changed in place after the forward pass, "
            "which create_graph=True has to repeat"
        )
    return inputs


def _differentiable_gradients(ctx: Any, dys: Sequence[Tensor | None]) -> list[Tensor | None]:
    """PyTorch repeats the forward pass, and records its gradient."""
    # Through views, or an input that another was made from would get that one's gradient too.
    own, eager = [x.view_as(x) for x in _forward_inputs(ctx)], ctx.eager()
    record_fallbacks(eager.fallbacks)
    with torch.autocast("cpu", enabled=False):
        outputs, used = eager.run(*own), [i for i in ctx.plan.sources if dys[i] is not None]
    reached = [i for i in ctx.plan.reached if own[i].requires_grad]  # some may be frozen by now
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


def _form(x: Tensor) -> Hashable:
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
