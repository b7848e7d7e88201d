"""ONNX Runtime's native module, from which libraries take the errors and the providers."""

from weldnn.ort.capi.onnxruntime_pybind11_state import *  # noqa: F403
from weldnn.ort.devices import get_all_providers, get_available_providers, get_device  # noqa: F401
from weldnn.ort.options import (  # noqa: F401
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    set_default_logger_severity,
)
