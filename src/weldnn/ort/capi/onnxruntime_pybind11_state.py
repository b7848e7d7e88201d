"""ONNX Runtime's errors. Each is also the one that `weldnn.load` or its model would raise."""

from weldnn.core.errors import ArgumentError, ModelError, WeldnnError

__all__ = [
    "EPFail",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "NoSuchFile",
    "NotImplemented",
    "RuntimeException",
]


class NoSuchFile(WeldnnError, FileNotFoundError):
    """There is no file at the model's path."""


class InvalidProtobuf(ModelError):
    """What was given is no ONNX model, or a truncated one."""


class Fail(ModelError):
    """A model cannot be loaded, or cannot finish a run."""


class InvalidGraph(Fail):
    """It cannot be loaded. ONNX Runtime raises this or a plain `Fail`, depending on the flaw."""


class RuntimeException(Fail):
    """A node cannot be computed. ONNX Runtime raises this or a plain `Fail` here too."""


class NotImplemented(Fail):
    """Libraries catch it. weldnn raises `InvalidGraph` for an operator that it lacks."""


class EPFail(Fail):
    """Libraries catch it in order to fall back on the CPU, so weldnn never raises it."""


class InvalidArgument(ArgumentError):
    """A name, shape, type or device is wrong."""
