"""The public names for batch normalization, descriptors and tensors."""

from weldnn.api.batch_norm import batch_norm, batch_norm_backward
from weldnn.api.tensor import Tensor
from weldnn.core.layout import Layout, TensorDescriptor

__all__ = ["Layout", "Tensor", "TensorDescriptor", "batch_norm", "batch_norm_backward"]
