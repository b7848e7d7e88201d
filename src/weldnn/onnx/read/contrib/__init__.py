"""Operators outside the standard that ONNX Runtime runs, as standard nodes."""
