"""Recognizes filters that are better served by a direct kernel, or by small Winograd tiles.

Winograd's kernels check their own results, so this only improves speed and the last digits. Filters
of one sign, such as counts and blurs, are exact in a direct kernel, and their many zero results
would each fail that check. Filters that sum to zero remove the input's mean, of which large tiles
leak some. F(2,3) starts by subtracting neighbours, and is more exact there than a direct kernel.
"""

import math
from typing import NamedTuple

import numpy as np

from weldnn.core.arrays import Array

_SAMPLED_WEIGHTS = 32  # this many weights of a trained filter nearly always include both signs
_CHANNELS_BEYOND_CHANCE = 24  # the taps of one channel often agree in sign, so they count once
_SAMPLED_FILTERS = 8
_SHORT_BITS = 8  # below the largest weight of a filter
_NEARLY_ZERO = 0.01  # as a share of a filter's norm, which is about an ordinary filter's sum


class Restriction(NamedTuple):
    """The algorithm that replaces "auto" for some filters, and the reason that `explain` shows."""

    algorithm: str
    reason: str


ONE_SIGN = Restriction("direct", "no Winograd for filters of one sign")
ZERO_SUM = Restriction("auto_f2", "no large Winograd tiles for filters that sum to zero")


def judge_filters(weight: Array, transposed_groups: int = 0) -> Restriction | None:
    """The restriction that these filters call for, if any. Ordinary ones are only sampled.

    For the weight of a transposed convolution, pass its groups as `transposed_groups`.
    """
    if not weight.size or math.prod(weight.shape[2:]) == 1:
        return None
    if transposed_groups:
        grouped = weight.reshape(transposed_groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = grouped.reshape(-1, *grouped.shape[2:])
    if _may_have_one_sign(weight) and _has_one_sign_by_design(weight):
        return ONE_SIGN
    # If any filter passes the mean on, the layer's errors are small beside its largest result.
    return ZERO_SUM if all(map(_sums_to_zero, weight)) else None


def looks_trained(weight: Array) -> bool:
    """Whether a sample of filters has both signs, few zeros, and hardly any short fractions.

    Other weights may count, select or average, for which users expect a direct kernel's exact sums.
    """
    sample = weight[:: max(len(weight) // _SAMPLED_FILTERS, 1)]
    peaks = abs(sample).max(axis=tuple(range(1, sample.ndim)), keepdims=True)
    with np.errstate(all="ignore"):
        in_steps = np.ldexp(sample, _SHORT_BITS - np.frexp(peaks)[1])
    shares = (sample > 0).mean(), (sample < 0).mean(), (in_steps != np.rint(in_steps)).mean() / 2
    return bool(min(shares) > 1 / 4)


def _may_have_one_sign(weight: Array) -> bool:
    """A quick test on a sample. It searches bytes, since NumPy reduces short rows slowly."""
    sample = weight[:, : 1 + _SAMPLED_WEIGHTS // math.prod(weight.shape[2:])].copy()
    all_false = bytes(sample.size // len(sample))
    return all_false in (sample < 0).tobytes() or all_false in (sample > 0).tobytes()


def _has_one_sign_by_design(weight: Array) -> bool:
    """Whether one-signed filters are no accident of training, like dead or small uneven ones."""
    filters = weight.reshape(*weight.shape[:2], -1)
    is_positive, is_negative = filters.max(axis=(1, 2)) > 0, filters.min(axis=(1, 2)) < 0
    found = filters[is_positive != is_negative]
    is_symmetric = (found == found[..., ::-1]).all(axis=(1, 2))
    is_wide = found.any(axis=2).sum(axis=1) >= _CHANNELS_BEYOND_CHANCE
    return bool((is_symmetric | is_wide).any() or not (is_positive & is_negative).any())


def _sums_to_zero(taps: Array) -> bool:
    row = taps.ravel()
    squares = float(np.vdot(row, row))
    return squares < math.inf and abs(float(row.sum())) <= _NEARLY_ZERO * math.sqrt(squares)
