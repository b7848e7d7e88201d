"""Short tensors whose elements are sizes."""

from typing import Any, NamedTuple

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import DType
from weldnn.core.sizes.symbolic import is_open
from weldnn.core.stored.derivations import from_sizes


class OpenArray(NamedTuple):
    """An array of sizes, some of them symbolic. They are integers even if `dtype` is a float."""

    elements: Array
    dtype: DType

    @property
    def shape(self) -> Shape:
        return self.elements.shape

    def pinned(self) -> Array:
        return from_sizes(np.array([*map(int, self.elements.flat)], self.dtype).reshape(self.shape))


def size_array(elements: Any, dtype: DType) -> Array | OpenArray:
    array = OpenArray(np.asarray(elements, object), dtype)
    return array if is_open([*array.elements.flat]) else array.pinned()
