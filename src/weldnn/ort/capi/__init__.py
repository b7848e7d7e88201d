"""The inner modules of ONNX Runtime that libraries import."""
