"""A bridge for each of Keras's back ends.

Each module has a class `Bridge`, which calls a `TensorFunction` on that back end's tensors, and a
function `why_not`, which says when Keras has to run a model itself.
"""

import importlib
from functools import cache
from typing import Any

import keras

from weldnn.core.errors import WeldnnError

_BACKENDS = "tensorflow", "jax", "torch"


@cache
def backend() -> Any:
    """The module for the back end that Keras uses."""
    if (name := keras.config.backend()) not in _BACKENDS:
        raise WeldnnError(f"Keras's back end must be one of {', '.join(_BACKENDS)}; got {name}")
    return importlib.import_module(f"{__name__}.{name}")
