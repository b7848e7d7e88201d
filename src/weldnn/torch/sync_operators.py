"""The work of `SyncBatchNorm`, as PyTorch operators: these do not break a compiled graph."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from weldnn.api.norm_shard import Shard
from weldnn.core.arrays import Array
from weldnn.core.errors import ArgumentError
from weldnn.core.layout import Layout
from weldnn.graph.compose import Composer
from weldnn.graph.ir import Value
from weldnn.graph.ops.norm.exchange import Exchange
from weldnn.torch.private import resolve_process_group
from weldnn.torch.threads import pytorchs_threads


@torch.library.custom_op("weldnn::sync_batch_norm", mutates_args=())
def sync_batch_norm(
    x: Tensor, scale: Tensor, shift: Tensor, eps: float, group: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """y, the batch's mean and biased variance, and its count of values in each channel."""
    image = _Image(x, eps)
    data = image.read(x)
    with pytorchs_threads():
        size, mean, squares = moments = _merged(image.shard.moments(data), group)
        y = image.shard.normalize(data, moments, *_vectors(scale, shift))
    with np.errstate(invalid="ignore"):
        return (
            image.wrap(y),
            x.new_tensor(mean),
            x.new_tensor(squares / size),
            x.new_tensor(size[0]),
        )


def _merged(own: Array, group: str) -> Array:
    """The counts, means and sums of squared deviations of all shards together."""
    processes = _find_group(group)
    moments = np.empty((dist.get_world_size(processes), *own.shape))
    dist.all_gather([*torch.from_numpy(moments)], torch.from_numpy(own), processes)
    counts, means, squares = moments.swapaxes(0, 1)
    if (size := counts.sum(0))[0] == 1:
        raise ArgumentError("training needs more than one value a channel in the whole batch")
    mean = (counts * means).sum(0) / max(size[0], 1)
    return np.array([size, mean, (squares + counts * (means - mean) ** 2).sum(0)])


def translate(
    g: Composer, x: Value, scale: Value, shift: Value, eps: float, group: str
) -> Sequence[Value]:
    """`sync_batch_norm` inside a plan. It makes the same calls, so processes may mix the two."""
    count = int(math.prod(x.shape) // x.shape[1])  # Python needs it, so it cannot stay open
    adjoint = Exchange(partial(_share_sums, count, group))
    exchange = Exchange(partial(_share_statistics, count, group), adjoint)
    y, mean, variance, sizes = g.training_norm(x, scale, shift, eps, exchange)
    return y, mean, variance, g.reshape(g.select(sizes, 0, 0), ())


def _share_statistics(count: int, group: str, rows: Array) -> None:
    mean, variance = rows[:2].astype(np.float64)
    own = np.array([np.full_like(mean, count), mean, variance * count])
    size, mean, squares = _merged(own, group)
    rows[:] = mean, squares / size, size


def _share_sums(count: int, group: str, rows: Array) -> None:
    dist.all_reduce(torch.from_numpy(rows[:2]), group=_find_group(group))
    rows[:2] *= count / rows[2]


@torch.library.custom_op("weldnn::sync_batch_norm_backward", mutates_args=())
def _backward(
    dy: Tensor, x: Tensor, saved: list[Tensor], size: Tensor, eps: float, group: str, wants_dx: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """dx, and this process's share of the gradients of scale and shift."""
    image, (scale, mean, variance) = _Image(x, eps), _vectors(*saved)
    data = image.read(dy), image.read(x)
    with pytorchs_threads():
        dscale, dshift = map(torch.from_numpy, image.shard.sums(*data, mean, variance))
    if not wants_dx:  # a plan would have no exchange either
        return _new_image(x), dscale, dshift
    sums = torch.stack([dscale, dshift])
    dist.all_reduce(sums, group=_find_group(group))
    with pytorchs_threads():
        dx = image.shard.gradient(*data, scale, mean, variance, sums.numpy(), int(size))
    return image.wrap(dx), dscale, dshift


@torch.library.custom_op("weldnn::track_statistics", mutates_args=("running", "batches"))
def track_statistics(
    running: list[Tensor],
    batches: Tensor,
    found: list[Tensor],
    size: Tensor,
    momentum: float | None,
) -> None:
    batches.add_(1)
    if count := int(size):
        weight = 1 / int(batches) if momentum is None else momentum
        for average, batch, correction in zip(
            running, found, (1, count / (count - 1)), strict=True
        ):
            average.mul_(1 - weight).add_(batch, alpha=weight * correction)


@sync_batch_norm.register_fake
def _(x: Tensor, scale: Tensor, *_: object) -> tuple[Tensor, ...]:
    mean, variance = (scale.new_empty(scale.shape) for _ in range(2))
    return _new_image(x), mean, variance, x.new_empty(())


@_backward.register_fake
def _(dy: Tensor, x: Tensor, *_: object) -> tuple[Tensor, ...]:
    return _new_image(x), x.new_empty(x.shape[1]), x.new_empty(x.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, scale, _, *ctx.settings = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(x, scale, *output[1:])


def _pull_back(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    x, *saved, size = ctx.saved_tensors
    return *_backward(dy, x, saved, size, *ctx.settings, ctx.needs_input_grad[0]), None, None


sync_batch_norm.register_autograd(_pull_back, setup_context=_save)


class _Image:
    """Takes tensors to and from the kernels, in the layout of one of them."""

    def __init__(self, like: Tensor, eps: float) -> None:
        self._is_last = _has_channels_last(like)
        layout = Layout.CHANNELS_LAST if self._is_last else Layout.CHANNELS_FIRST
        self.shard = Shard(tuple(like.shape), layout, eps)

    def read(self, tensor: Tensor) -> Array:
        return (tensor.movedim(1, -1) if self._is_last else tensor).detach().contiguous().numpy()

    def wrap(self, array: Array) -> Tensor:
        return torch.from_numpy(np.moveaxis(array, -1, 1) if self._is_last else array)


def _has_channels_last(x: Tensor) -> bool:
    return bool(x.stride(1) == 1) and not x.is_contiguous()


def _new_image(x: Tensor) -> Tensor:
    if _has_channels_last(x):
        return x.new_empty(x.movedim(1, -1).shape).movedim(-1, 1)
    return x.new_empty(x.shape)


def _vectors(*tensors: Tensor) -> list[Array]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def _find_group(name: str) -> dist.ProcessGroup | None:
    return resolve_process_group(name) if name else None
