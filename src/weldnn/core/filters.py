"""Recognizes filters that are better served by a direct kernel, or by small Winograd tiles.

Winograd's kernels check their own results, so this is for speed and for the last digits. Counts
and blurs are exact in a direct kernel, and their many exact zeros would each fail that check.
Large tiles let through some of a mean that filters which sum to zero are there to remove. Tiles of
two start by subtracting neighbours, and so are more exact there than even a direct kernel.
"""

import math
from typing import NamedTuple

import numpy as np

from weldnn.core.arrays import Array

_GLANCE = 32  # so many weights of a trained filter nearly always show both signs
_CHANNELS_BEYOND_CHANCE = 24  # the taps of one channel often agree in sign, so they count once
_NEARLY_ZERO = 0.01  # of a filter's norm, which is about what an ordinary one sums to


class Restriction(NamedTuple):
    """What takes the place of the algorithm "auto", and why."""

    algorithm: str
    reason: str


ONE_SIGN = Restriction("direct", "no Winograd for filters of one sign")
ZERO_SUM = Restriction("auto_f2", "no large Winograd tiles for filters that sum to zero")


def judge_filters(weight: Array, transposed_groups: int = 0) -> Restriction | None:
    """Reads little of an ordinary weight. A transposed convolution's comes with its groups."""
    if not weight.size or math.prod(weight.shape[2:]) == 1:
        return None
    if transposed_groups:
        grouped = weight.reshape(transposed_groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = grouped.reshape(-1, *grouped.shape[2:])
    if _may_have_one_sign(weight) and _has_one_sign_by_design(weight):
        return ONE_SIGN
    # If any filter passes the mean on, the layer's errors are small beside its largest result.
    return ZERO_SUM if all(map(_sums_to_zero, weight)) else None


def _may_have_one_sign(weight: Array) -> bool:
    """Searching bytes takes a fraction of the time that NumPy needs to reduce short rows."""
    glance = weight[:, : 1 + _GLANCE // math.prod(weight.shape[2:])].copy()
    none = bytes(glance.size // len(glance))
    return none in (glance < 0).tobytes() or none in (glance > 0).tobytes()


def _has_one_sign_by_design(weight: Array) -> bool:
    """Training leaves a few such filters by chance: dead ones, and small ones with no symmetry."""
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
