"""ONNX Runtime's errors. Each derives from the error that `weldnn.load` or a `Model` raises."""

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
    """The input is not an ONNX model, or is truncated."""


class Fail(ModelError):
    """A model cannot be loaded, or cannot finish a run."""


class InvalidGraph(Fail):
    """A model cannot be loaded. It is a `Fail`, since ONNX Runtime raises either for that."""


class RuntimeException(Fail):
    """A node cannot be computed. It is a `Fail`, since ONNX Runtime raises either for that."""


class NotImplemented(Fail):
    """Never raised, but libraries catch it. A missing operator gives `InvalidGraph`."""


class EPFail(Fail):
    """Never raised. Libraries catch it in order to fall back on the CPU."""


class InvalidArgument(ArgumentError):
    """A name, shape, type or device is wrong."""
