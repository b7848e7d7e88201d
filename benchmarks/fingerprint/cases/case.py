"""What a case is, and the numbers that it is made of."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.fingerprint.targets import PLAIN


class Case(NamedTuple):
    name: str
    run: Callable[[], object]
    """It is called once for each target, so it makes its models and layers anew."""
    targets: Sequence[str] = PLAIN


def noise(*shape: int) -> np.ndarray:
    """The same numbers each time, whatever other cases there are."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)
