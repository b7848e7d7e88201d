import numpy as np
import pytest

from weldnn import Activation
from weldnn.core.activation import ACTIVATION_NAMES
from weldnn.kernels.common.formula import activate
from weldnn.reference.elementwise import activate as reference
from weldnn.runtime import Program, external_like, kernel


@kernel
def apply(k, x, y, *, activation):
    for i, count in k.vectors(x.shape[0]):
        y[i].store(activate(x[i].load(count), activation), count)


def run(x, activation):
    y = np.empty_like(x)
    regions = [external_like(x), external_like(y)]
    Program([apply(*regions, activation=activation)], regions).run(x, y)
    return y


@pytest.mark.parametrize("name", ACTIVATION_NAMES)
def test_each_value_is_right_and_nan_is_kept(target, name):
    sizes = np.geomspace(1e-20, 1e9, 3001)
    x = np.concatenate([sizes, -sizes, np.linspace(-5, 7, 999), [np.nan, np.inf]], dtype=np.float32)
    activation = Activation(name)
    np.testing.assert_allclose(run(x, activation), reference(x, activation), rtol=3e-6, atol=2e-7)


@pytest.mark.parametrize("name", ["tanh", "elu", "gelu", "silu"])
def test_tiny_values_keep_their_relative_accuracy(name):
    x = -np.geomspace(1e-20, 1e-2, 100, dtype=np.float32)
    np.testing.assert_allclose(run(x, Activation(name)), reference(x, Activation(name)), rtol=1e-6)
