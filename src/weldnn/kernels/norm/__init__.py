"""Batch and layer normalization, and their gradients."""
