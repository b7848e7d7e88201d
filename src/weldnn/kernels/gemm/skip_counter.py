"""Counts the products that kernels skip, for a profile. Other plans have no code for that."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from weldnn.core.arrays import Array
from weldnn.runtime import Region, constant

_counter: ContextVar[Array | None] = ContextVar("counter", default=None)


@contextmanager
def counting_skips() -> Iterator[Array]:
    """Yield a word, to which plans that are made within this add the products that they skip.

    Such plans are slow, and must not be saved.
    """
    token = _counter.set(counter := np.zeros(1, np.int64))
    try:
        yield counter
    finally:
        _counter.reset(token)


def skip_counter() -> Region | None:
    """The word of `counting_skips`, or None outside it."""
    return None if (counter := _counter.get()) is None else constant(counter)
