"""A convolution that owns its weights."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from weldnn.api.conv_program import KeptWeight
from weldnn.api.functions.conv_backward import ConvGradients, Wanted, run_backward
from weldnn.api.functions.conv_call import find_call, run_conv
from weldnn.api.functions.conv_settings import Arrays, as_arrays, make_settings
from weldnn.core.activation import Activation
from weldnn.core.arrays import Array, Shape, as_float32
from weldnn.core.dtype import FLOAT32
from weldnn.core.public import public
from weldnn.core.stored.state import State, Stored
from weldnn.core.window import Padding, PerAxis
from weldnn.graph.ops.conv import explained
from weldnn.kernels.candidates import choose_schedule
from weldnn.runtime import Program, empty, planning_target
from weldnn.runtime.memory import address_of
from weldnn.runtime.plan import FORWARD
from weldnn.runtime.program import Prepared


class _Shortcut(NamedTuple):
    """All that a call needs when its input is laid out like the last one."""

    layout: Hashable
    program: Program
    shape: Shape
    parameters: list[int]
    """The addresses of the weight and of any bias."""
    prepared: Prepared


@public
class Conv(Stored):
    """A convolution that owns a copy of its weight and bias. Arguments are those of `conv`."""

    __slots__ = ("__dict__", "__weakref__", "_bias", "_settings", "_shortcut", "_weight")
    _shortcut: _Shortcut | None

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
        self._shortcut = None

    @property
    def weight(self) -> Array:
        """Read-only, since the kernels use a packed copy."""
        return _read_only(self._weight.array)

    @property
    def bias(self) -> Array | None:
        return None if self._bias is None else _read_only(self._bias)

    def __call__(self, x: ArrayLike, add: ArrayLike | None = None, *, out: Any = None) -> Array:
        if add is not None or out is not None:
            return run_conv(self._settings, self._arrays(x, add), out, self._weight)
        image, shortcut = as_float32("x", x), self._shortcut
        layout = image.shape, image.strides, planning_target()
        if shortcut is None or shortcut.layout != layout:
            self._shortcut = shortcut = self._prepare(image, layout)
        y = empty(shortcut.shape)
        addresses = [address_of(image), *shortcut.parameters, address_of(y)]
        shortcut.program.run_at(addresses, FORWARD, shortcut.prepared)
        return y

    def backward(
        self, dy: ArrayLike, x: ArrayLike, add: ArrayLike | None = None, *, only: Wanted = None
    ) -> ConvGradients:
        """The gradients of `self(x, add)`, through its activation too. See `conv_backward`."""
        return run_backward(
            self._settings, as_arrays(dy=dy) | self._arrays(x, add), only, self._weight
        )

    def explain(self, x: ArrayLike) -> str:
        """The problem that this input poses, and the kernel that runs it."""
        op, problem = self._settings.op(self._arrays(x, None))
        restriction = self._weight.restriction if op.algorithm == "auto" else None
        dtype = FLOAT32 if restriction else op.precision
        typed = problem._replace(dtypes=(dtype, dtype))
        schedule = choose_schedule(typed, planning_target(), (restriction or op).algorithm)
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

    def _arrays(self, x: ArrayLike, add: ArrayLike | None) -> Arrays:
        return as_arrays(x=x, weight=self._weight.array, bias=self._bias, add=add)

    def _prepare(self, x: Array, layout: Hashable) -> _Shortcut:
        call = find_call(self._settings, self._arrays(x, None), ("y",), self._weight)
        conv = call.conv.restricted_for(self._weight)
        parameters = [address_of(a) for a in (self._weight.array, self._bias) if a is not None]
        prepared = self._weight.prepared_for(conv)
        return _Shortcut(layout, conv.program, call.results["y"], parameters, prepared)


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
