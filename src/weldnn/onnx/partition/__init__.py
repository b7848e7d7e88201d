"""Divides a network into partitions, and translates each into a graph of kernels."""
