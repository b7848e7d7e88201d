"""Convolution as a function and as a layer."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from weldnn.core.activation import Activation, as_activation
from weldnn.core.arrays import Array, Shape, as_float32, check_output
from weldnn.core.conv import ConvProblem, describe_conv
from weldnn.core.errors import ArgumentError
from weldnn.core.lru import LruCache
from weldnn.core.window import (
    Padding,
    PerAxis,
    make_window,
    per_axis,
    spell_out_padding,
    whole_number,
)
from weldnn.jit.host import active_target
from weldnn.primitives.cache import cached
from weldnn.primitives.conv import check_algorithm, choose_schedule, conv_steps
from weldnn.primitives.schedule import ConvOperands, Packing, Schedule
from weldnn.primitives.verbose import log_primitive
from weldnn.runtime import Program, Region, constant, empty, external, external_like, temporary
from weldnn.runtime.memory import Slabs

_MOST_SPATIAL_AXES = 3


def conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    add: ArrayLike | None = None,
    activation: str | Activation | None = None,
    channel_axis: int = 1,
    algorithm: str = "auto",
    out: Any = None,
) -> Array:
    """`activation(x ⋆ weight + bias + add)` over one, two or three spatial axes.

    `x` is (batch, channels, *spatial), or (batch, *spatial, channels) with `channel_axis=-1`.
    `weight` is (out, in / groups, *kernel) either way. `padding` is a number, a number or a
    (before, after) pair for each axis, "same" or "valid". `add` broadcasts to the result.

    The weight is packed anew in each call. `Conv` does that once.
    """
    weights = as_float32("weight", weight)
    settings = _settings(
        weights.shape, stride, padding, dilation, groups, activation, channel_axis, algorithm
    )
    arrays = _Arrays(as_float32("x", x), weights, _optional("bias", bias), _optional("add", add))
    return _run(settings, arrays, out, pack=None)


class Conv:
    """A convolution that owns a copy of its weight and bias. Arguments are those of `conv`."""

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
    ) -> None:
        self._weight = np.array(as_float32("weight", weight))
        self._bias = None if bias is None else np.array(as_float32("bias", bias))
        shape = self._weight.shape
        self._settings = _settings(
            shape, stride, padding, dilation, groups, activation, channel_axis, algorithm
        )
        self._settings.check_parameters(shape, None if self._bias is None else self._bias.shape)
        self._packed = _packed_cache()

    @property
    def weight(self) -> Array:
        """Read-only, since the kernels use a packed copy."""
        return _read_only(self._weight)

    @property
    def bias(self) -> Array | None:
        return None if self._bias is None else _read_only(self._bias)

    def __call__(self, x: ArrayLike, add: ArrayLike | None = None, *, out: Any = None) -> Array:
        arrays = _Arrays(as_float32("x", x), self._weight, self._bias, _optional("add", add))
        return _run(self._settings, arrays, out, self._pack)

    def explain(self, x: ArrayLike) -> str:
        """The problem that this input poses, and the kernel that runs it."""
        arrays = _Arrays(as_float32("x", x), self._weight, self._bias, None)
        problem, schedule = self._settings.plan(arrays)
        return f"{problem}  # {schedule.name}"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_packed": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _packed=_packed_cache())

    def _pack(self, packing: Packing) -> Array:
        def make() -> Array:
            packed = Slabs().empty(packing.shape)
            Program(packing.steps(constant(self._weight), None, constant(packed))).run()
            return packed

        return self._packed.get(packing, make)


def _packed_cache() -> LruCache:
    """Sizes of input may differ in their best packing. There are only so many packings."""
    return LruCache(capacity=4, byte_limit=2**34)


class _Arrays(NamedTuple):
    x: Array
    weight: Array
    bias: Array | None
    add: Array | None


class _Settings(NamedTuple):
    stride: Shape
    padding: str | tuple[Shape, ...]
    dilation: Shape
    groups: int
    activation: Activation | None
    channels_last: bool
    algorithm: str

    def check_parameters(self, weight: Shape, bias: Shape | None) -> None:
        """What can be checked before any input is known."""
        window = make_window((1,) * len(self.stride), weight[2:], padding="same")
        x = (0, weight[1] * self.groups, *window.size)
        describe_conv(x, weight, bias, None, window, self.groups, None)

    def plan(self, arrays: _Arrays) -> tuple[ConvProblem, Schedule]:
        x, weight, bias, add = (None if array is None else array.shape for array in arrays)
        assert x is not None
        assert weight is not None
        if len(x) != len(weight):
            raise ArgumentError(f"x must have {len(weight)} axes, as weight has, got shape {x}")
        if add is not None and len(add) <= len(x):
            add = self._channels_first((1,) * (len(x) - len(add)) + add)
        x = self._channels_first(x)
        window = make_window(x[2:], weight[2:], self.stride, self.padding, self.dilation)
        problem = describe_conv(x, weight, bias, add, window, self.groups, self.activation)
        return problem, choose_schedule(problem, active_target(), self.algorithm)

    def image(self, region: Region) -> Region:
        return region if self.channels_last else region.move_axis(1, -1)

    def _channels_first(self, shape: Shape) -> Shape:
        return (shape[0], shape[-1], *shape[1:-1]) if self.channels_last else shape


def _settings(
    weight: Shape,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    activation: object,
    channel_axis: int,
    algorithm: str,
) -> _Settings:
    rank = len(weight) - 2
    if not 1 <= rank <= _MOST_SPATIAL_AXES:
        raise ArgumentError(
            f"weight must be (out, in / groups, *kernel) with 1 to 3 kernel axes, got {weight}"
        )
    if whole_number("channel_axis", channel_axis, least=-1) not in {1, -1, rank + 1}:
        raise ArgumentError(f"channel_axis must be 1 or -1, got {channel_axis}")
    check_algorithm(algorithm)
    return _Settings(
        per_axis("stride", stride, rank),
        spell_out_padding(padding, rank),
        per_axis("dilation", dilation, rank),
        whole_number("groups", groups, least=1),
        as_activation(activation),
        channel_axis != 1,
        algorithm,
    )


class _Primitive:
    """A program for one set of shapes and strides. It takes the arrays present, then the result."""

    def __init__(
        self, settings: _Settings, arrays: _Arrays, out: Array | None, packed: bool
    ) -> None:
        problem, schedule = settings.plan(arrays)
        log_primitive(problem, schedule.name)
        self.packing, self.shape = schedule.packing, _result_shape(settings, problem)
        x, weight, bias, add = (None if a is None else external_like(a) for a in arrays)
        assert x
        assert weight
        y = external(self.shape) if out is None else external_like(out)
        if packed:
            weight = panels = external(self.packing.shape)
            steps = []
        else:
            panels = temporary(self.packing.shape)
            steps = self.packing.steps(weight, None, panels)
        addend = add and settings.image(add.broadcast_to(self.shape))
        operands = ConvOperands(settings.image(x), panels, bias, addend, settings.image(y))
        steps += conv_steps(problem, schedule, operands, active_target())
        self.program = Program(steps, [region for region in (x, weight, bias, add, y) if region])
        self.nbytes = self.program.nbytes


def _run(
    settings: _Settings, arrays: _Arrays, out: object, pack: Callable[[Packing], Array] | None
) -> Array:
    target = None
    if out is not None:
        target = check_output("out", out, _result_shape(settings, settings.plan(arrays)[0]))
        if _would_overwrite_inputs(arrays, target):
            target[...] = _run(settings, arrays, None, pack)
            return target
    layouts: list[Hashable] = [a is not None and (a.shape, a.strides) for a in (*arrays, target)]
    primitive = cached(
        (settings, pack is None, *layouts),
        lambda: _Primitive(settings, arrays, target, pack is not None),
    )
    y = empty(primitive.shape) if target is None else target
    x, weight, bias, add = arrays
    given = (x, pack(primitive.packing) if pack else weight, bias, add, y)
    primitive.program.run(*[array for array in given if array is not None])
    return y


def _would_overwrite_inputs(arrays: _Arrays, out: Array) -> bool:
    """Kernels read each element of `add` just before they write it, so that may be `out` itself."""
    *others, add = arrays
    if add is not None and add.__array_interface__ != out.__array_interface__:
        others.append(add)
    return any(array is not None and np.may_share_memory(array, out) for array in others)


def _result_shape(settings: _Settings, problem: ConvProblem) -> Shape:
    batch, channels, *size = problem.output_shape
    return (batch, *size, channels) if settings.channels_last else problem.output_shape


def _optional(name: str, value: object) -> Array | None:
    return None if value is None else as_float32(name, value)


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
