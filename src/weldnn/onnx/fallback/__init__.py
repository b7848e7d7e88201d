"""Runs what has no kernel: loops, lists and optionals in Python, and the fallback in NumPy."""
