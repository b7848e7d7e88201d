"""What the translations of operators share."""

from collections.abc import Callable, Sequence
from typing import Any

from weldnn.core.errors import WeldnnError

Ints = Sequence[int]
Translators = dict[str, Callable[..., Any]]


class UnsupportedError(WeldnnError):
    """weldnn cannot translate this use of an operator, so PyTorch runs it."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise UnsupportedError(f"weldnn lacks {what}")


def per_axis(value: Ints | int, rank: int) -> Ints:
    """An entry for each axis. ATen lets one number stand for all."""
    values = [value] if isinstance(value, int) else [*value]
    return values * rank if len(values) == 1 else values
