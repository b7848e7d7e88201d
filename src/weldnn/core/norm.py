"""The description of a batch normalization, apart from any data."""

import math
import re
from numbers import Real
from typing import NamedTuple

from weldnn.core.activation import Activation
from weldnn.core.arrays import Shape
from weldnn.core.errors import ArgumentError, ArgumentTypeError
from weldnn.core.integers import ceil_div
from weldnn.core.layout import Layout, TensorDescriptor, storage_shape

MASKED_ACTIVATIONS = ("relu", "relu6", "leaky_relu", "clip")
"""The activations whose gradient needs only one saved bit for each element."""

_SWITCHES = ("global_statistics", "scale", "shift", "add", "workspace", "data_only")
_TEXT = re.compile(
    r"batch_norm(?P<backward>_backward)? (?P<shape>\d+(?:x\d+)+) (?P<layout>\w+)"
    rf" epsilon=(?P<epsilon>[\d.e+-]+)(?P<switches>(?: (?:{'|'.join(_SWITCHES)}))*)"
    r"(?: activation=(?P<activation>[\w:.+-]+))?"
)


class NormProblem(NamedTuple):
    """A batch normalization. A `backward` one has the fields of its forward pass."""

    shape: Shape
    layout: Layout
    """The layout that the kernels work in. A tensor in another is reordered."""
    epsilon: float
    backward: bool = False
    global_statistics: bool = False
    scale: bool = False
    shift: bool = False
    add: bool = False
    activation: Activation | None = None
    workspace: bool = False
    data_only: bool = False
    """Whether a backward pass leaves out the gradients of scale and shift."""

    @property
    def workspace_bytes(self) -> int:
        return ceil_div(math.prod(storage_shape(self.shape, self.layout)), 8) * self.workspace

    def __str__(self) -> str:
        words = [
            "batch_norm_backward" if self.backward else "batch_norm",
            "x".join(map(str, self.shape)),
            self.layout.value,
            f"epsilon={self.epsilon!r}",
            *(switch for switch in _SWITCHES if getattr(self, switch)),
        ]
        if self.activation:
            parts = self.activation.name, *map(repr, self.activation.parameters)
            words.append(f"activation={':'.join(parts)}")
        return " ".join(words)

    @classmethod
    def parse(cls, text: str) -> "NormProblem":
        """The inverse of `str`."""
        found = _TEXT.fullmatch(text.strip())
        if found is None:
            example = cls((32, 64, 56, 56), Layout.CHANNELS_LAST, 1e-5, scale=True)
            raise ArgumentError(f"a problem must read like '{example}', got {text!r}")
        data = TensorDescriptor([*map(int, found["shape"].split("x"))], found["layout"])
        activation = None
        if found["activation"]:
            name, *parameters = found["activation"].split(":")
            activation = Activation(name, *map(float, parameters))
        return cls(
            data.shape,
            data.layout,
            check_epsilon(float(found["epsilon"])),
            bool(found["backward"]),
            activation=activation,
            **dict.fromkeys(found["switches"].split(), True),
        )


def has_mask(activation: Activation | None) -> bool:
    return activation is not None and activation.name in MASKED_ACTIVATIONS


def passing_range(activation: Activation) -> tuple[float, float | None]:
    """The input range in which a masked activation has slope 1. None means no upper bound."""
    if activation.name == "clip":
        return activation.parameters[0], activation.parameters[1]
    return 0.0, 6.0 if activation.name == "relu6" else None


def check_epsilon(epsilon: object) -> float:
    return check_real("epsilon", epsilon, 0, 1e38)


def check_real(name: str, value: object, low: float, high: float) -> float:
    if not isinstance(value, float | Real):
        raise ArgumentTypeError(f"{name} must be a number, got {value!r}")
    if not low <= float(value) <= high:
        raise ArgumentError(f"{name} must be from {low:g} to {high:g}, got {value}")
    return float(value)


def check_rank(name: str, shape: Shape) -> None:
    if not 2 <= len(shape) <= 5:
        raise ArgumentError(f"{name} must have 2 to 5 axes, got shape {shape}")
