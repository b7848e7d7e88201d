"""Integer layers on small maps leave out the taps that meet only padding."""

import numpy as np
import pytest
from graphs import channels_last, check

from weldnn.core.dtype import INT8
from weldnn.core.window import make_window
from weldnn.graph.ir import constant_value
from weldnn.graph.ops.quantized.conv import IntegerConv
from weldnn.kernels.gemm import blocking
from weldnn.kernels.gemm.dot import storage_type


@pytest.mark.parametrize("fill", [0, 5])
def test_only_taps_that_add_nothing_are_left_out(target, fill, monkeypatch):
    rng, skips, convolve = np.random.default_rng(0), [], blocking.convolve

    def noting(*arguments, tiling, **constants):
        skips.append(tiling.skips_padding)
        return convolve(*arguments, tiling=tiling, **constants)

    monkeypatch.setattr(blocking, "convolve", noting)
    weight = constant_value(rng.integers(-128, 128, (40, 24, 3, 3), INT8))
    for size in (7, 7), (2, 19), (9, 2):
        op = IntegerConv(make_window(size, 3, padding=1), algorithm="direct", fill=fill)
        x = channels_last(rng.integers(0, 128, (2, 24, *size), storage_type(target)))
        check(lambda g, x, op=op: g.add(op, x, weight), x, tolerance=0, disable=["amx"])
    assert skips == [not fill] * 3
