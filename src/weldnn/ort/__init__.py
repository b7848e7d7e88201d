"""The part of ONNX Runtime's interface that libraries use. `install` lets them import it."""

from weldnn.api.model.signature import Metadata, TensorInfo
from weldnn.ort.binding import IOBinding
from weldnn.ort.devices import get_all_providers, get_available_providers, get_device
from weldnn.ort.installation import VERSION, install
from weldnn.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from weldnn.ort.session import InferenceSession
from weldnn.ort.value import OrtValue

__version__ = VERSION
ModelMetadata, NodeArg = Metadata, TensorInfo

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "__version__",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
