"""TensorFlow's fused operators, with its argument names, defaults and results.

Given any of TensorFlow's tensors or variables they return tensors, with gradients. Given only NumPy
arrays they return those, and never import TensorFlow.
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

# In a `tf.function`, AutoGraph rewrites the source of all that is called, unless it has this mark.
for _name in {*__all__} - {"filter_cache"}:
    globals()[_name].autograph_info__ = None
