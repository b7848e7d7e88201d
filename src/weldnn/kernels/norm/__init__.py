"""Batch, group, instance and layer normalization, and their gradients."""
