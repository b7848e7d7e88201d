"""TensorFlow's fused operators, with its argument names, defaults and results.

They take NumPy arrays or eager tensors and return NumPy arrays. TensorFlow is never imported.
"""

from weldnn.tf.conv import conv2d, fused_conv2d, pad_with_conv2d, pad_with_fused_conv2d
from weldnn.tf.filters import filter_cache
from weldnn.tf.norm import fused_batch_norm, fused_batch_norm_grad

__all__ = [
    "conv2d",
    "filter_cache",
    "fused_batch_norm",
    "fused_batch_norm_grad",
    "fused_conv2d",
    "pad_with_conv2d",
    "pad_with_fused_conv2d",
]
