"""Short stores write their own elements and no others."""

import ml_dtypes
import numpy as np
import pytest

from weldnn.runtime import Program, external, kernel

UNTOUCHED = 99


@kernel
def narrow_each_count(k, src, dst, *, lanes):
    """Row n takes n + 1 elements: first with a count that is compiled in, then in a loop."""
    for plane, rows in enumerate([range(lanes), k.loop(src.shape[0])]):
        for row in rows:
            dst[plane, row].store(src[row].load(lanes=lanes).to(dst.element), row + 1)


@pytest.mark.parametrize("lanes", [8, 16, 32])
@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        (np.int16, np.uint8),
        (np.int32, np.int8),
        (np.int32, np.int16),
        (np.int64, np.int32),
        (np.float32, ml_dtypes.bfloat16),
    ],
)
def test_a_narrowing_store_stops_at_its_count(wide, narrow, lanes):
    x, y = np.ones((lanes, lanes), wide), np.full((2, lanes, lanes), UNTOUCHED, narrow)
    src, dst = external(x.shape, x.dtype), external(y.shape, y.dtype)
    Program([narrow_each_count(src, dst, lanes=lanes)], [src, dst]).run(x, y)
    assert (y.astype(int) == np.where(np.tri(lanes), 1, UNTOUCHED)).all()
