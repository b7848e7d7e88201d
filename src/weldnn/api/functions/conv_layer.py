"""A convolution that owns its weights."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from weldnn.api.calls import Call, Given, add_output, prepare_call, required
from weldnn.api.conv_program import KeptWeight
from weldnn.api.functions.conv_backward import (
    ConvGradients,
    Wanted,
    gradients_among,
    wanted_gradients,
)
from weldnn.api.functions.conv_settings import Settings, make_settings
from weldnn.core.activation import Activation
from weldnn.core.arrays import Array, as_float32
from weldnn.core.dtype import FLOAT32
from weldnn.core.public import public
from weldnn.core.stored.state import State, Stored
from weldnn.core.window import Padding, PerAxis
from weldnn.graph.ops.conv import explained


@public
class Conv(Stored):
    """A convolution that owns a copy of its weight and bias. Arguments are those of `conv`."""

    __slots__ = ("__dict__", "__weakref__", "_bias", "_settings", "_weight")

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        activation: str | Activation | None = None,
        channel_axis: int = 1,
        algorithm: str = "auto",
        precision: str = "float32",
    ) -> None:
        self._weight = KeptWeight(np.array(as_float32("weight", weight)))
        self._bias = None if bias is None else np.array(as_float32("bias", bias))
        shape = self._weight.array.shape
        self._settings = make_settings(
            shape, stride, padding, dilation, groups, activation, channel_axis, algorithm, precision
        )
        self._settings.check_parameters(shape, None if self._bias is None else self._bias.shape)

    @property
    def weight(self) -> Array:
        """Read-only, since the kernels use a packed copy."""
        return _read_only(self._weight.array)

    @property
    def bias(self) -> Array | None:
        return None if self._bias is None else _read_only(self._bias)

    def __call__(self, x: ArrayLike, add: ArrayLike | None = None, *, out: Any = None) -> Array:
        given = self._given(x, add)
        if out is not None:
            add_output(given, "y", out, ("add",))
        program, addresses = prepare_call(_plan, given, (), (self._settings,))
        program.run(addresses, self._weight)
        y: Array = given["y"]
        return y

    def backward(
        self, dy: ArrayLike, x: ArrayLike, add: ArrayLike | None = None, *, only: Wanted = None
    ) -> ConvGradients:
        """The gradients of `self(x, add)`, through its activation too. See `conv_backward`."""
        given = {"dy": dy} | self._given(x, add)
        program, addresses = prepare_call(_plan_backward, given, (only,), (self._settings,))
        program.run(addresses, self._weight)
        return gradients_among(given)

    def explain(self, x: ArrayLike) -> str:
        """The problem that this input poses, and the kernel that runs it."""
        program, _ = prepare_call(_plan, self._given(x, None), (), (self._settings,))
        restriction = self._weight.restriction if program.op.algorithm == "auto" else None
        (schedule,) = program.restricted_for(self._weight).schedules
        problem = schedule.problem._replace(dtypes=(FLOAT32, FLOAT32))
        return f"{problem}  # {explained(schedule, restriction)}"

    def _state(self) -> State:
        settings = self._settings
        return {
            "weight": self._weight.array,
            "bias": self._bias,
            "stride": settings.stride,
            "padding": settings.padding,
            "dilation": settings.dilation,
            "groups": settings.groups,
            "activation": settings.activation,
            "channel_axis": -1 if settings.channels_last else 1,
            "algorithm": settings.algorithm,
            "precision": settings.precision.name,
        }

    def _given(self, x: ArrayLike, add: ArrayLike | None) -> Given:
        return {"x": x, "weight": self._weight.array, "bias": self._bias, "add": add}


def _plan(given: Given, settings: Settings) -> Call:
    required(given, "x")
    return settings.plan(given, ["y"], keeps_weight=True)


def _plan_backward(given: Given, only: Wanted, settings: Settings) -> Call:
    required(given, "dy", "x")
    wanted = wanted_gradients(only, has_add=given["add"] is not None)
    return settings.plan(given, wanted, keeps_weight=True)


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
