"""The public names for batch normalization, descriptors and tensors."""

from weldnn.api.batch_norm import batch_norm, batch_norm_backward
from weldnn.api.cache import primitive_cache
from weldnn.api.norm_layer import BatchNorm
from weldnn.api.primitive import Primitive
from weldnn.api.tensor import Tensor
from weldnn.core.conv_descriptor import ConvDescriptor
from weldnn.core.descriptors import Propagation, ReorderDescriptor, Usage
from weldnn.core.layout import Layout, TensorDescriptor
from weldnn.core.norm_descriptor import BatchNormDescriptor, BatchNormFlags

__all__ = [
    "BatchNorm",
    "BatchNormDescriptor",
    "BatchNormFlags",
    "ConvDescriptor",
    "Layout",
    "Primitive",
    "Propagation",
    "ReorderDescriptor",
    "Tensor",
    "TensorDescriptor",
    "Usage",
    "batch_norm",
    "batch_norm_backward",
    "primitive_cache",
]
