"""The activations that a kernel can apply to its result."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from weldnn.core.errors import ArgumentError, ArgumentTypeError
from weldnn.core.public import public
from weldnn.core.stored.state import State, Stored

_DEFAULTS: dict[str, tuple[float, ...]] = {
    "relu": (),
    "relu6": (),
    "leaky_relu": (0.01,),  # slope
    "elu": (1.0,),  # alpha
    "clip": (-math.inf, math.inf),  # low, high
    "sigmoid": (),
    "silu": (),
    "hard_sigmoid": (1 / 6, 0.5),  # slope, offset
    "hard_swish": (),
    "gelu": (),
    "gelu_tanh": (),
    "tanh": (),
}
ACTIVATION_NAMES = tuple(_DEFAULTS)


@public
@dataclass(frozen=True, init=False)
class Activation(Stored):
    """An activation with its parameters, such as `Activation("leaky_relu", 0.2)`.

    `leaky_relu` takes a slope, `elu` an alpha, `clip` a low and a high bound, and `hard_sigmoid`
    a slope and an offset. Those left out have PyTorch's defaults.
    """

    name: str
    parameters: tuple[float, ...]

    def __init__(self, name: str, *parameters: float) -> None:
        if name not in ACTIVATION_NAMES:
            raise ArgumentError(f"activation must be one of {', '.join(_DEFAULTS)}; got {name!r}")
        defaults = _DEFAULTS[name]
        if len(parameters) > len(defaults):
            raise ArgumentError(
                f"activation {name} takes {len(defaults)} parameters, got {len(parameters)}"
            )
        if not all(isinstance(p, Real) and not math.isnan(p) for p in parameters):
            raise ArgumentTypeError(f"activation {name} takes numbers, got {parameters}")
        values = (*map(float, parameters), *defaults[len(parameters) :])
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "parameters", values)

    def _state(self) -> State:
        return {"name": self.name, "parameters": self.parameters}

    def _restore(self, **state: Any) -> None:
        Activation.__init__(self, state["name"], *state["parameters"])

    def __str__(self) -> str:
        values = ", ".join(f"{p:g}" for p in self.parameters)
        return f"{self.name}({values})" if values else self.name


def as_activation(value: object) -> Activation | None:
    """The Activation that an `activation` argument names, or None."""
    if value is None or isinstance(value, Activation):
        return value
    if isinstance(value, str):
        return Activation(value)
    raise ArgumentTypeError(
        f"activation must be a name, an Activation or None, got {type(value).__name__}"
    )
