"""Batch normalization as a layer that owns its parameters and statistics."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from weldnn.api.calls import Call, Given, prepare_call
from weldnn.api.functions.batch_norm import (
    TENSORS,
    Workspace,
    batch_norm_backward,
    like_x,
    plan_forward,
    run_forward,
)
from weldnn.api.functions.digest import digests_of
from weldnn.api.functions.norm_state import SETTINGS, VECTORS, read_state, write_settings
from weldnn.api.norm_program import moving_average, unbiased
from weldnn.api.operands import Operands
from weldnn.api.tensor import Tensor, memory_of
from weldnn.core.activation import Activation, as_activation
from weldnn.core.arrays import Array, as_float32, check_shape
from weldnn.core.concurrency.locks import awaited_by_forks
from weldnn.core.errors import ArgumentError
from weldnn.core.norm import MASKED_ACTIVATIONS, check_epsilon, check_rank, check_real
from weldnn.core.public import public
from weldnn.core.stored.state import State, Stored
from weldnn.core.window import whole_number

# One for all layers. It is held only while vectors are copied.
_state_lock = threading.RLock()
awaited_by_forks.append(_state_lock)


class _Vector:
    """One value a channel. Assignment copies, so an optimizer's reference stays good."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: "BatchNorm", owner: type) -> Array:
        return self if layer is None else layer._vectors[self._name]

    def __set__(self, layer: "BatchNorm", value: object) -> None:
        array = as_float32(self._name, value)
        check_shape(self._name, array, (layer.channels,))
        layer._vectors[self._name][...] = array


class _Pass(NamedTuple):
    """What `backward` needs from the last `forward`."""

    x: Array | Tensor
    digest: bytes
    """Of `x`, which is the caller's memory."""
    scale: Array
    mean: Array
    variance: Array
    use_global_stats: bool
    workspace: Workspace | None
    epsilon: float
    channel_axis: int


def _plan(given: Given, epsilon: float, channel_axis: int, activation: Activation | None) -> Call:
    shape, channels = Operands(channel_axis).read("x", given["x"]).shape, len(given["scale"])
    check_rank("x", shape)
    if shape[1] != channels:
        raise ArgumentError(
            f"x must have {channels} channels on axis {channel_axis}, got {shape[1]}"
        )
    return plan_forward(given, epsilon, channel_axis, activation, digests=True)


@public
class BatchNorm(Stored):
    """A batch norm for inputs of any batch and image size.

    After each training pass, `moving = moving * fraction + batch * (1 - fraction)`. The moving
    statistics normalize in test and the batch's in training, unless `use_global_stats` is set.
    """

    __slots__ = ("__dict__", "__weakref__", "_last", "_vectors", "activation", *SETTINGS)

    scale, shift = _Vector(), _Vector()
    dscale, dshift = _Vector(), _Vector()
    moving_mean, moving_variance = _Vector(), _Vector()

    def __init__(
        self,
        channels: int,
        *,
        epsilon: float = 1e-5,
        moving_average_fraction: float = 0.9,
        unbiased_moving_variance: bool = False,
        use_global_stats: bool | None = None,
        activation: str | Activation | None = None,
        channel_axis: int = 1,
    ) -> None:
        channels = whole_number("channels", channels, least=1)
        self.epsilon = check_epsilon(epsilon)
        self.moving_average_fraction = check_real(
            "moving_average_fraction", moving_average_fraction, 0, 1
        )
        self.unbiased_moving_variance = bool(unbiased_moving_variance)
        self.use_global_stats = use_global_stats
        self.activation = as_activation(activation)
        self.channel_axis = whole_number("channel_axis", channel_axis, least=-5)
        if self.activation and self.activation.name not in MASKED_ACTIVATIONS:
            choices = ", ".join(MASKED_ACTIVATIONS)
            raise ArgumentError(f"activation must be one of {choices}; got {self.activation}")
        self._vectors = {
            name: np.full(channels, name in {"scale", "moving_variance"}, np.float32)
            for name in (*VECTORS, "dscale", "dshift")
        }
        self._last: _Pass | None = None

    @property
    def channels(self) -> int:
        return len(self.scale)

    def forward(self, x: object, training: bool = True) -> Any:
        """The layer keeps a reference to `x`, and `backward` raises if that has changed."""
        x = x if isinstance(x, Tensor) else as_float32("x", x).view()
        is_global = not training if self.use_global_stats is None else bool(self.use_global_stats)
        vectors = self._vectors
        with _state_lock:
            given: Given = {
                "x": x,
                "scale": vectors["scale"].copy(),
                "shift": vectors["shift"].copy(),
            }
            if is_global:
                given["mean"] = vectors["moving_mean"].copy()
                given["variance"] = vectors["moving_variance"].copy()
        epsilon, axis = self.epsilon, self.channel_axis
        program, addresses = prepare_call(
            _plan, given, (epsilon, axis), (self.activation,), TENSORS
        )
        workspace = run_forward(program, addresses, given)
        scale, mean, variance = given["scale"], given["mean"], given["variance"]
        digest = given["digests"].tobytes() if "digests" in given else digests_of(memory_of(x))
        self._last = _Pass(x, digest, scale, mean, variance, is_global, workspace, epsilon, axis)
        if training and not is_global and not program.is_empty:
            variance = unbiased(variance, x.shape) if self.unbiased_moving_variance else variance
            moving = vectors["moving_mean"], vectors["moving_variance"]
            with _state_lock:
                moved = moving_average(moving, (mean, variance), self.moving_average_fraction)
                moving[0][:], moving[1][:] = moved[0], moved[1]
        return like_x(given["y"], x)

    __call__ = forward

    def backward(self, dy: object) -> Any:
        """The gradient of the last `forward`'s input. It overwrites `dscale` and `dshift`."""
        last = self._last
        if last is None:
            raise ArgumentError("backward needs a forward pass first, and this layer has had none")
        if digests_of(memory_of(last.x)) != last.digest:
            raise ArgumentError(
                "x has changed since forward, and backward needs its old values: "
                "write x = x + y for x += y, or give forward a copy"
            )
        g = batch_norm_backward(
            dy,
            last.x,
            last.scale,
            last.mean,
            last.variance,
            epsilon=last.epsilon,
            use_global_stats=last.use_global_stats,
            workspace=last.workspace,
            channel_axis=last.channel_axis,
        )
        with _state_lock:
            self.dscale, self.dshift = g.dscale, g.dshift
        return g.dx

    def update(self, callback: Callable[[Array, Array], object]) -> None:
        """Call `callback(parameter, gradient)` for scale, then shift, to change them in place."""
        callback(self.scale, self.dscale)
        callback(self.shift, self.dshift)

    def state(self) -> dict[str, Array]:
        """Copies of the parameters, the moving statistics and the settings that they go with."""
        with _state_lock:
            vectors = {name: self._vectors[name].copy() for name in VECTORS}
        return vectors | write_settings(self._settings(), self.activation)

    @classmethod
    def from_state(
        cls, state: object, *, momentum: float | None = None, **options: Any
    ) -> "BatchNorm":
        """A layer from `state()`, or from the state of a PyTorch, Keras or PaddlePaddle layer.

        The names tell which it is, and the layer takes that framework's defaults. `momentum` means
        what it means there. `options` are the constructor's, and take precedence.
        """
        entries, defaults = read_state(state, momentum)
        vectors = {name: as_float32(name, entry) for name, entry in entries.items()}
        layer = cls(vectors["moving_mean"].size, **defaults | options)
        for name, vector in vectors.items():
            setattr(layer, name, vector[0] if vector.shape == (1, layer.channels) else vector)
        return layer

    def _settings(self) -> State:
        return {name: getattr(self, name) for name in SETTINGS}

    def _state(self) -> State:
        return {"vectors": self._vectors, "activation": self.activation, **self._settings()}

    def _restore(self, **state: Any) -> None:
        """It keeps the very arrays, which an optimizer in the same pickle may refer to."""
        vectors = state.pop("vectors")
        BatchNorm.__init__(self, len(vectors["scale"]), **state)
        self._vectors = vectors

    def __repr__(self) -> str:
        return f"BatchNorm({self.channels}, epsilon={self.epsilon:g}, activation={self.activation})"
