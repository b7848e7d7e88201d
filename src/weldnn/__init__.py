"""A CPU engine for convolutional networks that generates its kernels at run time."""

from weldnn.api.builder import GraphBuilder
from weldnn.api.conv import conv, conv_transpose
from weldnn.api.conv_backward import ConvGradients, conv_backward
from weldnn.api.conv_layer import Conv
from weldnn.api.framework import *  # noqa: F403
from weldnn.api.graph_core import GraphTensor
from weldnn.api.model import Model
from weldnn.core.activation import Activation
from weldnn.core.errors import ArgumentError, ArgumentTypeError, ModelError, WeldnnError
from weldnn.onnx import load
from weldnn.runtime.pool import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "Activation",
    "ArgumentError",
    "ArgumentTypeError",
    "Conv",
    "ConvGradients",
    "GraphBuilder",
    "GraphTensor",
    "Model",
    "ModelError",
    "WeldnnError",
    "conv",
    "conv_backward",
    "conv_transpose",
    "get_num_threads",
    "load",
    "set_num_threads",
]
