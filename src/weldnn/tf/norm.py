"""FusedBatchNorm and its gradient."""

from typing import Any, NamedTuple

import numpy as np

from weldnn.api.calls import Call, Given, prepare_call
from weldnn.api.functions.batch_norm import plan_backward, plan_forward
from weldnn.api.norm_program import moving_average, unbiased
from weldnn.core.norm import check_epsilon, check_real
from weldnn.tf.arguments import as_choice, as_image, as_shaped, has_tensors, operators

_FORMATS = ("NHWC", "NCHW", "NDHWC", "NCDHW")
_ANY_FACTOR = -1e38, 1e38


class FusedBatchNorm(NamedTuple):
    y: Any
    batch_mean: Any
    batch_variance: Any
    reserve_space_1: Any
    """The mean that normalized."""
    reserve_space_2: Any
    """The variance that normalized, which is the biased one."""


class FusedBatchNormGrad(NamedTuple):
    x_backprop: Any
    scale_backprop: Any
    offset_backprop: Any
    reserve_space_3: Any
    reserve_space_4: Any


def fused_batch_norm(
    x: object,
    scale: object,
    offset: object,
    mean: object = None,
    variance: object = None,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> FusedBatchNorm:
    """In training, the batch outputs are `(1 - factor) * given + factor * batch`.

    There the batch's variance has Bessel's correction, and with a factor of 1 the given mean and
    variance are ignored. In inference they normalize, and all four vectors echo them.
    """
    given: Given = {"x": x, "scale": scale, "offset": offset}
    statistics = {"mean": mean, "variance": variance}
    if not is_training:
        given |= statistics
    if has_tensors(given) or has_tensors(statistics):
        factor = check_real("exponential_avg_factor", exponential_avg_factor, *_ANY_FACTOR)
        given |= statistics if factor != 1 else {}
        settings = check_epsilon(epsilon), factor, _as_axes(data_format), bool(is_training)
        return FusedBatchNorm(*operators().normalize(given, *settings))
    options = epsilon, exponential_avg_factor, data_format
    program, addresses = prepare_call(_plan_forward, given, options)
    used = given["mean"], given["variance"]
    if not is_training:
        used = used[0].copy(), used[1].copy()
    program.run(addresses)
    if program.is_empty:
        used[0][:] = used[1][:] = np.nan
    if not is_training:
        return FusedBatchNorm(given["y"], used[0].copy(), used[1].copy(), *used)
    batch: Any = used[0].copy(), unbiased(used[1], given["x"].shape)
    if (factor := float(exponential_avg_factor)) != 1:
        old = as_shaped("mean", mean, used[0].shape), as_shaped("variance", variance, used[0].shape)
        batch = moving_average(old, batch, 1 - factor)
    return FusedBatchNorm(given["y"], batch[0], batch[1], *used)


def _plan_forward(given: Given, epsilon: object, factor: object, data_format: object) -> Call:
    check_real("exponential_avg_factor", factor, *_ANY_FACTOR)
    axis = _checked_axis(given, data_format)
    ours = {"shift" if name == "offset" else name: array for name, array in given.items()}
    return plan_forward(ours, epsilon, axis, None)


def fused_batch_norm_grad(
    y_backprop: object,
    x: object,
    scale: object,
    reserve_space_1: object,
    reserve_space_2: object,
    epsilon: float = 1e-4,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> FusedBatchNormGrad:
    """The gradients of x, scale and offset, and two empty placeholders.

    The reserve spaces are those that `fused_batch_norm` returned.
    """
    given: Given = {
        "x": x,
        "y_backprop": y_backprop,
        "scale": scale,
        "reserve_space_1": reserve_space_1,
        "reserve_space_2": reserve_space_2,
    }
    if has_tensors(given):
        settings = check_epsilon(epsilon), _as_axes(data_format), bool(is_training)
        return FusedBatchNormGrad(*operators().norm_gradients(given, *settings))
    program, addresses = prepare_call(_plan_backward, given, (epsilon, data_format, is_training))
    program.run(addresses)
    placeholders = np.empty(0, np.float32), np.empty(0, np.float32)
    return FusedBatchNormGrad(given["dx"], given["dscale"], given["dshift"], *placeholders)


def _plan_backward(given: Given, epsilon: object, data_format: object, is_training: object) -> Call:
    axis = _checked_axis(given, data_format)
    ours = dict(zip(("x", "dy", "scale", "mean", "variance"), given.values(), strict=True))
    return plan_backward(ours, epsilon, axis, not is_training)


def _checked_axis(given: Given, data_format: object) -> int:
    """The channels' axis, once the arrays are found to fit x."""
    axes = _as_axes(data_format)
    shape, axis = as_image("x", given["x"], axes).shape, axes.index("C")
    for name, value in given.items():
        as_shaped(name, value, shape if name in {"x", "y_backprop"} else (shape[axis],))
    return axis


def _as_axes(data_format: object) -> str:
    return as_choice("data_format", data_format, _FORMATS)
