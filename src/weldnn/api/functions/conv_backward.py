"""The gradients of a convolution, for the function and for the layer."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from weldnn.api.calls import Call, Given, prepare_call, required
from weldnn.api.functions.conv_settings import make_settings
from weldnn.core.errors import ArgumentTypeError, check_choice
from weldnn.core.public import public
from weldnn.core.window import Padding, PerAxis

Wanted = str | Iterable[str] | None


class _Three(NamedTuple):
    dx: Any = None
    dweight: Any = None
    dbias: Any = None


@public
class ConvGradients(_Three):
    """Unpacks as `dx, dweight, dbias`. A gradient that was not asked for is None."""

    dadd: Any = None
    """That of the sum before the activation, in the result's shape, if a layer was given `add`."""


def conv_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channel_axis: int = 1,
    algorithm: str = "auto",
    precision: str = "float32",
    only: Wanted = None,
) -> ConvGradients:
    """The gradients of `conv(x, weight, bias)`, given `dy`, the gradient of its result.

    `only` names those to compute, one or several of "dx", "dweight" and "dbias".
    """
    options = only, stride, padding, dilation, groups, None, channel_axis, algorithm, precision
    given: Given = {"dy": dy, "x": x, "weight": weight}
    program, addresses = prepare_call(_plan, given, options)
    program.run(addresses, given["weight"])
    return gradients_among(given)


def _plan(given: Given, only: Wanted, *options: Any) -> Call:
    required(given, "dy", "x", "weight")
    settings = make_settings(given["weight"].shape, *options)
    return settings.plan(given, wanted_gradients(only, has_add=False))


def gradients_among(arrays: Given) -> ConvGradients:
    gradients = ConvGradients(*map(arrays.get, _Three._fields))
    gradients.dadd = arrays.get("dadd")
    return gradients


def wanted_gradients(only: Wanted, *, has_add: bool) -> tuple[str, ...]:
    possible = _Three._fields + ("dadd",) * has_add
    if only is None:
        return possible
    if not isinstance(only, Iterable):
        raise ArgumentTypeError(f"only must be a name or several names, got {only!r}")
    names = [only] if isinstance(only, str) else list(only)
    for name in names:
        check_choice("only", name, possible)
    return tuple(name for name in possible if name in names)
