"""Batch normalization as functions."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from weldnn.api.norm_program import run_norm
from weldnn.api.operands import Operands
from weldnn.api.tensor import Tensor
from weldnn.core.activation import Activation, as_activation
from weldnn.core.arrays import Array
from weldnn.core.errors import ArgumentError, ArgumentTypeError
from weldnn.core.norm import MASKED_ACTIVATIONS, NormProblem, check_epsilon, check_rank
from weldnn.runtime import empty


@dataclass(frozen=True, eq=False)
class Workspace:
    """What a fused activation leaves for the backward pass: one bit an element."""

    _problem: NormProblem
    _bits: Array = field(repr=False)

    @property
    def nbytes(self) -> int:
        return self._bits.nbytes


class BatchNormResult(NamedTuple):
    y: Any
    """An array, or a `Tensor` if x was one."""
    mean: Array
    variance: Array
    """The biased one."""
    workspace: Workspace | None
    """None without an activation."""


class BatchNormGradients(NamedTuple):
    dx: Any
    dscale: Array
    dshift: Array
    dadd: Any
    """The addend's gradient, if the workspace comes from a pass that had one; else None."""


def batch_norm(
    x: object,
    scale: object = None,
    shift: object = None,
    mean: object = None,
    variance: object = None,
    *,
    epsilon: float = 1e-5,
    add: object = None,
    activation: str | Activation | None = None,
    channel_axis: int = 1,
    out: object = None,
) -> BatchNormResult:
    """`activation((x - mean) / sqrt(variance + epsilon) * scale + shift + add)`.

    The mean and variance are the batch's own unless both are given; those of an empty batch are
    NaN. `y` is laid out like `x`, or is `out`, which may be `x` or `add` itself.
    """
    if (mean is None) != (variance is None):
        given, missing = ("variance", "mean") if mean is None else ("mean", "variance")
        raise ArgumentError(f"{missing} must be given along with {given}, got None")
    activation = as_activation(activation)
    operands = Operands(channel_axis, overwritable=("x", "add"))
    data = operands.read("x", x)
    check_rank("x", data.shape)
    channels = data.shape[1]
    problem = NormProblem(
        data.shape,
        data.nearest_layout,
        check_epsilon(epsilon),
        global_statistics=mean is not None,
        scale=scale is not None,
        shift=shift is not None,
        add=add is not None,
        activation=activation,
        workspace=activation is not None and activation.name in MASKED_ACTIVATIONS,
    )
    if add is not None:
        operands.read("add", add, data.shape, broadcasts=True)
    operands.read_plain("scale", scale, (channels,))
    operands.read_plain("shift", shift, (channels,))
    statistics = []
    for name, vector in ("mean", mean), ("variance", variance):
        operands.read_plain(name, vector, (channels,))
        own = np.full(channels, operands.arrays.get(name, np.nan), np.float32)
        operands.arrays[name] = own
        statistics.append(own)
    if out is None:
        out = operands.new("y", data.shape, problem.layout, as_tensor=isinstance(x, Tensor))
    else:
        operands.write("y", out, data.shape, called="out")
    workspace = _new_workspace(problem, operands) if activation else None
    run_norm(problem, operands.placements, operands.arrays)
    return BatchNormResult(out, statistics[0], statistics[1], workspace)


def batch_norm_backward(
    dy: object,
    x: object,
    scale: object,
    mean: object,
    variance: object,
    *,
    epsilon: float = 1e-5,
    use_global_stats: bool | None = None,
    workspace: Workspace | None = None,
    channel_axis: int = 1,
    out: object = None,
) -> BatchNormGradients:
    """The gradients of `batch_norm`, given the mean, variance and workspace that it returned.

    `use_global_stats` says that it was given its statistics, which makes them constants. By default
    the workspace tells that, and without one they are the batch's.
    `scale` may be None. `dx` is laid out like `x`, or is `out`, which may be `dy` or `x` itself.
    """
    operands = Operands(channel_axis, overwritable=("x", "dy"))
    data = operands.read("x", x)
    check_rank("x", data.shape)
    channels, layout = data.shape[1], data.nearest_layout
    operands.read("dy", dy, data.shape)
    operands.read_plain("scale", scale, (channels,))
    for name, vector in ("mean", mean), ("variance", variance):
        if vector is None:
            raise ArgumentTypeError(f"{name} must be an array of {channels} numbers, got None")
        operands.read_plain(name, vector, (channels,))
    problem = NormProblem(
        data.shape,
        layout,
        check_epsilon(epsilon),
        backward=True,
        global_statistics=bool(use_global_stats),
        scale=scale is not None,
    )
    if workspace is not None:
        problem = _read_workspace(problem, workspace, operands)
        if use_global_stats is None:
            problem = problem._replace(global_statistics=workspace._problem.global_statistics)
    as_tensor = isinstance(x, Tensor)
    if out is None:
        out = operands.new("dx", data.shape, layout, as_tensor=as_tensor)
    else:
        operands.write("dx", out, data.shape, called="out")
    dadd = operands.new("dadd", data.shape, layout, as_tensor=as_tensor) if problem.add else None
    dscale, dshift = (operands.new_vector(name, channels) for name in ("dscale", "dshift"))
    run_norm(problem, operands.placements, operands.arrays)
    return BatchNormGradients(out, dscale, dshift, dadd)


def _new_workspace(problem: NormProblem, operands: Operands) -> Workspace:
    bits = empty((problem.workspace_bytes,), np.uint8)
    if problem.workspace:
        operands.arrays["workspace"] = bits
    return Workspace(problem, bits)


def _read_workspace(problem: NormProblem, workspace: object, operands: Operands) -> NormProblem:
    """`problem` with the fusions of the forward pass, and its layout, which ordered the bits."""
    if not isinstance(workspace, Workspace):
        raise ArgumentTypeError(
            f"workspace must be the one that the forward pass gave, got {type(workspace).__name__}"
        )
    forward = workspace._problem
    if forward.shape != problem.shape:
        raise ArgumentError(
            f"workspace must come from a tensor of (batch, channels, ...) = {problem.shape},"
            f" got one from {forward.shape}"
        )
    if np.float32(forward.epsilon) != np.float32(problem.epsilon):
        raise ArgumentError(
            f"epsilon must be the forward pass's, {forward.epsilon:g}, got {problem.epsilon:g}"
        )
    if not forward.workspace:
        raise ArgumentError(
            f"workspace must come from an activation among {', '.join(MASKED_ACTIVATIONS)};"
            f" the gradient of {forward.activation} is not fused"
        )
    operands.arrays["workspace"] = workspace._bits
    return problem._replace(
        layout=forward.layout, add=forward.add, activation=forward.activation, workspace=True
    )
