"""Batch normalization for training, and group, instance and layer normalization."""
