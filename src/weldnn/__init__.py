"""A CPU engine for convolutional networks that generates its kernels at run time."""

from weldnn.api.builder import GraphBuilder
from weldnn.api.conv import Conv, conv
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
    "GraphBuilder",
    "GraphTensor",
    "Model",
    "ModelError",
    "WeldnnError",
    "conv",
    "get_num_threads",
    "load",
    "set_num_threads",
]
