"""Rewrites from one graph to a faster one with the same results."""
