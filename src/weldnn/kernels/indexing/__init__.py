"""Kernels that read, find or sort indices."""
