"""Where ONNX Runtime defines its classes, and some libraries import them from."""

from weldnn.ort.binding import IOBinding
from weldnn.ort.session import InferenceSession
from weldnn.ort.value import OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue"]
