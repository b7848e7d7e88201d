"""The gradients of a convolution, for the function and for the layer."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from weldnn.api.conv_program import KeptWeight
from weldnn.api.functions.conv_call import find_call
from weldnn.api.functions.conv_settings import Arrays, Settings, as_arrays, make_settings
from weldnn.core.arrays import as_float32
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
    weights = as_float32("weight", weight)
    settings = make_settings(
        weights.shape, stride, padding, dilation, groups, None, channel_axis, algorithm, precision
    )
    return run_backward(settings, as_arrays(dy=dy, x=x, weight=weights), only, None)


def run_backward(
    settings: Settings, arrays: Arrays, only: Wanted, kept: KeptWeight | None
) -> ConvGradients:
    names = _chosen(only, _Three._fields + ("dadd",) * ("add" in arrays))
    results = find_call(settings, arrays, names, kept).run(arrays, kept)
    gradients = ConvGradients(*map(results.get, _Three._fields))
    gradients.dadd = results.get("dadd")
    return gradients


def _chosen(only: Wanted, possible: tuple[str, ...]) -> tuple[str, ...]:
    if only is None:
        return possible
    if not isinstance(only, Iterable):
        raise ArgumentTypeError(f"only must be a name or several names, got {only!r}")
    names = [only] if isinstance(only, str) else list(only)
    for name in names:
        check_choice("only", name, possible)
    return tuple(name for name in possible if name in names)
