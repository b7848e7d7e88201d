"""Reads and checks an ONNX file, and gives a `Network`."""
