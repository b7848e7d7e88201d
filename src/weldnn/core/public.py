"""Marks the classes that `weldnn` exports."""

from typing import TypeVar

_Class = TypeVar("_Class", bound=type)


def public(kind: _Class) -> _Class:
    """Make pickles and tracebacks call the class `weldnn.Name`, wherever it is defined."""
    kind.__module__ = "weldnn"
    return kind
