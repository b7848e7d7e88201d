"""What follows a product: `activation(sum + bias + add)`, and for integers their scales."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from weldnn.core.activation import Activation

T = TypeVar("T")
U = TypeVar("U")


class Requantization(NamedTuple):
    """The scales, zero points and bounds that turn an integer sum into a result, in order of use.

    Each is a float32 or None, which skips its step. They reach the kernel when it runs, so layers
    share code. No step uses a fused multiply-add, so every processor gives the same bits.
    """

    inner_bounds: tuple[Any, Any] | None = None
    """The sum, with its gain and bias, is clamped to these and rounded."""
    inner_scale: Any = None
    add_zero: Any = None
    add_scale: Any = None
    """The addend comes next, as `(add - add_zero) * add_scale`, and then the activation."""
    scale: Any = None
    bounds: tuple[Any, Any] | None = None
    """The result is clamped to these, rounded, and stored as an integer."""
    zero: Any = None
    """An int, which is added last."""


class Epilogue(NamedTuple, Generic[T]):
    """What is applied to sums before they are stored. `T` is a graph value, a region or a view.

    Integer sums start with `(sum + offset) * gain`. Without a gain they are stored as they are.
    """

    bias: T | None = None
    """One for each output channel, as are `offset` and `gain`."""
    add: T | None = None
    """An addend with the result's shape. It may be the result's own memory."""
    activation: Activation | None = None
    offset: T | None = None
    gain: T | None = None
    requantization: Requantization | None = None
    slope: T | None = None
    """For a leaky ReLU: a slope for each channel, which replaces the activation's own."""

    def images(self, result: T) -> list[T]:
        """The tensors that are indexed like the result: the addend, if any, and then `result`."""
        return [result] if self.add is None else [self.add, result]

    def with_add(self, change: Callable[[T], T]) -> "Epilogue[T]":
        return self if self.add is None else self._replace(add=change(self.add))

    def with_vectors(self, change: Callable[[T], U]) -> "Epilogue[Any]":
        """Apply `change` to each operand that has one element for each output channel."""
        vectors = {"bias": self.bias, "offset": self.offset, "gain": self.gain, "slope": self.slope}
        changed: Any = {name: change(v) for name, v in vectors.items() if v is not None}
        return self._replace(**changed)
