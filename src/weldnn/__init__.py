"""A CPU engine for convolutional networks that generates its kernels at run time."""

import importlib
from typing import TYPE_CHECKING, Any

from weldnn import _old_names  # noqa: F401  (it takes part in the imports that follow)
from weldnn.core.concurrency.imports import import_whole as _import_whole
from weldnn.core.system import installation as _installation  # noqa: F401  (it notes the files now)

if TYPE_CHECKING:
    from weldnn.api.builder.builder import GraphBuilder
    from weldnn.api.builder.recording import GraphTensor
    from weldnn.api.cache import primitive_cache
    from weldnn.api.descriptors.base import Propagation, ReorderDescriptor, Usage
    from weldnn.api.descriptors.conv import ConvDescriptor
    from weldnn.api.descriptors.norm import BatchNormDescriptor, BatchNormFlags
    from weldnn.api.descriptors.primitive import Primitive
    from weldnn.api.functions.batch_norm import batch_norm, batch_norm_backward
    from weldnn.api.functions.conv import conv, conv_transpose
    from weldnn.api.functions.conv_backward import ConvGradients, conv_backward
    from weldnn.api.functions.conv_layer import Conv
    from weldnn.api.functions.norm_layer import BatchNorm
    from weldnn.api.model.model import Model
    from weldnn.api.tensor import Tensor
    from weldnn.core.activation import Activation
    from weldnn.core.errors import ArgumentError, ArgumentTypeError, ModelError, WeldnnError
    from weldnn.core.layout import Layout, TensorDescriptor
    from weldnn.onnx import load
    from weldnn.onnx.quantizer import quantize
    from weldnn.runtime.pool import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "Activation",
    "ArgumentError",
    "ArgumentTypeError",
    "BatchNorm",
    "BatchNormDescriptor",
    "BatchNormFlags",
    "Conv",
    "ConvDescriptor",
    "ConvGradients",
    "GraphBuilder",
    "GraphTensor",
    "Layout",
    "Model",
    "ModelError",
    "Primitive",
    "Propagation",
    "ReorderDescriptor",
    "Tensor",
    "TensorDescriptor",
    "Usage",
    "WeldnnError",
    "batch_norm",
    "batch_norm_backward",
    "conv",
    "conv_backward",
    "conv_transpose",
    "get_num_threads",
    "load",
    "primitive_cache",
    "quantize",
    "set_num_threads",
]

_HOMES = {
    "api.builder.builder": "GraphBuilder",
    "api.builder.recording": "GraphTensor",
    "api.cache": "primitive_cache",
    "api.descriptors.base": "Propagation ReorderDescriptor Usage",
    "api.descriptors.conv": "ConvDescriptor",
    "api.descriptors.norm": "BatchNormDescriptor BatchNormFlags",
    "api.descriptors.primitive": "Primitive",
    "api.functions.batch_norm": "batch_norm batch_norm_backward",
    "api.functions.conv": "conv conv_transpose",
    "api.functions.conv_backward": "ConvGradients conv_backward",
    "api.functions.conv_layer": "Conv",
    "api.functions.norm_layer": "BatchNorm",
    "api.model.model": "Model",
    "api.tensor": "Tensor",
    "core.activation": "Activation",
    "core.errors": "ArgumentError ArgumentTypeError ModelError WeldnnError",
    "core.layout": "Layout TensorDescriptor",
    "onnx": "load",
    "onnx.quantizer": "quantize",
    "runtime.pool": "get_num_threads set_num_threads",
}
_FRONT_ENDS = "onnx", "ort", "tf", "torch"


def __dir__() -> list[str]:
    return [*{*globals(), *__all__}]


def __getattr__(name: str) -> Any:
    """Names are imported at their first use, so that a program pays only for its own."""
    if name in _FRONT_ENDS:
        return importlib.import_module(f"weldnn.{name}")
    for home, names in _HOMES.items():
        if name in names.split():
            return globals().setdefault(name, getattr(_import_whole(f"weldnn.{home}"), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
