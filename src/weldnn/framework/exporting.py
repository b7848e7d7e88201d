"""Tells when a framework is writing a model to a file, which has to open without weldnn."""

import sys
from types import FrameType

_EXPORTERS = (
    "keras.src.export.",
    "tensorflow.lite.",
    "tensorflow.python.saved_model.save",
    "tf2onnx.",
    "jax._src.export.",
    "jax.experimental.jax2tf.",
    "torch.export.",
    "torch.jit.",
    "torch.onnx.",
)


def is_exporting() -> bool:
    """Whether an exporter is tracing the model. They have no flag in common, so the stack tells."""
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_EXPORTERS):
        frame = frame.f_back
    return frame is not None
