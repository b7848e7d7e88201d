"""Runs graphs from a framework's compiled code, with no Python in between."""
