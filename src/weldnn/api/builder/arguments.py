"""Checks of the arguments that users give to the builder."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from weldnn.core.errors import ArgumentError, ArgumentTypeError
from weldnn.core.window import whole_number


def checked_axis(rank: int, axis: Any, name: str = "axis") -> int:
    """The axis, counted from the start."""
    return whole_number(name, axis, least=-rank, most=rank - 1) % rank


def listed(value: Any) -> list[Any]:
    """The entries of a sequence or an array, or a list of one number."""
    return list(value) if isinstance(value, Sequence) or getattr(value, "shape", None) else [value]


def real_number(name: str, value: object) -> float:
    """The value as a float, which must be finite and not negative."""
    if not isinstance(value, Real):
        raise ArgumentTypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= float(value) < 2**63:
        raise ArgumentError(f"{name} must be finite and not negative, got {value}")
    return float(value)


def per_axis(name: str, value: Any, rank: int) -> list[Any]:
    entries = listed(value)
    if len(entries) not in {1, rank}:
        raise ArgumentError(f"{name} must be one number or {rank} of them, got {value!r}")
    return entries * (rank // len(entries))
