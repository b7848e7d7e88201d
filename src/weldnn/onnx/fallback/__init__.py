"""Runs what has no kernel: loops, lists, optionals, and the fallback, which computes in NumPy."""
