"""Weights are packed alike however they lie in memory."""

import numpy as np
import pytest
from support import assert_close, guarded, signed

from weldnn.core.dtype import FLOAT32
from weldnn.core.expression import Operand
from weldnn.jit.host import active_target
from weldnn.kernels.gemm.packing import Reading, choose_reading, panel_packing
from weldnn.kernels.pointwise.elementwise import elementwise_steps
from weldnn.kernels.winograd import filters as pack
from weldnn.kernels.winograd.filters import FilterPacking
from weldnn.kernels.winograd.matrices import F
from weldnn.runtime import Program, external_like, temporary

OUTPUTS, INPUTS, WIDTH = 80, 48, 32
ORDERS = {
    "taps": (0, 1, 2, 3),
    "inputs": (0, 2, 3, 1),
    "outputs": (1, 2, 3, 0),
    "taps, transposed": (1, 0, 2, 3),
}


def packed_and_scaled(packing, order, at_end, outputs=OUTPUTS, inputs=INPUTS):
    """What the kernels pack, and the weight times its gain."""
    rng = np.random.default_rng(0)
    shape = np.take((outputs, inputs, 3, 3), order)
    weight = guarded(signed(rng, *shape), at_end=at_end).transpose(np.argsort(order))
    weight, gain = weight[..., ::-1, ::-1] if at_end else weight, signed(rng, outputs)
    arrays = weight, gain, np.empty(packing.shape, np.float32)
    *given, result = regions = [*map(external_like, arrays)]
    packed = temporary(packing.shape, FLOAT32)
    steps = packing.steps(*given, packed, target=active_target()) + elementwise_steps(
        Operand(0), [packed], result
    )
    Program(steps, regions).run(*arrays)
    return arrays[2], weight * gain[:, None, None, None]


@pytest.mark.parametrize("at_end", [False, True], ids=["forward", "flipped"])
@pytest.mark.parametrize("order", ORDERS)
def test_panels(target, order, at_end):
    packing = panel_packing((OUTPUTS, INPUTS, 3, 3), 1, WIDTH, WIDTH, (2, 3, 1))
    packed, scaled = packed_and_scaled(packing, ORDERS[order], at_end)
    by_output = packed[0].transpose(0, 4, 3, 1, 2).reshape(-1, INPUTS, 3, 3)
    np.testing.assert_array_equal(by_output[:OUTPUTS], scaled)


@pytest.mark.parametrize("order", ["inputs", "outputs"])
def test_sizes_that_leave_vectors_short_are_still_read_by_vectors(target, order):
    shape = 75, 53, 3, 3
    lying = np.empty(np.take(shape, ORDERS[order]), np.float32).transpose(np.argsort(ORDERS[order]))
    assert choose_reading(external_like(lying)) == Reading(order, is_ragged=True)
    packing = panel_packing(shape, 1, WIDTH, WIDTH, (2, 3, 1))
    packed, scaled = packed_and_scaled(packing, ORDERS[order], True, *shape[:2])
    by_output = packed[0].transpose(0, 4, 3, 1, 2).reshape(-1, *shape[1:])
    np.testing.assert_array_equal(by_output, scaled[np.minimum(range(3 * WIDTH), shape[0] - 1)])


@pytest.mark.parametrize("order", ORDERS)
def test_transformed_filters(target, order, monkeypatch):
    monkeypatch.setattr(pack, "_MOST_CACHED", 0)
    axes = F(4, 3), F(2, 3)
    packing = FilterPacking(axes, (3, 6, 4, 1, INPUTS, WIDTH), groups=1)
    packed, scaled = packed_and_scaled(packing, ORDERS[order], at_end=True)
    expected = np.einsum("iy,ocyx,jx->ocij", axes[0].filter_matrix, scaled, axes[1].filter_matrix)
    assert_close(packed.transpose(0, 3, 5, 4, 1, 2).reshape(-1, INPUTS, 6, 4)[:OUTPUTS], expected)
