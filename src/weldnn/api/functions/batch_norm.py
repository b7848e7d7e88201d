"""Batch normalization as functions."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from weldnn.api.calls import Call, Given, add_output, prepare_call, required
from weldnn.api.norm_program import NormProgram, norm_program
from weldnn.api.operands import Operands
from weldnn.api.tensor import Tensor
from weldnn.core.activation import Activation, as_activation
from weldnn.core.arrays import Array, check_shape
from weldnn.core.errors import ArgumentError, ArgumentTypeError
from weldnn.core.layout import Layout
from weldnn.core.norm import MASKED_ACTIVATIONS, NormProblem, check_epsilon, check_rank
from weldnn.kernels.reduce.digest import digest_count
from weldnn.runtime import empty
from weldnn.runtime.memory import address_of

TENSORS = ("x", "add", "y", "dy", "dx")
"""The arguments that may be a `Tensor`."""
_NO_BITS = np.empty(0, np.uint8)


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
    given: Given = {
        "x": x,
        "add": add,
        "scale": scale,
        "shift": shift,
        "mean": mean,
        "variance": variance,
    }
    if out is not None:
        add_output(given, "y", out, ("x", "add"), TENSORS)
    program, addresses = prepare_call(
        plan_forward, given, (epsilon, channel_axis, activation), (), TENSORS
    )
    workspace = run_forward(program, addresses, given)
    y = like_x(given["y"], x) if out is None else out
    statistics = given["mean"], given["variance"]
    if mean is not None:
        statistics = statistics[0].copy(), statistics[1].copy()
    return BatchNormResult(y, statistics[0], statistics[1], workspace)


def run_forward(program: NormProgram, addresses: list[int], given: Given) -> Workspace | None:
    """Run a call that `plan_forward` has planned. Its other results are in `given`."""
    problem = program.problem
    if program.is_empty and not problem.global_statistics:
        given["mean"][:] = given["variance"][:] = np.nan
    program.run(addresses)
    return Workspace(problem, given.get("workspace", _NO_BITS)) if problem.activation else None


def plan_forward(
    given: Given,
    epsilon: object,
    channel_axis: object,
    activation: object,
    *,
    digests: bool = False,
) -> Call:
    """`given` has x, and any of add, scale, shift, mean, variance and y.

    With `digests`, the results include those of x, if that is dense.
    """
    present = [name for name, value in given.items() if value is not None]
    if ("mean" in present) != ("variance" in present):
        found, missing = ("mean", "variance") if "mean" in present else ("variance", "mean")
        raise ArgumentError(f"{missing} must be given along with {found}, got None")
    activation = as_activation(activation)
    operands = Operands(channel_axis)
    data = operands.read("x", given["x"])
    check_rank("x", data.shape)
    problem = NormProblem(
        data.shape,
        data.nearest_layout,
        check_epsilon(epsilon),
        global_statistics="mean" in present,
        scale="scale" in present,
        shift="shift" in present,
        add="add" in present,
        activation=activation,
        workspace=activation is not None and activation.name in MASKED_ACTIVATIONS,
    )
    results = {} if "y" in present else {"y": _new_tensor("y", problem, given, operands)}
    if not problem.global_statistics:
        results |= dict.fromkeys(("mean", "variance"), empty(data.shape[1:2]))
    if problem.workspace:
        results["workspace"] = empty((problem.workspace_bytes,), np.uint8)
    if digests and isinstance(data.placement, Layout):
        results["digests"] = np.empty(digest_count(data.array.size), np.int64)
    return _plan(problem, given, results, operands)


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
    given: Given = {"x": x, "dy": dy, "scale": scale, "mean": mean, "variance": variance}
    if out is not None:
        add_output(given, "dx", out, ("x", "dy"), TENSORS)
    if workspace is not None and not isinstance(workspace, Workspace):
        raise ArgumentTypeError(
            f"workspace must be the one that the forward pass gave, got {type(workspace).__name__}"
        )
    options, forward = (epsilon, channel_axis, use_global_stats), workspace and workspace._problem
    program, addresses = prepare_call(plan_backward, given, options, (forward,), TENSORS)
    program.run([*addresses, address_of(workspace._bits)] if workspace else addresses)
    dx = like_x(given["dx"], x) if out is None else out
    dadd = like_x(given["dadd"], x) if "dadd" in given else None
    return BatchNormGradients(dx, given["dscale"], given["dshift"], dadd)


def plan_backward(
    given: Given,
    epsilon: object,
    channel_axis: object,
    use_global_stats: bool | None,
    forward: NormProblem | None = None,
) -> Call:
    """`given` has x, dy, scale, mean, variance and perhaps dx. A workspace names `forward`."""
    operands = Operands(channel_axis)
    data = operands.read("x", given["x"])
    check_rank("x", data.shape)
    required(given, "dy")
    for name in "mean", "variance":
        if given[name] is None:
            raise ArgumentTypeError(f"{name} must be an array of {data.shape[1]} numbers, got None")
    problem = NormProblem(
        data.shape,
        data.nearest_layout,
        check_epsilon(epsilon),
        backward=True,
        global_statistics=bool(use_global_stats),
        scale=given["scale"] is not None,
    )
    wanted = ["dx"] * ("dx" not in given) + ["dadd"] * bool(forward and forward.add)
    results = {name: _new_tensor(name, problem, given, operands) for name in wanted}
    results |= dict.fromkeys(("dscale", "dshift"), empty(data.shape[1:2]))
    if forward:
        problem = _with_fusions(problem, forward)
        if use_global_stats is None:
            problem = problem._replace(global_statistics=forward.global_statistics)
    return _plan(problem, given, results, operands)


def _plan(problem: NormProblem, given: Given, results: Given, operands: Operands) -> Call:
    """Checks the given arrays besides x. A backward pass gets its workspace last."""
    present = {name: value for name, value in given.items() if value is not None}
    for name, value in present.items():
        if name in {"y", "dx"}:
            operands.read(name, value, problem.shape, called="out")
        elif name in TENSORS:
            operands.read(name, value, problem.shape, broadcasts=name == "add")
        else:
            check_shape(name, value, problem.shape[1:2])
    names = [*present, *results, *["workspace"] * (problem.backward and problem.workspace)]
    return Call(norm_program(problem, operands.placements, names), results)


def _new_tensor(name: str, problem: NormProblem, given: Given, operands: Operands) -> Array:
    """A result in the layout of x: an array with the caller's axes, or a `Tensor`'s storage."""
    array = operands.new(name, problem.shape, problem.layout)
    return operands.arrays[name] if isinstance(given["x"], Tensor) else array


def like_x(result: Array, x: object) -> Any:
    """A new result as the caller is to see it."""
    return Tensor.wrap(result, x.descriptor) if isinstance(x, Tensor) else result


def _with_fusions(problem: NormProblem, forward: NormProblem) -> NormProblem:
    """`problem` with the fusions of the forward pass, and its layout, which ordered the bits."""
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
    return problem._replace(
        layout=forward.layout, add=forward.add, activation=forward.activation, workspace=True
    )
