"""Races weldnn against its peers: `python -m benchmarks [SUITE]... [OPTIONS]`.

Each module in this folder is a suite: a docstring, and `run(options)`, which yields the rows of a
table as dictionaries. The packages beside them hold what suites share.
"""
